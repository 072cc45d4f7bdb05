"""`kernelopt.export`: a delivered module as an AOTInductor package, which runs without KernelOpt."""

import functools
import itertools
import os
import tempfile
import warnings
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import torch
from torch._inductor import aoti_load_package, list_mode_options

from kernelopt.compiler import flags
from kernelopt.errors import InputError, KernelOptError, KernelOptWarning, StorageError, describe
from kernelopt.ir.interface import Autocast, Dimension, Interface
from kernelopt.ir.recipe import WITHOUT_CUDA_GRAPHS, Recipe
from kernelopt.record import Record
from kernelopt.runtime.examples import Call, inputs_like, laid_out, mapped
from kernelopt.runtime.export_accuracy import Mismatch, error_ratio
from kernelopt.runtime.export_call import function_of_tensors, nodes_of, unusual_inputs
from kernelopt.runtime.export_graph import Calls, EditedGraph, edited_graph, missing_edits
from kernelopt.runtime.export_package import Parameters, compile_package, edited_root, stock_root
from kernelopt.runtime.export_trials import Trials
from kernelopt.runtime.handle import second_handle
from kernelopt.runtime.loading import forward_of
from kernelopt.runtime.module import Forward
from kernelopt.runtime.outer_trace import tensors_in
from kernelopt.runtime.stock_forward import StockForward, own_forward
from kernelopt.runtime.verified_calls import Fit, VerifiedCalls


class Package(Record, frozen=True):
    """What `export` wrote."""

    path: str
    inputs: tuple[str, ...]  # the tensors that it takes: those by position, then those by keyword
    dimensions: tuple[Dimension, ...]  # none where shapes are fixed
    autocast: Autocast | None  # built in: the caller needs none
    edits: tuple[str, ...]
    left_out: dict[str, str]  # why, by the name of each edit that it lacks
    checked: tuple[dict[str, int], ...]  # the sizes at which it was compared with the model
    error_ratio: float  # its error against float64, over the model's own
    speedup: float | None = None  # over the stock model's package, at the largest size; None unless it was measured
    speedup_at_smallest: float | None = None  # of a range

    def __str__(self) -> str:
        scope = ", ".join(map(str, self.dimensions)) or "fixed shapes"
        lines = [
            f"Wrote {self.path}, for {scope}{f', with {self.autocast} autocast built in' if self.autocast else ''}.",
            f"It takes {', '.join(self.inputs)}.",
            f"Its error against float64 is {self.error_ratio:.2g} times the model's.",
            f"Edits: {', '.join(self.edits) or 'none, so it is the stock package'}.",
            *(f"Left out: {name}, since {why}." for name, why in self.left_out.items()),
        ]
        if self.speedup is not None:
            small = self.speedup_at_smallest
            where = f" at the largest size, and {small:.2f}x at the smallest" if small else ""
            lines.append(f"It is {self.speedup:.2f}x as fast as the stock model's package{where}.")
        return "\n".join(lines)


def export(
    module: torch.nn.Module,
    path: str | Path,
    example_inputs: Any = None,
    example_kwargs: Mapping[str, Any] | None = None,
    *,
    measure: bool | None = None,
) -> Package:
    """Write an AOTInductor package of a delivered module, for its verified shapes and its present weights.

    The package is first checked against the model, on `example_inputs` (as for `optimize`) cut and repeated to each
    size, or else on drawn values. An edit that cannot be exported is left out with a warning. `measure` also compiles
    the stock model's package and times both; by default that is done where an edit is left out.
    """
    forward = forward_of(module, "export")
    if not isinstance(path, str | os.PathLike) or Path(path).suffix != ".pt2" or Path(path).is_dir():
        raise InputError(f"export() takes the path of a file that ends in .pt2, not {path!r}.")
    if hasattr(forward, "serving"):
        raise InputError("A module for generation cannot be exported: its loop is Python. Ship its artifact.")
    if forward.model.training:
        raise InputError("export() needs the model in eval mode. Call .eval() first.")
    path = Path(path)
    with _scratch_beside(path) as scratch, torch.inference_mode(False), torch.no_grad(), torch._C._DisableAutocast():
        exporter = _Exporter(forward, _given(example_inputs, example_kwargs), Path(scratch))
        built, package = exporter.best(path, measure)
        try:
            with built.open("rb") as file:
                os.fsync(file.fileno())
            built.replace(path)
        except OSError as error:
            raise StorageError(f"Cannot write {path}: {error.strerror}.") from None
    if package.left_out:
        warnings.warn(str(package), KernelOptWarning, stacklevel=2)
    return package


