"""The dispatch map: every call that a compiled model makes, with what it costs."""

from itertools import pairwise

from kernelopt.ir.graph import Graph, TensorType
from kernelopt.ir.wrapper import CallKind
from kernelopt.record import Record


class Call(Record, frozen=True):
    program: int  # which of the model's graphs makes it
    kind: CallKind
    name: str
    source_ops: tuple[str, ...]
    reads: tuple[str, ...]
    writes: tuple[str, ...]
    arguments: tuple[TensorType | str, ...]
    ms: float
    bytes: int  # each tensor argument and result, moved once
    flops: int  # of matrix products and convolutions only
    kernel: str | None = None  # a Triton kernel's hash
    modules: tuple[str, ...] = ()  # the user's, whose ops it computes


class KernelFile(Record, frozen=True):
    """A Triton or Helion input, and the same with the best launch settings that were found for it."""

    source: str
    tuned: str | None = None
    changes: str = ""
    tuned_ms: float | None = None


class RecurrentCall(Record, frozen=True):
    """A call of an `nn.LSTM`, `nn.GRU` or `nn.RNN`, which is in no graph."""

    mode: str  # "LSTM", "GRU", "RNN_TANH" or "RNN_RELU"
    hidden_size: int
    proj_size: int
    num_layers: int
    bias: bool
    batch_first: bool
    bidirectional: bool
    inputs: tuple[TensorType, ...]  # the sequence, and then any initial states
    count: int = 1  # of such calls, over all cases
    ms: float = 0.0  # of one, as torch runs it

    @property
    def name(self) -> str:
        """What an edit knows it by."""
        flags = (flag for flag in ("bias", "batch_first", "bidirectional") if getattr(self, flag))
        sizes = f"hidden_size={self.hidden_size}, proj_size={self.proj_size}, num_layers={self.num_layers}"
        inputs = ", ".join(f"{each.device} {each.dtype}{list(each.shape)}" for each in self.inputs)
        return f"{self.mode}({', '.join([sizes, *flags])}) on {inputs}"

    @property
    def steps_and_batch(self) -> tuple[int, int]:
        shape = self.inputs[0].shape
        if len(shape) == 2:
            return shape[0], 1
        return (shape[1], shape[0]) if self.batch_first else (shape[0], shape[1])


class DispatchMap(Record, frozen=True):
    graphs: tuple[Graph, ...]
    calls: tuple[Call, ...]
    kernel_sources: dict[str, str]  # by hash
    file: KernelFile | None = None
    # The fp32 convolutions that eager was seen to run as TF32, each as its graph's fingerprint and its name.
    tf32_convolutions: tuple[tuple[str, str], ...] = ()
    recurrent_calls: tuple[RecurrentCall, ...] = ()  # the stock model's; no part of `calls` or `ms`

    @property
    def ms(self) -> float:
        return sum(call.ms for call in self.calls)

    def repeats(self) -> list[tuple[int, ...]]:
        """The calls, with those that differ only in their place together, as repeated layers do."""
        groups: dict[object, tuple[int, ...]] = {}
        for index, call in enumerate(self.calls):
            key = (call.kernel or call.name, call.arguments)
            groups[key] = (*groups.get(key, ()), index)
        return list(groups.values())

    def fusible_groups(self) -> list[tuple[int, ...]]:
        """Runs of Triton calls in which each reads a buffer that an earlier one reads or writes."""
        groups: list[list[int]] = [[0]]
        for index, (before, call) in enumerate(pairwise(self.calls), start=1):
            touched = {
                name for member in groups[-1] for name in (*self.calls[member].reads, *self.calls[member].writes)
            }
            adjacent = before.kind == call.kind == "triton" and before.program == call.program
            if adjacent and not touched.isdisjoint(call.reads):
                groups[-1].append(index)
            else:
                groups.append([index])
        return [tuple(group) for group in groups if len(group) > 1]
