"""Gate 1 in the worker: building what is to be judged, and seeing it through a first call."""

from collections.abc import Callable

import torch

from kernelopt.dispatch import capture
from kernelopt.dispatch.recompiles import room_to_compile
from kernelopt.dispatch.runtime import Forward, optimized_module, stock_module
from kernelopt.errors import InputError, StaleEditError
from kernelopt.recipe import Precision
from kernelopt.verify.protocol import Contender, Draw, Edited, Foreign, Stock
from kernelopt.verify.static import vendor_objection
from kernelopt.verify.worker.conduct import candidate_code
from kernelopt.verify.worker.judge import Entrant, Judge
from kernelopt.verify.worker.reference import restored
from kernelopt.verify.worker.tensors import Rejected
from kernelopt.workload.problem import KernelModule, Problem, explain, import_source, placement
from kernelopt.workload.source import check_siblings
from kernelopt.workload.spec import SourceFile
from kernelopt.workload.weights import Weights, state_of, stored_weights

WARM_CALLS = 3  # stock CUDA graph modes record on the second call


def build(contender: Contender, judge: Judge, precision: Precision, frozen: bool) -> Entrant:
    model, facts = judge.problem.model, judge.facts
    if isinstance(model, KernelModule):
        entrant = _kernel(contender, judge.problem, model)
    elif isinstance(contender, Stock):
        entrant = Entrant(stock_module(model, contender.mode, facts.random, frozen), model)
    elif isinstance(contender, Edited):
        module = optimized_module(model, contender.recipe, precision, facts.signatures, True, frozen)
        # The weights are shared, and redrawn where they lie. Loading them tells a frozen module so.
        entrant = Entrant(module, module, lambda: module.load_state_dict(model.state_dict()) if frozen else None)
    else:
        entrant = _foreign(contender, judge)
    with room_to_compile():  # or a baseline would be timed eagerly from its ninth case on
        for case in range(len(facts.signatures)):
            _dry_run(entrant, judge, case)
    if isinstance(contender, Edited) and not contender.recipe.file:
        _check_vendor_calls(entrant.module.forward, contender)
    return entrant


def _kernel(contender: Contender, problem: Problem, own: KernelModule) -> Entrant:
    if isinstance(contender, Stock):
        return Entrant(own.run, own)
    if isinstance(contender, Edited):
        return kernel_entrant(problem, contender.recipe.file or "")
    assert contender.source is not None  # `verify` asks for a second file
    return _imported_kernel(contender.source)


def kernel_entrant(problem: Problem, text: str) -> Entrant:
    """The problem's Triton or Helion file with another text, beside the same sibling files."""
    assert problem.source is not None
    return _imported_kernel(SourceFile(problem.source.path, problem.source.texts | {problem.source.name: text}))


def _imported_kernel(source: SourceFile) -> Entrant:
    with candidate_code(f"Importing {source.name}"):
        run = vars(import_source(source, f"kernelopt_candidate_{source.hash}"))["run"]
    return Entrant(run, KernelModule(run))


def _dry_run(entrant: Entrant, judge: Judge, case: int) -> None:
    args, kwargs = judge.samples.inputs(Draw("as given"), case, 0)
    forward = entrant.module.forward
    with restored(entrant.module, judge.facts.changed_state), candidate_code("The first call"):
        try:
            for _ in range(WARM_CALLS):
                entrant.call(*args, **kwargs)
        except StaleEditError:
            if isinstance(forward, Forward):
                raise Rejected(_why_not_applied(forward)) from None
            raise


def _why_not_applied(forward: Forward) -> str:
    if forward.backend.failure:
        return f"Compiling raised {explain(forward.backend.failure)}"
    ran = forward.edits_that_ran()
    names = ", ".join(f"'{edit.name}'" for edit in forward.recipe.edits if edit.id not in ran)
    return f"The edit {names} never ran: {forward.graph_failure or 'what it changes is not in the compiled model'}."


def _check_vendor_calls(forward: Forward, contender: Edited) -> None:
    for edit in contender.recipe.edits:
        if refusal := vendor_objection(edit, (), contender.vendor):
            raise Rejected(refusal)
    for program in forward.backend.programs if contender.vendor != "replace" else ():
        for region in program.regions:
            if frozen := [op.kind for op in capture.describe(region.original).ops if op.is_vendor]:
                raise Rejected(
                    f"The edit '{region.edit.name}' replaces {frozen[0]}, which --vendor {contender.vendor} forbids."
                )


def _foreign(contender: Foreign, judge: Judge) -> Entrant:
    problem = judge.problem
    namespace = problem.namespace
    if contender.source:
        if problem.source:
            check_siblings(problem.source, contender.source)
        with candidate_code(f"Importing {contender.source.name}"), placement(problem.device):
            namespace = import_source(contender.source, "kernelopt_candidate")
    if not hasattr(namespace, "ModelNew") or problem.build is None:
        raise InputError("The candidate's file does not define `ModelNew`.")
    with candidate_code("ModelNew(*get_init_inputs())"):
        module = problem.build(vars(namespace)["ModelNew"])
    places = _places(stored_weights(problem.model), stored_weights(module))
    take_weights = _weight_loader(problem.model, module, places)
    take_weights()
    own = frozenset(stored_weights(module).keys() - places.values()) - dict(module.named_parameters()).keys()
    unplaced = tuple(name for name, _ in problem.model.named_parameters() if name not in places)
    return Entrant(module, module, take_weights, own, unplaced)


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


def _weight_loader(reference: torch.nn.Module, module: torch.nn.Module, places: dict[str, str]) -> Callable[[], None]:
    own, loose, theirs = state_of(module), state_of(reference), stored_weights(module)

    def shaped(weight: torch.Tensor, like: torch.Tensor) -> torch.Tensor:
        return (
            weight.detach().reshape(like.shape) if weight.squeeze().shape == like.squeeze().shape else weight.detach()
        )

    def take_weights() -> None:
        weights = stored_weights(reference)
        with candidate_code("Loading the reference's weights into ModelNew"):
            module.load_state_dict(
                {other: shaped(weights[name], theirs[other]) for name, other in places.items()}, strict=False
            )
            for name in loose.keys() - weights.keys():
                if name in own and own[name].shape == loose[name].shape:
                    own[name].data.copy_(loose[name])

    return take_weights
