"""What the executor is told of a correct edit, so that it can make it faster."""

from collections import defaultdict
from collections.abc import Iterable, Sequence

from kernelopt.agents.planning_context import PlanningContext
from kernelopt.agents.prompt_text import brief_type, render
from kernelopt.agents.region_time import RegionTime
from kernelopt.ir.dispatch_map import Call
from kernelopt.measure.ncu import Counters
from kernelopt.workers.protocol import KernelUse

_MOST_CALLS, _NAME_LENGTH = 8, 100


def speed_feedback(
    context: PlanningContext,
    gain: float,
    earlier_gain: float | None,
    region: RegionTime | None,
    kernels: Sequence[KernelUse],
    counters: Sequence[Counters],
) -> str:
    """Gains are the whole model's over the context's recipe. `earlier_gain` is that of the best former version."""
    sides = {"before": _lines(region.before), "after": _lines(region.after.values())} if region else {}
    measured = {"region": region, "kernels": kernels, "counters": counters, **sides}
    return render("executor_feedback", context=context, gain=gain, earlier_gain=earlier_gain, **measured)


def _lines(calls: Iterable[Call]) -> list[str]:
    """One for each distinct call, the dearest first."""
    alike = defaultdict(list)
    for call in calls:
        tensors = "; ".join(brief_type(each) for each in call.arguments if not isinstance(each, str))
        alike[f"{call.kind} `{call.name[:_NAME_LENGTH]}`", tensors].append(call.ms)
    ranked = sorted(alike.items(), key=lambda item: -sum(item[1]))
    lines = [f"{name} x{len(ms)}: {sum(ms):.3g} ms. On {tensors or 'no tensor'}" for (name, tensors), ms in ranked]
    return lines[:_MOST_CALLS] + [f"{len(lines) - _MOST_CALLS} cheaper kinds of call"] * (len(lines) > _MOST_CALLS)
