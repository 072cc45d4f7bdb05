"""One request to a language model, and its reply."""

from collections.abc import Awaitable, Callable
from typing import Any, Literal, TypeVar

import msgspec

from kernelopt.record import Record

T = TypeVar("T")
Role = Literal["planner", "executor", "summarizer"]
# The first two are the model's last word on a request. The rest may pass or be mended, so a resumed run asks again.
Failure = Literal["refusal", "cut_off", "rejected", "unavailable", "spend_limit", "budget"]
FINAL: tuple[Failure | None, ...] = (None, "refusal", "cut_off")
OUT_OF_MONEY: tuple[Failure | None, ...] = ("spend_limit", "budget")


class Usage(Record, frozen=True):
    calls: int = 0
    input_tokens: int = 0
    output_tokens: int = 0
    cache_write_tokens: int = 0
    cache_read_tokens: int = 0
    dollars: float = 0.0
    free_calls: int = 0  # known to cost nothing, where other calls with no dollars have no known price

    def __add__(self, other: "Usage") -> "Usage":
        return Usage(*map(sum, zip(msgspec.structs.astuple(self), msgspec.structs.astuple(other), strict=True)))

    @property
    def tokens(self) -> int:
        return self.input_tokens + self.output_tokens + self.cache_write_tokens + self.cache_read_tokens


class Reply(Record, frozen=True):
    text: str = ""
    blocks: tuple[dict[str, Any], ...] = ()  # as received: thinking must go back unchanged
    failure: Failure | None = None
    detail: str = ""
    model: str = ""


class Correction(Record, frozen=True):
    """An earlier reply in the same conversation, and what was wrong with it."""

    reply: Reply
    feedback: str


class Prompt(Record, frozen=True):
    """One request to a language model.

    `name` says what is asked, in which step, so it finds the stored reply again whatever the wording.
    """

    name: str
    role: Role
    system: str
    request: str
    schema: dict[str, Any]
    corrections: tuple[Correction, ...] = ()

    @property
    def id(self) -> str:
        return f"{self.name}-{len(self.corrections) + 1}"

    @property
    def text(self) -> str:
        """The whole conversation as one document, for a reader that takes no turns."""
        parts = [self.system, self.request]
        for correction in self.corrections:
            parts += ["# Your earlier answer", correction.reply.text, "# What came of it", correction.feedback]
        return "\n\n".join(part.strip() for part in parts)


Ask = Callable[[Prompt], Awaitable[Reply]]


class Malformed(Exception):
    """A reply that does not fit its schema. The text is for the model."""


def storable(text: str) -> str:
    """JSON can carry a surrogate pair in two events, or half of one. UTF-8 can hold neither as it is."""
    return text.encode("utf-16", "surrogatepass").decode("utf-16", "replace")


def schema_of(answer: type) -> dict[str, Any]:
    schema = msgspec.json.schema(answer)
    definitions = schema.pop("$defs")
    root = definitions.pop(schema["$ref"].rpartition("/")[2])
    return dict(root | ({"$defs": definitions} if definitions else {}))


def parse(reply: Reply, answer: type[T]) -> T:
    """Local servers and people ignore schemas, so JSON may be fenced, and `source` a Python block of its own."""
    if reply.failure == "cut_off":
        raise Malformed("Your answer was cut off at the length limit. Give a shorter one.")
    if reply.failure:
        raise Malformed(f"There is no answer: {reply.detail}.")
    try:
        return _decode(reply.text, answer)
    except RecursionError:  # a small model can repeat a bracket to the end
        raise Malformed("Your answer is not one JSON object that fits the schema: it is nested too deeply.") from None


def _decode(text: str, answer: type[T]) -> T:
    data, source = _fenced(text, "json"), _fenced(text, "python") or _fenced(text, "py")
    if data is None and source is None:
        try:
            return msgspec.json.decode(text, type=answer)
        except msgspec.ValidationError as error:
            raise Malformed(f"Your answer does not fit the schema: {error}.") from None
        except msgspec.DecodeError:
            data = text[text.find("{") : text.rfind("}") + 1]
        if "{" not in text:
            raise Malformed("Your answer is not one JSON object that fits the schema: there is no JSON in it.")
    try:
        fields = msgspec.json.decode("{}" if data is None else data, type=dict[str, Any])
        return msgspec.convert(fields | ({} if source is None else {"source": source}), answer)
    except msgspec.DecodeError as error:
        raise Malformed(f"Your answer is not one JSON object that fits the schema: {error}.") from None


def _fenced(text: str, language: str) -> str | None:
    _, fence, rest = f"\n{text}".rpartition(f"\n```{language}\n")
    return rest.partition("\n```")[0] + "\n" if fence else None
