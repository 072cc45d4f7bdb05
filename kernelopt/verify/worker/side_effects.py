"""Checking a candidate's side effects: mutation, aliasing, strides, and whatever else is not its values."""

import contextlib
import math
import time
from collections.abc import Callable, Collection, Iterator
from typing import Any

import torch

from kernelopt.compiler import flags
from kernelopt.compiler.internals import synchronize
from kernelopt.compiler.precision import generator_states
from kernelopt.verify.worker.reference import Parts
from kernelopt.verify.worker.tensors import Rejected, address, checksum, poisoned
from kernelopt.workers.protocol import Facts
from kernelopt.workload.arguments import tensors_in
from kernelopt.workload.problem import Inputs, explain, host_random_state
from kernelopt.workload.state import state_of
from kernelopt.workload.weights import stored_weights

_HELD_BYTES = 2**26  # a larger result is held for one more call only
_NAMESPACES = (
    time,
    torch,
    torch.Tensor,
    torch.nn.functional,
    torch.linalg,
    torch.special,
    torch.fft,
    torch.cuda,
    torch.cuda.Event,
    torch.nn.Linear,
)


class Described:
    """A tensor's metadata, without its values."""

    def __init__(self, tensor: torch.Tensor) -> None:
        self.shape, self.dtype, self.device, self.layout = (tensor.shape, tensor.dtype, tensor.device, tensor.layout)
        self.nbytes = tensor.numel() * tensor.element_size()
        self.strides = _strides(tensor)


def _strides(tensor: torch.Tensor) -> list[int]:
    return list(tensor.stride()) if tensor.layout == torch.strided and not tensor.is_nested else []


def shapes(parts: Parts) -> dict[str, Any]:
    return {path: getattr(part, "shape", None) for path, part in parts.items()}


def _kind(part: Any) -> str:
    if isinstance(part, torch.Tensor | Described):
        layout = "" if part.layout == torch.strided else f" {part.layout}"
        return f"a {part.dtype}{layout} tensor of shape {list(part.shape)} on {part.device.type}"
    return part if isinstance(part, str) and part.startswith("<") else f"a {type(part).__name__}"


def _held(module: torch.nn.Module, facts: Facts) -> dict[str, torch.Tensor]:
    """The module's stored tensors, and those others that the reference holds too."""
    stored = stored_weights(module)
    if not (unsaved := {*facts.weights, *facts.tables} - stored.keys()):
        return stored
    return stored | {name: value for name, value in state_of(module).items() if name in unsaved}


def aliases(parts: Parts, module: torch.nn.Module, inputs: Inputs, facts: Facts) -> dict[str, str]:
    """The outputs that share memory with an input, a weight or another output, and with which."""
    owners = {address(value): f"the weight {name}" for name, value in _held(module, facts).items()}
    owners |= {address(tensor): f"input {index}" for index, tensor in enumerate(tensors_in(inputs))}
    tensors = {path: address(part) for path, part in parts.items() if torch.is_tensor(part)}
    return _repeats(parts) | {
        path: owners[start] for path, start in tensors.items() if start is not None and start in owners
    }


def _repeats(parts: Parts) -> dict[str, str]:
    """The outputs that begin where an earlier one does. Separate slices of one buffer are harmless."""
    first: dict[int, str] = {}
    starts = {path: part.data_ptr() for path, part in parts.items() if torch.is_tensor(part) and address(part)}
    return {path: first[start] for path, start in starts.items() if first.setdefault(start, path) != path}


@contextlib.contextmanager
def candidate_code(doing: str) -> Iterator[None]:
    """Whatever goes wrong inside is the candidate's fault, and so is any change to global settings."""
    before = flags.current()
    try:
        yield
        synchronize()
    except (Rejected, torch.OutOfMemoryError):
        raise
    except (Exception, SystemExit, KeyboardInterrupt) as error:
        raise Rejected(f"{doing} raised {explain(error)}") from None
    for name, value in flags.current().items():
        if value != before[name]:
            raise Rejected(f"{doing} changed a global setting: {name}, from {before[name]} to {value}. Leave it alone.")


def library_functions() -> dict[str, Any]:
    """The functions that the reference and the timers rely on."""
    tables = {owner.__name__: dict(vars(owner)) for owner in _NAMESPACES}
    tables["Tensor"] = dict(vars(torch.Tensor.__mro__[1])) | tables["Tensor"]  # most methods are inherited
    return {
        f"{owner}.{name}": value
        for owner, table in tables.items()
        for name, value in table.items()
        if callable(value) and (not name.startswith("_") or name.startswith("__"))
    } | {f"nn.{name}.forward": layer.forward for name, layer in vars(torch.nn).items() if hasattr(layer, "forward")}


def check_unpatched(before: dict[str, Any]) -> None:
    now = library_functions() if before else {}
    if patched := [name for name, value in before.items() if now.get(name) is not value]:
        raise Rejected(f"It replaces {', '.join(patched[:3])}, on which the reference and the timers rely.")


