"""Noting which compiled Triton kernels a stretch of code launches."""

import contextlib
from collections.abc import Iterator
from typing import Any, NamedTuple


class Launched(NamedTuple):
    module: str  # the name of the one that defines the kernel
    compiled: Any
    keywords: dict[str, int]  # the whole numbers among them, as which an autotuner passes its choice


@contextlib.contextmanager
def launched_kernels() -> Iterator[dict[int, Launched]]:
    """Gives a dict that gains each kernel's first launch, by the kernel's id. Triton's interpreter compiles none."""
    from triton.runtime.jit import JITFunction  # a CPU build of torch may come without Triton

    launched, run = dict[int, Launched](), JITFunction.run

    def noting(function: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = run(function, *args, **kwargs)
        if compiled is not None and id(compiled) not in launched and not kwargs.get("warmup"):
            numbers = {name: value for name, value in kwargs.items() if type(value) is int}
            launched[id(compiled)] = Launched(function.fn.__module__, compiled, numbers)
        return compiled

    JITFunction.run = noting
    try:
        yield launched
    finally:
        JITFunction.run = run
