"""The stock modes of `generate()`: eager, or a static cache with a compiled step."""

import copy
from collections.abc import Callable
from typing import Any

from transformers import CompileConfig

from kernelopt.ir.recipe import Mode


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
