"""The client for Claude: it sends one request through the anthropic SDK, and classifies each way that it can fail."""

import importlib.util
import json
import os
from collections.abc import Callable
from typing import Any
from urllib.parse import parse_qsl, urlsplit

import anthropic

from kernelopt.credentials import MASK, redacted, secrets_in
from kernelopt.errors import InputError, describe
from kernelopt.llm import endpoints
from kernelopt.llm.exchange import Failure, Prompt, Reply, Usage, storable
from kernelopt.llm.provider import CHARACTERS_PER_TOKEN, Allowance, Price, Try, billed, is_spend_limit, unusable
from kernelopt.settings import Llm

_REASON_LENGTH = 400
_BAD_REQUEST = (400, 413, 422)
_CACHED = {"cache_control": {"type": "ephemeral"}}
_STOPS: dict[str | None, tuple[Failure | None, str]] = {
    "refusal": ("refusal", "the model refused"),
    "max_tokens": ("cut_off", "the reply reached the length limit"),
    "model_context_window_exceeded": ("rejected", "the conversation outgrew the context window"),
    "schema_enforcement_failed": ("unavailable", "the service could not hold the reply to its schema"),
    None: ("unavailable", "the stream ended early"),
}
_FIXES = {
    "anthropic": "Set ANTHROPIC_API_KEY to a valid key.",
    "vertex": "It needs the vertex extra, CLOUD_ML_REGION, ANTHROPIC_VERTEX_PROJECT_ID and Google credentials.",
    "bedrock": "It needs the bedrock extra, AWS_REGION and AWS credentials.",
}
_MORE_CONTEXT = "Use a server or model with a larger context."
_CHECK_SETTINGS = "Check --llm-model, llm.effort and --llm-base-url, which should not end in /v1."


