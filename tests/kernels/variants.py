"""Which kernels a GPU would compile, by Triton's own specialization, wherever the launches run."""

import contextlib
import functools

import pytest
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import make_backend
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import create_function_from_signature

from kernelopt.compiler.raw_launch import Launch


@functools.cache
def _binder(kernel):
    if isinstance(kernel, InterpretedFunction):
        kernel = triton.JITFunction(kernel.fn, do_not_specialize=kernel.kwargs.get("do_not_specialize"))
    return create_function_from_signature(kernel.signature, kernel.params, make_backend(GPUTarget("cuda", 90, 32)))


@contextlib.contextmanager
def variants(launch=True):
    """Gives a set, which gains an entry for each launch that would compile."""
    seen = set()

    def spy(kernel, *args, run, grid, warmup, **kwargs):
        _, specialization, options = _binder(kernel)(*args, **kwargs)
        seen.add((kernel.fn.__name__, repr(specialization), repr(options)))
        return run(kernel, *args, grid=grid, warmup=warmup, **kwargs) if launch else None

    def replay(*args, call=Launch.interpret):
        """A tape holds its compiled kernels. Only under the interpreter does it launch through Triton."""
        before = seen.copy()
        call(*args)
        seen.intersection_update(before)

    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Launch, "interpret", replay)
        for kind in (triton.JITFunction, InterpretedFunction):
            patch.setattr(kind, "run", functools.partialmethod(spy, run=kind.run))
        yield seen
