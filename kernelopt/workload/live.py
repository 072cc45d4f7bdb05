"""Handing a model that lives in the caller's process to local workers."""

import copy
import inspect
import sys
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch

from kernelopt.compiler.flag_transfer import read_flags
from kernelopt.compiler.internals import pytree
from kernelopt.errors import InputError, StorageError, describe
from kernelopt.record import digest
from kernelopt.runtime.examples import mapped
from kernelopt.runtime.results import tensors_inside
from kernelopt.runtime.signature import leaves_of, signature_of
from kernelopt.workload import pickling
from kernelopt.workload.arguments import tensors_in
from kernelopt.workload.identity import structure_of, values_of
from kernelopt.workload.problem import Arguments, Domain, as_inputs
from kernelopt.workload.shape_range import interface_of
from kernelopt.workload.spec import LiveWorkload

_IN_EVERY_WORKER = {"torch", "numpy", "cloudpickle", "kernelopt", *sys.stdlib_module_names}


def _arguments(model: torch.nn.Module, case: Any) -> Arguments:
    """A mapping is keywords, unless the model takes it only whole, as a SentenceTransformer takes its features."""
    if isinstance(case, Mapping) and not _binds(model, (), case) and _binds(model, (case,), {}):
        return Arguments((case,), {})
    return Arguments(*as_inputs(case))


def _binds(model: torch.nn.Module, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
    try:
        inspect.signature(model.forward).bind(*args, **kwargs)
    except (TypeError, ValueError):
        return False
    return True


def pack(
    model: torch.nn.Module,
    cases: Sequence[Any],
    domains: Mapping[int | str, Domain],
    path: Path,
    dynamic_shapes: Any = None,
) -> LiveWorkload:
    """Write the model, its inputs and torch's flags to `path`, which must be private: it is a pickle, with weights."""
    if any(map(torch.nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise InputError("The model has lazy layers with no weights yet. Call it once first.")
    cases = mapped([_arguments(model, case) for case in cases], torch.Tensor.detach)
    for leaf in (leaf for case in cases for leaf in leaves_of(*case)[0]):
        if len(tensors_inside(leaf)) > len(tensors_in(leaf)):
            kind = type(leaf).__name__
            raise InputError(
                f"The tensors inside the {kind} input cannot be varied. Pass them in a tuple, list or dict."
            )
    flags = read_flags()
    declared = interface_of(model, cases, dynamic_shapes) if cases and dynamic_shapes is not None else None
    try:
        modules = pickling.save((model, cases, dict(domains), dynamic_shapes, flags), path)
    except OSError as error:
        raise StorageError(f"Cannot write the model to the temporary folder: {error.strerror}. Set TMPDIR.") from None
    except Exception as error:
        raise InputError(
            f"The model cannot be sent to a worker: {describe(error, 300)}. Remove that attribute, or use a model file."
        ) from None
    signatures = [signature_of(*case) for case in cases]
    tf32 = [flags[f"cuda.{op}.fp32_precision"] == "tf32" for op in ("matmul", "conv")]
    identity = digest(structure_of(model), signatures, sorted(map(repr, domains.items())), tf32)
    if declared:
        identity = digest(identity, declared.dimensions, [tensor.axes for tensor in declared.examples[0].tensors])
    paths = tuple(str(Path(entry).absolute()) for entry in sys.path)
    in_words = {name: str(value) for name, value in flags.items()}
    libraries = tuple(name for name in modules if name.partition(".")[0] not in _IN_EVERY_WORKER)
    name, directory = type(model).__name__, str(Path.cwd())
    return LiveWorkload(name, identity, str(path), paths, directory, values_of(model), "torch", in_words, libraries)


def copied_to(model: torch.nn.Module, device: str | None) -> torch.nn.Module:
    """A copy on another device. `deepcopy` alone refuses the computed weights that `weight_norm` and pruning keep."""
    held = (value for child in model.modules() for value in pytree.tree_leaves(vars(child)) if torch.is_tensor(value))
    return copy.deepcopy(model, {id(value): value.detach().clone() for value in held if not value.is_leaf}).to(device)
