"""The module that a user gets: a second handle on the model, with a guarded `forward` that replays a recipe."""

import contextlib
import dataclasses
import threading
import warnings
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import torch
from torch.compiler import is_compiling
from torch.utils import _pytree as pytree

from kernelopt.compiler import flags
from kernelopt.compiler.backend import Backend
from kernelopt.compiler.stock import compiled_for_any_inputs
from kernelopt.compiler.tracing import room_to_compile, traced
from kernelopt.errors import KernelOptWarning, StaleEditError, describe
from kernelopt.ir.recipe import Recipe
from kernelopt.runtime.cuda_graph import CudaGraphs
from kernelopt.runtime.handle import model_behind, second_handle
from kernelopt.runtime.recurrent import RecordedLayers, has_recurrent_layer
from kernelopt.runtime.signature import key_of, signature_of
from kernelopt.runtime.stock_forward import StockForward, own_forward

_MOST_ROUTES = 4096  # scalar arguments and shapes can take new values for ever
_PLAIN = frozenset({torch.Tensor, bool, int, float, str, type(None)})  # arguments that hold no others


@dataclasses.dataclass(frozen=True)
class Terms:
    """What a recipe was verified under."""

    signatures: frozenset[str] | None  # of the inputs; None while nothing is verified
    flags: flags.Changed | None  # None for whichever are set
    strict: bool
    frozen: bool
    edits_by_inputs: Mapping[str, frozenset[str]]  # by signature, the ids that ran


def optimized_module(
    model: torch.nn.Module,
    recipe: Recipe,
    signatures: Iterable[str] | None = None,
    strict: bool = False,
    frozen: bool = False,
    edits_by_inputs: Mapping[str, frozenset[str]] | None = None,
    verified_flags: flags.Changed | None = None,
    backend: type[Backend] = Backend,
) -> torch.nn.Module:
    """A second handle on `model`: the same attributes, weights and methods, with another `forward`."""
    model = model_behind(model)
    if signatures is not None and not (recipe.edits or recipe.wants_cuda_graph or frozen):
        return second_handle(model, StockForward(model, recipe.mode))
    verified = None if signatures is None else frozenset(signatures)
    terms = Terms(verified, verified_flags, strict, frozen, edits_by_inputs or {})
    return second_handle(model, Forward(model, recipe, terms, backend))


