"""The stock modes of `generate()`: eager, or a static cache with a compiled step."""

import copy
from collections.abc import Callable
from typing import Any

from transformers import CompileConfig

from kernelopt.ir.recipe import Mode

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


def takes_static_cache(model: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    """Whether a call of `generate()` is a plain one that leaves the cache and the compiling to us."""
    config = copy.deepcopy(model.generation_config)
    others = config.update(**kwargs).keys() - _BESIDE_THE_CONFIGURATION
    chooses = config.cache_implementation or config.compile_config or config.use_cache is False
    return len(args) < 2 and not (others or chooses) and config.get_generation_mode() in ("greedy_search", "sample")


def options_for(mode: Mode) -> dict[str, Any]:
    """What a user passes to `generate()` for this mode."""
    if mode == "eager":
        return {}
    compiled = CompileConfig(mode=mode)
    compiled._compile_all_devices = True  # by default only on an accelerator
    return {"cache_implementation": "static", "compile_config": compiled}


def stock_generate(model: Any, mode: Mode) -> Callable[..., Any]:
    """It has a shallow copy of the model, on which transformers keeps what it compiles."""
    own, options = copy.copy(model), options_for(mode)
    return lambda *args, **kwargs: own.generate(*args, **options, **kwargs)
