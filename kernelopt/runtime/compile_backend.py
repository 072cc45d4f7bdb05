"""`torch.compile(model, backend="kernelopt", options={"artifact": path})`.

Dynamo gives a backend one graph at a time. The edits go into the graph of a frame whose call was verified, behind
guards that keep every other call out of it. All other graphs are Inductor's.
"""

import functools
import inspect
import itertools
import operator
import os
import types
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn

import torch
from torch._dynamo.exc import TensorifyScalarRestartAnalysis
from torch._dynamo.symbolic_convert import InstructionTranslator
from torch._inductor import list_mode_options
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule

from kernelopt.compiler import capture, flags
from kernelopt.compiler.backend import Backend
from kernelopt.compiler.code_watch import CodeWatch
from kernelopt.compiler.detour import DETOUR, without_hooks
from kernelopt.compiler.overlap_guard import overlap_test
from kernelopt.compiler.size_guards import mark
from kernelopt.compiler.strict_frames import LOOKED_UP, trace_strictly_for
from kernelopt.compiler.symbols import name_of
from kernelopt.compiler.tensor_guards import Outdated, checking_tensors, fakes_of
from kernelopt.errors import InputError, KernelOptWarning, describe
from kernelopt.ir.interface import Interface, TensorInput
from kernelopt.runtime.examples import Call, strides_at
from kernelopt.runtime.export_graph import sizes_of
from kernelopt.runtime.loading import load
from kernelopt.runtime.module import Forward
from kernelopt.runtime.outer_trace import tensors_in
from kernelopt.runtime.verified_calls import OTHER_INPUTS, Fit, VerifiedCalls

_USAGE = 'Use torch.compile(model, backend="kernelopt", options={"artifact": FOLDER}).'
_UNMARKED = "_kernelopt_unmarked"  # on a tensor, its attributes from before it was marked
_WHOLE = "kernelopt.load also edits the graphs after a graph break"


def compile_graph(
    graph: GraphModule, inputs: Sequence[Any], options: Mapping[str, Any] | None = None, mode: str | None = None
) -> Callable[..., Any]:
    frame = InstructionTranslator.current_tx()
    model, call = _call_of(frame.f_code, frame.f_locals)
    without_hooks(graph)
    try:
        forward = load(_artifact(options or {}, mode), torch.nn.Identity() if model is None else model).forward
    except InputError as error:
        return functools.partial(_refuse, error, frame.f_code)
    compiler = _compiler_for(forward, model, call, graph, inputs)
    if model is None:
        return compiler(graph, inputs)
    if (overlaps := overlap_test(fakes_of(graph))) and overlaps(inputs):
        _warn("KernelOpt is running the stock model: it writes to an input that overlaps another.")
        compiler = functools.partial(_stock, mode="eager")
    watch, tables = CodeWatch(model, lambda: None), _hook_tables(model)
    for name in LOOKED_UP.get(()):
        watch.note_variable(name)
    compiled, hooks = watch.around(compiler)(graph, inputs), sum(map(len, tables))

    def has_changed() -> bool:
        return watch.has_changed() or sum(map(len, tables)) != hooks

    checked = checking_tensors(compiled, graph) or compiled
    return functools.partial(_guarded, checked, overlaps, has_changed, graph, frame.f_code)


trace_strictly_for(compile_graph)


def _compiler_for(
    forward: Any, model: torch.nn.Module | None, call: Call, graph: GraphModule, inputs: Sequence[Any]
) -> Callable[..., Any]:
    """Makes Dynamo guard the graph against the calls that need another."""
    if not (isinstance(forward, Forward) and (forward.recipe.edits or forward.recipe.wants_cuda_graph)):
        return functools.partial(_stock, mode=forward.recipe.mode if isinstance(forward, Forward) else forward.mode)
    interface = forward.terms.interface or Interface()
    placeholders = graph.graph.find_nodes(op="placeholder")
    fakes = {id(value): node.meta["example_value"] for value, node in zip(inputs, placeholders, strict=True)}
    used = {id(tensor): fakes[id(tensor)] for tensor in tensors_in(call) if id(tensor) in fakes}
    fit = _fit(forward, model, call, graph, inputs)
    if isinstance(fit, str):
        _guard_against_verified(interface, used)
        _warn(f"KernelOpt is compiling the stock model: {fit}.")
        return functools.partial(_stock, mode="default")
    _make_sizes_vary(fit, used)
    if _guard_sizes(forward, fit, used):
        return functools.partial(_stock, mode=forward.terms.baseline)
    return functools.partial(_edited, forward, fit)


