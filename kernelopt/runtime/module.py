"""The module that a user gets: a second handle on the model, with a guarded `forward` that replays a recipe."""

import contextlib
import contextvars
import functools
import itertools
import threading
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from typing import Any, NamedTuple

import torch

from kernelopt.compiler import flags
from kernelopt.compiler.backend import Backend, Program
from kernelopt.compiler.detour import DETOUR
from kernelopt.compiler.size_guards import SizeGuards, marked
from kernelopt.compiler.stock import compiled_for_any_inputs
from kernelopt.compiler.tracing import room_to_compile, room_to_recompile, traced
from kernelopt.errors import KernelOptWarning, StaleEditError, describe
from kernelopt.ir.interface import Interface, Sizes
from kernelopt.ir.recipe import Mode, Recipe
from kernelopt.runtime.cuda_graph import CudaGraphs
from kernelopt.runtime.examples import Call, mapped
from kernelopt.runtime.handle import model_behind, second_handle
from kernelopt.runtime.outer_trace import is_traced, traced_call
from kernelopt.runtime.recurrent import RecordedLayers, has_recurrent_layer
from kernelopt.runtime.signature import key_of, leaves_of
from kernelopt.runtime.stock_forward import OnMiss, StockForward, own_forward
from kernelopt.runtime.verified_calls import Fit, Terms, VerifiedCalls

_MOST_ROUTES = 4096  # scalar arguments and shapes can take new values for ever
_EDIT_FAILED = "an edit does not apply here"
_NOT_IN_MODEL = "the code that they change is not in this model, on this device and torch"
_NOT_COMPILED = "Dynamo has stopped compiling, since something that the model reads keeps changing"
_FIRST_CALL = contextvars.ContextVar("first call", default=False)
_IN_RANGE: contextvars.ContextVar[Call | None] = contextvars.ContextVar("call in range", default=None)


class _Route(NamedTuple):
    """Where the calls of one kind go."""

    run: Callable[..., Any]
    signature: str = ""  # of the verified case, where the recipe runs
    miss: str | None = None
    sizes: Sizes | None = None  # in a range


def optimized_module(
    model: torch.nn.Module,
    recipe: Recipe,
    signatures: Iterable[str] | None = None,
    strict: bool = False,
    frozen: bool = False,
    edits_by_inputs: Mapping[str, frozenset[str]] | None = None,
    verified_flags: flags.Changed | None = None,
    backend: type[Backend] = Backend,
    interface: Interface | None = None,
    baseline: Mode = "default",
    on_miss: OnMiss = "compile",
) -> torch.nn.Module:
    """A second handle on `model`: the same attributes, weights and methods, with another `forward`."""
    verified = None if signatures is None else tuple(signatures)
    terms = Terms(verified, interface, verified_flags, edits_by_inputs or {}, frozen, baseline)
    model, has_range = model_behind(model), interface and interface.dimensions
    is_plain = not (recipe.edits or recipe.wants_cuda_graph or terms.frozen or has_range)
    if terms.signatures is not None and is_plain and on_miss == "compile":
        return second_handle(model, StockForward(model, recipe.mode, terms))
    return second_handle(model, Forward(model, recipe, terms, strict, on_miss, backend))


