"""The check that a decode step does what the model's own `generate()` does. The gates then take it for the truth.

A prompt's chunks hold no edit, so the like check is all that they need.
"""

import copy
import threading
from collections.abc import Sequence
from typing import Any

import torch

from kernelopt.errors import InputError, describe
from kernelopt.runtime.generation.buffers import Buffers
from kernelopt.runtime.generation.prompt import read_prompt
from kernelopt.runtime.generation.step import DecodeStep, prefill, prompt_inputs
from kernelopt.runtime.generation.stock import GREEDY
from kernelopt.runtime.model_state import attributes_restored

_STEPS = 3
_UNLIKE = {
    2: 0.1,
    4: 1e-3,
    8: 1e-3,
}  # by the model's bytes a number, the share of the logits' spread above any rounding


class Likeness:
    """Whether the step suits the model that an artifact is loaded on, which may not be the one that was searched."""

    def __init__(self, decoder: Any, max_length: int, cache: Sequence[tuple[int, ...]] | None) -> None:
        """`cache` has the verified shapes of the keys and values, unless any will do."""
        self._decoder, self._max_length, self._cache = decoder, max_length, cache
        self._lock = threading.Lock()
        self._config: dict[str, Any] | None = None
        self._why: str | None = None

    def why_not(self) -> str | None:
        """The model runs at the first call, and after a change to its configuration."""
        with self._lock:
            if self._config != (config := vars(self._decoder.config)):
                with (
                    torch.no_grad(),
                    torch.autocast(self._decoder.device.type, enabled=False),
                    attributes_restored(self._decoder),  # a rotary embedding may keep its longest text
                ):
                    self._why = self._checked()
                self._config = copy.deepcopy(config)
            return self._why

    def _checked(self) -> str | None:
        decoder = self._decoder
        if (most := most_tokens(decoder, self._max_length)) < self._max_length:
            return f"it was verified for {self._max_length} tokens, and this model has {most}"
        try:
            _, own = prefill(decoder, torch.zeros(1, 1, dtype=torch.long, device=decoder.device))
            if self._cache and [each.shape[1::2] for each in own] != [shape[1::2] for shape in self._cache]:
                return "it was verified for a model with other layers or heads"
            check_like_the_model(DecodeStep(decoder), self._max_length)
        except InputError:
            return "this model gives other logits over a static cache"
        except Exception as error:
            return f"this model could not be checked over a static cache ({describe(error, 200)})"
        return None


def most_tokens(decoder: Any, otherwise: int) -> int:
    return getattr(decoder.config, "max_position_embeddings", None) or otherwise


def check_like_the_model(step: DecodeStep, max_length: int) -> None:
    """After the shortest prompt, a padded one and the longest, since a window may count from either end of a cache."""
    decoder: Any = step.decoder
    generator = torch.Generator().manual_seed(0)
    text = torch.randint(decoder.get_input_embeddings().num_embeddings, (1, max_length), generator=generator)
    for length, padding in ((1, 0), (max_length // 2, max_length // 4), (max_length - _STEPS - 1, 0)):
        tokens = text[:, : length + _STEPS + 1].to(decoder.device)
        mask = (torch.arange(length, device=decoder.device) >= padding)[None]
        ours, theirs = _stepped(step, tokens, mask, max_length), _generated(decoder, tokens, mask)
        if not _is_like(decoder, ours, theirs):
            raise InputError(
                f"After {length} tokens, {type(decoder).__name__} gives other logits over a static cache of "
                f"{max_length} than in generate(). If it attends to a window, keep max_length within that."
            )


def reads_like_the_model(chunk: Any, buffers: Buffers, longest: int) -> bool:
    """Whether chunks give the logits, keys and values of the model's own pass, on prompts of up to so many tokens."""
    decoder, rows, generator = chunk.decoder, len(buffers.tokens), torch.Generator().manual_seed(0)
    for length, padding in ((1, 0), (longest // 3 + 1, 0), (longest - 1, longest // 2 - 1), (longest, 0)):
        tokens = torch.randint(decoder.get_input_embeddings().num_embeddings, (rows, length), generator=generator)
        mask = torch.arange(length) >= torch.arange(rows, 0, -1)[:, None] * padding // rows
        tokens, mask = tokens.to(decoder.device), mask.to(decoder.device)
        logits, cache = prefill(decoder, tokens, **prompt_inputs(decoder, mask))
        ours = [read_prompt(chunk, buffers, tokens, mask), *(each[:, :, :length] for each in buffers.cache)]
        seen = ([first, *(each.transpose(1, 2)[mask] for each in rest)] for first, *rest in (ours, (logits, *cache)))
        is_finite = all(each[:, :, : buffers.used].isfinite().all() for each in buffers.cache)
        if not (is_finite and all(_is_like(decoder, *pair) for pair in zip(*seen, strict=True))):
            return False
    return True


def _is_like(decoder: Any, ours: torch.Tensor, theirs: torch.Tensor) -> bool:
    return bool((ours.float() - theirs).std() <= _UNLIKE[decoder.dtype.itemsize] * theirs.float().std())


def _stepped(step: DecodeStep, tokens: torch.Tensor, mask: torch.Tensor, max_length: int) -> torch.Tensor:
    _, cache = prefill(step.decoder, tokens[:, : mask.shape[1]], **prompt_inputs(step.decoder, mask))
    buffers = Buffers(1, max_length, cache)
    buffers.fill(mask, cache)
    buffers.tokens[:, : tokens.shape[1]] = tokens
    return torch.stack([step(*buffers.inputs) for _ in range(_STEPS)]).float()


def _generated(decoder: Any, tokens: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
    def forced(so_far: torch.Tensor, scores: torch.Tensor) -> torch.Tensor:
        return torch.full_like(scores, -torch.inf).scatter(1, tokens[:, so_far.shape[1], None], 0.0)

    options = {
        "max_new_tokens": _STEPS + 1,
        "eos_token_id": None,
        "return_dict_in_generate": True,
        "output_logits": True,
    }
    prompt = {"input_ids": tokens[:, : mask.shape[1]], "attention_mask": mask.long()}
    # The class's, since a user may have set the model's `generate` to ours.
    generated = decoder.__class__.generate(decoder, **prompt, **GREEDY, **options, logits_processor=[forced])
    return torch.stack(generated.logits[1:])
