"""Programmatic dependent launch: a kernel starts while the one before it ends, and waits for it in `_wait`.

Before that a kernel writes nothing, since its results may lie where the earlier kernel still reads. It loads only
what no kernel of the call writes. An edit gets this file's text in place of the import that names it.
"""

from typing import Any

import triton
import triton.language as tl


@triton.jit
def _wait(DEPENDENT: tl.constexpr, RELEASES_FIRST: tl.constexpr = False) -> None:
    """The next kernel may start after the wait, or if `RELEASES_FIRST` before it, beside the two before it.

    A kernel that follows the caller's must not release first: the next one may load what the caller still writes.
    """
    if DEPENDENT:
        if RELEASES_FIRST:
            tl.extra.cuda.gdc_launch_dependents()
        tl.extra.cuda.gdc_wait()
        if not RELEASES_FIRST:
            tl.extra.cuda.gdc_launch_dependents()


@triton.jit
def _prefetch(pointers: tl.tensor) -> None:
    """Into L2, which every later write goes through. So it is safe before the wait, for any tensor."""
    tl.inline_asm_elementwise("prefetch.global.L2 [$1]; // $0", "=r,l", [pointers], tl.int32, is_pure=False, pack=1)


def _overlapping(dependent: bool) -> dict[str, Any]:
    """Launch arguments. It takes compute capability 9.0, and the interpreter has no such thing."""
    is_on = dependent and not triton.knobs.runtime.interpret
    return {"DEPENDENT": True, "launch_pdl": True} if is_on else {"DEPENDENT": False}


def _power_of_two(size: int) -> int:
    return 1 << (size - 1).bit_length()
