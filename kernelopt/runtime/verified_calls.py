"""Telling whether a call is one that was verified, however it is spelt."""

import dataclasses
import functools
import inspect
from collections.abc import Callable, Iterator, Mapping
from typing import Any

import torch

from kernelopt.compiler import flags
from kernelopt.ir.interface import Example, Input, Interface, TensorInput
from kernelopt.ir.recipe import Mode
from kernelopt.runtime.examples import Call, is_like, is_scalar, is_strided, laid_out, pairs, plain_alias, strides_at
from kernelopt.runtime.signature import signature_of

OTHER_INPUTS = "these inputs differ in shape, type or layout from those that were verified"
_MANY = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclasses.dataclass(frozen=True)
class Terms:
    """What a recipe was verified under."""

    signatures: tuple[str, ...] | None = None  # of the inputs, by case; None while nothing is verified
    interface: Interface | None = None  # without one, a call must have one of the signatures
    flags: Mapping[str, str] | None = None  # None for whichever are set
    edits_by_inputs: Mapping[str, frozenset[str]] = dataclasses.field(default_factory=dict)  # by signature, the ids
    frozen: bool = False
    baseline: Mode = "default"  # for the sizes that are too small for the recipe


@dataclasses.dataclass(frozen=True)
class Fit:
    """How a call is like the verified ones."""

    signature: str  # of its case; in a range, of the first
    sizes: dict[str, int] = dataclasses.field(default_factory=dict)
    tensors: tuple[tuple[TensorInput, torch.Tensor], ...] = ()

    @functools.cached_property
    def restrided(self) -> dict[int, tuple[int, ...]]:
        """By id, the tensors that must be copied first, with their verified strides."""
        wanted = ((tensor, strides_at(node, tensor.shape)) for node, tensor in self.tensors)
        return {id(tensor): strides for tensor, strides in wanted if _spread(tensor, strides) != _spread(tensor)}

    @property
    def is_unusual(self) -> bool:
        """Whether Dynamo tells its tensors apart from all that `warmup` makes."""
        kinds = {tensor.is_inference() for _, tensor in self.tensors}
        return (True in kinds and (False in kinds or not torch.is_inference_mode_enabled())) or any(
            (self.sizes and tensor._is_view()) or tensor.stride() != strides_at(node, tensor.shape)
            for node, tensor in self.tensors
        )

    def plain_tensors(self) -> dict[int, torch.Tensor]:
        """By id, each tensor as an alias or a copy with the verified strides. None is an inference tensor."""
        plain = {}
        for node, tensor in self.tensors:
            strides = strides_at(node, tensor.shape)
            plain[id(tensor)] = plain_alias(
                laid_out(tensor, strides) if id(tensor) in self.restrided else tensor, strides
            )
        return plain


