"""The module that a user gets: the model itself, with a guarded `forward` that replays a recipe."""

import types
import warnings
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils import _pytree as pytree

from kernelopt.dispatch import flags
from kernelopt.dispatch.backend import Backend
from kernelopt.dispatch.cuda_graph import GraphedCall
from kernelopt.errors import KernelOptWarning, StaleEditError, describe
from kernelopt.recipe import WITHOUT_CUDA_GRAPHS, Mode, Precision, Recipe

# Dynamo keeps its entries on the model's code, for all backends together, and by default runs
# that code unedited from the ninth on.
_DYNAMO_LIMITS = {"recompile_limit": 4096, "accumulated_recompile_limit": 4096}


def optimized_module(
    model: torch.nn.Module,
    recipe: Recipe,
    precision: Precision = "default",
    signatures: Iterable[str] | None = None,
    strict: bool = False,
) -> torch.nn.Module:
    """A second handle on `model`: the same class, weights and methods, with another `forward`."""
    module = object.__new__(type(model))
    vars(module).update(vars(model))
    vars(module).pop("_compiled_call_impl", None)
    own = vars(model).get("forward")
    stock = own.stock if isinstance(own, Forward) else _stock_forward(own)
    module.forward = Forward(module, stock, recipe, precision, signatures, strict)
    return module


def stock_module(model: torch.nn.Module, mode: Mode, random: bool) -> Callable[..., Any]:
    """A baseline, exactly as a user would make it. A random model keeps eager's random numbers."""
    if mode == "eager":
        return model
    options = dict(torch._inductor.list_mode_options(mode)) | ({"fallback_random": True} if random else {})
    return torch.compile(model, options=options, dynamic=False)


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


def _class_forward(module: torch.nn.Module, *args: Any, **kwargs: Any) -> Any:
    return type(module).forward(module, *args, **kwargs)


def _stock_forward(own: Callable[..., Any] | None) -> Callable[..., Any]:
    return _class_forward if own is None else lambda module, *args, **kwargs: own(*args, **kwargs)


def _private_copy(function: Any) -> Callable[..., Any]:
    """Dynamo's entries then go with the module, instead of piling up on code that all share."""
    return types.FunctionType(function.__code__.replace(), function.__globals__, closure=function.__closure__)


def _copying_out(function: Callable[..., Any]) -> Callable[..., Any]:
    """Stock CUDA graph modes overwrite a result on the next call, which a drop-in must not."""
    return lambda *args, **kwargs: pytree.tree_map_only(torch.Tensor, torch.clone, function(*args, **kwargs))


class Forward:
    """Runs the recipe on the calls that it was verified for, and the stock model on all others."""

    def __init__(
        self,
        module: torch.nn.Module,
        stock: Callable[..., Any],
        recipe: Recipe,
        precision: Precision,
        signatures: Iterable[str] | None,
        strict: bool,
    ) -> None:
        self.module, self.stock, self.recipe = module, stock, recipe
        self.backend = Backend(recipe)
        self.__wrapped__ = types.MethodType(type(module).forward, module)  # for inspect.signature
        self._precision, self._strict = precision, strict
        self._signatures = None if signatures is None else frozenset(signatures)
        self._flags = flags.wanted_by(recipe, precision)
        self._wants_graph = recipe.mode in WITHOUT_CUDA_GRAPHS or bool(recipe.dispatch("cuda_graph"))
        self._compiled = stock
        if self._wants_graph and not recipe.edits:
            self._wants_graph = False
            self._compiled = _copying_out(torch.compile(_private_copy(stock), mode=recipe.mode, dynamic=False))
        elif recipe.mode != "eager" or recipe.needs_capture:
            self._compiled = torch.compile(_private_copy(stock), backend=self.backend, dynamic=False)
        self._other_shapes = stock if recipe.mode == "eager" else torch.compile(_private_copy(stock))
        self._routes: dict[Any, Callable[..., Any]] = {}
        self._graphs: dict[Any, GraphedCall] = {}
        self._seen: set[str] = set()
        self._warned: set[str] = set()
        self.graph_failure = ""

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles afresh, for the copied weights."""
        return Forward, (self.module, self.stock, self.recipe, self._precision, self._signatures, self._strict)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if torch.compiler.is_compiling():
            return self.stock(self.module, *args, **kwargs)
        flat = not kwargs and all(isinstance(arg, torch.Tensor) for arg in args)
        leaves, spec = (list(args), None) if flat else pytree.tree_flatten((args, kwargs))
        if reason := self._unsupported(leaves):
            self._warn(reason)
            return self.stock(self.module, *args, **kwargs)
        key = (spec, torch.is_inference_mode_enabled(), *map(_key, leaves))
        if (graph := self._graphs.get(key)) and graph.is_current():
            return graph(leaves)
        with flags.applied(self._flags), torch.no_grad():
            route = self._routes.get(key)
            if route is None or graph:
                return self._first_call(key, args, kwargs)
            return route(self.module, *args, **kwargs)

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
        if self._signatures is not None and signature not in self._signatures:
            self._warn("these inputs differ in shape, type or layout from those that were verified")
            self._routes[key] = self._other_shapes
            return self._other_shapes(self.module, *args, **kwargs)
        with torch._dynamo.config.patch(_DYNAMO_LIMITS):
            result = self._compile_and_run(args, kwargs)
        self._routes[key] = self._compiled
        self._graphs.pop(key, None)
        if self._wants_graph:
            try:
                self._graphs[key] = GraphedCall(self._compiled, self.module, *pytree.tree_flatten((args, kwargs)))
            except Exception as error:
                self.graph_failure = describe(error, 300)
        self._seen.add(signature)
        if self._seen == self._signatures and self.backend.failure is None:
            ran = self.edits_that_ran()
            if dropped := [edit.name for edit in self.recipe.edits if edit.id not in ran]:
                self._drop(dropped, "the code that they change is not in this model, on this device and torch")
        return result

    def _compile_and_run(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
        try:
            return self._compiled(self.module, *args, **kwargs)
        except Exception:
            if self.backend.failure is None or self._signatures is None or not self.recipe.edits:
                raise
        self._drop([edit.name for edit in self.recipe.edits], describe(self.backend.failure, 300))
        self._compiled = self._other_shapes
        return self._compiled(self.module, *args, **kwargs)

    def _drop(self, names: list[str], why: str) -> None:
        message = f"These edits do not apply: {', '.join(names)}; {why}. Optimize the model again here."
        if self._strict:
            self._routes.clear()
            self._graphs.clear()
            raise StaleEditError(message)
        warnings.warn(message, KernelOptWarning, stacklevel=2)

    def _warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(f"KernelOpt is running the stock model: {reason}.", KernelOptWarning, stacklevel=5)
