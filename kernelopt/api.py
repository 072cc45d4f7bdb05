"""The Python interface to the search."""

import contextlib
import tempfile
import time
import warnings
from collections.abc import Iterator, Mapping, Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch

from kernelopt.compiler import flags
from kernelopt.config import resolve
from kernelopt.errors import InputError, KernelOptWarning
from kernelopt.ir.interface import Interface
from kernelopt.ir.recipe import Recipe
from kernelopt.isolation import our_packages
from kernelopt.report.progress import Progress
from kernelopt.report.terminal import show_verdict
from kernelopt.result import Result
from kernelopt.runtime.handle import uncompiled
from kernelopt.runtime.loading import delivered_module
from kernelopt.runtime.results import tensors_inside
from kernelopt.settings import Settings
from kernelopt.store.artifact import read_artifact, write_artifact
from kernelopt.store.run import RunDirectory
from kernelopt.unnamed import unnamed_file
from kernelopt.workload.live import copied_to, pack
from kernelopt.workload.problem import Arguments, Domain, as_inputs
from kernelopt.workload.spec import LiveWorkload


class Optimization:
    """The result of `optimize`, with the optimized module. Every field of result.json is an attribute too."""

    def __init__(self, module: torch.nn.Module, result: Result, recipe: Recipe, interface: Interface | None) -> None:
        self.module = module
        self._result, self._recipe, self._interface = result, recipe, interface

    def __getattr__(self, name: str) -> Any:
        if name in Result.__struct_fields__:
            return getattr(self._result, name)
        raise AttributeError(name)

    def __repr__(self) -> str:
        return f"<Optimization: {self.outcome}, {self.speedup:.2f}x over {self.baseline_mode} on {self.device}>"

    def to_dict(self) -> dict[str, Any]:
        """The content of result.json."""
        return dict(msgspec.json.decode(msgspec.json.encode(self._result)))

    def save(self, directory: str | Path) -> Path:
        """Write the artifact, which `kernelopt.load` reads. It replaces an earlier artifact, but no other file."""
        if Path(directory).is_file():
            raise InputError(f"{directory} is a file. An artifact needs a folder.")
        write_artifact(Path(directory), self._result, self._recipe, interface=self._interface)
        return Path(directory)


def optimize(
    model: torch.nn.Module,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    cases: Sequence[Any] | None = None,
    dynamic_shapes: Any = None,
    input_domains: Mapping[int | str, Domain] | None = None,
    out: str | Path | None = None,
    config: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> Optimization:
    """Search for a faster drop-in replacement for `model`, which is left as it is.

    `example_inputs` is a tensor, a tuple of positional arguments or a dict of keywords, to which
    `example_kwargs` adds keywords; `cases` is a list of such inputs.
    `dynamic_shapes` names the sizes that vary, as for torch.export. Else the cases imply them, unless it is False.
    `settings` are those of the settings file, such as `device` and `effort`.
    With `out`, the run is kept there, and the same call goes on with it after an interruption.
    """
    began = time.time()
    if not isinstance(model, torch.nn.Module):
        raise InputError(f"optimize() takes a torch.nn.Module, not a {type(model).__name__}.")
    if example_kwargs is not None:
        args, kwargs = as_inputs(() if example_inputs is None else example_inputs)
        example_inputs = Arguments(args, kwargs | dict(example_kwargs))
    if (example_inputs is None) == (cases is None):
        raise InputError("Give either example_inputs or cases.")
    model = uncompiled(model)
    cases = [example_inputs] if cases is None else cases
    tensors = [*model.parameters(), *tensors_inside(cases)]
    home = tensors[0].device.type if tensors else None
    chosen = settings_for(home, config, settings)
    with searched(model, cases, input_domains or {}, dynamic_shapes, out, chosen, progress, began) as (run, result):
        manifest, recipe = read_artifact(run.artifact)
    if progress:
        show_verdict(result, run if out else None)
    if home != chosen.device:
        model = copied_to(model, chosen.device)
    return Optimization(delivered_module(model, manifest, recipe, strict=False), result, recipe, manifest.interface)


def settings_for(home: str | None, config: str | Path | None, settings: dict[str, Any]) -> Settings:
    """The keywords as settings, for a model on the kind of device `home`."""
    if isinstance(settings.get("device"), torch.device):
        settings["device"] = settings["device"].type
    if isinstance(dtype := settings.get("autocast"), torch.dtype):
        settings["autocast"] = next((name for name, own in flags.AUTOCAST_TYPES.items() if own == dtype), str(dtype))
    settings["autocast"] = settings.get("autocast") or flags.autocast(
        "cuda" if "cuda" in (settings.get("device"), home) else "cpu"
    )
    chosen = resolve(config, **settings)
    settings["device"] = chosen.device or home
    return resolve(config, **settings)


@contextlib.contextmanager
def searched(
    model: torch.nn.Module, cases: Sequence[Any], domains: Mapping[int | str, Domain], dynamic_shapes: Any,
    out: str | Path | None, settings: Settings, progress: bool, began: float,
) -> Iterator[tuple[RunDirectory, Result]]:  # fmt: skip
    """A finished run. Without `out`, its folder ends with the block."""
    with our_packages():
        from kernelopt import runs

    with contextlib.ExitStack() as stack:
        workload = pack(model, cases, domains, stack.enter_context(unnamed_file()), dynamic_shapes)
        folder = out or stack.enter_context(
            tempfile.TemporaryDirectory(prefix="kernelopt-", ignore_cleanup_errors=True)
        )
        run = RunDirectory(Path(folder).absolute())
        workload = _with_first_weights(workload, run)
        with Progress(shown=progress) as listener:
            result = runs.optimize(run, workload, settings, True, listener, temporary=not out, began=began)
        yield run, result


def _with_first_weights(workload: LiveWorkload, run: RunDirectory) -> LiveWorkload:
    """A script that makes its weights afresh must be able to resume, so other weights are no error."""
    first = run.read_request().workload if run.request.exists() else workload
    if not isinstance(first, LiveWorkload) or first.hash != workload.hash or first.weights == workload.weights:
        return workload
    warnings.warn(
        f"{run.path} was started with other weights. What it has verified, on those and on redrawn ones, "
        "is not checked again. For a verdict on these weights, choose another `out`.",
        KernelOptWarning,
        stacklevel=5,
    )
    return msgspec.structs.replace(workload, weights=first.weights)
