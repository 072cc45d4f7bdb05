import torch
from torch._C._dynamo.guards import dict_version

from kernelopt.ir.recipe import DispatchEdit, Recipe
from kernelopt.workers import protocol as p
from tests.in_process import LiveProblem


def versions_in(model):
    return {
        (path, name): dict_version(table)
        for path, module in model.named_modules()
        for name, table in ({"__dict__": vars(module)} | vars(module)).items()
        if isinstance(table, dict)
    }


def test_the_gates_write_to_no_dict_of_the_model_that_is_then_timed(tmp_path):
    """After any such write, some releases of Dynamo walk every module on every call. The baseline would not."""
    model = torch.nn.Sequential(torch.nn.Conv2d(3, 8, 3), torch.nn.BatchNorm2d(8), torch.nn.ReLU()).eval()
    problem = LiveProblem(model, [(torch.rand(2, 3, 8, 8),)], tmp_path)
    draws, session = problem.setup.trials.draws, problem.session
    draws += (p.Draw("as given", "calibrated"),)
    recipe = Recipe("eager", (DispatchEdit("layout", "rule", "channels_last"),))
    assert session.answer(p.Build(p.Edited(recipe, "replace"))) == p.Done()
    before = versions_in(session.candidate.module)
    assert isinstance(session.answer(p.CheckRegions(draws[0])), p.Passed)
    assert isinstance(session.answer(p.CheckModel(draws, "eager", {})), p.Passed)
    assert isinstance(session.answer(p.TimeRound(100, "eager", brief=True)), p.Timed)
    assert versions_in(session.candidate.module) == before
