"""What the user could try after a search with no gain. Each step is offered only where the measurements support it."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass

from kernelopt.agents.analyst import NEAR_OPTIMAL, Analysis
from kernelopt.ir.dispatch_map import Call, DispatchMap
from kernelopt.ir.graph import Graph, TensorType
from kernelopt.measure.roofline import is_convolution, is_gemm
from kernelopt.measure.speed import MARGIN, Speed
from kernelopt.result import NextStep, Result
from kernelopt.workers.client import Setup
from kernelopt.workload.spec import LiveWorkload

_MOST_STEPS = 5
_NOTABLE, _MOST = 0.2, 0.5  # shares of the time, or of the data
_FASTER = 1.5  # the ratio of matrix rates from which lower precision pays for its casts
_TENSOR_CORES = (8, 0)  # the first capability with TF32 and bfloat16
_BRIEF_MS = 0.02  # a GPU call this short is mostly its launch and its ramp
_BOTH_SIDES = "The stock modes gain from it too."


@dataclass(frozen=True)
class Evidence:
    """What a finished search measured."""

    setup: Setup
    result: Result
    dispatch: DispatchMap  # of the stock model
    analysis: Analysis
    speeds: Sequence[Speed]  # of the candidates that failed no gate, the best first
    out_of_time: bool
    overdue: str  # why a rule's edit was killed at a deadline, if one was

    @property
    def is_model(self) -> bool:
        return self.result.language == "torch"

    @property
    def on_gpu(self) -> bool:
        return self.setup.hardware.kind == "cuda"

    def share(self, counts: Callable[[Call], bool]) -> float:
        return sum(call.ms for call in self.dispatch.calls if counts(call)) / (self.dispatch.ms or 1.0)

    def is_compute_bound(self, call: Call) -> bool:
        hardware = self.setup.hardware
        return hardware.compute_ms(call, self.setup.settings.precision) > hardware.memory_ms(call.bytes)

    def spelt(self, option: str, keyword: str) -> str:
        """A setting as this user would write it: for the command, or in Python."""
        return keyword if isinstance(self.setup.workload, LiveWorkload) else option


Adviser = Callable[[Evidence], Iterator[NextStep]]


def next_steps(evidence: Evidence) -> tuple[NextStep, ...]:
    """Those that keep the model's answers come first."""
    advisers: tuple[Adviser, ...]
    match evidence.result.cause:
        case None:
            return ()
        case "unverifiable":
            advisers = (_telling_inputs,)
        case "budget":
            advisers = (_budget,)
        case "at_roofline":
            advisers = (_larger_batch, _half_precision)
        case _:
            advisers = (
                *(_quiet_machine, _deadline, _budget, _capture, _rules, _vendor, _fewer_sizes, _llm, _effort),
                *(_frozen_weights, _larger_batch, _tf32, _autocast, _half_precision),
            )
    steps = [step for adviser in advisers for step in adviser(evidence)]
    return tuple(steps[:_MOST_STEPS]) or (_keep_stock(evidence),)


def _keep_stock(evidence: Evidence) -> NextStep:
    what = f"the stock mode {evidence.result.baseline_mode}" if evidence.is_model else "your kernel as it is"
    return NextStep("keep_stock", f"Use {what}: the measurements point to no setting that would help.")


def _telling_inputs(evidence: Evidence) -> Iterator[NextStep]:
    yield NextStep("inputs", "Give real inputs and trained weights, on which the output varies more.")
    if evidence.setup.facts.narrow:
        yield NextStep("float32", "Optimize the model in float32, whose smaller rounding lets the check see more.")


def _budget(evidence: Evidence) -> Iterator[NextStep]:
    settings, failures = evidence.setup.settings, evidence.result.llm.failures
    how = evidence.spelt("Resume with", "Call again, with the same `out` if you gave one, and")
    if evidence.out_of_time:
        setting = evidence.spelt("--budget-minutes", "budget_minutes")
        yield NextStep("budget_minutes", f"{how} a larger {setting} than {settings.budget_minutes:g}.")
    if "budget" in failures or (evidence.result.cause == "budget" and not (evidence.out_of_time or failures)):
        setting = evidence.spelt("--budget-usd (in a campaign, --total-budget-usd too)", "budget_usd")
        yield NextStep("budget_usd", f"{how} a larger {setting}.")
    if "spend_limit" in failures:
        yield NextStep("llm", "Raise the spend limit of your account with the LLM's provider, and resume.")


