"""The provider that runs `codex exec`, read-only and with no shell or web search, under the user's own login."""

import contextlib
import json
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

import msgspec

from kernelopt.llm.coding_agent import CodingAgent, Finished, text_of
from kernelopt.llm.exchange import Prompt, Reply, Usage
from kernelopt.llm.provider import Allowance, Price, Try, billed
from kernelopt.record import Record
from kernelopt.settings import DEFAULT_MODEL

_NO_TOOLS = ("-c", "features.shell_tool=false", "-c", 'web_search="disabled"')
_EFFORTS = {"max": "xhigh"}


class _Tokens(Record, frozen=True):
    input_tokens: int = 0  # cached ones among them
    cached_input_tokens: int = 0
    output_tokens: int = 0


class _Error(Record, frozen=True):
    message: str = ""


class _Event(Record, frozen=True):
    type: str
    usage: _Tokens | None = None
    error: _Error | None = None
    message: str = ""


class Codex(CodingAgent):
    """Our default model is Claude, so that name stands for whichever model Codex is set to use."""

    command, login = "codex", "codex login"

    def price(self, model: str) -> Price | None:
        return None if model == DEFAULT_MODEL else self.settings.prices.get(model)

    def arguments(self, prompt: Prompt, allowance: Allowance, structured: bool, files: Path) -> Sequence[str]:
        model, effort = self.settings.model_for(prompt.role), self.settings.effort
        (files / "schema.json").write_text(json.dumps(strict(prompt.schema)))
        return [
            *("exec", "--json", "--skip-git-repo-check", "--ephemeral", "--sandbox", "read-only", *_NO_TOOLS),
            *(("--model", model) if model != DEFAULT_MODEL else ()),
            *(("-c", f'model_reasoning_effort="{_EFFORTS.get(effort, effort)}"') if effort else ()),
            *(("--output-schema", str(files / "schema.json")) if structured else ()),
            *("-o", str(files / "answer"), "-"),
        ]

    def read(self, finished: Finished, model: str, files: Path) -> Try:
        events, usage = list(_events(finished.output)), Usage()
        for used in filter(None, (event.usage for event in events)):
            fresh = used.input_tokens - used.cached_input_tokens
            usage += billed(self.price(model), fresh, used.output_tokens, read=used.cached_input_tokens)
        usage = msgspec.structs.replace(usage, calls=1, free_calls=min(usage.free_calls, 1))
        name, answer = "codex" if model == DEFAULT_MODEL else model, ""
        with contextlib.suppress(FileNotFoundError), (files / "answer").open("rb") as file:
            answer = text_of(file)
        # An event of type "error" may only tell of a connection that was then made again.
        failures = [event.error.message for event in events if event.type == "turn.failed" and event.error]
        if answer.strip() and not failures and not finished.status:
            return Try(Reply(answer, model=name), usage)
        reasons = failures or [event.message for event in events if event.type == "error"] or [finished.complaint]
        return self.failed(reasons[-1], name, usage)


def strict(schema: dict[str, Any]) -> dict[str, Any]:
    """The schema as Codex takes it: every property is required, no other is allowed, and all have a type."""
    if "$ref" in schema:
        return {"$ref": schema["$ref"]}
    made = {key: value for key, value in schema.items() if key != "default"}
    for key in made.keys() & {"properties", "$defs"}:
        made[key] = {name: strict(part) for name, part in made[key].items()}
    if "anyOf" in made:
        made["anyOf"] = list(map(strict, made["anyOf"]))
    if isinstance(made.get("items"), dict):
        made["items"] = strict(made["items"])
    if "properties" in made:
        made |= {"required": list(made["properties"]), "additionalProperties": False}
    if "enum" in made:
        made.setdefault("type", "string" if isinstance(made["enum"][0], str) else "integer")
    return made


def _events(output: str) -> Iterator[_Event]:
    for line in output.split("\n"):
        with contextlib.suppress(msgspec.DecodeError):
            yield msgspec.json.decode(line, type=_Event)
