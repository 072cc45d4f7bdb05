"""Gate 1 in the worker: building the candidate, and making its first call."""

import contextlib
import importlib.util
import operator
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from kernelopt.compiler import capture, racing_dots
from kernelopt.compiler.edit_source import MODULE_PREFIX
from kernelopt.compiler.instrumented import InstrumentedBackend, InstrumentedProgram
from kernelopt.compiler.launch_watch import launched_kernels
from kernelopt.compiler.stock import stock_module
from kernelopt.compiler.tracing import room_to_compile
from kernelopt.errors import InputError, StaleEditError
from kernelopt.ir.interface import Sizes
from kernelopt.runtime.examples import mapped
from kernelopt.runtime.generation.stepping import StepBackend
from kernelopt.runtime.module import Forward, optimized_module
from kernelopt.runtime.warming import EndlessCompiling, cover_range
from kernelopt.verify.static import vendor_objection
from kernelopt.verify.worker.judge import Candidate, Judge
from kernelopt.verify.worker.reference import restored
from kernelopt.verify.worker.side_effects import candidate_code
from kernelopt.verify.worker.tensors import Rejected
from kernelopt.verify.worker.tuning import tune_sparingly
from kernelopt.workers.protocol import CandidateSpec, Draw, Edited, Foreign, Stock
from kernelopt.workload.problem import KernelModule, Problem, explain, import_source, placement
from kernelopt.workload.source import check_siblings
from kernelopt.workload.spec import SourceFile
from kernelopt.workload.state import Weights, state_of
from kernelopt.workload.weights import elements_of, stored_weights

WARM_CALLS = 3  # stock CUDA graph modes record on the second call


class _InstrumentedSteps(StepBackend, InstrumentedBackend):
    """For the decode step of our own loop, which is timed as that loop runs it."""


def build(spec: CandidateSpec, judge: Judge, frozen: bool, tuned: Mapping[str, Any]) -> Candidate:
    model, facts = judge.problem.model, judge.facts
    if isinstance(model, KernelModule):
        candidate = _kernel(spec, judge.problem, model)
    elif isinstance(spec, Stock):
        candidate = Candidate(stock_module(model, spec.mode, facts.random, frozen, bool(judge.samples.sizes)), model)
    elif isinstance(spec, Edited):
        # The weights are shared, and a frozen module must notice their redraws itself.
        module = optimized_module(
            model, spec.recipe, facts.signatures, strict=True, frozen=frozen,
            backend=_InstrumentedSteps if facts.clears_cache else InstrumentedBackend,
            interface=facts.interface, baseline=spec.baseline,
        )  # fmt: skip
        tune_sparingly(module.forward, tuned, judge.link)
        judge.samples.least_elements = spec.recipe.least_elements
        candidate = Candidate(module, module)
    else:
        candidate = _foreign(spec, judge)
    candidate.exact = isinstance(spec, Edited) and not spec.recipe.is_by_rules
    if facts.changes_containers:
        call = candidate.call
        candidate.call = lambda *args, **kwargs: call(*mapped(args), **mapped(kwargs))
    # Without room, a baseline would be timed eagerly from its ninth case on.
    with room_to_compile(), _without_races(spec, judge):
        if judge.samples.sizes:
            compile_range(candidate, judge)
        for case in range(len(facts.signatures)):
            _dry_run(candidate, judge, case)
    if isinstance(spec, Edited) and not spec.recipe.file:
        _check_applied(candidate.module.forward)
        _check_vendor_calls(candidate.module.forward, spec)
    return candidate


