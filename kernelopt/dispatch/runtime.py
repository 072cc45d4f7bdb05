"""The module that a user gets: the model itself, with a guarded `forward` that replays a recipe."""

import dataclasses
import functools
import types
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import torch
from torch._dynamo.exc import BackendCompilerFailed
from torch._inductor.compile_fx import compile_fx
from torch.utils import _pytree as pytree

from kernelopt.dispatch import flags, freezing
from kernelopt.dispatch.backend import Backend
from kernelopt.dispatch.cuda_graph import GraphedCall
from kernelopt.dispatch.handle import Tie, second_handle
from kernelopt.dispatch.recompiles import private_copy, room_to_compile
from kernelopt.dispatch.results import copied
from kernelopt.errors import KernelOptWarning, StaleEditError, describe
from kernelopt.recipe import WITHOUT_CUDA_GRAPHS, Mode, Precision, Recipe


@dataclasses.dataclass(frozen=True)
class Terms:
    precision: Precision
    signatures: frozenset[str] | None  # the inputs that were verified; None while nothing is
    strict: bool
    frozen: bool
    edits_by_inputs: Mapping[str, frozenset[str]]  # by signature, the ids that ran when it was verified


def optimized_module(
    model: torch.nn.Module,
    recipe: Recipe,
    precision: Precision = "default",
    signatures: Iterable[str] | None = None,
    strict: bool = False,
    frozen: bool = False,
    edits_by_inputs: Mapping[str, frozenset[str]] | None = None,
) -> torch.nn.Module:
    """A second handle on `model`: the same class, weights and methods, with another `forward`."""
    module = second_handle(model)
    verified = None if signatures is None else frozenset(signatures)
    terms = Terms(precision, verified, strict, frozen, edits_by_inputs or {})
    module.forward = Forward(module, _stock_forward(model), recipe, terms, model)
    return module


def stock_module(model: torch.nn.Module, mode: Mode, random: bool, frozen: bool = False) -> Callable[..., Any]:
    """A baseline, exactly as a user would make it. A random model keeps eager's random numbers."""
    return model if mode == "eager" else _stock_compiled(model, mode, random, frozen)


def _stock_compiled(function: Callable[..., Any], mode: Mode, random: bool, frozen: bool) -> Callable[..., Any]:
    options = dict(torch._inductor.list_mode_options(mode)) | ({"fallback_random": True} if random else {})
    if not frozen:
        return torch.compile(function, options=options, dynamic=False)
    # A backend of its own, or Dynamo would take code that was frozen on other weights for this one's.
    compiled = torch.compile(function, backend=functools.partial(compile_fx, config_patches=options), dynamic=False)

    def call(*args: Any, **kwargs: Any) -> Any:
        before, torch._inductor.config.freezing = torch._inductor.config.freezing, True  # Dynamo reads it too
        try:
            return compiled(*args, **kwargs)
        finally:
            torch._inductor.config.freezing = before

    return call


def signature_of(args: tuple[Any, ...], kwargs: dict[str, Any]) -> str:
    """What a call's inputs must share with the verified ones, in words that can be stored."""
    named = pytree.tree_flatten_with_path((args, kwargs))[0]
    return "; ".join(sorted(f"{pytree.keystr(path[1:])} {_describe(leaf)}" for path, leaf in named))


def _describe(leaf: Any) -> str:
    if isinstance(leaf, torch.Tensor):
        strides = [stride if size > 1 else 0 for size, stride in zip(leaf.shape, leaf.stride(), strict=True)]
        return f"{leaf.device.type} {leaf.dtype} {list(leaf.shape)} strides {strides}"
    return repr(leaf) if isinstance(leaf, bool | int | float | str | None) else type(leaf).__name__


def _key(leaf: Any) -> Any:
    if isinstance(leaf, torch.Tensor):
        return leaf.shape, leaf.stride(), leaf.dtype, leaf.device
    return type(leaf), leaf if isinstance(leaf, bool | int | float | str | None) else None


def _stock_forward(model: torch.nn.Module) -> Callable[..., Any]:
    """The model's forward, as a function of the module.

    Where it can be, it is the class's own function and no wrapper of it: Dynamo cannot inline
    code from a module that is not in sys.modules, as when a model is loaded by its path.
    """
    own = vars(model).get("forward")
    if isinstance(own, Forward):
        return own.stock
    if own is None and isinstance(type(model).forward, types.FunctionType):
        return type(model).forward
    bound = model.forward
    return lambda module, *args, **kwargs: bound(*args, **kwargs)


