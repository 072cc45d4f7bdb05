"""Reading the registers, spills and shared memory of the Triton kernels that an edit launches."""

import contextlib
from collections.abc import Callable

from kernelopt.compiler.edit_source import load_source, uses_triton
from kernelopt.compiler.launch_watch import Launched, launched_kernels
from kernelopt.workers.protocol import KernelUse

_MOST_KERNELS = 12


def kernel_uses(source: str, run_model: Callable[[], object]) -> tuple[KernelUse, ...]:
    """Of the distinct kernels of this source that a warm call launches."""
    if not uses_triton(source):
        return ()
    with launched_kernels() as launched:
        run_model()
    module = load_source(source).__name__
    with contextlib.suppress(AttributeError):  # these are no public interface of Triton's
        return tuple(dict.fromkeys(_use(each) for each in launched.values() if each.module == module))[:_MOST_KERNELS]
    return ()


def _use(launched: Launched) -> KernelUse:
    compiled, settings = launched.compiled, {name: n for name, n in launched.keywords.items() if name != "num_ctas"}
    settings |= {"num_warps": compiled.metadata.num_warps, "num_stages": compiled.metadata.num_stages}
    words = ", ".join(f"{name}={value}" for name, value in settings.items())
    return KernelUse(compiled.name, words, compiled.n_regs, compiled.n_spills, compiled.metadata.shared)