def _scratch_beside(path: Path) -> tempfile.TemporaryDirectory[str]:
    """On the same file system, so that the package appears whole or not at all."""
    try:
        path.parent.mkdir(parents=True, exist_ok=True)
        return tempfile.TemporaryDirectory(prefix=".export-", dir=path.parent.absolute())
    except OSError as error:
        raise StorageError(f"Cannot write {path}: {error.strerror}.") from None


def _given(inputs: Any, kwargs: Mapping[str, Any] | None) -> Call | None:
    if inputs is None and kwargs is None:
        return None
    if isinstance(inputs, Mapping):
        return (), {**inputs, **(kwargs or {})}
    return () if inputs is None else tuple(inputs) if isinstance(inputs, list | tuple) else (inputs,), dict(
        kwargs or {}
    )


class _Exporter:
    def __init__(self, forward: StockForward, given: Call | None, scratch: Path) -> None:
        self._forward, self._model = forward, forward.model
        self._interface = interface = forward.terms.interface or Interface()
        self._recipe = forward.recipe if isinstance(forward, Forward) else Recipe(forward.mode)
        self._paths = (scratch / f"{count}.pt2" for count in itertools.count())
        self._device = self._device_for(given)
        call, self._fit = self._verified_call(given)
        tensors = tensors_in(call)
        # The hooks on the model itself run, as in a call of the delivered module.
        function = function_of_tensors(second_handle(self._model, own_forward(self._model)), call)
        typical = interface.timed[0] if interface.timed else {}
        sizes = {each.name: max(typical.get(each.name, each.high), 2) for each in interface.dimensions}
        devices = [tensor.device for tensor in tensors]
        self._calls = Calls(function, nodes_of(self._fit, tensors), devices, interface.dimensions, sizes)
        self._parameters = Parameters(call)
        self._trials = Trials(self._model, self._calls, interface, tensors, bool(given), self._device)

    def best(self, path: Path, measure: bool | None) -> tuple[Path, Package]:
        """The checked package with the most edits: all that can be traced, else all but one, else none."""
        graph, left_out = self._graph({})
        applied = sorted(graph.applied) if graph else []
        spared, traced_without, first_failure = iter(applied if applied[1:] else ()), left_out, ""
        while graph:
            try:
                built, package, ratio = self._checked(graph)
                break
            except (InputError, torch.OutOfMemoryError):
                raise
            except Exception as error:
                first_failure = first_failure or _why(error)
            graph, left_out = None, dict.fromkeys(applied, first_failure) | traced_without
            while not graph and (suspect := next(spared, None)):
                graph, why = self._graph(traced_without | {suspect: first_failure})
                left_out = why if graph else left_out
        else:
            built, package, ratio = self._checked_stock()
        missing = missing_edits(self._forward, self._fit, graph, left_out) if isinstance(self._forward, Forward) else {}
        if self._recipe.wants_cuda_graph and not self._recipe.dispatch("cuda_graph"):
            missing["CUDA graph"] = "it acts round the graph, at run time"
        speedups = self._speedups(package) if graph and (bool(missing) if measure is None else measure) else ()
        edits = tuple(edit.name for edit in self._recipe.edits if graph and edit.id in graph.applied)
        interface, checked = self._interface, tuple(dict(sizes) for sizes in self._trials.sizes)
        inputs = tuple(self._parameters.places)
        return built, Package(
            str(path), inputs, interface.dimensions, interface.autocast, edits, missing, checked, ratio, *speedups
        )

    def _device_for(self, given: Call | None) -> torch.device:
        held = (tensor.device for tensor in (*tensors_in(given), *self._model.parameters(), *self._model.buffers()))
        kinds = {tensor.like.device for example in self._interface.examples for tensor in example.tensors}
        if "cuda" in kinds and not torch.cuda.is_available():
            raise InputError("This module was verified on a GPU, and there is none here. Export it where it will run.")
        return next((each for each in held if each.type == "cuda"), torch.device("cuda" if "cuda" in kinds else "cpu"))

    def _verified_call(self, given: Call | None) -> tuple[Call, Fit]:
        interface, verified = self._interface, VerifiedCalls(self._forward.__wrapped__, self._forward.terms)
        if not (given or interface.examples):
            raise InputError("This artifact does not describe its inputs. Pass export() example_inputs too.")
        if given:
            call = mapped(given, lambda tensor: laid_out(tensor.detach(), tensor.stride()))
        else:
            call = inputs_like(
                interface.examples[0], {each.name: each.low for each in interface.dimensions}, self._device
            )
        fit = verified.fit(call)
        if isinstance(fit, str):
            raise InputError(f"export() needs a call that was verified, but {fit}.")
        if odd := unusual_inputs(call):
            raise InputError(
                f"A package takes only tensors, and the model takes a {odd[0]}. Optimize a wrapper that does."
            )
        with flags.autocasting(self._device.type, interface.autocast):
            if other := verified.other_mode({self._device.type}):
                raise InputError(f"The module cannot be exported as it was verified: {other}.")
        return call, fit

    def _graph(self, without: Mapping[str, str]) -> tuple[EditedGraph | None, dict[str, str]]:
        if not isinstance(self._forward, Forward):
            return None, {}
        with flags.autocasting(self._device.type, self._interface.autocast, cache_enabled=False):
            return edited_graph(self._forward, self._calls, without, alone=True)

    def _compiled(self, root: torch.nn.Module, options: Mapping[str, Any]) -> tuple[Path, Callable[..., Any]]:
        """The file, and the loaded package as a function of the call's tensors."""
        mode, path = WITHOUT_CUDA_GRAPHS.get(self._recipe.mode, self._recipe.mode), next(self._paths)
        options = {**list_mode_options("default" if mode == "eager" else mode), **options}
        compile_package(root, self._calls, self._parameters, self._trials.tensors(self._calls.sizes), options, path)
        loaded = aoti_load_package(str(path), device_index=-1 if self._device.index is None else self._device.index)

        def run(*tensors: torch.Tensor) -> Any:
            args, kwargs = self._parameters.spelt(tensors)
            return loaded(*args, **kwargs)

        return path, run

    @functools.cached_property
    def _stock(self) -> tuple[Path, Callable[..., Any]]:
        root = stock_root(self._model, self._calls, self._parameters, self._device.type, self._interface.autocast)
        try:
            return self._compiled(root, {})
        except KernelOptError:
            raise
        except Exception as error:
            raise InputError(f"Torch cannot export this model: {describe(error, 1500)}") from error

    def _checked(self, graph: EditedGraph) -> tuple[Path, Callable[..., Any], float]:
        layout = self._recipe.dispatch("channels_last") or self._recipe.dispatch("contiguous")
        options = {"layout_optimization": False} if layout and layout.id in graph.applied else {}
        path, package = self._compiled(edited_root(self._model, graph, self._parameters), options)
        trials = self._trials
        return (
            path,
            package,
            error_ratio(trials.errors(package), trials.is_coarse, lambda: trials.errors(self._stock[1])),
        )

    def _checked_stock(self) -> tuple[Path, Callable[..., Any], float]:
        path, package = self._stock
        try:
            return path, package, error_ratio(self._trials.errors(package), False, None)
        except Mismatch as error:
            raise InputError(
                f"Nothing was written: even torch's package of the stock model is wrong, as {error}."
            ) from None

    def _speedups(self, package: Callable[..., Any]) -> list[float]:
        """Nothing where only the edited model can be exported."""
        try:
            stock, sizes = self._stock[1], self._trials.sizes
        except InputError:
            return []
        return [self._trials.speedup(package, stock, each) for each in (sizes[-1], sizes[0])[: len(sizes)]]


def _why(error: Exception) -> str:
    if isinstance(error, Mismatch):
        return f"the package with it failed its check: {error}"
    return f"AOTInductor failed on it ({describe(error, 1500)})"