class VerifiedCalls:
    def __init__(self, forward: Callable[..., Any], terms: Terms) -> None:
        self._terms = terms
        try:
            self._parameters: inspect.Signature | None = inspect.signature(forward)
        except (TypeError, ValueError):
            self._parameters = None

    def fit(self, call: Call) -> Fit | str:
        """Or why the inputs are not like any that were verified."""
        terms, why = self._terms, OTHER_INPUTS
        if not (terms.interface and terms.interface.examples):
            signature = signature_of(*call, inside_mappings=False)
            return Fit(signature) if terms.signatures is None or signature in terms.signatures else why
        fits = []
        for place, example in enumerate(terms.interface.examples):
            found = self._fit(example, terms.signatures[place] if terms.signatures else "", call)
            if isinstance(found, Fit):
                fits.append(found)
            else:
                why = found
        return min(fits, key=lambda fit: len(fit.restrided), default=why)

    def other_mode(self, devices: set[str]) -> str | None:
        """Why torch's flags or autocast are not as they were verified, on these kinds of device."""
        terms = self._terms
        if terms.flags is not None and (differences := flags.differences(terms.flags, devices)):
            return f"torch's flags differ from those that it was verified under ({'; '.join(differences)})"
        verified, now = (terms.interface or Interface()).autocast, flags.autocast(max(devices, default="cpu"))
        if terms.signatures is None or now == verified:
            return None
        return f"it was verified {_in_words(verified)}, and is called {_in_words(now)}"

    def _fit(self, example: Example, signature: str, call: Call) -> Fit | str:
        interface = self._terms.interface
        assert interface
        if isinstance(arguments := self._arguments(example, call), str):
            return OTHER_INPUTS + arguments
        sizes: dict[str, int] = {}
        tensors = []
        for name, argument in arguments.items():
            for node, value in pairs(*argument):
                if isinstance(node, TensorInput) and _has_type(node, value, sizes):
                    tensors.append((node, value))
                elif isinstance(node, TensorInput) or not is_like(node, value):
                    return OTHER_INPUTS + _difference(name, node, value)
        for each in interface.dimensions:
            if not each.low <= sizes[each.name] <= each.high:
                return f"{each.name} is outside the verified range of {each.low} to {each.high}"
        fit = Fit(signature, sizes, tuple(tensors))
        copied = fit.restrided
        if copied and not (
            interface.only_reads and all(_may_copy(t, copied[id(t)]) for _, t in tensors if id(t) in copied)
        ):
            return OTHER_INPUTS
        return fit

    def _arguments(self, example: Example, call: Call) -> dict[Any, tuple[Input, Any]] | str:
        """By name or place, each of the example's arguments with the call's. Or else which differs, if known."""
        args, kwargs = call
        if len(args) == len(example.args) and kwargs.keys() == example.kwargs.keys():
            named: dict[Any, Any] = {name: (example.kwargs[name], value) for name, value in kwargs.items()}
            return dict(enumerate(zip(example.args, args, strict=True))) | named
        if not (parameters := self._parameters):
            return ""
        try:
            wanted, given = (dict(_named(parameters, *each)) for each in ((example.args, example.kwargs), call))
        except TypeError:
            return ""
        defaults = {name: own.default for name, own in parameters.parameters.items() if own.default is not own.empty}
        for name in given.keys() - wanted.keys():
            value, default = given[name], defaults.get(name, parameters)
            if not (is_scalar(value) and type(value) is type(default) and value == default):
                return f" (the example does not give {_called(name)})"
        given = defaults | given
        if missing := [name for name in wanted if name not in given]:
            return f" ({_called(missing[0])} is missing)"
        return {name: (node, given[name]) for name, node in wanted.items()}


def _named(parameters: inspect.Signature, args: Any, kwargs: Any) -> Iterator[tuple[Any, Any]]:
    for name, value in parameters.bind(*args, **kwargs).arguments.items():
        if parameters.parameters[name].kind in _MANY:
            items = value.items() if isinstance(value, dict) else enumerate(value)
            yield from (((name, key), item) for key, item in items)
        else:
            yield name, value


def _has_type(node: TensorInput, value: Any, sizes: dict[str, int]) -> bool:
    """Adds to `sizes` those that the tensor shows."""
    like = node.like
    if not is_strided(value) or (value.ndim, value.device.type) != (len(like.shape), like.device):
        return False
    for axis in node.axes:
        sizes.setdefault(axis.name, (value.shape[axis.dim] - axis.offset) // axis.scale)
    return value.dtype == getattr(torch, like.dtype) and tuple(value.shape) == node.shape_at(sizes)


def _called(name: Any) -> str:
    """An argument by its name, or by its place, which may be one in `*args`."""
    key = name[1] if isinstance(name, tuple) else name
    return f"argument {key}" if isinstance(key, int) else str(key)


def _difference(name: Any, node: Input, value: Any) -> str:
    """What is easier to overlook than a shape. It names no value of the call, since `stats` keeps every reason."""
    what = _called(name)
    if not (isinstance(node, TensorInput) and is_strided(value)):
        return f" ({what} is not as in the example)"
    own, wanted = f"{value.device.type} {value.dtype}", f"{node.like.device} torch.{node.like.dtype}"
    return "" if own == wanted else f" ({what} is {own}, not {wanted})"


def _spread(tensor: torch.Tensor, strides: tuple[int, ...] | None = None) -> list[int]:
    """The strides that matter: a dimension of size 1 can have any."""
    return [stride for size, stride in zip(tensor.shape, strides or tensor.stride(), strict=True) if size > 1]


def _may_copy(tensor: torch.Tensor, strides: tuple[int, ...]) -> bool:
    """Gaps and repeats change no result. Another order of the dimensions would change the results' layout."""
    own, wanted = _spread(tensor), _spread(tensor, strides)
    moving = [dim for dim, stride in enumerate(own) if stride]
    return 0 not in wanted and sorted(moving, key=own.__getitem__) == sorted(moving, key=wanted.__getitem__)


def _in_words(autocast: str | None) -> str:
    return f"under {autocast} autocast" if autocast else "without autocast"
