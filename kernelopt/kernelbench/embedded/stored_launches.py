"""Launches autotuned kernels with the configurations that were verified."""

import functools
import hashlib
import json
from collections.abc import Callable, Mapping
from typing import Any

import torch
import triton


def _launch_arguments(value: Any) -> Any:
    if isinstance(value, tuple | list):
        return tuple(map(_launch_arguments, value))
    if isinstance(value, torch.Tensor):
        return tuple(value.shape), str(value.dtype)
    return value if isinstance(value, bool | int | str | None) else type(value).__name__


def _config_values(config: Any) -> dict[str, Any]:
    values = config.all_kwargs().items()
    return {name: value if isinstance(value, bool | int | str) else repr(value) for name, value in values}


def stored_autotune(stored: Mapping[str, Any], edit: str, renamed: Mapping[str, str]) -> Callable[..., Any]:
    """A stand-in for `triton.autotune`, which is left to tune only a launch that has no stored configuration.

    The keys of `stored` are hashes of the edit, the kernel's name before it was `renamed`, and its arguments.
    """

    def pinned(autotuned: Callable[[Any], Any], kernel: Any) -> Any:
        tuner = autotuned(kernel)
        tune_and_launch, name = tuner.run, renamed.get(tuner.base_fn.__name__, tuner.base_fn.__name__)

        @functools.cache
        def config_for(arguments: Any) -> Any:
            text = json.dumps([edit, name, repr(arguments)], separators=(",", ":"), ensure_ascii=False)
            wanted = stored.get(hashlib.sha256(text.encode()).hexdigest()[:16])
            return next((config for config in tuner.configs if _config_values(config) == wanted), None)

        def run(*args: Any, **kwargs: Any) -> Any:
            config = config_for(_launch_arguments((args, [item for item in kwargs.items() if item[0] != "grid"])))
            if config is None:
                return tune_and_launch(*args, **kwargs)
            if config.pre_hook:
                config.pre_hook(dict(zip(tuner.arg_names, args, strict=False)) | kwargs | config.all_kwargs())
            return tuner.fn.run(*args, **kwargs, **config.all_kwargs())

        tuner.run = run
        return tuner

    return lambda *args, **kwargs: functools.partial(pinned, triton.autotune(*args, **kwargs))
