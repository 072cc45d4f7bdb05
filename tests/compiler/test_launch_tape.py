import gc
import weakref
from unittest import mock

import pytest
import torch
import triton
import triton.language as tl
from torch.testing import assert_close

from kernelopt.compiler.edit_source import load_source
from kernelopt.compiler.taping import taped
from kernelopt.ir.recipe import GraphEdit
from kernelopt.kernels import depthwise, implicit_gemm
from kernelopt.kernels.pooling import pool
from kernelopt.kernels.scan import scan
from kernelopt.kernels.split_matmul import matmul
from kernelopt.rules.matching.epilogue import with_bodies
from tests.compiler.replay import Function, graphs_of, loaded, pattern_of

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]

CALLS = 4
PLAIN = {"stride": [1, 1], "padding": [1, 1], "dilation": [1, 1]}
COUNTING = """
import torch
import triton
import triton.language as tl

calls = []

@triton.jit
def double(source, target):
    tl.store(target, 2 * tl.load(source))

def entry(x):
    calls.append(None)
    result = torch.empty_like(x)
    double[(1,)](x, result)
    return result
"""


@triton.jit
def _add_difference(a, b, out, count, BLOCK: tl.constexpr = 4):
    index = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    live = index < count
    tl.store(out + index, tl.load(out + index, live) + tl.load(a + index, live) - tl.load(b + index, live), live)


@triton.jit
def _scaled(y, channel, operands):
    return y * tl.load(operands[0] + channel)


def difference(a, b):
    out = torch.zeros_like(a)
    _add_difference[lambda meta: (triton.cdiv(len(a), meta["BLOCK"]),)](a, b, out, count=len(a))
    return out


def normed_rows(x, gain):
    source, (epilogue,) = with_bodies("long_norm", "_epilogue", [[]])
    rows = {"length": 100, "groups": 1, "area": 1, "eps": 1e-5, "block": 32, "passes": 2}
    return load_source(source).long_norm(x, gain, reads=["gain"], epilogue=epilogue, **rows)


def watched(function):
    """The function on tape, and a count of the calls that still reach it."""
    reached = mock.Mock()

    def counted(*inputs):
        reached()
        return [function(*inputs)]

    on_tape = taped(counted)
    return (lambda *inputs: on_tape(*inputs)[0]), reached


def calls_that_reach(function, shapes, device):
    """Every result is compared at the end, so that none may be overwritten."""
    on_tape, reached = watched(function)
    draws = [[torch.randn(shape, device=device) for shape in shapes] for _ in range(CALLS)]
    results = [on_tape(*inputs) for inputs in draws]
    assert_close(results, [function(*inputs) for inputs in draws], rtol=0, atol=0, check_stride=True)
    return reached.call_count


KERNELS = {
    "a zeroed buffer, a default and a grid function": (difference, [(9,), (9,)]),
    "a view with an offset": (lambda a, b: difference(a[4:], b[4:]), [(8,), (8,)]),
    "a view as another type": (lambda a, b: difference(a.view(torch.int32), b.view(torch.int32)), [(8,), (8,)]),
    "linear": (lambda x, w, b: matmul(x, w.T, b, shape=[5, 1, 7]), [(5, 20), (7, 20), (7,)]),
    "long strided lines": (matmul, [(3, 520), (520, 2)]),
    "a split K with a rest": (lambda a, b, c: matmul(a, b, c, split_k=2), [(5, 70), (70, 7), (7,)]),
    "a norm of long rows": (normed_rows, [(3, 100), (100,)]),
    "matmul with TMA": (lambda a, b: matmul(a, b, tma=True), [(5, 20), (20, 7)]),
    "convolution with an epilogue": (
        lambda x, w, s: implicit_gemm.convolution(x, w, epilogue=_scaled, operands=[s], channels_last=True, **PLAIN),
        [(1, 2, 4, 5), (3, 2, 3, 3), (3,)],
    ),
    "depthwise": (lambda x, w: depthwise.convolution(x, w, **PLAIN), [(1, 2, 4, 5), (2, 1, 3, 3)]),
    "pool": (lambda x: pool(x, kernel_size=[2, 2], maximum=True, **PLAIN), [(1, 2, 4, 6)]),
    "scan": (lambda x: scan(x, dim=1), [(3, 9)]),
}


