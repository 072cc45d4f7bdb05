"""The module that a user generates with: a second handle on the model, whose `generate()` runs the verified step."""

import contextlib
import functools
from collections.abc import Callable
from typing import Any

import torch
from torch.nn.modules.module import _global_forward_hooks, _global_forward_pre_hooks
from transformers import DynamicCache, GenerationMixin
from transformers.generation import GenerateDecoderOnlyOutput
from transformers.generation.utils import GENERATION_MODES_MAPPING

from kernelopt.errors import InputError
from kernelopt.ir.generation import Serving
from kernelopt.runtime.generation.buffers import BufferPool, Buffers
from kernelopt.runtime.generation.choice import Request, longest_text
from kernelopt.runtime.generation.likeness import Likeness
from kernelopt.runtime.generation.loop import decode
from kernelopt.runtime.generation.prompt import chunk_width, read_prompt, recorded_chunk
from kernelopt.runtime.generation.step import DecodeStep, cache_argument, prefill
from kernelopt.runtime.generation.stepping import StepBackend
from kernelopt.runtime.generation.stock import GREEDY, stock_generate, why_not_plain
from kernelopt.runtime.handle import model_behind, second_handle
from kernelopt.runtime.stock_forward import UNCOUNTED, OnMiss, StockForward, own_forward
from kernelopt.runtime.verified_calls import Terms, VerifiedCalls

_LOOP = "_sample"  # the method in which transformers runs greedy and sampled generation
_OTHER_LOOPS = {name for name in GENERATION_MODES_MAPPING.values() if name != _LOOP and hasattr(GenerationMixin, name)}
_OWN_STEPS = (_LOOP, "prepare_inputs_for_generation", "_update_model_kwargs_for_generation")
_FOR_THE_PROMPT = ("attention_mask", "position_ids", "logits_to_keep")


def decode_step(model: Any) -> DecodeStep:
    """Raises InputError for a model that does not generate in the usual way."""
    name = type(model).__name__
    if not isinstance(model, GenerationMixin) or model.config.is_encoder_decoder:
        raise InputError(f"Generation needs a decoder-only model of transformers with generate(), not a {name}.")
    if own := _own_step(model):
        raise InputError(f"{name} has its own {own}(), which the decode step would leave out. Optimize its forward.")
    return DecodeStep(model)


def _own_step(model: Any) -> str | None:
    """A method of transformers' loop that the model, or its class, has replaced."""
    usual = {name: getattr(GenerationMixin, name) for name in _OWN_STEPS}
    return next((name for name in usual if getattr(getattr(model, name), "__func__", None) is not usual[name]), None)


def _has_hooks(model: Any) -> bool:
    """They would see spare rows, a whole static cache, and on a GPU a step too many. transformers' own see none."""
    tables = [table for each in model.modules() for table in (each._forward_hooks, each._forward_pre_hooks)]
    hooks = (hook for table in (*tables, _global_forward_hooks, _global_forward_pre_hooks) for hook in table.values())
    return any(not str(getattr(hook, "__module__", "")).startswith("transformers.") for hook in hooks)


def _unusual(model: Any) -> str | None:
    """Why the model, as it is now, needs its own loop."""
    if any(each.training for each in model.modules()):
        return "the model is in training mode (call .eval())"
    if own := _own_step(model):
        return f"the model has its own {own}()"
    return "the model has a hook" if _has_hooks(model) else None