class Forward(StockForward):
    """Runs the recipe on the calls that it was verified for, and the stock model on all others."""

    def __init__(
        self,
        model: torch.nn.Module,
        recipe: Recipe,
        terms: Terms,
        strict: bool,
        on_miss: OnMiss,
        backend: type[Backend],
    ) -> None:
        self.recipe, self.strict, self._backend_type = recipe, strict, backend
        self._interface = terms.interface or Interface()
        self._lock = threading.RLock()  # first calls take turns
        super().__init__(model, "eager" if recipe.mode == "eager" else "default", terms, on_miss)

    def _prepare(self) -> None:
        self._verified, self.size_guards = VerifiedCalls(self.__wrapped__, self.terms), SizeGuards(self._interface)
        self.backend, self._compiled, self._untraced = self._programs(self.recipe)
        self._for_small = self._programs(Recipe(self.terms.baseline))[1] if self.recipe.least_elements else None
        self._routes: dict[Any, _Route] = {}
        self._verified_mode: object = None
        self._stock_by_flags: dict[Any, Callable[..., Any]] = {}
        self.edits_by_inputs: dict[str, set[str]] = {}  # the edits that ran at each signature's first call
        self._compiled_at: list[tuple[Sizes, set[str]]] = []  # in a range, with the edits that each compile took
        self._dropped: set[str] = set()
        self._first_compiles = 0

    def _programs(self, recipe: Recipe) -> tuple[Backend, Callable[..., Any], Callable[..., Any]]:
        """A backend for the recipe, and the model's forward with and without Dynamo."""
        terms, has_range = self.terms, bool(self._interface.dimensions)
        is_stock = terms.signatures is not None and not recipe.edits
        graphs = CudaGraphs(self._interface.suits_cuda_graphs)
        backend = self._backend_type(recipe, graphs, terms.frozen, is_stock, has_range)
        compiled = untraced = self._stock
        if recipe.mode != "eager" or recipe.needs_capture or recipe.wants_cuda_graph:
            compiled = traced(self._stock, backend, not has_range, self._compiler_settings, self._code)
        if (recipe.wants_cuda_graph or recipe.recurrent) and has_recurrent_layer(self.model):
            layers = RecordedLayers(backend)
            compiled, untraced = layers.around(compiled), layers.around(untraced)
        return backend, functools.partial(_in_range, compiled) if has_range else compiled, untraced

    @contextlib.contextmanager
    def _compiler_settings(self) -> Iterator[None]:
        fit = self._fit_in_range()
        with (
            room_to_compile() if _FIRST_CALL.get() else room_to_recompile(self._first_compiles),
            marked((tensor, node.axes) for node, tensor in (fit.tensors if fit else ())),
        ):
            yield

    def _note_compile(self) -> None:
        super()._note_compile()
        self._first_compiles += _FIRST_CALL.get()
        if fit := self._fit_in_range():
            self.size_guards.note(fit.sizes)

    def _fit_in_range(self) -> Fit | None:
        """Of the call that is being compiled."""
        fit = self._verified.fit(call) if (call := _IN_RANGE.get()) else None
        return fit if isinstance(fit, Fit) and fit.sizes else None

    def is_too_small(self, sizes: Sizes) -> bool:
        """Whether calls of these sizes take the stock mode, since the recipe gains nothing on them."""
        return bool(sizes) and self._interface.examples[0].elements_at(sizes) < self.recipe.least_elements

    def __reduce__(self) -> tuple[Any, ...]:
        return Forward, (self.model, self.recipe, self.terms, self.strict, self.on_miss, self._backend_type)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        model = self.model
        if is_traced():
            return traced_call(self, args, kwargs)
        if not self._admits(args, kwargs):
            return own_forward(model)(*args, **kwargs)
        leaves, structure = leaves_of(args, kwargs)
        modes = torch.is_inference_mode_enabled(), torch.is_grad_enabled(), flags.numerical(), flags.autocast_key()
        key = (structure, modes, *map(key_of, leaves))
        if (route := self._routes.get(key)) is None:
            return self._first_call(key, leaves, args, kwargs)
        self._count(route.miss)
        backend = self.backend
        programs, since = len(backend.programs), backend.runs
        result = route.run(model, *args, **kwargs)
        if backend.failure and route.signature:
            self._give_up()
        elif len(backend.programs) > programs and route.signature and not DETOUR.get():
            self._check_recompiled(route, programs, since)
        elif route.signature:
            self._check_compiled_code_ran(since)
        if DETOUR.get() and not route.miss:
            self._recount()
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

    def _stock_route(self) -> Callable[..., Any]:
        if self.on_miss != "compile":
            return self._stock
        if (now := flags.numerical()) not in self._stock_by_flags:
            self._stock_by_flags[now] = compiled_for_any_inputs(self._stock, self._code, self.mode)
        return self._stock_by_flags[now]

    def _first_call(self, key: Any, leaves: list[Any], args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        if len(self._routes) >= _MOST_ROUTES:
            cases = {} if self._interface.dimensions else self._routes.copy()
            self._routes = {old: route for old, route in cases.items() if route.signature}
        fit = self._verified.fit((args, kwargs))
        if isinstance(fit, Fit):
            fit = self._other_mode(leaves) or fit
        if isinstance(fit, Fit) and self.backend.failure and not self.strict:
            fit = _EDIT_FAILED
        if isinstance(fit, str):
            self._routes[key] = route = _Route(self._stock_route(), miss=fit)
            self._count(fit)
            return route.run(self.model, *args, **kwargs)
        self._count(None)
        token = _FIRST_CALL.set(True)
        try:
            if self._for_small and self.is_too_small(fit.sizes):
                route = _Route(self._laying_out(fit, self._for_small))
                result = route.run(self.model, *args, **kwargs)
            else:
                # In a range most calls are the first of their size, and compile nothing.
                with contextlib.nullcontext() if fit.sizes else self._lock:
                    route, result = self._first_run(fit, args, kwargs)
        finally:
            _FIRST_CALL.reset(token)
        if not self.backend.failure:
            self._routes[key] = route
        if DETOUR.get():
            self._recount()
        return result

    def _other_mode(self, leaves: list[Any]) -> str | None:
        """Why torch's flags or autocast are not the verified ones. In a range, most calls ask."""
        if (now := (flags.numerical(), flags.autocast_key())) != self._verified_mode:
            tensors = (*itertools.islice(self.model.parameters(), 1), *filter(torch.is_tensor, leaves))
            if why := self._verified.other_mode({tensor.device.type for tensor in tensors}):
                return why
            self._verified_mode = now if self._interface.dimensions else None  # cases may differ in their devices
        return None

    def _first_run(self, fit: Fit, args: tuple[Any, ...], kwargs: dict[str, Any]) -> tuple[_Route, Any]:
        backend, run = self.backend, self._laying_out(fit, self._compiled)
        programs, since = len(backend.programs), backend.runs
        result, route = run(self.model, *args, **kwargs), _Route(run, fit.signature or "any", sizes=fit.sizes)
        if backend.failure:
            self._give_up()
        elif self.terms.signatures is not None and not DETOUR.get():  # a detour says nothing of whether the edits fit
            is_new = len(backend.programs) > programs
            self._check_compiled_code_ran(since)
            if not fit.sizes:
                self._check_applied(fit.signature, since)
            elif is_new and 1 not in fit.sizes.values():
                self._check_applied_in_range(fit.signature, since)
            if is_new or not fit.sizes:
                self._check_recompiled(route, programs, since)
        # Where Dynamo found no graph, as round a recurrent layer, it would only cost time.
        has_graph = DETOUR.get() or any(program.last_run > since for program in backend.programs)
        if backend.cuda_graphs.any_recorded and not has_graph:
            route = route._replace(run=self._laying_out(fit, self._untraced))
        return route, result

    def _laying_out(self, fit: Fit, run: Callable[..., Any]) -> Callable[..., Any]:
        """Tensors with gaps or repeats are copied into the strides that were verified.

        Those for which Dynamo would compile anew, though they mean the same, are passed as plain aliases.
        """
        if not (fit.restrided or (self._interface.only_reads and fit.is_unusual)):
            return run

        def run_on_plain_tensors(model: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
            own = self._verified.fit((args, kwargs))
            plain = own.plain_tensors() if isinstance(own, Fit) else {}
            args, kwargs = mapped((args, kwargs), lambda x: plain.get(id(x), x))
            return run(model, *args, **kwargs)

        return run_on_plain_tensors

    def _check_compiled_code_ran(self, since: int) -> None:
        """Past its limit Dynamo runs the model as it is, and says so only in its log."""
        if self.backend.runs == since and len(self.backend.programs) >= torch._dynamo.config.recompile_limit:
            DETOUR.set(DETOUR.get() or _NOT_COMPILED)

    def _check_applied(self, signature: str, since: int) -> None:
        """An edit may be for some cases only."""
        ran = self.edits_by_inputs.setdefault(signature, set())
        ran |= self.edits_that_ran(since)
        missing = set(self.terms.edits_by_inputs.get(signature, ())) - ran
        self._note_missing(missing, since)

    def _check_applied_in_range(self, signature: str, since: int) -> None:
        """A range's graphs need not all hold the same edits, nor all be recorded. Only to find none is a fault."""
        ran = self.edits_by_inputs[signature] = self.backend.edits_that_ran()
        self._note_missing(set() if ran else set(self.terms.edits_by_inputs.get(signature, ())), since)

    def _note_missing(self, missing: set[str], since: int) -> None:
        if missing - self._dropped:
            self._drop(missing, _NOT_IN_MODEL)
        graph = self.recipe.dispatch("cuda_graph")
        if missing - {graph and graph.id}:  # the same code runs without its CUDA graph
            self._mark_detour(_EDIT_FAILED, [each for each in self.backend.programs if each.last_run > since])

    def _check_recompiled(self, route: _Route, programs: int, since: int) -> None:
        """No error even if strict: the data alone may have taken the model down another branch."""
        before, new = self.edits_by_inputs.get(route.signature, set()), self.backend.programs[programs:]
        if route.sizes:
            kind = self.size_guards.kind_of(route.sizes)
            before = {edit for at, edits in self._compiled_at if self.size_guards.kind_of(at) == kind for edit in edits}
            self._compiled_at.append((route.sizes, {edit for program in new for edit in program.edits}))
        if lost := before - self.edits_that_ran(since):
            self._mark_detour(f"a change to the model or its path left out these edits: {self._names(lost)}", new)

    def _mark_detour(self, why: str, programs: Iterable[Program]) -> None:
        DETOUR.set(why)
        for program in programs:
            program.detour = why

    def _give_up(self) -> None:
        """After an edit has failed, every later call takes the stock path."""
        assert self.backend.failure is not None
        if self.terms.signatures is None:
            raise self.backend.failure
        self._routes = {}
        if edits := {edit.id for edit in self.recipe.edits} - self._dropped:
            self._drop(edits, describe(self.backend.failure, 1000))
        DETOUR.set(_EDIT_FAILED)

    def _names(self, edits: set[str]) -> str:
        return ", ".join(edit.name for edit in self.recipe.edits if edit.id in edits)

    def _drop(self, edits: set[str], why: str) -> None:
        message = f"These edits do not apply: {self._names(edits)}; {why}. Optimize the model again here."
        if self.strict:
            self._routes = {}
            raise StaleEditError(message) from self.backend.failure
        self._dropped |= edits
        self._warned.add(_EDIT_FAILED)
        warnings.warn(message, KernelOptWarning, stacklevel=2)


def _in_range(compiled: Callable[..., Any], model: torch.nn.Module, /, *args: Any, **kwargs: Any) -> Any:
    """Should the call be compiled, the compiler can then tell which of its sizes vary."""
    token = _IN_RANGE.set((args, kwargs))
    try:
        return compiled(model, *args, **kwargs)
    finally:
        _IN_RANGE.reset(token)