@contextlib.contextmanager
def _without_races(spec: CandidateSpec, judge: Judge) -> Iterator[None]:
    """Rejects a candidate that launches a racing kernel. One that replaces all the code may, if the reference does."""
    if isinstance(spec, Stock) or not importlib.util.find_spec("triton"):
        yield
        return
    with launched_kernels() as launched:
        yield
    model, is_whole = judge.problem.model, isinstance(spec, Foreign) or spec.recipe.file
    own = (each.compiled for each in launched.values() if is_whole or each.module.startswith(MODULE_PREFIX))
    racing = next(filter(racing_dots.races, own), None)
    if racing and is_whole:
        with launched_kernels() as given:
            for case in range(len(judge.facts.signatures)):
                _dry_run(Candidate(model, model), judge, case, 1)
        if any(racing_dots.races(each.compiled) for each in given.values()):
            return
    if racing:
        raise Rejected(f"The kernel {racing.name} has a race. {racing_dots.ADVICE}")


def _kernel(spec: CandidateSpec, problem: Problem, own: KernelModule) -> Candidate:
    if isinstance(spec, Stock):
        return Candidate(own.run, own)
    if isinstance(spec, Edited):
        return kernel_candidate(problem, spec.recipe.file or "")
    assert spec.source is not None  # `verify` asks for a second file
    return _imported_kernel(spec.source)


def kernel_candidate(problem: Problem, text: str) -> Candidate:
    """The problem's Triton or Helion file with another text, beside the same sibling files."""
    assert problem.source is not None
    return _imported_kernel(SourceFile(problem.source.path, problem.source.texts | {problem.source.name: text}))


def _imported_kernel(source: SourceFile) -> Candidate:
    with candidate_code(f"Importing {source.name}"):
        run = vars(import_source(source, f"kernelopt_candidate_{source.hash}"))["run"]
    return Candidate(run, KernelModule(run))


def compile_range(candidate: Candidate, judge: Judge) -> None:
    """Compile as `warmup` will. Each size that needs code of its own becomes a case."""
    samples, forward = judge.samples, candidate.module.forward
    if not isinstance(forward, Forward):
        for sizes in judge.facts.interface.compile_order:
            _dry_run(candidate, judge, samples.case_of(sizes), 1)
        return

    def call(sizes: Sizes) -> None:
        is_new, programs = sizes not in samples.sizes, len(forward.backend.programs)
        _dry_run(candidate, judge, case := samples.case_of(sizes), 1)
        if len(forward.backend.programs) > programs:
            samples.compiled_at.append(case)
        elif is_new:
            samples.sizes.pop()

    try:
        cover_range(forward, call)
    except EndlessCompiling as error:
        raise Rejected(str(error)) from None


def _dry_run(candidate: Candidate, judge: Judge, case: int, calls: int = WARM_CALLS) -> None:
    args, kwargs = judge.samples.inputs(Draw("as given"), case, 0)
    forward = candidate.module.forward
    with restored(candidate.module, judge.facts.changed_state), candidate_code("The first call"):
        try:
            for _ in range(calls):
                candidate.call(*mapped(args), **mapped(kwargs))
        except StaleEditError:
            if isinstance(forward, Forward) and forward.backend.failure:
                raise Rejected(f"Compiling or launching raised {explain(forward.backend.failure)}") from None
            raise


def _check_applied(forward: Forward) -> None:
    ran = forward.edits_that_ran()
    if names := ", ".join(f"'{edit.name}'" for edit in forward.recipe.edits if edit.id not in ran):
        why = forward.graph_failure or "what it changes is not in the compiled model"
        raise Rejected(f"The edit {names} never ran: {why}.")


def _check_vendor_calls(forward: Forward, spec: Edited) -> None:
    for edit in spec.recipe.edits:
        if refusal := vendor_objection(edit, spec.vendor):
            raise Rejected(refusal)
    for program in forward.backend.programs if spec.vendor != "replace" else ():
        assert isinstance(program, InstrumentedProgram)
        for region in program.regions:
            if frozen := [op.kind for op in capture.describe(region.original).ops if op.is_vendor]:
                raise Rejected(
                    f"The edit '{region.edit.name}' replaces {frozen[0]}, which --vendor {spec.vendor} forbids."
                )