def _hook_tables(model: torch.nn.Module) -> list[Any]:
    """Of its layers. The model's own hooks run outside the graph."""
    layers = itertools.islice(model.modules(), 1, None)
    return [table for layer in layers for table in (layer._forward_hooks, layer._forward_pre_hooks)]


def _guarded(
    compiled: Callable[..., Any], overlaps: Any, has_changed: Callable[[], bool], graph: GraphModule,
    code: types.CodeType, *arguments: Any,
) -> Any:  # fmt: skip
    """With the guards that Dynamo lacks. A backend cannot start a call again."""
    if has_changed():
        changed = "A hook, an environment variable or one of torch's functions has changed"
        _refuse(InputError(f"{changed}, which Dynamo missed. Call again: it is compiled anew."), code)
    try:
        DETOUR.set(None)
        results = (graph.forward if overlaps and overlaps(arguments) else compiled)(*arguments)
    except Outdated:
        message = "A weight has changed its type or layout, which this torch missed. Call again: it is compiled anew."
        _refuse(InputError(message), code)
    if why := DETOUR.get():
        _warn(f"KernelOpt is running the stock model: {why}.")
    return results


def _artifact(options: Mapping[str, Any], mode: str | None) -> Any:
    if mode is not None:
        raise InputError(f"The kernelopt backend takes no mode, since the artifact has its own. {_USAGE}")
    if unknown := options.keys() - {"artifact"}:
        raise InputError(f"The kernelopt backend has no option {min(unknown)!r}. {_USAGE}")
    if not isinstance(options.get("artifact"), str | os.PathLike):
        raise InputError(f"The kernelopt backend needs the path of an artifact. {_USAGE}")
    return options["artifact"]


def _refuse(error: InputError, code: types.CodeType, *arguments: Any) -> NoReturn:
    """Raised by the call, where Dynamo would bury it in an error of its own. The next call compiles again."""
    torch._dynamo.reset_code(code)
    raise error from None


def _call_of(code: types.CodeType, values: Mapping[str, Any]) -> tuple[torch.nn.Module | None, Call]:
    """The module whose call the frame is, and its arguments. Dynamo wraps torch's own modules in a closure."""
    named = inspect.getargs(code)
    args = [*(values[name] for name in named.args[: code.co_argcount]), *values.get(named.varargs or "", ())]
    kwargs = {**{name: values[name] for name in named.args[code.co_argcount :]}, **values.get(named.varkw or "", {})}
    if args and isinstance(args[0], torch.nn.Module):
        return args[0], (tuple(args[1:]), kwargs)
    wrapped = values.get("fn") if code.co_filename == torch._dynamo.external_utils.__file__ else None
    wrapped = getattr(wrapped, "__self__", wrapped)
    return wrapped if isinstance(wrapped, torch.nn.Module) else None, (tuple(args), kwargs)


def _fit(
    forward: Forward, model: torch.nn.Module | None, call: Call, graph: GraphModule, inputs: Sequence[Any]
) -> Fit | str:
    if model is None:
        return f"this graph does not start at a module's forward (compile the model itself; {_WHOLE})"
    if model.training:
        return "the model is in training mode (call .eval())"
    if capture.records_gradients(graph):
        return "gradients are on (call it under torch.no_grad())"
    verified = VerifiedCalls(forward.__wrapped__, forward.terms)
    fit = verified.fit(call)
    if isinstance(fit, str) or fit.restrided:
        return fit if isinstance(fit, str) else OTHER_INPUTS
    return verified.other_mode({value.device.type for value in inputs if torch.is_tensor(value)}) or fit


def _make_sizes_vary(fit: Fit, used: Mapping[int, torch.Tensor]) -> None:
    """The patterns of a range match only a symbolic graph, so a static one is traced once more."""
    restart = False
    for node, tensor in fit.tensors:
        if _UNMARKED in vars(tensor):
            attributes = vars(tensor)[_UNMARKED]
            vars(tensor).clear()
            vars(tensor).update(attributes)
        elif id(tensor) in used and any(_is_pinned(used[id(tensor)].shape[axis.dim]) for axis in node.axes):
            restart = True
    if restart:
        for node, tensor in fit.tensors:
            vars(tensor).setdefault(_UNMARKED, dict(vars(tensor)))
            mark(tensor, node.axes)
        # The only kind of restart that Dynamo takes from a backend.
        raise TensorifyScalarRestartAnalysis(restart_reason="KernelOpt's artifact is for a range of shapes")


