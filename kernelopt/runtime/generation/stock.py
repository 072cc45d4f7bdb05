"""The stock modes of `generate()`: eager, or a static cache with a compiled step."""

import copy
from collections.abc import Callable
from typing import Any

from transformers import CompileConfig

from kernelopt.ir.recipe import Mode

_POSITIONAL = ("inputs", "generation_config")
_BESIDE_THE_CONFIGURATION = {
    "inputs",
    "input_ids",
    "attention_mask",
    "logits_processor",
    "stopping_criteria",
    "streamer",
    "tokenizer",
}
# Greedy generation, whatever the model's own configuration asks for.
GREEDY = {"do_sample": False, "num_beams": 1, "num_return_sequences": 1, "stop_strings": None, "pad_token_id": 0}


def why_not_plain(model: Any, mode: Mode, args: tuple[Any, ...], kwargs: dict[str, Any]) -> str | None:
    """Why a call of `generate()` cannot leave the cache and the compiling to this mode."""
    named = _named(args, kwargs)
    config = copy.deepcopy(named.pop("generation_config", None) or model.generation_config)
    config.update(**model.generation_config.to_dict(), defaults_only=True)
    others = config.update(**named).keys() - _BESIDE_THE_CONFIGURATION
    if (loop := config.get_generation_mode()) not in ("greedy_search", "sample"):
        return f"{loop.value.replace('_', ' ')} is not served"
    if others or len(args) > len(_POSITIONAL):
        return f"{min(others, default='a third argument by position')} is not served"
    if mode == "eager":
        return None
    if config.cache_implementation or config.compile_config or config.use_cache is False:
        return "the call chooses its own cache or compiling"
    return "return_dict_in_generate would give a static cache" if config.return_dict_in_generate else None


def _named(args: tuple[Any, ...], kwargs: dict[str, Any]) -> dict[str, Any]:
    return dict(zip(_POSITIONAL, args, strict=False), **kwargs)


def _options_for(mode: Mode) -> dict[str, Any]:
    """What a user passes to `generate()` for this mode."""
    if mode == "eager":
        return {}
    compiled = CompileConfig(mode=mode)
    compiled._compile_all_devices = True  # by default only on an accelerator
    return {"cache_implementation": "static", "compile_config": compiled}


def stock_generate(model: Any, mode: Mode, step: Callable[..., Any] | None = None) -> Callable[..., Any]:
    """It has a shallow copy of the model, on which transformers keeps what it compiles, unless `step` is that."""
    own, options = copy.copy(model), _options_for(mode)
    if step:
        own.get_compiled_call = lambda config: step

    def generate(*args: Any, **kwargs: Any) -> Any:
        named = _named(args, kwargs)
        if not (config := copy.deepcopy(named.get("generation_config"))):
            return own.generate(**named | options)
        config.update(**options)  # transformers wants no options beside a configuration
        return own.generate(**named | {"generation_config": config})

    return generate