def _deadline(evidence: Evidence) -> Iterator[NextStep]:
    if evidence.overdue:
        yield NextStep("limits", f"Raise the limit that a rule's edit missed. {evidence.overdue.splitlines()[0]}")


def _quiet_machine(evidence: Evidence) -> Iterator[NextStep]:
    if evidence.speeds and (best := evidence.speeds[0]).passes and best.speedup > MARGIN and best.interval[0] <= 1:
        rounds = evidence.setup.settings.timing.final_rounds
        yield NextStep(
            "timing",
            f"Run again on an idle machine, or raise timing.final_rounds above {rounds}: "
            f"noise hid what may be a gain of {best.speedup:.2f}x.",
        )


def _is_editable(evidence: Evidence) -> bool:
    return bool(evidence.dispatch.calls or evidence.dispatch.recurrent_calls or evidence.dispatch.file)


def _capture(evidence: Evidence) -> Iterator[NextStep]:
    if evidence.is_model and not _is_editable(evidence):
        yield NextStep(
            "capture",
            "Make the model compile: edits need its graph, and torch.compile gave no call to edit. "
            "torch.compile(model, fullgraph=True) shows what stops it.",
        )


def _rules(evidence: Evidence) -> Iterator[NextStep]:
    if not evidence.setup.settings.rules and _is_editable(evidence):
        how = evidence.spelt("leave out --no-rules", "rules=True")
        yield NextStep("rules", f"Switch the built-in rules on ({how}).")


def _vendor(evidence: Evidence) -> Iterator[NextStep]:
    if evidence.setup.settings.vendor != "replace" and (share := evidence.analysis.vendor_share) > _NOTABLE:
        setting = evidence.spelt("--vendor replace", 'vendor="replace"')
        yield NextStep("vendor", f"Let edits replace vendor calls ({setting}): they take {share:.0%} of the time.")


def _fewer_sizes(evidence: Evidence) -> Iterator[NextStep]:
    """One size that loses holds back an edit that gains at others."""
    names = [case.label for case in evidence.result.cases]
    for speed in evidence.speeds if len(names) > 1 else ():
        gains = [case.baseline_ms / case.ms for case in speed.cases]
        if not speed.passes and max(gains) > MARGIN**3:
            best, worst = gains.index(max(gains)), gains.index(min(gains))
            what = "a narrower range" if evidence.result.dimensions else "fewer cases"
            yield NextStep(
                "shapes",
                f"Optimize {what}: a candidate ran at {gains[best]:.2f}x on {names[best]}, "
                f"but at {gains[worst]:.2f}x on {names[worst]}.{_passed_from(evidence, speed)}",
            )
            return
    if evidence.result.dimensions and _is_editable(evidence):
        yield NextStep(
            "shapes",
            "Optimize a narrower range, or the one shape that you serve most: more edits apply to fixed sizes.",
        )


def _passed_from(evidence: Evidence, speed: Speed) -> str:
    """In a range, the smallest timed size from which on none lost."""
    elements = evidence.setup.facts.interface.timed_elements
    lost = [size for size, case in zip(elements, speed.cases, strict=False) if case.ms > MARGIN * case.baseline_ms]
    larger = [(size, place) for place, size in enumerate(elements) if lost and size > max(lost)]
    return f" It lost nothing from {evidence.result.cases[min(larger)[1]].label} up." if larger else ""


def _headroom(evidence: Evidence) -> float:
    """The share of the time that the calls open to edits spend above their floors."""
    calls, replaces = evidence.dispatch.calls, evidence.setup.settings.vendor == "replace"
    findings = (each for each in evidence.analysis.findings if replaces or calls[each.call].kind != "vendor")
    return sum(each.saving_ms for each in findings if each.tier != "near-optimal") / (evidence.dispatch.ms or 1.0)