class Claude:
    def __init__(self, settings: Llm) -> None:
        self.settings = settings
        self._unstructured: set[str] = set()  # models whose endpoint refuses structured output
        self._served: dict[str, str] = {}  # for each name that we ask for, the model that has answered
        # The SDK retries nothing once a stream has begun, and obeys any retry-after: the gateway retries instead.
        options: dict[str, Any] = {"max_retries": 0, "timeout": settings.timeout_seconds}
        self._secrets = secrets_in(settings.base_url or "")
        if settings.base_url:
            address = urlsplit(settings.base_url)
            if MASK in (address.username, address.query):
                why = f"the password or token in {settings.base_url} is not stored with a run"
                raise self._unusable(why, "Give the whole address again with --llm-base-url.")
            # The SDK would put each request's path after the query.
            options["base_url"] = address._replace(query="", fragment="").geturl()
            options["default_query"] = dict(parse_qsl(address.query, keep_blank_values=True))
        keyed = os.environ.get("ANTHROPIC_API_KEY") or os.environ.get("ANTHROPIC_AUTH_TOKEN")
        if settings.provider == "anthropic" and settings.base_url and not keyed:
            options["api_key"] = "none"  # a local server wants none, and must not get one from a profile on disk
        if settings.provider == "bedrock" and not importlib.util.find_spec("botocore"):
            raise self._unusable("botocore is missing")  # with a bearer token, only a paid stream would show it
        kinds = {"vertex": anthropic.AsyncAnthropicVertex, "bedrock": anthropic.AsyncAnthropicBedrock}
        try:
            self._client: Any = kinds.get(settings.provider, anthropic.AsyncAnthropic)(**options)
        except Exception as error:
            raise self._unusable(describe(error, 200, self._secrets)) from None

    def _unusable(self, why: str, fix: str | None = None) -> InputError:
        return unusable(self.settings.provider, why, fix or _FIXES[self.settings.provider])

    def price(self, model: str) -> Price | None:
        """A price that the user gave is taken as it is. A local server is free, unless it is a proxy for Claude."""
        if given := self.settings.prices.get(model):
            return given
        served = self._served.get(model, model)
        if self.settings.provider == "anthropic" and endpoints.is_local(self._client.base_url.host):
            if endpoints.is_claude(served):
                return self.settings.price_of(served) or self.settings.price_of(model)
            return self.settings.prices.get(served, (0.0, 0.0))
        price = self.settings.price_of(model) or self.settings.price_of(served)
        factor = endpoints.REGIONAL if self._is_regional(model) else 1.0
        return price and (price[0] * factor, price[1] * factor)

    def _is_regional(self, model: str) -> bool:
        if self.settings.provider == "vertex":
            return bool(self._client.region != "global")
        return self.settings.provider == "bedrock" and not endpoints.is_global_profile(model)

    async def probe(self, prompt: Prompt, allowance: Allowance) -> Try:
        return await self._negotiate(prompt, allowance.tokens, None)

    async def send(self, prompt: Prompt, allowance: Allowance, on_begin: Callable[[], None]) -> Try:
        return await self._negotiate(prompt, allowance.tokens, on_begin)

    async def _negotiate(self, prompt: Prompt, max_tokens: int, on_begin: Callable[[], None] | None) -> Try:
        """A refused request costs nothing, so it is made again with less: a shorter reply, or no structured output.

        Endpoints refuse structured output in many wordings, so that is tried whatever the reason.
        """
        model = self.settings.model_for(prompt.role)
        structured, tokens = model not in self._unstructured, max_tokens
        while True:
            try:
                tried = await self._stream(prompt, tokens, structured, on_begin)
            except anthropic.APIStatusError as error:
                if fewer := endpoints.fewer_tokens(str(error.body), tokens):
                    tokens = fewer
                elif structured:
                    structured, tokens = False, max_tokens
                else:
                    return self._failed(error, model, Usage(calls=1))
            else:
                if not structured and tried.usage.tokens:
                    self._unstructured.add(model)
                return tried

    async def _stream(
        self, prompt: Prompt, max_tokens: int, structured: bool, on_begin: Callable[[], None] | None
    ) -> Try:
        """Raises only where the request itself is refused. With no `on_begin`, it hangs up as the reply begins."""
        model, message = self.settings.model_for(prompt.role), None
        name = endpoints.bedrock_id(model) if self.settings.provider == "bedrock" else model
        body, stream = self._body(prompt, structured), None
        try:
            async with self._client.messages.stream(model=name, max_tokens=max_tokens, **body) as stream:
                async for _ in stream:
                    message = stream.current_message_snapshot
                    self._served[model] = str(message.model or model)
                    if on_begin:
                        on_begin()
                    elif message.content:
                        return Try(Reply(model=model), self._usage(model, message, max_tokens))
        except Exception as error:  # in mid-stream, the transport's own errors come through too
            if _classify(error)[0] == "rejected":
                raise
            if stream is None and not isinstance(error, anthropic.APIError):
                return self._unsigned(error, model)
            return self._failed(error, model, self._usage(model, message, max_tokens))
        stop, detail = _STOPS.get(message and message.stop_reason, (None, ""))
        content = message.content if message else []
        blocks = [_as_input(block) for block in content if block.type != "text" or block.text.strip()]
        text = "".join(storable(block.text) for block in content if block.type == "text")
        if message is None:
            detail = "the server sent no reply in the Messages protocol"
        # A thinking block that was cut off has no signature, and could not be sent back.
        reply = Reply(text, () if stop else tuple(blocks), stop, detail, model)
        return Try(reply, self._usage(model, message, max_tokens))

    def _failed(self, error: Exception, model: str, usage: Usage) -> Try:
        failure, wait = _classify(error)
        detail, fix = describe(error, _REASON_LENGTH, self._secrets), ""
        if isinstance(error, anthropic.APIStatusError):
            reason = " ".join(redacted(storable(_reason(error.body)), self._secrets).split())[:_REASON_LENGTH]
            detail = f"HTTP {error.status_code}: {reason}" if error.status_code != 200 else reason
            if failure == "spend_limit":
                fix = "Raise the spend limit of your account."
            elif error.status_code in (401, 403):
                detail, fix = f"the service rejected the key ({detail})", _FIXES[self.settings.provider]
            elif error.status_code == 404:
                detail = f"the service knows no model {model} ({detail})"
                fix = "Check --llm-model, and --llm-base-url, which should not end in /v1."
            elif failure == "rejected":
                fix = _MORE_CONTEXT if endpoints.is_about_length(str(error.body)) else _CHECK_SETTINGS
        elif isinstance(error, anthropic.APITimeoutError):
            detail = f"{self._client.base_url.host} was silent for {self.settings.timeout_seconds:g} s"
            fix = "Check --llm-base-url, or raise llm.timeout_seconds."
        elif isinstance(error, anthropic.APIConnectionError):
            detail = f"there is no connection to {self._client.base_url.host}"
            fix = "Check --llm-base-url, or use --llm relay on a machine with no network."
        return Try(Reply(failure=failure, detail=detail, model=model), usage, wait, fix)

    def _unsigned(self, error: Exception, model: str) -> Try:
        """The SDK could not put credentials to the request."""
        missing = isinstance(error, TypeError | anthropic.CredentialsError)
        detail = "no key or credentials were found" if missing else describe(error, _REASON_LENGTH, self._secrets)
        return Try(
            Reply(failure="unavailable", detail=detail, model=model), Usage(), fix=_FIXES[self.settings.provider]
        )

    def _body(self, prompt: Prompt, structured: bool) -> dict[str, Any]:
        messages: list[dict[str, Any]] = [{"role": "user", "content": [{"type": "text", "text": prompt.request}]}]
        for correction in prompt.corrections:
            said = correction.reply
            content = (list(said.blocks) or said.text) if said.text.strip() else "..."  # a blank turn is rejected
            messages.append({"role": "assistant", "content": content})
            messages.append({"role": "user", "content": [{"type": "text", "text": correction.feedback}]})
        if prompt.role == "executor":  # its conversation is likely to go on
            messages[-1]["content"][0] |= _CACHED
        output: dict[str, Any] = {}
        if structured:
            output["format"] = {"type": "json_schema", "schema": anthropic.transform_schema(prompt.schema)}
        if self.settings.effort:
            output["effort"] = self.settings.effort
        # Some local servers ignore `format`, so the schema is in the text too.
        system = f"{prompt.system}\n\nAnswer with one JSON object that fits this schema:\n{json.dumps(prompt.schema)}"
        body = {"system": [{"type": "text", "text": system, **_CACHED}], "messages": messages}
        return body | ({"output_config": output} if output else {})

    def _usage(self, model: str, message: Any, max_tokens: int) -> Usage:
        if message is None or message.usage is None:
            return Usage(calls=1)
        usage = message.usage
        fresh, output = usage.input_tokens or 0, usage.output_tokens or 0
        written, read = usage.cache_creation_input_tokens or 0, usage.cache_read_input_tokens or 0
        if message.stop_reason is None:  # the count comes with the end of the stream
            streamed = sum(
                len(getattr(block, "text", "") or getattr(block, "thinking", "")) for block in message.content
            )
            output = max(output, min(streamed // CHARACTERS_PER_TOKEN, max_tokens))
        return billed(self.price(model), fresh, output, written, read)


def _as_input(block: Any) -> dict[str, Any]:
    fields = {"type": "text", "text": block.text} if block.type == "text" else block.model_dump(exclude_none=True)
    return {name: storable(value) if isinstance(value, str) else value for name, value in fields.items()}


def _reason(body: object) -> str:
    """The message in an error's body, wherever this server puts it."""
    if isinstance(body, list) and body:
        return _reason(body[0])
    if isinstance(body, dict) and (inner := body.get("error") or body.get("message") or body.get("detail")):
        return _reason(body.get("message") or inner)
    return str(body or "it gave no reason")


def _classify(error: Exception) -> tuple[Failure, float]:
    """What kind of failure it is, and how long the service asks us to wait."""
    if not isinstance(error, anthropic.APIStatusError):
        return "unavailable", 0.0
    if error.status_code == 402 or is_spend_limit(str(error.body)):
        return "spend_limit", 0.0
    # Status 200 is an error in mid-stream. A key that is refused now may work again on a resume.
    if error.status_code in _BAD_REQUEST or (error.status_code == 500 and endpoints.is_about_length(str(error.body))):
        return "rejected", 0.0
    try:
        return "unavailable", float(error.response.headers.get("retry-after", 0))
    except ValueError:
        return "unavailable", 0.0