class Generator(StockForward):
    """The handle's `forward`, which is the model's own, and the keeper of all that `generate()` needs.

    Its statistics count calls of `generate()`.
    """

    def __init__(self, model: Any, step: torch.nn.Module, serving: Serving, on_miss: OnMiss) -> None:
        super().__init__(model, "eager", Terms(), on_miss)
        self.step, self.serving, self._pool = step, serving, BufferPool(serving.max_length)
        self._verified = VerifiedCalls(step.forward.__wrapped__, step.forward.terms)
        self.chunk = recorded_chunk(model, step)
        self._stock_step = StockForward(model, serving.stock_mode or "eager", Terms())
        self._kinds = [each.like for each in step.forward.terms.interface.examples[0].tensors if each.like.shape[3:]]
        shapes = None if serving.stock_mode else [like.shape for like in self._kinds]
        self._likeness = Likeness(model, serving.max_length, shapes)

    def __reduce__(self) -> tuple[Any, ...]:
        return Generator, (self.model, self.step, self.serving, self.on_miss)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        return own_forward(self.model)(*args, **kwargs)

    def warm_up(self, generate: Callable[..., Any]) -> None:
        token = UNCOUNTED.set(True)
        try:
            for rows in self.serving.batches:
                prompt = torch.zeros(rows, 1, dtype=torch.long, device=self.model.device)
                count = min(4, self.serving.max_length - 1)
                plain = GREEDY | {"min_new_tokens": count, "max_new_tokens": count}
                for mode in (torch.no_grad, torch.inference_mode):
                    with mode():
                        generate(prompt, attention_mask=torch.ones_like(prompt), **plain)
        finally:
            UNCOUNTED.reset(token)

    def in_stock_mode(self, *args: Any, **kwargs: Any) -> Any:
        """A fallback's `generate()`. Its step has the guards that Dynamo lacks."""
        model, mode = self.model, self._stock_step.mode
        miss = why_not_plain(model, mode, args, kwargs)
        if mode != "eager":
            miss = miss or _unusual(model) or self._likeness.why_not()
        self._count(miss)
        result = (model.generate if miss else stock_generate(model, mode, self._stock_step))(*args, **kwargs)
        self.statistics.compiled = self._stock_step.statistics.compiled
        return result

    def other_loop(self, name: str, *args: Any, **kwargs: Any) -> Any:
        self._count(f"{name.strip('_').replace('_', ' ')} is not served")
        return getattr(self.model, name)(*args, **kwargs)

    def sample(self, tokens: torch.Tensor, **given: Any) -> Any:
        """In place of transformers' loop, with its arguments."""
        inputs = {name: value for name, value in given.items() if value is not None}
        processors, criteria, config = map(inputs.pop, ("logits_processor", "stopping_criteria", "generation_config"))
        streamer, mask = inputs.pop("streamer", None), inputs.get("attention_mask", torch.ones_like(tokens))
        self._count(miss := self._why_not(tokens, mask, config, inputs, longest_text(criteria)))
        if miss:
            return getattr(self.model, _LOOP)(tokens, **given)
        request = Request(tokens, mask.bool(), processors, criteria, config, streamer)
        rows = min(each for each in self.serving.batches if each >= len(tokens))
        if self._suits_chunks(request, rows, inputs.get("position_ids")):
            with self.buffers(rows) as buffers:
                logits = read_prompt(self.chunk, buffers, tokens, request.mask)
                decode(request, logits, buffers, self.step, rows, self._pool)
        else:
            own = {name: inputs[name] for name in inputs.keys() & _FOR_THE_PROMPT}
            decode(request, *prefill(self.model, tokens, **own), self.step, rows, self._pool)
        self.statistics.compiled = sum(each.forward.statistics.compiled for each in (self.step, self.chunk))
        return self._in_detail(request) if config.return_dict_in_generate else request.tokens

    def buffers(self, rows: int) -> contextlib.AbstractContextManager[Buffers]:
        return self._pool.taken(rows, self._empty_cache(self.model.device))

    def _empty_cache(self, device: torch.device) -> list[torch.Tensor]:
        """With no places, but the heads and types that were verified."""
        empty = {
            like: torch.empty(0, like.shape[1], 0, like.shape[3], dtype=getattr(torch, like.dtype), device=device)
            for like in set(self._kinds)
        }
        return [empty[like] for like in self._kinds]

    def _suits_chunks(self, request: Request, rows: int, positions: torch.Tensor | None) -> bool:
        """A chunk counts the positions itself."""
        serving, mask = self.serving, request.mask
        chunks = dict(zip(serving.batches, serving.prompt_chunks, strict=False)).get(rows, 0)
        if not 0 < mask.shape[1] <= chunks * chunk_width(serving.max_length):
            return False
        return positions is None or bool(((positions == mask.cumsum(1) - 1) | ~mask).all())

    def _why_not(
        self, tokens: torch.Tensor, mask: torch.Tensor, config: Any, inputs: dict[str, Any], longest: float
    ) -> str | None:
        model, serving = self.model, self.serving
        cache_name = cache_argument(model)
        cache, like = inputs.get(cache_name), self._kinds[-1]
        unserved = inputs.keys() - {*_FOR_THE_PROMPT, cache_name, "use_cache", "synced_gpus", "tokenizer"}
        unserved |= {name for name in ("output_attentions", "output_hidden_states") if getattr(config, name)}
        unserved |= {"prefill_chunk_size"} if config.prefill_chunk_size else set()
        unserved |= {"synced_gpus"} if inputs.get("synced_gpus") else set()
        if unserved:
            return f"{min(unserved)} is not served"
        if why := _unusual(model):
            return why
        if (
            config.cache_implementation not in (None, "dynamic", "static")
            or not config.use_cache
            or config.is_assistant
        ):
            return "only a plain cache is served"
        if getattr(cache, "_is_user_defined", False):
            return "a cache of the caller's is not served"
        if len(tokens) > serving.batches[-1]:
            return f"the batch is over the verified {serving.batches[-1]}"
        if max(longest, tokens.shape[1] + 1) > serving.max_length:
            return f"the text may grow beyond the verified {serving.max_length} tokens"
        if {tokens.device, mask.device} != {model.device} or model.device.type != like.device:
            return f"the model and the tokens are not all on one {like.device} device"
        if model.dtype != getattr(torch, like.dtype):
            return f"it was verified in {like.dtype}"
        if why := self._verified.other_mode({like.device}):
            return why
        positions = inputs.get("position_ids")
        is_usual = mask.shape == tokens.shape and (positions is None or positions.ndim == 2) and mask[:, -1].all()
        if not is_usual or (positions is not None and not (positions[:, -1] == mask.bool().sum(1) - 1).all()):
            return "the positions do not count the unpadded tokens (pad on the left)"
        return self._likeness.why_not()

    def _in_detail(self, request: Request) -> Any:
        cache = DynamicCache(config=self.model.config)
        for layer, pair in enumerate(zip(request.cache[::2], request.cache[1::2], strict=True)):
            cache.update(*pair, layer)
        kept = {"scores": tuple(request.scores) or None, "logits": tuple(request.logits) or None}
        return GenerateDecoderOnlyOutput(sequences=request.tokens, **kept, **{cache_argument(self.model): cache})


def _method(handle: Any, name: str, method: str, /, *args: Any, **kwargs: Any) -> Any:
    """A method of the handle, by the generator's. Where the user has set another `forward`, it is the model's own."""
    if isinstance(handle.forward, Generator):
        return getattr(handle.forward, method)(*([name] if method == "other_loop" else []), *args, **kwargs)
    return getattr(handle.__class__, name)(handle, *args, **kwargs)


_LOOPS = {_LOOP: "sample"} | dict.fromkeys(_OTHER_LOOPS, "other_loop")
_SERVED = tuple((name, functools.partialmethod(_method, name, method)) for name, method in _LOOPS.items())
_FALLBACK = (("generate", functools.partialmethod(_method, "generate", "in_stock_mode")),)


def generating_module(
    model: Any, deliver: Callable[..., torch.nn.Module], serving: Serving, on_miss: OnMiss
) -> torch.nn.Module:
    """`deliver` makes the optimized module of a decode step, with the `backend` that it is given."""
    model = model_behind(model)
    generator = Generator(model, deliver(decode_step(model), backend=StepBackend), serving, on_miss)
    return second_handle(model, generator, _FALLBACK if serving.stock_mode else _SERVED)