def _llm(evidence: Evidence) -> Iterator[NextStep]:
    llm, headroom = evidence.setup.settings.llm, _headroom(evidence)
    if llm.is_on:
        if failed := evidence.result.llm.failures.get("unavailable"):
            yield NextStep("llm", f"Run again when the LLM's provider can be reached: {failed} requests could not.")
        if rejected := evidence.result.llm.failures.get("rejected"):
            yield NextStep(
                "llm", f"Mend what the LLM's provider objected to, and resume: it rejected {rejected} requests."
            )
        if evidence.result.llm.failures.get("cut_off"):
            context = ", or the server's context" if llm.base_url else ""
            yield NextStep("llm", f"Raise llm.max_tokens above {llm.max_tokens:,}{context}: some replies were cut off.")
        failures, result = evidence.result.llm.failures, evidence.result
        gave_nothing = result.llm.tokens and not result.candidates and failures.keys() <= {"cut_off"}
        if result.cause == "correctness" or gave_nothing:
            setting = evidence.spelt("--llm-model", "llm_model")
            yield NextStep("llm", f"Try a stronger LLM ({setting}), or give it more corrections (search.retries).")
    elif headroom > 1 - NEAR_OPTIMAL or evidence.dispatch.recurrent_calls or not evidence.is_model:
        setting = evidence.spelt("--llm anthropic", 'llm="anthropic"')
        room = f": {headroom:.0%} of the time is above the calls' floors" if headroom > 1 - NEAR_OPTIMAL else ""
        yield NextStep(
            "llm",
            f"Let an LLM write edits that no built-in rule has ({setting}){room}. "
            "It costs money, and is sent your source.",
        )


def _effort(evidence: Evidence) -> Iterator[NextStep]:
    """A search that finds no gain ends after two iterations at any effort, so more of them are no reason."""
    settings = evidence.setup.settings
    if settings.effort == "thorough" or not _is_editable(evidence):
        return
    higher = "standard" if settings.effort == "quick" else "thorough"
    untuned = not any(mode.startswith("max-autotune") for mode in settings.timing.modes)
    if not evidence.is_model:
        effort, why = higher, "tries launch settings for longer"
    elif settings.effort == "quick" and untuned and evidence.on_gpu:
        effort, why = higher, "also tries max-autotune, which may be faster than the stock modes that were timed"
    elif settings.llm.is_on or evidence.result.candidates >= 2 * settings.search.plans:
        effort, why = "thorough", "tries more plans in each iteration"
    else:
        return
    setting = evidence.spelt(f"--effort {effort}", f'effort="{effort}"')
    yield NextStep("effort", f"Search with {setting}, which {why}.")


def _frozen_weights(evidence: Evidence) -> Iterator[NextStep]:
    if evidence.setup.settings.freeze_weights or not (evidence.is_model and evidence.setup.facts.has_weights):
        return
    if any(map(_derives_from_weights, evidence.dispatch.graphs)):
        why = "what the model computes from its weights alone is then computed once"
    elif not evidence.on_gpu and evidence.analysis.gemm_share + evidence.analysis.convolution_share > _MOST:
        why = "on a CPU, weights are then packed once for the vendor's products and convolutions"
    else:
        return
    setting = evidence.spelt("--freeze-weights", "freeze_weights=True")
    yield NextStep("freeze_weights", f"If the weights seldom change, use {setting}: {why}. {_BOTH_SIDES}")


def _derives_from_weights(graph: Graph) -> bool:
    """Whether an op reads weights alone, or is a batch norm that could be folded into the convolution before it."""
    fixed = {op.name for op in graph.ops if op.target == "weight"}
    for op in graph.ops:
        if op.operands and fixed.issuperset(op.operands) and op.target != "output":
            if not op.is_view:
                return True
            fixed.add(op.name)
        elif "batch_norm" in op.kind and graph.by_name[op.operands[0]].kind == "convolution":
            return True
    return False


def _is_float32(call: Call) -> bool:
    return any(isinstance(each, TensorType) and each.dtype == "float32" for each in call.arguments)


def _products_share(evidence: Evidence, kinds: Callable[[Call], bool]) -> float:
    """That of the float32 calls which faster arithmetic would speed up."""
    return evidence.share(lambda call: kinds(call) and _is_float32(call) and evidence.is_compute_bound(call))


def _rate_over(evidence: Evidence, faster: str, present: str) -> float:
    rates = evidence.setup.hardware.flops_per_ms
    return rates.get(faster, 0.0) / rates.get(present, rates["float32"])


def _uses_tf32(evidence: Evidence) -> bool:
    flagged = evidence.result.flags.get("cuda.matmul.fp32_precision") == "tf32"
    return flagged or evidence.setup.settings.precision == "tf32"


