import random

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

from kernelopt.rules.algebra import batch_products, hoist_recurrence
from tests.rules.contexts import GPU
from tests.rules.rewrites import assert_as_accurate, kinds, proposed, rewritten, signed

# Tiny products on a fast device: launches are all that counts.
LAUNCH_BOUND = {"hardware": GPU, "ms": 0.01}


@pytest.mark.parametrize("seed", range(6))
def test_random_recurrences_match_float64_with_both_rules_in_either_order(seed):
    draw = random.Random(seed)
    torch.manual_seed(seed)
    steps, rows, depth, width = draw.randint(3, 6), draw.randint(1, 3), draw.randint(1, 5), draw.randint(2, 5)
    dim, order, backwards, biased = draw.randint(0, 1), draw.choice((1, -1)), draw.random() < 0.3, draw.random() < 0.7
    activation, join = draw.choice((torch.tanh, torch.relu, torch.sigmoid)), draw.randint(0, 1)

    def function(x, h, weight, bias, out):
        results = []
        for step in range(steps)[:: -1 if backwards else 1]:
            h = activation(F.linear(torch.cat([x.select(dim, step), h][::order], 1), weight, bias if biased else None))
            results.append(h @ out)
        return torch.stack(results, join)

    x = (rows, steps, depth) if dim else (steps, rows, depth)
    shapes = [x, (rows, width), (width, depth + width), (width,), (width, 3)]
    module = rewritten(draw.sample([batch_products, hoist_recurrence], 2), function, signed(*shapes), **LAUNCH_BOUND)
    assert sum(kind in ("mm", "addmm") for kind in kinds(module)) == steps + 2
    assert_as_accurate(module, function, shapes)


def separate_weights(x, w, u):
    h = x[0]
    for step in range(len(x)):
        h = (F.linear(x[step], w, u[0]) + F.linear(x[step], w) + h @ u).tanh()
    return h


def crossed(x, w, u):
    """Merging the products with w and those with u would make each wait for the other."""
    return torch.cat([(x[0] @ w) @ u, (x[1] @ u) @ w, x[2] @ w, x[3] @ u])


@pytest.mark.parametrize(
    "function",
    [
        separate_weights,
        crossed,
        lambda x, w, u: torch.cat([x[step] @ w for step in range(4)]),
        lambda x, w, u: torch.cat([x[step, : step + 1] @ w for step in range(3)][::-1]),
    ],
)
def test_independent_products_become_one(function):
    inputs = signed((4, 3, 5), (5, 5), (5, 5))
    assert_close(rewritten([batch_products], function, inputs, **LAUNCH_BOUND)(*inputs), function(*inputs))


@pytest.mark.parametrize(
    "step",
    [
        pytest.param(lambda x, h, w: (h @ w[:3]).tanh(), id="each product needs the last"),
        pytest.param(lambda x, h, w: (torch.cat([x * h, h], 1) @ w).tanh(), id="the input needs the state"),
        pytest.param(lambda x, h, w: (torch.cat([x, h], 1) @ w).tanh() + h, id="another update"),
    ],
)
@pytest.mark.parametrize("rule", [batch_products, hoist_recurrence])
def test_the_rules_do_not_fire(rule, step):
    def function(x, h, w):
        for index in range(4):
            h = step(x[index], h, w)
        return h

    assert proposed(rule, function, signed((4, 2, 3), (2, 3), (6, 3)), **LAUNCH_BOUND) == []
