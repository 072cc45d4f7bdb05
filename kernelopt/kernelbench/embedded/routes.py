"""Guards: an edited graph serves only the call and the model that it was traced from."""

import functools
import hashlib
import itertools
import operator
import re
import types
import warnings
import weakref
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks

_SCALARS = (bool, int, float, complex, str, type(None))
_PLAIN_TENSORS = (torch.Tensor, torch.nn.Parameter)
_READ_BY_CALLS = ("training", "_parameters", "_buffers", "_modules", "_forward_hooks", "_forward_pre_hooks")
_BOOKKEEPING = frozenset(vars(torch.nn.Module())).difference(_READ_BY_CALLS)
_kind_of = operator.attrgetter("dtype", "shape", "device", "layout")


class Route(NamedTuple):
    """One graph, and what it is valid for."""

    call: tuple[Any, ...]  # as `describe_call` gives it
    states: tuple[str, ...]  # digests of `ModelState`
    weights: tuple[str, ...]  # the model's tensors that `run` takes after those of the call
    run: Callable[..., torch.Tensor]
    edits: tuple[str, ...]


def describe_tensor(tensor: torch.Tensor) -> tuple[Any, ...]:
    if type(tensor) not in _PLAIN_TENSORS or tensor.layout != torch.strided or tensor.is_nested:
        return (type(tensor).__name__, str(tensor.layout))
    return tensor.device.type, tensor.dtype, tuple(tensor.shape), tensor.stride()


def describe_call(args: Sequence[Any]) -> tuple[Any, ...]:
    """The arguments, which of them are one tensor, and the flags that decide how accurate an edit must be."""
    tensors = [id(each) for each in args if isinstance(each, torch.Tensor)]
    return (
        *[describe_tensor(x) if isinstance(x, torch.Tensor) else type(x) in _SCALARS and repr(x) for x in args],
        tuple(map(tensors.index, tensors)),
        torch.backends.cuda.matmul.fp32_precision == "tf32",
        torch.backends.cudnn.conv.fp32_precision == "tf32" and torch.backends.cudnn.enabled,
        torch.are_deterministic_algorithms_enabled(),
    )


class ModelState:
    """A model's modes, settings, hooks and kinds of tensor: all that tracing it reads, except the tensors' values."""

    def __init__(self, model: torch.nn.Module) -> None:
        self.tensors: dict[str, torch.Tensor] = {}  # by path, as in `named_parameters`
        self._seen = {id(model): ""}
        self._tables: list[Any] = []  # live views of everything that can change in place
        self.digest = hashlib.sha256(self._module(model, "").encode()).hexdigest()[:16]
        self._contents = list(itertools.chain.from_iterable(self._tables))
        self._kinds = self._tensor_kinds()

    def is_current(self) -> bool:
        """Quick enough for every call."""
        contents = list(itertools.chain.from_iterable(self._tables))
        is_same = len(contents) == len(self._contents) and all(map(operator.is_, contents, self._contents))
        return is_same and self._tensor_kinds() == self._kinds

    def _tensor_kinds(self) -> list[Any]:
        return [(_kind_of(x), x.layout == torch.strided and x.stride()) for x in self.tensors.values()]

    def _module(self, module: torch.nn.Module, path: str) -> str:
        self._tables.append(vars(module).values())
        is_torchs = type(module).__module__.startswith("torch.")  # their private fields differ between releases
        return ", ".join(
            f"{name}={self._describe(value, path if name in _READ_BY_CALLS else f'{path}.{name}')}"
            for name, value in sorted(vars(module).items())
            if name in _READ_BY_CALLS or not (name in _BOOKKEEPING or (is_torchs and name.startswith("_")))
        )

    def _describe(self, value: Any, path: str) -> str:
        if isinstance(value, _SCALARS):
            return repr(value)
        if isinstance(value, tuple):
            return str([self._describe(item, f"{path}.{place}") for place, item in enumerate(value)])
        if id(value) in self._seen:
            return f"the same as {self._seen[id(value)]}"
        self._seen[id(value)] = path
        if isinstance(value, torch.Tensor):
            self.tensors[path[1:]] = value
            return str(describe_tensor(value))
        if isinstance(value, torch.nn.Module):
            return f"{type(value).__name__}({self._module(value, path)})"
        if isinstance(value, dict):
            self._tables += [value.keys(), value.values()]
            return ", ".join(f"{key}: {self._describe(item, f'{path}.{key}')}" for key, item in value.items())
        if isinstance(value, list | set):
            self._tables.append(value)
            return self._describe(tuple(value if isinstance(value, list) else sorted(value, key=repr)), path)
        if isinstance(value, functools.partial):
            return self._describe((value.func, value.args, value.keywords), path)
        if isinstance(value, types.MethodType):
            return self._describe((value.__func__, value.__self__), path)
        if isinstance(value, types.FunctionType) and not str(value.__module__).startswith("torch."):
            code, cells = value.__code__, tuple(cell.cell_contents for cell in value.__closure__ or ())
            constants = [each for each in code.co_consts if isinstance(each, int | float)]
            return f"{code.co_code.hex()} {code.co_names} {constants} {self._describe(cells, path)}"
        if hasattr(value, "__name__"):
            return str(value.__name__)
        if hasattr(value, "__dict__"):
            return f"{type(value).__name__}({self._describe(vars(value), path)})"
        return re.sub(" at 0x[0-9a-f]+", "", repr(value))


def is_plain_inference(tensors: Sequence[torch.Tensor]) -> bool:
    """No gradient, transform, trace, autocast or global hook is to see the ops of this call."""
    return not (
        (torch.is_grad_enabled() and any(tensor.requires_grad for tensor in tensors))
        or torch.autograd.forward_ad._current_level >= 0
        or torch._C._are_functorch_transforms_active()
        or torch._C._len_torch_dispatch_stack()
        or torch._C._is_tracing()
        or torch._C._is_any_autocast_enabled()
        or _global_forward_hooks
        or _global_forward_pre_hooks
    )


class Router:
    """Finds the route for a call. The names of its edits are added to `ran`."""

    def __init__(self, ran: set[str], *routes: Route) -> None:
        self._ran, self._routes = ran, routes
        self._states: weakref.WeakKeyDictionary[torch.nn.Module, ModelState] = weakref.WeakKeyDictionary()

    def find(self, model: torch.nn.Module, args: Sequence[Any], kwargs: dict[str, Any]) -> Callable[[], Any] | None:
        """What to call in place of the model's own forward, if anything."""
        if torch.compiler.is_compiling():
            return None
        state = self._states.get(model)
        if state is None or not state.is_current():
            state = self._states[model] = ModelState(model)
        call, inputs = describe_call(args), [each for each in args if isinstance(each, torch.Tensor)]
        reason = "its mode, settings, hooks or kinds of weights are not those that have an edited graph"
        for route in (route for route in self._routes if state.digest in route.states):
            tensors = [*inputs, *map(state.tensors.__getitem__, route.weights)]
            if kwargs or call != route.call:
                reason = "its arguments or torch's precision flags are not those that were verified"
            elif not is_plain_inference(tensors):
                reason = "gradients, autocast, a global hook or a transform is on"
            else:
                self._ran.update(route.edits)
                return functools.partial(route.run, *tensors)
        warnings.warn(f"ModelNew is running the reference model: {reason}.", stacklevel=2)
        return None