class Watch:
    """Watches a run of calls to one candidate. While `timing`, memory is neither poisoned nor held.

    Only a `drop_in` must keep the reference's strides: no caller sees a region's, and a stock mode is as it is.
    """

    def __init__(self, device: torch.device, facts: Facts, timing: bool = False, drop_in: bool = True) -> None:
        self.device, self.facts, self.timing, self.drop_in = device, facts, timing, drop_in
        self._earlier: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}
        self._first: dict[str, tuple[torch.Tensor, torch.Tensor]] = {}  # shows buffers that are reused in rotation

    def call(
        self,
        run: Callable[[], Parts],
        module: torch.nn.Module,
        inputs: Inputs,
        like: Parts,
        allowed: dict[str, str],
        own: Collection[str] = (),
    ) -> Parts:
        """`like` is the reference's result, `allowed` its aliases, and `own` the candidate's own buffers."""
        fixed = {
            f"input {index}": tensor
            for index, tensor in enumerate(tensors_in(inputs))
            if index not in self.facts.changed_inputs
        }
        fixed |= {
            f"the weight {name}": value
            for name, value in _held(module, self.facts).items()
            if name not in self.facts.changed_state and name not in own
        }
        before = _fingerprints(fixed)
        sizes = [part.nbytes for part in like.values() if isinstance(part, Described)]
        generators = self._generators()
        with candidate_code("The call"):
            with contextlib.nullcontext() if self.timing else poisoned(self.device, sizes):
                parts = run()
            _check_structure(parts, like)
            # Taken before the device is synchronised, as the caller's next op would read them.
            results = {path: (part, checksum(part)) for path, part in parts.items() if torch.is_tensor(part)}
        for path, (part, early) in results.items():
            if checksum(part) != early:
                raise Rejected(
                    f"{path} was still being written when the call returned. Wait for other streams and threads."
                )
        for name, after in _fingerprints(fixed).items():
            if after != before[name]:
                raise Rejected(f"The call changed {name}, which the reference leaves as it is.")
        if self._generators() != generators:
            raise Rejected("The call seeded or drew from a global random generator, which the reference leaves alone.")
        shared = aliases(parts, module, inputs, self.facts)
        borrowed = {path for path, owner in allowed.items() if not owner.startswith("output")}
        for path, owner in shared.items():
            if path.startswith("output") and path not in (allowed if owner.startswith("output") else borrowed):
                raise Rejected(f"{path} shares memory with {owner}, where the reference returns a new tensor.")
        if self.drop_in:
            _check_strides(parts, like)
        for which, held in (("the call before", self._earlier), ("an earlier call", self._first)):
            for path, (part, old) in held.items():
                if checksum(part) != old:
                    raise Rejected(f"The call overwrote the {path} of {which}. Return a new tensor each time.")
        if not self.timing:
            self._earlier = {path: result for path, result in results.items() if path not in shared}
            if not self._first and sum(sizes) <= _HELD_BYTES:
                self._first = self._earlier
        return parts

    def _generators(self) -> object:
        """A random model's generators are seeded for each call, and its results show how it used them."""
        return None if self.facts.random or not self.drop_in else (generator_states(self.device), host_random_state())


def _fingerprints(tensors: dict[str, torch.Tensor]) -> dict[str, object]:
    """A device's checksums are read at once, since each wait gives the GPU to another worker."""
    sums: dict[str, int] = {}
    for device in {tensor.device for tensor in tensors.values()}:
        own = {name: checksum(tensor) for name, tensor in tensors.items() if tensor.device == device}
        sums |= zip(own, torch.stack([*own.values()]).tolist(), strict=True)
    return {name: (tensor.shape, _strides(tensor), sums[name]) for name, tensor in tensors.items()}


def _check_strides(parts: Parts, like: Parts) -> None:
    """Where the reference returns a slice or an expansion, a packed copy allows every view that it does."""
    for path, wanted in like.items():
        wanted = Described(wanted) if torch.is_tensor(wanted) else wanted
        if not (path.startswith("output") and isinstance(wanted, Described) and wanted.strides and wanted.nbytes):
            continue
        dims = [dim for dim, size in enumerate(wanted.shape) if size > 1]
        theirs, ours = ({dim: strides[dim] for dim in dims} for strides in (wanted.strides, parts[path].stride()))
        order = dims[::-1] if 0 in theirs.values() else sorted(dims, key=theirs.__getitem__)
        if ours not in (theirs, _packed(wanted.shape, order)):
            raise Rejected(
                f"{path} has strides {_strides(parts[path])}, where the reference gives {wanted.strides}. "
                "A caller's .view() depends on them: return the reference's layout."
            )


def _packed(shape: torch.Size, innermost_first: list[int]) -> dict[int, int]:
    sizes = [shape[dim] for dim in innermost_first]
    return {dim: math.prod(sizes[:place]) for place, dim in enumerate(innermost_first)}


def _check_structure(parts: Parts, like: Parts) -> None:
    for path, wanted in like.items():
        if path not in parts:
            raise Rejected(f"{path} is missing from the result.")
        part = parts[path]
        if isinstance(part, torch.Tensor) and type(part) not in (torch.Tensor, torch.nn.Parameter):
            raise Rejected(f"{path} is a {type(part).__name__}, a tensor subclass. Return a plain, computed tensor.")
        if _kind(part) != _kind(wanted):
            raise Rejected(f"{path} is {_kind(part)}, where the reference gives {_kind(wanted)}.")
    for path in parts.keys() - like.keys():
        raise Rejected(f"{path} is not in the reference's result.")
