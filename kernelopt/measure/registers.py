"""Reading the registers, spills and shared memory of the Triton kernels that an edit launches."""

import contextlib
from collections.abc import Callable
from typing import Any

from kernelopt.compiler.edit_source import load_source, uses_triton
from kernelopt.workers.protocol import KernelUse

_MOST_KERNELS = 12


def kernel_uses(source: str, run_model: Callable[[], object]) -> tuple[KernelUse, ...]:
    """Of the distinct kernels of this source that a warm call launches. Triton's interpreter compiles none."""
    if not uses_triton(source):
        return ()
    from triton.runtime.jit import JITFunction  # a CPU build of torch may come without Triton

    module, run = load_source(source).__name__, JITFunction.run
    uses: dict[KernelUse, None] = {}

    def noting(function: Any, *args: Any, **kwargs: Any) -> Any:
        compiled = run(function, *args, **kwargs)
        with contextlib.suppress(AttributeError):  # these are no public interface of Triton's
            if function.fn.__module__ == module and not kwargs.get("warmup"):
                uses[_use(compiled, kwargs)] = None
        return compiled

    JITFunction.run = noting
    try:
        run_model()
    finally:
        JITFunction.run = run
    return tuple(uses)[:_MOST_KERNELS]


def _use(compiled: Any, keywords: dict[str, Any]) -> KernelUse:
    """An autotuner passes its choice as keywords."""
    settings = {name: value for name, value in keywords.items() if type(value) is int and name != "num_ctas"}
    settings |= {"num_warps": compiled.metadata.num_warps, "num_stages": compiled.metadata.num_stages}
    words = ", ".join(f"{name}={value}" for name, value in settings.items())
    return KernelUse(compiled.name, words, compiled.n_regs, compiled.n_spills, compiled.metadata.shared)
