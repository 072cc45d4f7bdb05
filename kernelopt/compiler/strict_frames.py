"""Tracing a frame with the guards that Dynamo lacks, whether the `torch.compile` call is ours or the user's."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from torch._dynamo.convert_frame import ConvertFrameAssert
from torch._dynamo.eval_frame import innermost_backend

from kernelopt.compiler.cached_functions import caches_kept
from kernelopt.compiler.missing_keys import missing_keys_guarded
from kernelopt.compiler.signed_zeros import zeros_signed

LOOKED_UP: ContextVar[set[bytes]] = ContextVar("looked_up")  # what may name a variable, in the frame being traced


@contextlib.contextmanager
def strictly(note: Callable[[bytes], None] | None) -> Iterator[None]:
    """While Dynamo's lock is held. `note` gets each key that may name an environment variable."""
    with caches_kept(), zeros_signed(), missing_keys_guarded(note):
        yield


def trace_strictly_for(backend: Callable[..., Any]) -> None:
    """Dynamo calls a backend after it has traced, which is too late. So this lasts, and leaves other backends alone."""
    convert = ConvertFrameAssert.__call__

    @functools.wraps(convert)
    def convert_strictly(converter: Any, *args: Any, **kwargs: Any) -> Any:
        if _backend_of(converter) is not backend:
            return convert(converter, *args, **kwargs)
        token = LOOKED_UP.set(set())
        try:
            with strictly(LOOKED_UP.get().add):
                return convert(converter, *args, **kwargs)
        finally:
            LOOKED_UP.reset(token)

    ConvertFrameAssert.__call__ = convert_strictly


def _backend_of(wrapper: Any) -> Any:
    innermost = innermost_backend(wrapper)
    return getattr(innermost, "compiler_fn", innermost)
