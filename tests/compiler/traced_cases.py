"""Traces the launches of a kernel's test case, for sizes that vary.

Run as a module with the interpreter off, it takes them through Triton's front end for an H100, and prints how many of
its tensors torch finds each to write.
"""

import torch
import torch.nn.functional as F
import triton
import triton.language as tl
from torch._dispatch.python import enable_python_dispatcher
from torch._higher_order_ops.triton_kernel_wrap import (
    get_mutated_tensors,
    kernel_side_table,
    triton_kernel_wrapper_mutation,
)
from torch._subclasses import FakeTensorMode
from torch.fx.experimental.proxy_tensor import make_fx
from torch.fx.experimental.symbolic_shapes import ShapeEnv

from kernelopt.compiler.assumptions import Assumptions, symbolic_sizes
from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.configurations import Configurations
from kernelopt.compiler.graph_edit import replacement
from kernelopt.compiler.traced_launch import launches_traced
from kernelopt.ir.interface import Dimension
from kernelopt.kernels import split_matmul
from tests.kernels import pointwise_cases, strided_cases
from tests.kernels.front_end import H100
from tests.kernels.test_layer_kernels import every_kernel
from tests.kernels.test_varying_sizes import attention, normed_sum, rotation
from tests.rules.measured import on_gpu

DIMENSIONS = Dimension("batch", 1, 8), Dimension("length", 2, 33)


@triton.jit
def _scaled(y, column, operands):
    return y * tl.load(operands[0] + column)


def fused_linear(new, batch, length):
    x, weight, bias, scale = new(batch * length, 48), new(32, 48), new(32), new(32)
    has_tma = not x.is_cuda or torch.cuda.get_device_capability()[0] == 9
    tiles = {"block_m": 64, "block_n": 64, "num_warps": 4, "tma": has_tma}
    out = split_matmul.matmul(x, weight.T, bias, epilogue=_scaled, operands=[scale], varying=["m"], **tiles)
    return out, lambda: F.linear(x, weight, bias) * scale


def composed(proposed, function, *shapes):
    """A case of fixed sizes that launches what a rule puts in place of the whole function."""
    graph = on_gpu(describe(trace(function, [torch.zeros(shape) for shape in shapes])))
    (edit,) = proposed(graph)
    (site,) = edit.sites_in(graph)
    replaced, names = replacement(edit, site), [op.name for op in graph.of_kind("input")]

    def case(new, batch, length):
        inputs = {name: new(*shape) for name, shape in zip(names, shapes, strict=True)}
        return replaced(*(inputs[name] for name in site.inputs)), lambda: function(*inputs.values())

    return case


def sigmoid_attention():
    def function(query, key, value, table):
        return (query @ key.mT * 0.25 + table).sigmoid().tril() @ value

    return composed(pointwise_cases.proposed, function, (2, 2, 9, 8), (2, 2, 9, 8), (2, 2, 9, 8), (9, 9))


def strided_product():
    return composed(strided_cases.proposed, strided_cases.with_every_step, (2, 9, 3, 16), (2, 9, 3, 1), (2, 16, 3, 8))


def traced(case, device):
    """The graph, which takes the two sizes, and what it assumes of them that is not always true."""
    with FakeTensorMode(shape_env=ShapeEnv()) as mode, enable_python_dispatcher():
        sizes = symbolic_sizes(mode.shape_env, DIMENSIONS, {"batch": 5, "length": 23})
        with launches_traced(Configurations({}, by_size=True)):
            graph = make_fx(lambda *own: case(lambda *shape: torch.randn(shape, device=device), *own)[0])(
                *sizes.values()
            )
    return graph, Assumptions(DIMENSIONS, sizes).broken()


def print_writes(case):
    for node in traced(case, "cpu")[0].graph.find_nodes(op="call_function", target=triton_kernel_wrapper_mutation):
        launch = torch.fx.map_arg(node.kwargs, lambda read: read.meta["val"])
        written = get_mutated_tensors(**{name: value for name, value in launch.items() if name != "grid"})
        name = kernel_side_table.get_kernel(launch["kernel_idx"]).fn.__name__.rpartition("_")[0]
        print(name, len(written), "of", sum(map(torch.is_tensor, launch["kwargs"].values())))


if __name__ == "__main__":
    triton.runtime.driver.set_active(H100)
    print_writes(fused_linear)
    print_writes(attention)
    print_writes(every_kernel)
    print_writes(normed_sum)
    print_writes(rotation)
    print_writes(sigmoid_attention())
    print_writes(strided_product())
