"""The loop round a decode step. It chooses tokens as transformers' own does, and keeps the device a step ahead."""

import contextlib
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch

from kernelopt.runtime.generation.buffers import BufferPool, Buffers


@dataclass
class Request:
    """One call of `generate()`, as transformers has prepared it."""

    tokens: torch.Tensor  # the prompts, to which each step adds
    mask: torch.Tensor
    processors: Callable[..., torch.Tensor]
    criteria: Any
    config: Any
    streamer: Any
    scores: list[torch.Tensor] = field(default_factory=list)
    logits: list[torch.Tensor] = field(default_factory=list)
    cache: list[torch.Tensor] = field(default_factory=list)  # as the last token found it, if it is to be returned


class _Choice:
    """The newest tokens and which rows go on, on their way to the host."""

    def __init__(self, tokens: torch.Tensor, unfinished: torch.Tensor) -> None:
        self._values = torch.stack([tokens, unfinished]).to("cpu", non_blocking=tokens.is_cuda)
        self._copied = torch.cuda.current_stream(tokens.device).record_event() if tokens.is_cuda else None

    def arrived(self) -> torch.Tensor:
        if self._copied:
            self._copied.synchronize()
        return self._values


def decode(
    request: Request, logits: torch.Tensor, cache: list[torch.Tensor], step: Callable[..., torch.Tensor], rows: int,
    pool: BufferPool,
) -> None:  # fmt: skip
    """From the prompt's logits and cache until every row has ended. The step takes `rows`, which may be more."""
    config, count = request.config, len(request.tokens)
    unfinished = torch.ones(count, dtype=torch.long, device=logits.device)
    buffers: Buffers | None = None
    with contextlib.ExitStack() as held:
        while True:
            tokens, unfinished = _choose(request, logits, unfinished)
            choice, length = _Choice(tokens, unfinished), request.tokens.shape[1]

            def advance(own: Buffers, tokens: torch.Tensor = tokens, length: int = length) -> torch.Tensor:
                own.tokens[:count, length - 1], own.used = tokens, length
                return step(*own.inputs)[:count]

            # A GPU starts the next step before the host knows whether it is needed. The first token waits for nothing.
            early = advance(buffers) if buffers and logits.is_cuda and length < config.max_length else None
            chosen, going = choice.arrived()
            if request.streamer is not None:
                request.streamer.put(chosen)
            if not going.any():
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


def _choose(request: Request, logits: torch.Tensor, unfinished: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Adds each row's next token to the request. Gives those, and which rows then go on."""
    config = request.config
    keeps_scores = config.return_dict_in_generate and config.output_scores
    logits = logits.to(torch.float32, copy=True)
    scores = request.processors(request.tokens, logits)
    request.scores += [scores] if keeps_scores else []
    request.logits += [logits] if config.return_dict_in_generate and config.output_logits else []
    tokens = torch.multinomial(scores.softmax(-1), 1)[:, 0] if config.do_sample else scores.argmax(-1)
    if len(tokens) > 1 and any(hasattr(each, "eos_token_id") for each in request.criteria):
        tokens = torch.where(unfinished.bool(), tokens, config._pad_token_tensor)
    request.tokens = torch.cat([request.tokens, tokens[:, None]], -1)
    return tokens, unfinished & ~request.criteria(request.tokens, tuple(request.scores) if keeps_scores else None)