def _is_pinned(size: Any) -> bool:
    return not name_of(size) and size > 1


def _guard_sizes(forward: Forward, fit: Fit, used: Mapping[int, torch.Tensor]) -> bool:
    """Keeps the graph to verified sizes on one side of the recipe's least. Gives whether that is the small side."""
    pairs = [(node, used[id(tensor)]) for node, tensor in fit.tensors if id(tensor) in used]
    sizes = fit.sizes | sizes_of(pairs)
    for each in forward.terms.interface.dimensions if forward.terms.interface else ():
        _guard(each.low <= sizes[each.name], sizes[each.name] <= each.high)
    for node, fake in pairs:
        shape = node.shape_at(sizes)
        _guard(*map(operator.eq, fake.shape, shape))
        _guard(
            *(
                own == wanted
                for size, own, wanted in zip(shape, fake.stride(), strides_at(node, shape), strict=True)
                if size > 1
            )
        )
    for fake in () if fit.tensors else used.values():  # format 1 has only a signature
        list(map(int, (*fake.shape, *fake.stride())))
    return bool(forward.is_too_small(sizes))


def _guard(*conditions: Any) -> None:
    """Dynamo guards whatever is asked of a symbolic size."""
    for condition in conditions:
        bool(condition)


def _guard_against_verified(interface: Interface, used: Mapping[int, torch.Tensor]) -> None:
    """Dynamo tries its latest graph first, so a symbolic stock graph would take the verified calls too."""
    for fake in used.values():
        for node in (node for example in interface.examples for node in example.tensors):
            if len(node.like.shape) == fake.ndim:
                _guard(functools.reduce(operator.and_, _has_verified_shape(interface, node, fake), True))


def _has_verified_shape(interface: Interface, node: TensorInput, fake: torch.Tensor) -> list[Any]:
    lows, highs = ({each.name: getattr(each, end) for each in interface.dimensions} for end in ("low", "high"))
    ends = zip(node.shape_at(lows), fake.shape, node.shape_at(highs), strict=True)
    return [(low <= size) & (size <= high) for low, size, high in ends]


def _edited(forward: Forward, fit: Fit, graph: GraphModule, inputs: Sequence[Any]) -> Callable[..., Any]:
    backend, recipe, verified_flags = forward.backend, forward.recipe, flags.numerical()
    compiled = backend(graph, inputs)
    expected = forward.terms.edits_by_inputs.get(fit.signature, {edit.id for edit in recipe.edits})
    applied = {edit for program in backend.programs for edit in program.edits}
    missing = [
        edit.name
        for edit in recipe.edits
        if edit.id in expected - applied and edit is not recipe.dispatch("cuda_graph")
    ]
    if backend.failure:
        _warn_of_failure(backend)
        return _stock(graph, inputs, "default")
    if missing and 1 not in fit.sizes.values():
        _warn(f"These edits are not in this graph: {', '.join(missing)}. {_WHOLE}, and recurrent layers.")

    def run(*arguments: Any) -> Any:
        if backend.failure:
            return graph.forward(*arguments)
        if flags.numerical() != verified_flags:  # Dynamo does not guard all of them
            _warn("KernelOpt is running the stock model: torch's flags differ from those that it was verified under.")
            return graph.forward(*arguments)
        result = compiled(*arguments)
        if backend.failure:
            _warn_of_failure(backend)
        return result

    return run


def _stock(graph: GraphModule, inputs: Sequence[Any], mode: str) -> Callable[..., Any]:
    if mode == "eager":
        return graph.forward
    return compile_fx(graph, inputs, config_patches={**list_mode_options(mode), "fallback_random": True})


def _warn_of_failure(backend: Backend) -> None:
    assert backend.failure
    _warn(f"KernelOpt is running the stock model, since an edit failed: {describe(backend.failure, 1000)}")


def _warn(message: str) -> None:
    warnings.warn(message, KernelOptWarning, stacklevel=2)
