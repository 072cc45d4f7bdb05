"""The `forward` of a fallback artifact, which is the stock mode itself, and the checks that every `forward` makes."""

import contextvars
import inspect
import itertools
import traceback
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Literal

import torch
from torch._C import _are_functorch_transforms_active, _is_tracing, _len_torch_dispatch_stack, _len_torch_function_stack
from torch.autograd import forward_ad
from torch.utils import _pytree as pytree
from torch.utils._device import DeviceContext

from kernelopt.compiler.code_watch import CodeWatch
from kernelopt.compiler.detour import DETOUR
from kernelopt.compiler.stock import compiled_for_any_inputs
from kernelopt.errors import KernelOptWarning, UnverifiedCall
from kernelopt.ir.recipe import Mode
from kernelopt.runtime.outer_trace import is_traced, traced_call
from kernelopt.runtime.statistics import Statistics
from kernelopt.runtime.verified_calls import Terms

OnMiss = Literal["compile", "eager", "error"]
UNCOUNTED = contextvars.ContextVar("uncounted", default=False)  # set for the calls that only warm a module up
_BETWEEN = ("kernelopt.", "torch.nn.", "torch.utils._contextlib", "functools", "transformers.")


class StockForward:
    """Runs the model in a stock mode, on any inputs. It adds only the guards that Dynamo lacks."""

    def __init__(self, model: torch.nn.Module, mode: Mode, terms: Terms, on_miss: OnMiss = "compile") -> None:
        self.model, self.mode, self.terms, self.on_miss = model, mode, terms, on_miss
        self.statistics = Statistics()
        self._warned: set[str] = set()
        self._start()

    def _start(self) -> None:
        """Forget all that was compiled."""
        self.__wrapped__ = own_forward(self.model)  # by this name for inspect.signature
        self._stock, self._code = _unbound(self.__wrapped__, self.model), CodeWatch(self.model, self._note_compile)
        self.__code__ = self._stock.__code__  # torch.export reads it
        self._prepare()

    def _prepare(self) -> None:
        self._compiled = compiled_for_any_inputs(self._stock, self._code, self.mode)

    def _note_compile(self) -> None:
        self.statistics.compiled += 1

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy compiles afresh, for the copied weights."""
        return StockForward, (self.model, self.mode, self.terms)

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        if is_traced():
            return traced_call(self, args, kwargs)
        if not self._admits(args, kwargs):
            return own_forward(self.model)(*args, **kwargs)
        self._count(None)
        result = self._compiled(self.model, *args, **kwargs)
        if DETOUR.get():
            self._recount()
        return result

    def _admits(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> bool:
        """Whether compiled code may serve the call. Any that the model's code has outdated is forgotten first."""
        if _is_tracing():
            return False
        if DETOUR.get():  # left by a call that raised
            DETOUR.set(None)
        if self.model.training:
            reason = "the model is in training mode (call .eval())"
        elif torch.is_grad_enabled() and _wants_gradients(self.model, (args, kwargs)):
            reason = "gradients are on (call it under torch.no_grad())"
        # Dynamo would drop a tangent, and would give up on the code for good under the other two.
        elif forward_ad._current_level >= 0 or _are_functorch_transforms_active() or _len_torch_dispatch_stack():
            reason = "a function transform or a dispatch mode is active"
        elif _len_torch_function_stack() and _has_function_mode():
            reason = "a torch function mode is active"
        elif not self._code.has_changed():
            return True
        elif replaced := self._code.replaced_built_in():  # what was compiled is kept for when it is put back
            reason = f"{replaced} is replaced"
        else:
            self._start()
            return True
        self._count(reason)
        return False

    def _count(self, miss: str | None) -> None:
        """One call, with the reason if it is not a verified one. Such a call warns, or raises."""
        if not UNCOUNTED.get():
            self.statistics.count(miss)
        if miss:
            self._report(miss)

    def _recount(self) -> None:
        """The call that has just run took a detour, and so is a miss after all."""
        miss = DETOUR.get()
        assert miss
        DETOUR.set(None)
        if not UNCOUNTED.get():
            self.statistics.recount(miss)
        self._report(miss)

    def _report(self, miss: str) -> None:
        if self.on_miss == "error":
            raise UnverifiedCall(f'This call was not verified: {miss}. To run it anyway, load with on_miss="eager".')
        self._warn(miss)

    def _warn(self, reason: str) -> None:
        if reason not in self._warned:
            self._warned.add(reason)
            warnings.warn(
                f"KernelOpt is running the stock model: {reason}.", KernelOptWarning, stacklevel=_users_level()
            )


def _users_level() -> int:
    """The caller's `stacklevel` for the user's line, past our frames, `Module.__call__` and `generate()`."""
    names = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    return len(list(itertools.takewhile(lambda name: name.startswith(_BETWEEN), names)))


def _has_function_mode() -> bool:
    """One would apply twice: as it is traced, and again as the graph runs. That of a default device does no harm."""
    return any(type(mode) is not DeviceContext for mode in torch.overrides._get_current_function_mode_stack())


def _wants_gradients(model: torch.nn.Module, inputs: Any) -> bool:
    return any(x.requires_grad for x in (*model.parameters(), *filter(torch.is_tensor, pytree.tree_leaves(inputs))))


def own_forward(model: torch.nn.Module) -> Callable[..., Any]:
    """The model's bound forward, even after `model.forward = fast.forward`."""
    return model.forward.__wrapped__ if isinstance(model.forward, StockForward) else model.forward


def _unbound(forward: Callable[..., Any], model: torch.nn.Module) -> Callable[..., Any]:
    """The forward as a function of the model.

    Where it can be, it is the class's own function and no wrapper of it: Dynamo cannot inline
    code from a module that is not in sys.modules, as when a model is loaded by its path.
    """
    if getattr(forward, "__self__", None) is model and isinstance(
        getattr(forward, "__func__", None), types.FunctionType
    ):
        return forward.__func__  # type: ignore[attr-defined]
    return lambda module, *args, **kwargs: forward(*args, **kwargs)
