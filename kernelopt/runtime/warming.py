"""`kernelopt.warmup`: compiling ahead of time all that a delivered module's verified calls need."""

import contextlib
import copy
import itertools
from collections.abc import Callable, Iterator
from typing import Any

import torch

from kernelopt.compiler import flags
from kernelopt.compiler.edit_source import uses_triton
from kernelopt.errors import InputError, KernelOptError
from kernelopt.ir.interface import Interface, Sizes
from kernelopt.runtime.examples import Call, inputs_like, laid_out, mapped, resized
from kernelopt.runtime.loading import forward_of
from kernelopt.runtime.module import Forward
from kernelopt.runtime.results import tensors_inside
from kernelopt.runtime.stock_forward import UNCOUNTED
from kernelopt.runtime.verified_calls import VerifiedCalls

_MOST_COMPILING_SIZES = 24
_CALLS = 3  # the first compiles, the second records, and a model with state may take another path by the third
# Dynamo compiles for each apart: how the inputs are made, and how the model is called.
_MODES = (
    (torch.no_grad, torch.no_grad),
    (torch.no_grad, torch.inference_mode),
    (torch.inference_mode, torch.inference_mode),
)


class EndlessCompiling(KernelOptError):
    """Nearly every size of a range needs code of its own."""

    exit_status = 2


def warmup(module: torch.nn.Module, /, *args: Any, **kwargs: Any) -> None:
    """Compile what the verified calls need, under `no_grad` and `inference_mode`, so that none waits for it later.

    The model is called on made-up inputs, or on the given arguments cut and repeated to each size. Its state and the
    random generators are left as they were, but hooks on its layers see those calls.
    """
    forward = forward_of(module, "warmup")
    if warm_up := getattr(forward, "warm_up", None):  # a module for generation
        warm_up(module.generate)
        return
    model, interface = forward.model, forward.terms.interface or Interface()
    if model.training:
        raise InputError("warmup() needs the model in eval mode. Call .eval() first.")
    if not (interface.examples or args or kwargs):
        raise InputError("This artifact does not describe its inputs. Pass warmup() the arguments of one call too.")
    held = (tensor.device for tensor in itertools.chain(tensors_inside((args, kwargs)), model.parameters()))
    kinds = {tensor.like.device for example in interface.examples for tensor in example.tensors}
    device = next((each for each in held if each.type == "cuda"), torch.device("cuda" if "cuda" in kinds else "cpu"))
    makers = _makers(forward, interface, (args, kwargs), device)
    with flags.autocasting(device.type, interface.autocast):
        for make, (making, calling) in itertools.product(makers, _MODES):

            def call(sizes: Sizes, make: Any = make, making: Any = making, calling: Any = calling) -> None:
                with torch.inference_mode(False), making():
                    own_args, own_kwargs = make(sizes)
                with torch.inference_mode(False), calling():
                    forward(*own_args, **own_kwargs)

            with _untouched(model, device):
                if not (interface.dimensions and isinstance(forward, Forward)):
                    for _ in range(_CALLS):
                        call({})
                elif calling is torch.no_grad:
                    compiling = cover_range(forward, call)
                else:
                    for sizes in compiling:
                        call(sizes)


def cover_range(forward: Forward, call: Callable[[Sizes], None]) -> list[Sizes]:
    """Call at sizes until every size of the range has its code. Returns those at which something was compiled."""
    interface = forward.terms.interface
    assert interface
    seen: list[Sizes] = []
    compiling: list[Sizes] = []
    waiting: list[Sizes] = [*interface.compile_order, *_for_kernels(forward, interface)]
    while waiting:
        for sizes in waiting:
            if sizes not in seen:
                before = forward.statistics.compiled
                call(sizes)
                seen.append(sizes)
                compiling += [sizes] if forward.statistics.compiled > before else []
            if len(compiling) > _MOST_COMPILING_SIZES:
                raise EndlessCompiling(
                    f"Over {_MOST_COMPILING_SIZES} sizes each needed a compile of their own, since the code takes a "
                    "size that varies as a constant. Narrow the range, or give fixed cases with dynamic_shapes=False."
                )
        waiting = forward.size_guards.uncovered(seen, forward.is_too_small)
    return compiling


def _for_kernels(forward: Forward, interface: Interface) -> Iterator[Sizes]:
    """Every size if each gets a CUDA graph. Else those at which Triton or a kernel's tiles may take another form."""
    dimensions, recipe = interface.dimensions, forward.recipe
    if recipe.wants_cuda_graph and interface.suits_cuda_graphs:
        ranges = (range(each.low, each.high + 1) for each in dimensions)
        yield from (
            dict(zip((each.name for each in dimensions), point, strict=True)) for point in itertools.product(*ranges)
        )
    elif any(uses_triton(getattr(edit, "source", "")) for edit in recipe.edits):
        steps = sorted({2**power + more for power in range(32) for more in (0, 1)} | {24, 48})
        for step in steps:
            near = {each.name: min(max(step, each.low), each.high) for each in dimensions}
            yield near
            yield from ({**interface.timed[0], name: size} for name, size in near.items())


def _makers(forward: Any, interface: Interface, given: Call, device: torch.device) -> list[Callable[[Sizes], Call]]:
    """For each case, what makes its arguments at some sizes."""
    if not (given[0] or given[1]):
        return [lambda sizes, example=example: inputs_like(example, sizes, device) for example in interface.examples]  # type: ignore[misc]
    if not interface.dimensions:
        return [lambda sizes: mapped(given, lambda tensor: laid_out(tensor, tensor.stride()))]
    if isinstance(fit := VerifiedCalls(forward.__wrapped__, forward.terms).fit(given), str):
        raise InputError(f"warmup() needs a call that was verified, but {fit}.")
    nodes = {id(tensor): node for node, tensor in fit.tensors}
    return [lambda sizes: mapped(given, lambda tensor: resized(nodes[id(tensor)], tensor, sizes))]


@contextlib.contextmanager
def _untouched(model: torch.nn.Module, device: torch.device) -> Iterator[None]:
    """Puts back the attributes and buffers that calls change, and the random generators. The calls are not counted."""
    tables = [table for child in model.modules() for table in (vars(child), child._buffers)]
    held = [
        value for table in tables for name, value in table.items() if not name.startswith("_") or torch.is_tensor(value)
    ]
    tables += [value for value in held if isinstance(value, list | dict)]
    saved = [(table, copy.copy(table)) for table in tables]
    state = (tensor for tensor in tensors_inside(held) if tensor.layout == torch.strided and not tensor.requires_grad)
    contents = [(tensor, tensor.clone()) for tensor in state if not isinstance(tensor, torch.nn.Parameter)]
    token = UNCOUNTED.set(True)
    try:
        with torch.random.fork_rng([device] if device.type == "cuda" else []):
            yield
    finally:
        UNCOUNTED.reset(token)
        for table, before in saved:
            if isinstance(table, list):
                table[:] = before
            else:
                table.update(before)
                for name in table.keys() - before.keys():
                    del table[name]
        with torch.inference_mode():
            for tensor, content in contents:
                if not torch.equal(tensor, content):
                    tensor.copy_(content)
