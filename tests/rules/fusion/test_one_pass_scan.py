import pytest
import torch

from kernelopt.rules.fusion.one_pass_scan import propose
from kernelopt.verify.static import objection
from tests.rules.measured import both_ways, measured

ROWS = torch.empty(8192, 8192, device="meta")  # its floor is 0.18 ms


def exclusive(x, mask):
    return torch.cat([torch.zeros_like(x[:, :1]), x[:, :-1].cumsum(1)], 1)


@pytest.mark.parametrize(
    ("function", "calls", "ops"),
    [
        (lambda x, mask: x.cumprod(0), [["cumprod"]], 1),
        (lambda x, mask: (mask * x).flip(-1).cumsum(1).flip(1), [["mul", "flip", "cumsum"], ["flip"]], 4),
        (exclusive, [["slice", "cumsum"], ["zeros_like", "cat"]], 2),
        pytest.param(lambda x, mask: x.flip(0).cumsum(1).flip(0, 1), [["cumsum"]], 1, id="flips of other dimensions"),
        pytest.param(lambda x, mask: ((y := x * mask).cumsum(1), y), [["cumsum"]], 1, id="product read elsewhere"),
    ],
)
def test_a_scan_takes_in_its_neighbours(device, function, calls, ops):
    x = torch.randn(5, 12, generator=torch.Generator().manual_seed(0)).to(device)
    inputs = [x, x.roll(1) > 0]
    (proposal,) = propose(measured(function, inputs, *calls))
    assert len(proposal.edit.patterns[0].ops) == ops
    assert proposal.saving_ms == pytest.approx(len(calls), abs=0.02)
    assert objection(proposal.edit, "keep") is None
    torch.testing.assert_close(*both_ways(function, inputs, proposal.edit))


def test_a_flip_between_two_scans_belongs_to_one():
    (proposal,) = propose(measured(lambda x: x.cumsum(1).flip(1).cumprod(1), [ROWS], ["cumsum"], ["cumprod"]))
    assert [[op.kind for op in each.ops] for each in proposal.edit.patterns] == [["cumsum", "flip"], ["cumprod"]]


@pytest.mark.parametrize(
    ("function", "x", "kinds", "ms"),
    [
        pytest.param(lambda x: x.cumsum(1), ROWS, ["cumsum"], 0.2, id="near the floor"),
        pytest.param(lambda x: x.exp().cumsum(1), ROWS, ["exp", "cumsum"], 1, id="fused"),
        pytest.param(lambda x: x.cumsum(0), ROWS.flatten(), ["cumsum"], 1, id="one long line"),
        pytest.param(lambda x: x.cumsum(1), ROWS.long(), ["cumsum"], 1, id="integers"),
        pytest.param(lambda x: x.cumsum(1, dtype=torch.float32), ROWS.half(), ["cumsum"], 1, id="widened"),
    ],
)
def test_other_scans_are_left_alone(function, x, kinds, ms):
    assert list(propose(measured(function, [x], kinds, ms=ms))) == []