@pytest.mark.parametrize("name", KERNELS)
def test_from_the_third_call_a_tape_gives_the_same_bits(name, device):
    if "TMA" in name and device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs compute capability 9.0")
    assert calls_that_reach(*KERNELS[name], device) == 2


OUTSIDE = {
    "an op before": lambda a, b: difference(a.sin(), b),
    "an op after": lambda a, b: difference(a, b).add_(1),
    "a copy that looks like a view": lambda a, b: difference(a.view(2, 4).T.reshape(8), b),
    "a part of a buffer as the result": lambda a, b: difference(a, b)[4:],
    "zeros into a buffer": lambda a, b: torch.zeros(8, out=difference(a, b)),
    "no elements": lambda a, b: difference(a[:0], b[:0]),
    "an input as the result": lambda a, b: a.view(2, 4),
    "a branch on the data": lambda a, b: difference(a, b) if a[0] > 0 else difference(b, a),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", OUTSIDE)
def test_a_function_that_does_more_than_launch_runs_as_it_is(name, mode, device):
    with mode():
        assert calls_that_reach(OUTSIDE[name], [(8,), (8,)], device) == CALLS


def test_inputs_that_were_once_the_same_tensor_are_told_apart_later(device):
    on_tape, reached = watched(difference)
    a, b = torch.randn(8, device=device), torch.randn(8, device=device)
    for pair in [(a, a)] * 3 + [(a, b), (b, a), (b, b)]:
        assert_close(on_tape(*pair), pair[0] - pair[1])
    assert reached.call_count == 4


def test_each_shape_layout_and_alignment_has_a_tape_of_its_own(device):
    on_tape, reached = watched(matmul)
    memory, b = torch.randn(600, device=device), torch.randn(16, 16, device=device)
    kinds = [
        memory[:256].view(16, 16),
        memory[:256].view(16, 16).T,
        memory[1:257].view(16, 16),
        memory[:32].view(2, 16),
    ]
    for a in kinds * 3:
        assert_close(on_tape(a, b), a @ b, rtol=1e-4, atol=1e-4)
    assert reached.call_count == 2 * len(kinds)


def test_a_tape_keeps_no_tensor_alive(device):
    on_tape, _ = watched(lambda a, b, s: matmul(a, b, epilogue=_scaled, operands=[s]))
    held = []
    for _ in range(3):
        inputs = [torch.randn(shape, device=device) for shape in [(2, 3), (3, 4), (4,)]]
        held += [weakref.ref(tensor.untyped_storage()) for tensor in (*inputs, on_tape(*inputs))]
    del inputs
    gc.collect()
    assert not any(storage() is not None for storage in held)


def test_triton_is_left_as_it_was_when_the_recorded_call_raises(device):
    on_tape, _ = watched(mock.Mock(side_effect=[torch.ones(1), ValueError]))
    before, x = triton.JITFunction.run, torch.ones(1, device=device)
    on_tape(x)
    with pytest.raises(ValueError):
        on_tape(x)
    assert triton.JITFunction.run is before


@pytest.mark.parametrize(("origin", "reaching"), [("rule", 2), ("llm", CALLS)])
def test_only_a_rules_edit_runs_from_a_tape(origin, reaching, device):
    model, x, source = Function(lambda x: x.sin() + 1), torch.ones(1, device=device), f"{COUNTING}# {origin}\n"
    (graph,) = graphs_of(model, x)
    module = loaded(
        model, [GraphEdit("double", origin, source, "entry", (pattern_of(graph, "sin"),))], x, mode="default"
    )
    assert [module(x * step).item() for step in range(CALLS)] == [2 * step + 1 for step in range(CALLS)]
    assert len(load_source(source).calls) == reaching


@pytest.mark.gpu
def test_a_tape_launches_on_the_current_stream_and_so_into_a_cuda_graph():
    on_tape, reached = watched(difference)
    a, b = torch.randn(8, device="cuda"), torch.randn(8, device="cuda")
    on_tape(a, b), on_tape(a, b)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        result = on_tape(a, b)
    a.normal_()
    graph.replay()
    assert_close(result, a - b)
    assert reached.call_count == 2
