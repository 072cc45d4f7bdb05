"""Makes a function that launches Triton kernels into one op, which the compiler calls and never looks into."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch._inductor import lowering

Layout = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]  # a result's shape, strides and type


def opaque_op(name: str, function: Callable[..., Any], arity: int, layouts: Sequence[Layout]) -> Any:
    """`name` is a hash of all that the op does, so a file that is loaded twice registers it once."""

    def allocate(like: torch.Tensor, layout: Layout) -> torch.Tensor:
        return like.new_empty_strided(layout[0], layout[1], dtype=layout[2])

    def run(*inputs: torch.Tensor) -> list[torch.Tensor]:
        with torch.cuda.device_of(inputs[0]):  # Triton launches on the current device
            results = function(*inputs)
        tensors = list(inputs)
        for result, layout in zip(results if isinstance(results, tuple | list) else [results], layouts, strict=True):
            # Later views rely on the strides, and the compiler may overwrite a result.
            fits = all(size == 1 or a == b for size, a, b in zip(layout[0], layout[1], result.stride(), strict=True))
            is_shared = any(result.untyped_storage() is other.untyped_storage() for other in tensors)
            tensors.append(result if fits and not is_shared else allocate(result, layout).copy_(result))
        return tensors[arity:]

    if not hasattr(torch.ops.model_new, name):
        full_name, arguments = f"model_new::{name}", ", ".join(f"Tensor input{index}" for index in range(arity))
        torch.library.define(full_name, f"({arguments}) -> Tensor[]", tags=[torch.Tag.needs_exact_strides])
        torch.library.impl(full_name, "CompositeExplicitAutograd", run)
        torch.library.register_fake(full_name, lambda *inputs: [allocate(inputs[0], each) for each in layouts])
        # Of an op that it does not know, Inductor prints all that comes before, which doubles with each layer.
        lowering.make_fallback(getattr(torch.ops.model_new, name).default, lowering.constrain_to_fake_tensors)
    return getattr(torch.ops.model_new, name).default
