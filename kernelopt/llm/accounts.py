"""What a run has spent on a language model, from its transcript."""

from collections import Counter, defaultdict
from pathlib import Path

from kernelopt.llm.exchange import Usage
from kernelopt.llm.transcript import Transcript
from kernelopt.result import LlmUsage, RoleUsage
from kernelopt.settings import Llm


def dollars_spent(run: Path) -> float:
    """What counts against a budget: the calls that have a price, even where others have none."""
    return sum(entry.usage.dollars for entry in Transcript(run).entries())


def usage_of(run: Path, settings: Llm) -> LlmUsage:
    entries = Transcript(run).entries()
    roles: dict[str, Usage] = defaultdict(Usage)
    for entry in entries:
        roles[entry.prompt.role] += entry.usage
    total = sum(roles.values(), Usage())
    # Usage is of every try, and the last may name no model: one that the budget stopped, or a relayed answer.
    free = (entry for entry in entries if entry.usage.tokens and not entry.usage.dollars)
    priced = all(entry.usage.free_calls or (entry.reply and entry.reply.model in settings.prices) for entry in free)
    failures = Counter(str(entry.reply.failure) for entry in entries if entry.reply and entry.reply.failure)
    by_role = {
        role: RoleUsage(usage.calls, usage.tokens, usage.dollars if priced else None) for role, usage in roles.items()
    }
    return LlmUsage(total.calls, total.tokens, total.dollars if priced else None, by_role, dict(failures))