def _tf32(evidence: Evidence) -> Iterator[NextStep]:
    share, rate = _products_share(evidence, is_gemm), _rate_over(evidence, "tf32", "float32")
    if evidence.is_model and not _uses_tf32(evidence) and share > _NOTABLE and rate > _FASTER:
        setting = evidence.spelt("--precision tf32", 'precision="tf32"')
        yield NextStep(
            "precision",
            f"If the model tolerates TF32, use {setting}: float32 matrix products take {share:.0%} of the time, "
            f"and this GPU multiplies {rate:.1f}x as fast in TF32. {_BOTH_SIDES}",
        )


def _autocast(evidence: Evidence) -> Iterator[NextStep]:
    share = _products_share(evidence, lambda call: is_gemm(call) or is_convolution(call))
    if not evidence.is_model or evidence.result.autocast or share <= _NOTABLE:
        return
    kind, dtype, speed = "bf16", "bfloat16", "a CPU with AMX or AVX-512 BF16 multiplies faster in bfloat16"
    if evidence.on_gpu:
        on_tf32 = _uses_tf32(evidence) or evidence.analysis.convolution_share > evidence.analysis.gemm_share
        if (rate := _rate_over(evidence, "half", "tf32" if on_tf32 else "float32")) <= _FASTER:
            return
        speed = f"this GPU multiplies {rate:.1f}x as fast in 16 bits"
        if (evidence.setup.hardware.capability or _TENSOR_CORES) < _TENSOR_CORES:
            kind, dtype = "fp16", "float16"
    setting = evidence.spelt(f"--autocast {kind}", f"autocast=torch.{dtype}")
    yield NextStep(
        "autocast",
        f"If the model tolerates 16-bit products, use {setting}: they take {share:.0%} of the time in float32, "
        f"and {speed}. {_BOTH_SIDES}",
    )


def _half_precision(evidence: Evidence) -> Iterator[NextStep]:
    """Autocast leaves weights and inputs as wide as they are, and so does little where memory is the limit."""
    calls = evidence.dispatch.calls
    limited = (each for each in evidence.analysis.findings if each.tier in ("memory-bound", "near-optimal"))
    share = sum(
        each.share
        for each in limited
        if _is_float32(calls[each.call]) and not evidence.is_compute_bound(calls[each.call])
    )
    at_floor = evidence.result.cause == "at_roofline" and evidence.share(_is_float32) > _MOST
    if not evidence.setup.facts.all_narrow and (at_floor or (share > _MOST and evidence.on_gpu)):
        yield NextStep(
            "dtype",
            "If 16 bits are accurate enough, keep the weights and inputs in bfloat16 or float16: "
            f"memory traffic is the limit, and that halves it. {_BOTH_SIDES}",
        )


def _larger_batch(evidence: Evidence) -> Iterator[NextStep]:
    findings, result = evidence.analysis.findings, evidence.result
    starved = evidence.share(lambda call: is_gemm(call) and call.flops > 0 and not evidence.is_compute_bound(call))
    if starved > _MOST and _weights_share(evidence) > _MOST:
        why = "the matrix products wait for their weights, which a batch reads only once"
    elif result.cause == "at_roofline" or not (evidence.on_gpu and evidence.dispatch.calls):
        return
    elif sum(each.share for each in findings if each.tier == "underutilized") > _MOST and _is_brief(evidence):
        why = "most calls are too small to fill the GPU"
    elif not result.dimensions and len(result.cases) == 1 and evidence.dispatch.ms < _MOST * result.baseline_ms:
        why = "the GPU waits for the host for most of a call"
    else:
        return
    yield NextStep("batch", f"For throughput, serve and optimize a larger batch: {why}.")


def _weights_share(evidence: Evidence) -> float:
    """Of the elements that the graphs take in."""
    taken = [op for graph in evidence.dispatch.graphs for op in graph.of_kind("weight", "input") if op.type]
    return sum(op.tensor.numel for op in taken if op.kind == "weight") / (sum(op.tensor.numel for op in taken) or 1)


def _is_brief(evidence: Evidence) -> bool:
    """A slow kernel on large tensors is underutilized too, but more data would not help it."""
    return evidence.share(lambda call: call.ms < _BRIEF_MS) > _MOST
