"""Handing a model that lives in the caller's process to local workers."""

import itertools
import sys
import types
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import cloudpickle
import torch

from kernelopt.dispatch import flags
from kernelopt.dispatch.internals import pytree
from kernelopt.dispatch.results import tensors_inside
from kernelopt.dispatch.runtime import signature_of
from kernelopt.errors import InputError, describe
from kernelopt.record import digest
from kernelopt.workload.identity import structure_of, values_of
from kernelopt.workload.problem import Arguments, Domain, as_inputs
from kernelopt.workload.spec import LiveWorkload

_NAMESPACES = itertools.count()


class _Pickler(cloudpickle.Pickler):
    """Gives the code of a script or notebook a module of its own in the worker.

    Dynamo looks up a function's globals by its module's name, and a worker's `__main__` has none of them.
    """

    def reducer_override(self, value: Any) -> Any:
        if isinstance(value, types.FunctionType):
            name = value.__globals__.get("__name__", "__main__")
            if name == "__main__" or name not in sys.modules:
                self.globals_ref.setdefault(id(value.__globals__), _Globals())
        return super().reducer_override(value)


class _Globals(dict[str, Any]):
    def __reduce__(self) -> tuple[Any, ...]:
        return _new_globals, ()


def _new_globals() -> dict[str, Any]:
    name = f"kernelopt_model_live_{next(_NAMESPACES)}"
    sys.modules[name] = types.ModuleType(name)
    return vars(sys.modules[name])


def pack(
    model: torch.nn.Module, cases: Sequence[Any], domains: Mapping[int | str, Domain], folder: Path
) -> LiveWorkload:
    """`folder` must be private, and outside any run directory: what is written there is a pickle."""
    if any(map(torch.nn.parameter.is_lazy, (*model.parameters(), *model.buffers()))):
        raise InputError("The model has lazy layers with no weights yet. Call it once first.")
    path = folder / "model.pt"
    cases = pytree.tree_map_only(torch.Tensor, torch.Tensor.detach, [Arguments(*as_inputs(case)) for case in cases])
    for leaf in pytree.tree_leaves(cases):
        if not torch.is_tensor(leaf) and tensors_inside(leaf):
            kind = type(leaf).__name__
            raise InputError(
                f"The tensors inside the {kind} input cannot be varied. Pass them in a tuple, list or dict."
            )
    tf32 = (flags.allows_tf32("matmul"), flags.allows_tf32("conv"))
    try:
        torch.save(
            (model, cases, dict(domains), tf32),
            path,
            pickle_module=types.SimpleNamespace(__name__="cloudpickle", Pickler=_Pickler),
        )
    except Exception as error:
        raise InputError(
            f"The model cannot be sent to a worker: {describe(error, 300)}. Remove that attribute, or use a model file."
        ) from None
    signatures = [signature_of(*as_inputs(case)) for case in cases]
    identity = digest(structure_of(model), signatures, sorted(map(repr, domains.items())), tf32)
    paths = tuple(str(Path(entry).absolute()) for entry in sys.path)
    return LiveWorkload(type(model).__name__, identity, str(path), paths, str(Path.cwd()), weights=values_of(model))
