"""The roofline: the least time in which a device can move so many bytes and do so much arithmetic."""

from kernelopt.ir.dispatch_map import Call
from kernelopt.ir.graph import TensorType
from kernelopt.ir.recipe import Precision
from kernelopt.record import Record
from kernelopt.settings import DeviceKind


class Hardware(Record, frozen=True):
    """A device, with ceilings that were measured on it."""

    kind: DeviceKind
    name: str
    memory_bytes: int
    multiprocessors: int  # or the CPU's threads
    capability: tuple[int, int] | None
    l2_bytes: int | None
    shared_memory_bytes: int | None
    bytes_per_ms: float
    flops_per_ms: dict[str, float]  # by "float32", "tf32" and "half"
    versions: dict[str, str | None]

    def memory_ms(self, moved: int) -> float:
        return moved / self.bytes_per_ms

    def compute_ms(self, call: Call, precision: Precision) -> float:
        types = {argument.dtype for argument in call.arguments if isinstance(argument, TensorType)}
        if types & {"float16", "bfloat16"}:
            unit = "half"
        else:
            unit = "tf32" if precision == "tf32" or is_convolution(call) else "float32"
        return call.flops / self.flops_per_ms.get(unit, self.flops_per_ms["float32"])

    def floor_ms(self, call: Call, precision: Precision) -> float:
        return max(self.memory_ms(call.bytes), self.compute_ms(call, precision))


def is_convolution(call: Call) -> bool:
    return call.kind == "vendor" and "conv" in call.name


def is_gemm(call: Call) -> bool:
    return call.kind == "vendor" and any(word in call.name for word in ("mm", "mv", "linear"))
