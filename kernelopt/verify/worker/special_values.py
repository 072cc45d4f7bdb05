"""Finding the integers that a model treats specially, such as a padding token or `ignore_index`."""

from collections.abc import Iterator, Mapping
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

from kernelopt.compiler.internals import pytree
from kernelopt.verify.worker.tensors import address
from kernelopt.workload.draws import is_exact

_MOST = 8  # values for one input: each may cost a run of the reference
# What to add to an argument to get the values on both sides of the line that it draws, by op and argument.
_STEPS: dict[tuple[str, str], tuple[int, ...]] = {
    **{(op, "other"): (0,) for op in ("eq", "ne")},
    **{(op, "other"): (-1, 0) for op in ("lt", "ge")},
    **{(op, "other"): (0, 1) for op in ("le", "gt")},
    **{(op, "min"): (-1,) for op in ("clamp", "clamp_min")},
    **{(op, "max"): (1,) for op in ("clamp", "clamp_max")},
    **{("isin", name): (0,) for name in ("test_element", "test_elements")},
}


class SpecialValues(TorchDispatchMode):
    """A dispatch mode that notes what the named inputs are compared with, through integer ops. It changes nothing."""

    supports_higher_order_operators = True

    def __init__(self, inputs: Mapping[str, torch.Tensor]) -> None:
        super().__init__()
        self.found: dict[str, list[int]] = {name: [] for name in inputs}
        self._sources: dict[int | None, set[str]] = {}  # by address, the inputs that a tensor was computed from
        for name, tensor in inputs.items():
            self._sources.setdefault(address(tensor), set()).add(name)

    def __torch_dispatch__(self, op: Any, types: Any, args: tuple[Any, ...] = (), kwargs: Any = None) -> Any:
        result = op(*args, **(kwargs or {}))
        if not self.found or not hasattr(op, "tags"):
            return result
        sources = {name for tensor in _integers((args, kwargs)) for name in self._sources_of(tensor)}
        for value in self._values(op, args, kwargs or {}) if sources else ():
            for values in (self.found[name] for name in sources):
                if value not in values and len(values) < _MOST:
                    values.append(value)
        self._sources |= {address(tensor): sources for tensor in _integers(result)}
        return result

    def _sources_of(self, tensor: torch.Tensor) -> set[str]:
        return self._sources.get(address(tensor), set())

    def _values(self, op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Iterator[int]:
        for place, argument in enumerate(op._schema.arguments):
            value = args[place] if place < len(args) else kwargs.get(argument.name, argument.default_value)
            steps = _STEPS.get((op.overloadpacket.__name__.rstrip("_"), argument.name), ())
            if argument.name == "ignore_index" or (argument.name == "padding_idx" and value != -1):  # -1 is for none
                steps = (0,)
            if steps and _integers(value) and value.numel() <= _MOST and not self._sources_of(value):
                yield from (number + step for number in value.flatten().tolist() for step in steps)
            elif type(value) is int:
                yield from (value + step for step in steps)


def _integers(tree: Any) -> list[torch.Tensor]:
    tensors = filter(torch.is_tensor, pytree.tree_leaves(tree))
    return [tensor for tensor in tensors if is_exact(tensor) and tensor.dtype != torch.bool]