def _inductor_or_eager(graph: torch.fx.GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    """No one has tried these inputs on Inductor, which fails on some that the model itself takes."""
    try:
        return compile_fx(graph, inputs)
    except BackendCompilerFailed:
        return graph.forward


def _copying_out(function: Callable[..., Any]) -> Callable[..., Any]:
    """Stock CUDA graph modes overwrite a result on the next call, which a drop-in must not."""
    return lambda *args, **kwargs: pytree.tree_map(copied, function(*args, **kwargs))


class Forward:
    """Runs the recipe on the calls that it was verified for, and the stock model on all others."""

    def __init__(
        self,
        module: torch.nn.Module,
        stock: Callable[..., Any],
        recipe: Recipe,
        terms: Terms,
        original: torch.nn.Module | None = None,
    ) -> None:
        self.module, self.stock, self.recipe, self.terms = module, stock, recipe, terms
        self._tie = Tie(module, module if original is None else original)
        self.backend = Backend(recipe, terms.frozen)
        self.__wrapped__ = types.MethodType(type(module).forward, module)  # for inspect.signature
        self._flags = flags.wanted_by(recipe, terms.precision)
        graphed = recipe.mode in WITHOUT_CUDA_GRAPHS
        # With no edit, what is delivered is the stock mode itself, where our backend would differ from it.
        self._is_stock = (
            terms.signatures is not None and not recipe.edits and recipe.mode != "eager" and (graphed or terms.frozen)
        )
        self._wants_graph = not self._is_stock and (graphed or bool(recipe.dispatch("cuda_graph")))
        self._compiled = self._compile()
        self._other_shapes = (
            stock if recipe.mode == "eager" else torch.compile(private_copy(stock), backend=_inductor_or_eager)
        )
        self._routes: dict[Any, Callable[..., Any]] = {}
        self._graphs: dict[Any, GraphedCall] = {}
        self.edits_by_inputs: dict[str, set[str]] = {}  # the compiled edits that ran at each signature's first call
        self._dropped: set[str] = set()
        self._warned: set[str] = set()
        self._weights: object = None
        self.graph_failure = ""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles afresh, for the copied weights."""
        return Forward, (self.module, self.stock, self.recipe, self.terms)

    def _compile(self) -> Callable[..., Any]:
        if self._is_stock:
            compiled = _stock_compiled(private_copy(self.stock), self.recipe.mode, False, self.terms.frozen)
            return _copying_out(compiled) if self.recipe.mode in WITHOUT_CUDA_GRAPHS else compiled
        if self.recipe.mode == "eager" and not self.recipe.needs_capture:
            return self.stock
        return torch.compile(private_copy(self.stock), backend=self.backend, dynamic=False)

    def _thaw_if_changed(self) -> None:
        """Our own folded values follow the weights by themselves. CUDA graphs and Inductor's constants do not."""
        weights = freezing.stamp([*self.module.parameters(), *self.module.buffers()])
        if self._weights not in (None, weights):
            self._routes.clear()
            self._graphs.clear()
            if self._is_stock:
                self._compiled = self._compile()
        self._weights = weights

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.stock(self.module, *args, **kwargs)
        self._tie.follow()
        flat = not kwargs and all(isinstance(arg, torch.Tensor) for arg in args)
        leaves, spec = (list(args), None) if flat else pytree.tree_flatten((args, kwargs))
        if reason := self._unsupported(leaves):
            self._warn(reason)
            with self._tie.hooking_once():
                return self.stock(self.module, *args, **kwargs)
        if self.terms.frozen and (self._is_stock or self._wants_graph):
            self._thaw_if_changed()
        key = (spec, torch.is_inference_mode_enabled(), *map(_key, leaves))
        if (graph := self._graphs.get(key)) and graph.is_current():
            return graph(leaves)
        with flags.applied(self._flags), torch.no_grad():
            route = self._routes.get(key)
            if route is None or graph:
                with self._tie.hooking_once():
                    return self._first_call(key, args, kwargs)
            programs, since = len(self.backend.programs), self.backend.runs
            result = route(self.module, *args, **kwargs)
            if len(self.backend.programs) > programs:
                self._check_recompiled(signature_of(args, kwargs), since, stacklevel=6)
            return result

    def call_unrecorded(self, *args: Any, **kwargs: Any) -> Any:
        """Run the compiled program itself, never a CUDA graph of it."""
        with flags.applied(self._flags):
            return self._compiled(self.module, *args, **kwargs)

    def edits_that_ran(self) -> set[str]:
        settings = [self.recipe.dispatch("cudnn_benchmark"), self.recipe.dispatch("cublaslt")]
        settings.append(self.recipe.dispatch("cuda_graph") if self._graphs else None)
        return self.backend.edits_that_ran() | {edit.id for edit in settings if edit}

    def _unsupported(self, leaves: list[Any]) -> str | None:
        if self.module.training:
            return "the model is in training mode (call .eval())"
        if torch.is_grad_enabled():
            tensors = (*self.module.parameters(), *filter(torch.is_tensor, leaves))
            if any(tensor.requires_grad for tensor in tensors):
                return "gradients are on (call it under torch.no_grad())"
        return "autocast is on" if torch._C._is_any_autocast_enabled() else None

    def _first_call(self, key: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        signature = signature_of(args, kwargs)
        if self.terms.signatures is not None and signature not in self.terms.signatures:
            self._warn("these inputs differ in shape, type or layout from those that were verified", stacklevel=6)
            self._routes[key] = self._other_shapes
            return self._other_shapes(self.module, *args, **kwargs)
        since = self.backend.runs
        with room_to_compile():
            result = self._compile_and_run(args, kwargs)
        self._routes[key] = self._compiled
        self._graphs.pop(key, None)
        if self._wants_graph:
            try:
                self._graphs[key] = GraphedCall(self._compiled, self.module, *pytree.tree_flatten((args, kwargs)))
            except Exception as error:
                self.graph_failure = describe(error, 300)
        if self.terms.signatures is not None and self.backend.failure is None:
            self._check_applied(signature, since)
            self._check_recompiled(signature, since, stacklevel=7)
        return result

    def _check_applied(self, signature: str, since: int) -> None:
        """An edit may be for some cases only. Where it is not known for which, it is missed once all have run."""
        ran = self.edits_by_inputs.setdefault(signature, set())
        ran |= self.backend.edits_that_ran(since)
        missing = set(self.terms.edits_by_inputs.get(signature, ())) - ran
        if self.edits_by_inputs.keys() == self.terms.signatures:
            missing |= {edit.id for edit in self.recipe.edits} - self.edits_that_ran()
        if missing - self._dropped:
            self._drop(missing, "the code that they change is not in this model, on this device and torch")

    def _check_recompiled(self, signature: str, since: int, stacklevel: int) -> None:
        """No error even if strict: the data alone may have taken the model down another branch."""
        if lost := self.edits_by_inputs.get(signature, set()) - self.backend.edits_that_ran(since):
            reason = f"a change to the model or its path left out these edits: {self._names(lost)}"
            self._warn(reason, stacklevel)

    def _names(self, edits: set[str]) -> str:
        return ", ".join(edit.name for edit in self.recipe.edits if edit.id in edits)

    def _compile_and_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._compiled(self.module, *args, **kwargs)
        except Exception:
            if self.backend.failure is None or self.terms.signatures is None or not self.recipe.edits:
                raise
        self._drop({edit.id for edit in self.recipe.edits}, describe(self.backend.failure, 300))
        self._compiled = self._other_shapes
        return self._compiled(self.module, *args, **kwargs)

    def _drop(self, edits: set[str], why: str) -> None:
        message = f"These edits do not apply: {self._names(edits)}; {why}. Optimize the model again here."
        if self.terms.strict:
            self._routes.clear()
            self._graphs.clear()
            raise StaleEditError(message)
        self._dropped |= edits
        warnings.warn(message, KernelOptWarning, stacklevel=2)

    def _warn(self, reason: str, stacklevel: int = 5) -> None:
        """`stacklevel` reaches past `Module.__call__`, to the user's line."""
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"KernelOpt is running the stock model: {reason}.", KernelOptWarning, stacklevel=stacklevel)
