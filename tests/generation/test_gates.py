"""The gates on a decode step: its logits and its cache over many steps in a row, and its time."""

import pytest
import torch

import kernelopt
from kernelopt.ir.pattern import Site
from kernelopt.ir.recipe import Recipe
from kernelopt.runtime.generation.step import DecodeStep, example_inputs
from kernelopt.verify.worker.judge import Candidate
from kernelopt.workers import protocol as p
from tests.generation.decoders import decoder
from tests.rules.contexts import context
from tests.test_real_models import Worker

STEPS, FILLED = 64, 8


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    torch.manual_seed(0)
    with torch.no_grad():
        inputs = example_inputs(model := decoder(num_hidden_layers=1, vocab_size=6000), 2, 80, FILLED)
    return Worker(DecodeStep(model), [inputs], tmp_path_factory.mktemp("step"), {2: "given"})


def wrong_cache_position(step, tokens, mask, position, keys, values):
    at, before = int(position), keys.clone()
    logits = step(tokens, mask, position, keys, values)
    keys[:, :, at + 1], keys[:, :, at] = keys[:, :, at].clone(), before[:, :, at]
    return logits


def ignored_padding(step, tokens, mask, *rest):
    return step(tokens, torch.ones_like(mask), *rest)


def rotary_offset(step, *inputs):
    def shifted(module, args, kwargs):
        return args, kwargs | {"position_ids": kwargs["position_ids"] + 1}

    with step.decoder.register_forward_pre_hook(shifted, with_kwargs=True):
        return step(*inputs)


def wrong_only_later(step, tokens, mask, position, *cache):
    is_late = int(position) > FILLED + 50
    return step(tokens, mask, position, *cache) * (1.001 if is_late else 1.0)


def checked(worker, function, steps):
    session = worker.session
    step = session.problem.model
    session.candidate = Candidate(lambda *inputs: function(step, *inputs), step)
    return session.answer(p.CheckModel(worker.setup.trials.draws[:1], "eager", {}, steps))


def test_the_step_itself_passes_and_the_check_can_tell_each_output(worker):
    assert worker.setup.trials.blind == () and worker.setup.facts.clears_cache
    assert isinstance(checked(worker, lambda step, *inputs: step(*inputs), STEPS), p.Passed)


@pytest.mark.parametrize(
    ("fault", "place"),
    [(wrong_cache_position, "input 3 after the call"), (ignored_padding, "output"), (rotary_offset, "output")],
)
def test_a_faulty_step_is_rejected(fault, place, worker):
    assert f"{place} is wrong" in checked(worker, fault, STEPS).reason


def test_a_fault_that_one_step_cannot_show_is_found_over_many(worker):
    assert isinstance(checked(worker, wrong_only_later, 1), p.Passed)
    assert "Over 64 calls in a row" in checked(worker, wrong_only_later, STEPS).reason


def test_a_candidate_is_timed_as_the_loop_runs_it(worker, monkeypatch):
    monkeypatch.setattr(worker, "tick", lambda: None, raising=False)
    session = worker.session
    graphs = worker.graphs()
    product = graphs[0].of_kind("mm")[0]
    site = Site(graphs[0].fingerprint, (product.name,), tuple(product.operands), (product.name,))
    edit = context(graphs).edit("the same product", "def product(a, b):\n    return a @ b\n", "product", [site])
    assert isinstance(session.answer(p.Build(p.Edited(Recipe("eager", (edit,)), "replace"))), p.Done)
    before = kernelopt.stats(session.candidate.module)["optimized"]
    (calls,) = session.answer(p.TimeBatch(0)).calls
    assert kernelopt.stats(session.candidate.module)["optimized"] - before == 2 < calls
