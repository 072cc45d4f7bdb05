from pathlib import Path

import pytest
import torch

from kernelopt.compiler.edit_source import load_source
from kernelopt.ir.wrapper import Wrapper
from kernelopt.rules.inductor.launch_settings import propose, retuned
from kernelopt.verify.static import objection
from tests.rules.contexts import call, context
from tests.rules.ranges import any_range

pytestmark = pytest.mark.usefixtures("interpreted_loop_bounds")
RECORDED = Path(__file__).parents[2] / "recorded"
WRAPPED = {
    name: kernel.source
    for path in sorted(RECORDED.glob("inductor_*.txt"))
    for name, kernel in Wrapper(path.read_text()).kernels.items()
}
ROW_SUM, MUTATING = ((RECORDED / "kernels" / f"{name}.txt").read_text() for name in ("row_sum", "mutating"))
TRANSPOSE = WRAPPED["triton_poi_fused_convolution_1"]


def view(source, ms=2.0, moved=3 * 10**9, name="kernel", **options):
    return context(calls=[call(name, ms, "triton", moved=moved, kernel="hash")], kernels={"hash": source}, **options)


def normal(device, *shape):
    return torch.randn(shape, generator=torch.Generator().manual_seed(0)).to(device)


@pytest.mark.parametrize("name", WRAPPED)
def test_each_recorded_kernel_above_its_floor_gets_an_edit(name):
    (proposal,) = propose(view(WRAPPED[name], name=name))
    assert proposal.edit.kernels == ("hash",)
    assert proposal.saving_ms == pytest.approx(0.09 if "_poi_" in name else 0.59)
    assert objection(proposal.edit, "keep") is None
    assert "triton_heuristics" not in proposal.edit.source


@pytest.mark.parametrize(
    "context",
    [
        pytest.param(view(ROW_SUM, ms=1.2), id="near the floor"),
        pytest.param(view(ROW_SUM, graphs=[any_range()]), id="in a range"),
        pytest.param(view(ROW_SUM, ms=0.03, moved=0), id="short"),
        pytest.param(view(ROW_SUM.replace("Grid1D", "CooperativeReductionGrid")), id="other grid"),
        pytest.param(view(ROW_SUM.replace("heuristics.reduction", "heuristics.split_scan")), id="other family"),
        pytest.param(view(ROW_SUM.replace("    xnumel = 2\n", "")), id="symbolic size"),
        pytest.param(view(ROW_SUM.replace("out_ptr0, xnumel", "out_ptr0, ks0, xnumel")), id="scalar argument"),
    ],
)
def test_other_kernels_are_left_alone(context):
    assert list(propose(context)) == []


def each_setting(source):
    """The module's launch, with each configuration in turn as the only one."""
    tuned = load_source(retuned(source)).tuned
    configs = tuned.kernel.configs
    try:
        for config in configs:
            tuned.kernel.configs = [config]
            yield config.kwargs, tuned
    finally:
        tuned.kernel.configs = configs


def test_every_setting_of_a_reduction_matches_float64(device):
    x = normal(device, 2, 301)
    for _, launch in each_setting(ROW_SUM):
        out = x.new_full((2,), torch.nan)
        launch(x, out)
        torch.testing.assert_close(out.double(), x.double().sum(1), rtol=0, atol=1e-5)


def test_every_setting_of_a_tiled_kernel_covers_it_and_no_unmasked_block_overhangs(device):
    x = normal(device, 3, 16, 9)
    heights = set()
    for blocks, launch in each_setting(TRANSPOSE.replace("ynumel = 1024", "ynumel = 48")):
        heights.add(blocks["YBLOCK"])
        out = x.new_full((3, 9, 16), torch.nan)
        launch(x, out)
        assert torch.equal(out, x.mT)
    assert heights == {4, 16}


def test_tuning_keeps_the_fastest_setting_and_restores_what_is_updated_in_place(device, monkeypatch):
    module = load_source(retuned(MUTATING))
    tuner, times = module.tuned.kernel, iter([2, 1, 3, 4, 5, 6])
    original = normal(device, 2, 301).abs()
    x = original.clone()

    def trial(run, **_):
        run()
        assert torch.equal(x, original)
        return [next(times)]

    monkeypatch.setitem(vars(tuner), "do_bench", trial)
    module.launch(x[:1], x[:1], 2, 301)  # the kernel reaches past the end of its view
    assert tuner.best_config is tuner.configs[1]
    torch.testing.assert_close(x, original / original.sum(1, keepdim=True))
