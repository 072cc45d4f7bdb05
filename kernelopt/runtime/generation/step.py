"""One decode step of a transformers decoder, as a module whose inputs are all plain tensors of fixed shapes."""

import inspect
from collections.abc import Sequence
from typing import Any

import torch
from transformers import Cache, DynamicCache
from transformers.cache_utils import StaticLayer

_LONGEST_EXAMPLE = 128  # tokens


def cache_argument(decoder: Any) -> str:
    """What this release of transformers calls the cache."""
    return "cache" if "cache" in inspect.signature(decoder.forward).parameters else "past_key_values"


class _Layer(StaticLayer):
    """A layer of a static cache over given tensors. All layers share one position, which none of them advances."""

    def __init__(self, keys: torch.Tensor, values: torch.Tensor, position: torch.Tensor) -> None:
        self.keys, self.values, self.cumulative_length = keys, values, position
        self.max_cache_len, self.is_initialized = keys.shape[2], True

    def update(self, keys: torch.Tensor, values: torch.Tensor, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        at = self.cumulative_length[None]
        if keys.shape[2] > 1:
            at = at + torch.arange(keys.shape[2], device=at.device)
        return self.keys.index_copy_(2, at, keys), self.values.index_copy_(2, at, values)


class DecodeStep(torch.nn.Module):
    """Reads the token at `position`, writes its keys and values there, advances, and gives the next token's logits.

    `tokens` and `mask` have a place for the longest text, and `cache` is each layer's keys and then its values. The
    position wraps round, so that any number of calls stays inside the cache.
    """

    kernelopt_clears_cache = True  # only our loop calls it, and no request finds another's values past its position

    def __init__(self, decoder: torch.nn.Module) -> None:
        super().__init__()
        self.decoder, self.training = decoder, False
        self._cache_argument = cache_argument(decoder)
        self._takes_positions = "position_ids" in inspect.signature(decoder.forward).parameters

    def forward(self, tokens: torch.Tensor, mask: torch.Tensor, position: torch.Tensor, *cache: torch.Tensor) -> Any:
        places = torch.arange(tokens.shape[1], device=tokens.device)
        visible = (mask & (places < position)) | (places == position)
        inputs = self._inputs(tokens.index_select(1, position[None]), visible, position, cache)
        if self._takes_positions:
            inputs["position_ids"] = visible.sum(1, keepdim=True) - 1
        logits = self.decoder(**inputs).logits[:, -1]
        position.copy_((position + 1) % tokens.shape[1])
        return logits

    def _inputs(
        self, tokens: torch.Tensor, visible: torch.Tensor, start: torch.Tensor, cache: Sequence[torch.Tensor]
    ) -> dict[str, Any]:
        """The decoder's, for tokens that go into the cache from `start` on."""
        layers = [_Layer(keys, values, start) for keys, values in zip(cache[::2], cache[1::2], strict=True)]
        inputs = {"input_ids": tokens, "attention_mask": visible, self._cache_argument: Cache(layers=layers)}
        return inputs | {"use_cache": True, "return_dict": True}


def prefill(decoder: Any, tokens: torch.Tensor, **inputs: Any) -> tuple[torch.Tensor, list[torch.Tensor]]:
    """The next token's logits, and the prompt's keys and values in the order of a step's `cache`."""
    cache = DynamicCache()  # without the model's configuration, so that a sliding window drops nothing
    inputs |= {cache_argument(decoder): cache, "use_cache": True, "return_dict": True}
    logits = decoder(input_ids=tokens, **inputs).logits[:, -1]
    return logits, [tensor for layer in cache.layers for tensor in (layer.keys, layer.values)]


def prompt_inputs(decoder: Any, mask: torch.Tensor) -> dict[str, Any]:
    """What `generate()` would give the model beside a prompt with this mask."""
    optional = {"logits_to_keep": 1, "position_ids": (mask.cumsum(1) - 1).clamp(min=0)}
    taken = inspect.signature(decoder.forward).parameters
    return {"attention_mask": mask} | {name: value for name, value in optional.items() if name in taken}


def step_inputs(rows: int, length: int, like: Sequence[torch.Tensor]) -> list[torch.Tensor]:
    """Zeros, for a cache of the same heads and types as `like`."""
    device = like[0].device
    text = [torch.zeros(rows, length, dtype=dtype, device=device) for dtype in (torch.long, torch.bool)]
    cache = [each.new_zeros(rows, each.shape[1], length, each.shape[3]) for each in like]
    return [*text, torch.zeros((), dtype=torch.long, device=device), *cache]


def example_inputs(decoder: Any, rows: int, length: int, filled: int) -> list[torch.Tensor]:
    """A step's inputs after seeded prompts of `filled` tokens, padded on the left. A long one's cache is repeated."""
    real = min(filled, _LONGEST_EXAMPLE)
    generator, device = torch.Generator().manual_seed(0), decoder.device
    tokens = torch.randint(decoder.get_input_embeddings().num_embeddings, (rows, length), generator=generator)
    mask = torch.arange(length) >= torch.randint(1, real // 4 + 2, (rows, 1), generator=generator)
    _, held = prefill(decoder, tokens[:, :real].to(device), **prompt_inputs(decoder, mask[:, :real].to(device)))
    inputs = step_inputs(rows, length, held)
    for target, values in zip(inputs, (tokens, mask, torch.tensor(filled)), strict=False):
        target.copy_(values)
    for target, values in zip(inputs[3:], held, strict=True):
        target[:, :, :filled] = values[:, :, torch.arange(filled) % real]
    return inputs
