"""The measured time of a region of the graph, where Inductor gave that region calls of its own."""

from collections.abc import Sequence

from kernelopt.ir.dispatch_map import Call, DispatchMap
from kernelopt.ir.graph import Op, TensorType

# The types that the kernels widen to float32, in bytes.
FLOAT_SIZES = {"float32": 4, "float16": 2, "bfloat16": 2}
# A replacement is launched from Python, which Inductor's own launcher is not.
LAUNCH_MS = 0.01
_VIEWS = frozenset({"view", "_unsafe_view", "reshape", "squeeze", "unsqueeze", "select", "slice", "expand"})


def is_contiguous(tensor: TensorType) -> bool:
    step = 1
    for size, stride in zip(reversed(tensor.shape), reversed(tensor.strides), strict=True):
        if size > 1 and stride != step:
            return False
        step *= size
    return True


def own_ms(dispatch: DispatchMap, core: Op, region: Sequence[Op], sizes: set[int], count: int = 0) -> float | None:
    """The time of `core` and the rest of its region, or None if it shares a call with other work.

    Calls do not say which op they came from, only its kind. So they are told apart by the element counts
    `sizes` of their tensors, and all that could be `core` must be free of other work. They are one for each such op,
    unless the `count` of those ops is given.
    """
    kinds = {op.kind for op in region}
    calls = [call for call in dispatch.calls if any(tensor.numel in sizes for tensor in _tensors(call))]
    cores = [call for call in calls if core.kind in _kinds(call)]
    own = [call for call in calls if _kinds(call) & kinds and _kinds(call) <= kinds | _VIEWS]
    if not cores or any(call not in own for call in cores):
        return None
    # Inductor may have chosen another layout than the graph's, which a replacement would have to undo.
    if not all(_is_row_major(tensor) for call in cores for tensor in _tensors(call)):
        return None
    return sum(call.ms for call in own) / (count or len(cores))


def _kinds(call: Call) -> set[str]:
    return {name.split(".")[1] for name in call.source_ops or (call.name,) if "." in name}


def _tensors(call: Call) -> list[TensorType]:
    return [argument for argument in call.arguments if isinstance(argument, TensorType)]


def _is_row_major(tensor: TensorType) -> bool:
    strides = [stride for size, stride in zip(tensor.shape, tensor.strides, strict=True) if size > 1]
    return strides == sorted(strides, reverse=True)
