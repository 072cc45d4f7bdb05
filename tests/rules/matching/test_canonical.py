import math
import random

import pytest
import torch
import torch.nn.functional as F

from kernelopt.compiler.capture import describe, trace
from kernelopt.rules.matching.arrangement import Arrangement
from tests.rules.contexts import context
from tests.rules.rewrites import signed


def random_shape(draw, factors):
    shape = [1] * draw.randint(1, 4)
    for factor in factors:
        shape[draw.randrange(len(shape))] *= factor
    return shape


def test_an_arrangement_rebuilds_any_run_of_reshapes_and_permutes_that_it_can_follow():
    draw, followed = random.Random(0), 0
    for _ in range(400):
        factors = draw.choices((2, 2, 3), k=4)
        original = value = torch.arange(math.prod(factors)).view(random_shape(draw, factors))
        arrangement = Arrangement.of(value.shape)
        for _ in range(3):
            shape = random_shape(draw, factors)
            order = draw.sample(range(len(shape)), len(shape))
            value, arrangement = value.reshape(shape).permute(order), arrangement.reshaped(shape).taking(order)
            if arrangement is None:
                break
            followed, view = followed + 1, arrangement.constants
            assert torch.equal(original.reshape(view["sizes"]).permute(view["order"]).reshape(view["shape"]), value)
            assert arrangement.is_in_order == torch.equal(value.flatten(), original.flatten())
    assert followed > 800


@pytest.mark.parametrize(
    "function",
    [
        lambda x, w, b: F.linear(x, w, b).mean(1),
        lambda x, w, b: (b + x @ w.t()).t().mean(0),
        lambda x, w, b: (torch.einsum("oi,bi->ob", w, x) + b[:, None]).mean(0),
        lambda x, w, b: F.avg_pool1d(torch.addmm(b, x, w.t()), 4).flatten(),
        lambda x, w, b: F.linear(x.view(2, 3, 5), w, b).view(6, 2, 2).mean(1).mean(1),
    ],
)
def test_equal_spellings_give_one_chain_that_names_the_captured_ops(function):
    graph = describe(trace(function, signed((6, 5), (4, 5), (4,))))
    (canonical,) = context([graph]).canonical
    (chain,) = canonical.chains
    assert (chain.layer.shape, chain.whole_dims, chain.arrangement.shape) == ((1, 6, 4), [2], (6,))
    assert [(step.kind, step.operand.tensor.numel, step.number) for step in chain.steps] == [("add", 4, 1)]
    assert graph.boundary(chain.site().ops)[1] == tuple(graph.ops[-1].operands)
