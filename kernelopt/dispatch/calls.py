"""The dispatch map: every call that a compiled model makes, with what it costs."""

from itertools import pairwise

from kernelopt.dispatch.graph import Graph, TensorType
from kernelopt.dispatch.wrapper import CallKind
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


class KernelFile(Record, frozen=True):
    """A Triton or Helion input, and the same with the best launch settings that were found for it."""

    source: str
    tuned: str | None = None
    changes: str = ""
    tuned_ms: float | None = None


class DispatchMap(Record, frozen=True):
    graphs: tuple[Graph, ...]
    calls: tuple[Call, ...]
    kernel_sources: dict[str, str]  # by hash
    file: KernelFile | None = None
    # The fp32 convolutions that eager was seen to run as TF32, each as its graph's fingerprint and its name.
    tf32_convolutions: tuple[tuple[str, str], ...] = ()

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