def _foreign(spec: Foreign, judge: Judge) -> Candidate:
    problem, facts = judge.problem, judge.facts
    namespace = problem.namespace
    if spec.source:
        if problem.source:
            check_siblings(problem.source, spec.source)
        with candidate_code(f"Importing {spec.source.name}"), placement(problem.device):
            namespace = import_source(spec.source, "kernelopt_candidate")
    if not hasattr(namespace, "ModelNew") or problem.build is None:
        raise InputError("The candidate's file does not define `ModelNew`.")
    with candidate_code("ModelNew(*get_init_inputs())"):
        module = problem.build(vars(namespace)["ModelNew"])
    places = _places(stored_weights(problem.model), stored_weights(module))
    varied = {*facts.weights, *facts.tables}
    held = {name: value for name, value in state_of(problem.model).items() if name in varied}
    loose = _loose_places({name: value for name, value in held.items() if name not in places}, module, places)
    take_weights = _weight_loader(problem.model, module, places, loose)
    take_weights()
    own = (
        frozenset(state_of(module).keys() - {*places.values(), *loose.values()})
        - dict(module.named_parameters()).keys()
    )
    unplaced = tuple(name for name in held if name not in places and name not in loose)
    return Candidate(module, module, take_weights, own, unplaced)


def _places(ours: Weights, theirs: Weights) -> dict[str, str]:
    """Weights go by name, or else to the next unclaimed tensor of their shape, dimensions of size 1 aside."""
    names = {name: name for name in ours if name in theirs}
    spare = [name for name in theirs if name not in ours]
    for name in (name for name in ours if name not in theirs):
        weight = ours[name].squeeze()
        fitting = [other for other in spare if theirs[other].squeeze().shape == weight.shape]
        # Both were built from one seed, so equal values mark the same weight under another name.
        same = [other for other in fitting if torch.equal(theirs[other].squeeze(), weight.to(theirs[other].dtype))]
        if fitting:
            names[name] = (same or fitting)[0]
            spare.remove(names[name])
    return names


def _loose_places(ours: Weights, module: torch.nn.Module, places: dict[str, str]) -> dict[str, str]:
    """What no checkpoint carries goes by name, or else by equal values: a mere shape may be a workspace's."""
    claimed = {id(tensor) for name, tensor in stored_weights(module).items() if name in places.values()}
    spare = {name: value for name, value in state_of(module).items() if id(value) not in claimed}
    names = {name: name for name in ours if name in spare and _fits(ours[name], spare[name])}
    for name, weight in ours.items():
        for other, value in () if name in names else spare.items():
            is_free = other not in names.values() and _fits(weight, value) and value.layout == torch.strided
            if is_free and torch.equal(value.squeeze(), weight.squeeze().to(value.device, value.dtype)):
                names[name] = other
                break
    return names


def _fits(ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    sizes = ([size for size in elements_of(tensor).shape if size != 1] for tensor in (ours, theirs))
    return ours.layout == theirs.layout and operator.eq(*sizes)


def _weight_loader(
    reference: torch.nn.Module, module: torch.nn.Module, places: dict[str, str], loose: dict[str, str]
) -> Callable[[], None]:
    theirs = stored_weights(module)

    def shaped(weight: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        differs = weight.shape != like.shape and weight.squeeze().shape == like.squeeze().shape
        return weight.detach().reshape(like.shape) if differs else weight.detach()

    def take_weights() -> None:
        weights, held, own = stored_weights(reference), state_of(reference), state_of(module)
        with candidate_code("Loading the reference's weights into ModelNew"):
            for name, other in loose.items():  # first, so that a hook which folds weights on loading sees them
                if name in held and other in own:
                    target = elements_of(own[other])
                    target.copy_(elements_of(held[name]).reshape(target.shape))
            module.load_state_dict(
                {other: shaped(weights[name], theirs[other]) for name, other in places.items()}, strict=False
            )

    return take_weights
