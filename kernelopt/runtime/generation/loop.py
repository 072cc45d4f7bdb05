"""The loop round a decode step, which keeps the device a step ahead of the host."""

import contextlib
import itertools
from collections.abc import Callable

import torch

from kernelopt.runtime.generation.buffers import BufferPool, Buffers
from kernelopt.runtime.generation.choice import Request, chooser_for
from kernelopt.runtime.generation.stepping import Stepper, runs_callers_code


def decode(
    request: Request, logits: torch.Tensor, cache: list[torch.Tensor] | Buffers, step: Callable[..., torch.Tensor],
    rows: int, pool: BufferPool,
) -> None:  # fmt: skip
    """From the prompt's logits and cache until every row has ended. The step takes `rows`, which may be more."""
    config, count, chooser = request.config, len(request.tokens), chooser_for(request)
    stepper = Stepper(step, not runs_callers_code((*request.processors, *request.criteria, request.streamer)))
    buffers, cache = (cache, []) if isinstance(cache, Buffers) else (None, cache)
    runs_ahead = logits.is_cuda and not runs_callers_code(request.streamer)  # which comes before the next step
    with contextlib.ExitStack() as held:
        for length in itertools.count(request.tokens.shape[1] + 1):
            tokens = chooser.choose(logits)

            def advance(own: Buffers, tokens: torch.Tensor = tokens, length: int = length) -> torch.Tensor:
                own.tokens[:count, length - 1], own.used = tokens, max(own.used, length)
                return stepper(*own.inputs)[:count]

            # A GPU starts the next step before the host knows whether it is needed.
            early = advance(buffers) if buffers and runs_ahead and length < chooser.longest else None
            chosen, goes_on = chooser.arrived()
            if request.streamer is not None:
                request.streamer.put(chosen)
            if not goes_on:
                break
            if not buffers:
                buffers = held.enter_context(pool.taken(rows, cache))
                buffers.fill(request.mask, cache)
                cache.clear()
            logits = advance(buffers) if early is None else early
        if config.return_dict_in_generate:
            request.cache = [each[:count, :, : length - 1].clone() for each in buffers.cache] if buffers else cache
    if request.streamer is not None:
        request.streamer.end()
