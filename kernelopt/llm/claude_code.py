"""The provider that runs Claude Code's `claude -p`, with no tools, under the user's own login."""

import contextlib
import json
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec

from kernelopt.llm.coding_agent import CodingAgent, Finished
from kernelopt.llm.exchange import Prompt, Reply, Usage, storable
from kernelopt.llm.provider import Allowance, Price, Try, billed
from kernelopt.record import Record


class _Tokens(Record, frozen=True):
    input_tokens: int | None = None
    output_tokens: int | None = None
    cache_creation_input_tokens: int | None = None
    cache_read_input_tokens: int | None = None


class _Result(Record, frozen=True):
    is_error: bool  # `subtype` can say success after the service has failed
    subtype: str = ""
    result: str | None = None
    errors: tuple[Any, ...] = ()
    structured_output: Any = None
    stop_reason: str | None = None
    total_cost_usd: float | None = None
    usage: _Tokens | None = None


class ClaudeCode(CodingAgent):
    command, login = "claude", "claude auth login"

    def price(self, model: str) -> Price | None:
        return self.settings.price_of(model)

    def arguments(self, prompt: Prompt, allowance: Allowance, structured: bool, files: Path) -> Sequence[str]:
        return [
            *("-p", "--output-format", "json", "--model", self.settings.model_for(prompt.role)),
            *(("--json-schema", json.dumps(prompt.schema)) if structured else ()),
            *(("--effort", self.settings.effort) if self.settings.effort else ()),
            *(("--max-budget-usd", f"{allowance.dollars:.6f}") if allowance.dollars else ()),
            *("--tools", "", "--strict-mcp-config", "--no-session-persistence"),
        ]

    def variables(self, allowance: Allowance) -> Mapping[str, str]:
        return {"CLAUDE_CODE_MAX_OUTPUT_TOKENS": str(allowance.tokens)}

    def read(self, finished: Finished, model: str, files: Path) -> Try:
        if not (result := _result_in(finished.output)):
            return self.failed(finished.complaint, model, Usage(calls=1))
        usage, said = self._usage(result, model), storable(result.result or "")
        if result.stop_reason == "refusal":
            return Try(Reply(failure="refusal", detail="the model refused", model=model), usage)
        if result.subtype == "error_max_budget_usd":
            reply = Reply(failure="budget", detail="the dollar budget cut the reply off", model=model)
            return Try(reply, usage, fix="Raise --budget-usd, or llm.max_tokens.")
        if result.stop_reason == "max_tokens" or (result.is_error and "output token maximum" in said):
            return Try(Reply(failure="cut_off", detail="the reply reached the length limit", model=model), usage)
        if result.is_error:
            return self.failed(said or storable(" ".join(map(str, result.errors))) or result.subtype, model, usage)
        if result.structured_output is not None:
            said = storable(json.dumps(result.structured_output, ensure_ascii=False))
        return Try(Reply(said, model=model), usage)

    def _usage(self, result: _Result, model: str) -> Usage:
        """The command's own figure counts, unless the user has given a price."""
        counts = (count or 0 for count in msgspec.structs.astuple(result.usage or _Tokens()))
        usage = billed(self.price(model), *counts)
        if result.total_cost_usd is None or model in self.settings.prices:
            return usage
        return msgspec.structs.replace(usage, dollars=result.total_cost_usd, free_calls=int(not result.total_cost_usd))


def _result_in(output: str) -> _Result | None:
    """Notices may come before it, and with `verbose` in the user's settings it ends a list of all messages."""
    for text in (output, *reversed(output.split("\n"))):
        with contextlib.suppress(ValueError, IndexError, RecursionError, msgspec.ValidationError):
            found = json.loads(text)
            return msgspec.convert(found[-1] if isinstance(found, list) else found, _Result)
    return None