class Forward(StockForward):
    """Runs the recipe on the calls that it was verified for, and the stock model on all others."""

    def __init__(self, model: torch.nn.Module, recipe: Recipe, terms: Terms, backend: type[Backend]) -> None:
        self.recipe, self.terms, self._backend_type = recipe, terms, backend
        self._lock = threading.RLock()  # first calls take turns
        self._is_first_call = False
        super().__init__(model, "eager" if recipe.mode == "eager" else "default")

    def _prepare(self) -> None:
        model, recipe = self.model, self.recipe
        self.backend = self._backend_type(
            recipe, CudaGraphs(), self.terms.frozen, self.terms.signatures is not None and not recipe.edits
        )
        self._compiled = self._untraced = self._stock
        if recipe.mode != "eager" or recipe.needs_capture or recipe.wants_cuda_graph:
            self._compiled = traced(self._stock, self.backend, settings=self._compiler_settings, watch=self._code)
        if (recipe.wants_cuda_graph or recipe.recurrent) and has_recurrent_layer(model):
            layers = RecordedLayers(self.backend)
            self._compiled, self._untraced = layers.around(self._compiled), layers.around(self._stock)
        self._routes: dict[Any, Callable[..., Any]] = {}
        self._stock_by_flags: dict[Any, Callable[..., Any]] = {}
        self.edits_by_inputs: dict[str, set[str]] = {}  # the edits that ran at each signature's first call
        self._dropped: set[str] = set()

    def _compiler_settings(self) -> contextlib.AbstractContextManager[None]:
        return room_to_compile() if self._is_first_call else contextlib.nullcontext()

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self.model, self.recipe, self.terms, self._backend_type)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        if is_compiling() or not self._admits(args, kwargs):
            return own_forward(model)(*args, **kwargs)
        flat = not kwargs and _PLAIN.issuperset(map(type, args))
        leaves, spec = (list(args), None) if flat else pytree.tree_flatten((args, kwargs))
        key = (
            spec,
            torch.is_inference_mode_enabled(),
            torch.is_grad_enabled(),
            flags.numerical(),
            *map(key_of, leaves),
        )
        if (route := self._routes.get(key)) is None:
            return self._first_call(key, leaves, args, kwargs)
        backend = self.backend
        programs, since = len(backend.programs), backend.runs
        result = route(model, *args, **kwargs)
        if backend.failure and (route is self._compiled or backend.runs > since):
            self._give_up()
        elif len(backend.programs) > programs and route is self._compiled:
            self._check_recompiled(signature_of(args, kwargs), since)
        return result

    def call_unrecorded(self, *args: Any, **kwargs: Any) -> Any:
        """Run the compiled program itself, never a CUDA graph of it."""
        self.backend.cuda_graphs.paused = True
        try:
            result = self._compiled(self.model, *args, **kwargs)
        finally:
            self.backend.cuda_graphs.paused = False
        if self.backend.failure:
            raise self.backend.failure
        return result

    @property
    def graph_failure(self) -> str:
        return self.backend.cuda_graphs.failure

    def edits_that_ran(self, since: int = 0) -> set[str]:
        graph = self.recipe.dispatch("cuda_graph")
        recorded = {graph.id} if graph and self.backend.cuda_graphs.any_recorded else set()
        return self.backend.edits_that_ran(since) | recorded

    def _unverified(self, signature: str, leaves: list[Any]) -> str | None:
        terms = self.terms
        if terms.signatures is not None and signature not in terms.signatures:
            return "these inputs differ in shape, type or layout from those that were verified"
        devices = {tensor.device.type for tensor in (*self.model.parameters(), *filter(torch.is_tensor, leaves))}
        if terms.flags is not None and (differences := flags.differences(terms.flags, devices)):
            return f"torch's flags differ from those that it was verified under ({'; '.join(differences)})"
        return None

    def _stock_route(self) -> Callable[..., Any]:
        if (now := flags.numerical()) not in self._stock_by_flags:
            self._stock_by_flags[now] = compiled_for_any_inputs(self._stock, self._code, self.mode)
        return self._stock_by_flags[now]

    def _first_call(self, key: Any, leaves: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(self._routes) >= _MOST_ROUTES:
            self._routes = {old: route for old, route in self._routes.copy().items() if route is self._compiled}
        signature = signature_of(args, kwargs)
        if reason := self._unverified(signature, leaves):
            self._warn(reason)
        if reason or (self.backend.failure and not self.terms.strict):
            self._routes[key] = route = self._stock_route()
            return route(self.model, *args, **kwargs)
        with self._lock:
            since, self._is_first_call = self.backend.runs, True
            try:
                result = self._compiled(self.model, *args, **kwargs)
            finally:
                self._is_first_call = False
            if self.backend.failure:
                self._give_up()
                return result
            if self.terms.signatures is not None:
                self._check_applied(signature, since)
                self._check_recompiled(signature, since)
            # Where Dynamo found no graph, as round a recurrent layer, it would only cost time.
            ran_graph = any(program.last_run > since for program in self.backend.programs)
            is_traced = ran_graph or not self.backend.cuda_graphs.any_recorded
            self._routes[key] = self._compiled if is_traced else self._untraced
        return result

    def _check_applied(self, signature: str, since: int) -> None:
        """An edit may be for some cases only."""
        ran = self.edits_by_inputs.setdefault(signature, set())
        ran |= self.edits_that_ran(since)
        missing = set(self.terms.edits_by_inputs.get(signature, ())) - ran
        if missing - self._dropped:
            self._drop(missing, "the code that they change is not in this model, on this device and torch")

    def _check_recompiled(self, signature: str, since: int) -> None:
        """No error even if strict: the data alone may have taken the model down another branch."""
        if lost := self.edits_by_inputs.get(signature, set()) - self.edits_that_ran(since):
            reason = f"a change to the model or its path left out these edits: {self._names(lost)}"
            self._warn(reason)

    def _give_up(self) -> None:
        """After an edit has failed, every later call takes the stock path."""
        assert self.backend.failure is not None
        if self.terms.signatures is None:
            raise self.backend.failure
        self._routes = {}
        if edits := {edit.id for edit in self.recipe.edits} - self._dropped:
            self._drop(edits, describe(self.backend.failure, 1000))

    def _names(self, edits: set[str]) -> str:
        return ", ".join(edit.name for edit in self.recipe.edits if edit.id in edits)

    def _drop(self, edits: set[str], why: str) -> None:
        message = f"These edits do not apply: {self._names(edits)}; {why}. Optimize the model again here."
        if self.terms.strict:
            self._routes = {}
            raise StaleEditError(message) from self.backend.failure
        self._dropped |= edits
        warnings.warn(message, KernelOptWarning, stacklevel=2)
