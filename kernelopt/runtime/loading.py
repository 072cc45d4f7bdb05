"""`kernelopt.load`: from an artifact and a model to the delivered module."""

import functools
import os
import warnings
from pathlib import Path
from typing import Any, get_args

import torch

from kernelopt.compiler import flags
from kernelopt.compiler.backend import Backend
from kernelopt.errors import InputError, KernelOptWarning, generation_dependencies
from kernelopt.ir.recipe import Recipe
from kernelopt.runtime.device import device_name
from kernelopt.runtime.handle import uncompiled
from kernelopt.runtime.module import optimized_module
from kernelopt.runtime.stock_forward import OnMiss, StockForward
from kernelopt.store.artifact import IN_A_RUN, MANIFEST, Manifest, read_artifact


def load(
    artifact: str | Path, model: torch.nn.Module, *, strict: bool = False, on_miss: OnMiss = "compile"
) -> torch.nn.Module:
    """The optimized module for `model`, sharing its weights. No search runs, and Ray is not imported.

    A call that was not verified runs the stock mode, the eager model, or raises UnverifiedCall, as `on_miss` says.
    Edits are applied at the first call. One that does not fit is dropped with a warning, or with
    `strict` raises StaleEditError. An artifact that was changed raises InputError.
    That guards against accidents only: an artifact is Python code, so load only those that you trust.
    """
    if not isinstance(model, torch.nn.Module):
        raise InputError(
            f"load() takes the artifact's folder and then a torch.nn.Module, not a {type(model).__name__}."
        )
    if not isinstance(artifact, str | os.PathLike):
        raise InputError(f"load() takes the path of the artifact's folder, not a {type(artifact).__name__}.")
    if on_miss not in get_args(OnMiss):
        raise InputError(f"on_miss cannot be {on_miss!r}. Choose from: {', '.join(get_args(OnMiss))}.")
    folder = Path(artifact)
    if not (folder / MANIFEST).exists() and (folder / IN_A_RUN).exists():
        folder /= IN_A_RUN
    manifest, recipe = read_artifact(folder)
    if manifest.language != "torch":
        raise InputError(f"This artifact is a kernel file, which needs no loading: import {folder / manifest.problem}.")
    here = {device_name("cpu"), *([device_name("cuda")] if torch.cuda.is_available() else [])}
    if recipe.edits and (manifest.device not in here or manifest.versions["torch"] != torch.__version__):
        warnings.warn(
            f"This artifact was verified and timed on {manifest.device} with torch {manifest.versions['torch']}, "
            f"which is not what runs here. Its speedup may not hold.",
            KernelOptWarning,
            stacklevel=2,
        )
    return delivered_module(uncompiled(model), manifest, recipe, strict, on_miss)


def delivered_module(
    model: torch.nn.Module, manifest: Manifest, recipe: Recipe, strict: bool, on_miss: OnMiss = "compile"
) -> torch.nn.Module:
    if not manifest.generation:
        return replaying_module(model, manifest, recipe, strict, on_miss)
    with generation_dependencies():
        from kernelopt.runtime.generation.serving import generating_module
    step = functools.partial(replaying_module, manifest=manifest, recipe=recipe, strict=strict, on_miss=on_miss)
    return generating_module(model, step, manifest.generation, on_miss)


def replaying_module(
    model: torch.nn.Module, manifest: Manifest, recipe: Recipe, strict: bool, on_miss: OnMiss = "compile",
    backend: type[Backend] = Backend,
) -> torch.nn.Module:  # fmt: skip
    """The module whose `forward` replays the recipe."""
    cases = zip(manifest.signatures, manifest.edits_by_case, strict=True) if manifest.edits_by_case else ()
    expected = {signature: frozenset(recipe.edits[place].id for place in places) for signature, places in cases}
    verified = manifest.flags | (flags.TF32_MATMULS if manifest.precision == "tf32" else {})
    return optimized_module(
        model, recipe, manifest.signatures, strict, manifest.frozen, expected, verified, backend,
        interface=manifest.interface, baseline=manifest.baseline_mode, on_miss=on_miss,
    )  # fmt: skip


def stats(module: torch.nn.Module) -> dict[str, Any]:
    """How many of a delivered module's calls were `optimized`, how many `missed`, and for which `reasons`.

    `compiled` is the number of graphs that it has compiled.
    """
    return forward_of(module, "stats").statistics.to_dict()


def forward_of(module: Any, caller: str) -> StockForward:
    if not isinstance(forward := getattr(getattr(module, "_orig_mod", module), "forward", None), StockForward):
        raise InputError(
            f"{caller}() takes what kernelopt.load returns, or a result's .module, not a plain {type(module).__name__}."
        )
    return forward
