from unittest import mock

import pytest
import torch
import triton
import triton.language as tl

from kernelopt.compiler.taping import taped
from kernelopt.kernels.split_matmul import matmul

pytestmark = [pytest.mark.filterwarnings("ignore::RuntimeWarning"), pytest.mark.usefixtures("interpreted_loop_bounds")]


@triton.jit
def _add(source, target, count, SHIFT: tl.constexpr):
    index = tl.program_id(0) * 4 + tl.arange(0, 4)
    tl.store(target + index, tl.load(source + index, index < count) + SHIFT, index < count)


def shifted(x, shift):
    out = torch.empty_like(x)
    _add[((x.shape[0] + 3) // 4,)](x, out, x.shape[0], shift)
    return out


def watched(function, varies):
    """The function on tape, and a count of the calls on real tensors that still reach it."""
    reached = mock.Mock()

    def counted(*values):
        if type(values[0]) is torch.Tensor:
            reached()
        return [function(*values)]

    on_tape = taped(counted, varies)
    return (lambda *values: on_tape(*values)[0]), reached


@pytest.mark.parametrize("tma", [False, True])
def test_a_new_size_runs_from_a_tape_with_the_same_bits(tma, device):
    if tma and device == "cuda" and torch.cuda.get_device_capability() < (9, 0):
        pytest.skip("needs TMA")

    def product(a, b, rows):
        return matmul(a, b, shape=[rows, 1, 24], varying=["m"], block_m=16, block_n=16, num_warps=4, tma=tma)

    call, reached = watched(product, [True, *[False] * 7, True])
    weight = torch.randn(24, 40, device=device).T
    for rows in (37, 35, 19, 41, 33, 21):
        a = torch.randn(rows, 40, device=device)
        with torch._C._AutoDispatchBelowADInplaceOrView():  # as a compiled graph calls it
            replayed = call(a, weight, rows)
        assert torch.equal(replayed, product(a, weight, rows))
    assert reached.call_count == 2


@pytest.mark.parametrize(
    "shift",
    [lambda n: 1 if n < 12 else 2, lambda n: n, lambda n: n.bit_length(), lambda n: int(n) % 3],
    ids=["a branch", "a constant of the kernel", "no symbolic form", "pinned"],
)
def test_what_follows_a_size_is_never_replayed_for_another(shift, device):
    call, _ = watched(lambda x, count: shifted(x, shift(count)), [True, False, True])
    for count in (9, 10, 11, 1, 13, 16, 17, 9, 9, 32, 10, 1, 1):
        x = torch.arange(count, dtype=torch.float32, device=device)
        assert torch.equal(call(x, count), x + shift(count))


@triton.jit
def _first(source, target, operands):
    tl.store(target, tl.load(source) + operands[0])


@pytest.mark.parametrize("wrap", [lambda n: 1 / n, tl.constexpr], ids=["float", "wrapped"])
def test_an_argument_that_follows_a_size_and_is_no_integer_is_never_frozen(wrap, device):
    def function(x, count):
        _first[(1,)](x, out := x.new_empty(1), (wrap(count),))
        return out

    call, _ = watched(function, [True, False, True])
    for count in (9, 10, 11, 12, 11):
        x = torch.ones(count, device=device)
        assert torch.equal(call(x, count), function(x, count))


def test_a_pointer_whose_offset_varies_keeps_the_alignment_that_it_was_compiled_for(device):
    call, reached = watched(lambda x: shifted(x[1], 1), [False, True, True, False])
    memory = torch.arange(99.0, device=device)[1:]
    for width, reaching in ((7, 1), (11, 2), (15, 2), (9, 3), (13, 3), (10, 4)):
        x = memory[: 2 * width].view(2, width)
        assert torch.equal(call(x), x[1] + 1)
        assert reached.call_count == reaching
