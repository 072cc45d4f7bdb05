import pytest
import torch
from torch import nn

from kernelopt.workload.draws import redraw
from kernelopt.workload.weights import calibrate_norms, redraw_weights


def drawn(tensor, draw, domain=None, seed=0, positive=False):
    return redraw(((tensor,), {}), draw, seed, {0: domain} if domain else {}, positive)[0][0]


@pytest.mark.parametrize(
    ("draw", "mean", "deviation"),
    [("signed", 0, 3), ("negative", -2.394, 1.808), ("x0.01", 0, 0.03), ("x100", 0, 300), ("offset by 100", 100, 3)],
)
def test_a_draw_is_sized_by_the_sample(draw, mean, deviation):
    values = drawn(torch.full((20_000,), 3.0), draw)
    assert values.mean() == pytest.approx(mean, abs=deviation / 20)
    assert values.std() == pytest.approx(deviation, rel=0.05)


def test_the_rounded_draw_is_full_of_ties():
    assert 5 < len(drawn(torch.ones(1000), "rounded").unique()) < 20


@pytest.mark.parametrize(
    ("draw", "dtype", "domain", "seed"),
    [
        pytest.param("signed", torch.float32, None, 49, id="the generator gives a zero"),
        pytest.param("x0.01", torch.float16, None, 0, id="a value underflows"),
        pytest.param("x100", torch.float32, (0, 1), 0, id="a value folds onto the domain's end"),
    ],
)
def test_a_positive_draw_holds_no_zero_for_a_logarithm_to_meet(draw, dtype, domain, seed):
    values = drawn(torch.full((2**18,), 1.0 if dtype == torch.float32 else 0.01, dtype=dtype), draw, domain, seed, True)
    assert values.log().isfinite().all()


def test_the_rounded_draw_keeps_its_zeros_when_positive():
    assert drawn(torch.ones(1000), "rounded", positive=True).min() == 0


def test_a_draw_depends_only_on_its_seed():
    first, again, other = (drawn(torch.ones(50), "signed", seed=seed) for seed in (1, 1, 2))
    assert torch.equal(first, again)
    assert not torch.equal(first, other)


def test_integers_are_only_shuffled():
    values = drawn(torch.arange(100), "x100").tolist()
    assert sorted(values) == list(range(100)) != values


@pytest.mark.parametrize("draw", ["signed", "negative", "x100", "offset by 100"])
def test_values_stay_inside_a_domain_without_piling_up_on_its_ends(draw):
    values = drawn(torch.ones(1000), draw, (2, 3))
    assert 2 <= values.min() < values.max() <= 3
    assert len(values.unique()) > 900


def test_redrawn_weights_leave_their_defaults_and_keep_variances_positive():
    norm = nn.BatchNorm1d(64)
    redraw_weights(norm, "redrawn", 0)
    assert norm.weight.min() < 0 < norm.running_var.min()
    assert all(values.std() > 0.05 for values in (norm.bias, norm.running_mean, norm.running_var))


def test_calibrated_norms_standardise_what_reaches_them():
    norm, x = nn.BatchNorm1d(4).eval(), torch.randn(500, 4) * 7 + 20
    calibrate_norms(norm, lambda: norm(x))
    torch.testing.assert_close(norm(x), (x - x.mean(0)) / x.std(0), atol=1e-4, rtol=0)
