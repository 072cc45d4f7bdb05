"""The inputs that gate 2 gives a region."""

import asyncio

import pytest
import torch
from msgspec.structs import replace

from kernelopt.ir.recipe import GraphEdit, Recipe
from kernelopt.verify import gates
from kernelopt.verify.worker.nonfinite import Latitude, excused, misplaced, where_planted
from kernelopt.workers import protocol as p
from kernelopt.workers.client import Client
from tests.compiler.replay import Function, edit_of, graphs_of, pattern_of

LOOKUP = """
    class Model(nn.Module):
        def forward(self, table, rows):
            return table.index_select(0, rows)

    def get_cases():
        return [[torch.rand(8, 4), torch.arange(count)] for count in (3, 6)]

    def get_dynamic_shapes():
        return False
"""


def examine(judge, path, edit, model_gate_above=None):
    examination = gates.Examination(p.Edited(Recipe("eager", (edit,)), "replace"), "eager", "none", model_gate_above)
    return asyncio.run(gates.examine(Client(judge.perform, "test"), judge.prepare(path), examination))


@pytest.mark.parametrize(("replacement", "failed_gate"), [("table[rows]", None), ("table[rows * 0 + 1]", 2)])
def test_a_later_cases_region_gets_that_cases_own_indices(judge, write, replacement, failed_gate):
    with torch.no_grad():
        (graph,) = graphs_of(
            Function(lambda table, rows: table.index_select(0, rows)), torch.rand(8, 4), torch.arange(6)
        )
    edit = edit_of(f"lambda table, rows: {replacement}", pattern_of(graph, "index_select"))
    verdict = examine(judge, write(LOOKUP), edit)
    assert verdict.failed_gate == failed_gate, verdict.reason
    assert verdict.edits_by_case == (() if failed_gate else ((), (0,)))


FOLDED = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.register_buffer("gain", torch.ones(8), persistent=False)

        def forward(self, x):
            return x.sin() + self.gain.exp()

    def get_inputs():
        return [torch.rand(8, 8)]
"""


def test_a_frozen_module_follows_the_redraw_of_an_unsaved_buffer(judge, write):
    setup = judge.prepare(write(FOLDED), freeze_weights=True)
    with torch.no_grad():
        (graph,) = graphs_of(judge.session.problem.model, torch.rand(8, 8))
    recipe = Recipe("eager", (edit_of("lambda x: -(-x).sin()", pattern_of(graph, "sin")),))
    examination = gates.Examination(p.Edited(recipe, "replace"), "eager", "none")
    verdict = asyncio.run(gates.examine(Client(judge.perform, "test"), setup, examination))
    assert (verdict.reason, verdict.model_checked) == ("", True)
    assert judge.session.candidate.module.forward.backend.programs[0].extend


SQUARE = """
    class Model(nn.Module):
        def forward(self, x):
            return x @ x

    def get_inputs():
        return [torch.rand(8, 8)]
"""


@pytest.mark.parametrize(("replacement", "failed_gate"), [("a @ b", None), ("a @ b.T", 2)])
def test_a_value_that_a_site_lists_twice_is_one_value(judge, write, replacement, failed_gate):
    with torch.no_grad():
        (graph,) = graphs_of(Function(lambda x: x @ x), torch.rand(8, 8))
    pattern = pattern_of(graph, "mm")
    edit = edit_of(f"lambda a, b: {replacement}", replace(pattern, inputs=pattern.inputs * 2))
    verdict = examine(judge, write(SQUARE), edit)
    assert verdict.failed_gate == failed_gate, verdict.reason


@pytest.mark.parametrize("frozen", [False, True])
def test_an_edited_module_follows_the_redraw_of_a_global(judge, write, frozen):
    setup = judge.prepare(
        write(FOLDED.replace("self.gain", "GAIN") + "    GAIN = torch.ones(8)"), freeze_weights=frozen
    )
    assert "global GAIN" in setup.facts.weights
    with torch.no_grad():
        (graph,) = graphs_of(judge.session.problem.model, torch.rand(8, 8))
    recipe = Recipe("eager", (edit_of("lambda x: -(-x).sin()", pattern_of(graph, "sin")),))
    examination = gates.Examination(p.Edited(recipe, "replace"), "eager", "none")
    assert asyncio.run(gates.examine(Client(judge.perform, "test"), setup, examination)).reason == ""


SUMMED = """
    class Model(nn.Module):
        def forward(self, a, b):
            return (a @ b).sum(1).sigmoid()

    def get_inputs():
        return [torch.rand(8, 16), torch.rand(16, 32)]
"""


TWIN = "(a @ torch.where(b.sign().sum(1).abs() == b.shape[1], b.sum(1), 0))"


@pytest.mark.parametrize(
    ("result", "reason"),
    [
        (f"torch.where({TWIN}.isnan(), torch.nan, a @ b.sum(1))", ""),
        ("a @ b.sum(1)", "is not NaN"),
        ("(a @ b.sum(1)).nan_to_num(torch.nan, torch.nan, torch.nan)", "hides the reference's NaN or infinity"),
    ],
)
def test_a_region_may_not_swap_an_infinity_and_a_nan(judge, write, result, reason):
    with torch.no_grad():
        (graph,) = graphs_of(Function(lambda a, b: (a @ b).sum(1).sigmoid()), torch.rand(8, 16), torch.rand(16, 32))
    edit = replace(edit_of(f"lambda a, b: {result}", pattern_of(graph, "mm", "sum_1")), origin="llm")
    verdict = examine(judge, write(SUMMED), edit)
    assert verdict.failed_gate == (2 if reason else None), verdict.reason
    assert reason in verdict.reason


DIAGONAL = """
    class Model(nn.Module):
        def forward(self, a, b):
            return a.diag() @ b

    def get_inputs():
        return [torch.rand(8), torch.rand(8, 16)]
"""
SPREAD = "a[:, None] * b + (b[None] * 0).masked_fill(torch.eye(8).bool()[..., None], 0).sum(1)"


@pytest.mark.parametrize(("result", "failed_gate"), [(SPREAD, None), ("a[:, None] * b", 2)])
def test_an_llms_edit_must_keep_the_nan_of_a_product_with_zero(judge, write, result, failed_gate):
    with torch.no_grad():
        (graph,) = graphs_of(Function(lambda a, b: a.diag() @ b), torch.rand(8), torch.rand(8, 16))
    edit = replace(edit_of(f"lambda a, b: {result}", pattern_of(graph, "diag_embed", "mm")), origin="llm")
    verdict = examine(judge, write(DIAGONAL), edit, model_gate_above=0.0)
    assert verdict.failed_gate == failed_gate, verdict.reason


def test_a_stock_modes_difference_excuses_only_the_same_one():
    nan, inf = torch.nan, torch.inf
    actual, stock = torch.tensor([1, 1, nan, inf, inf]), torch.tensor([2, nan, nan, inf, -inf])
    assert excused(actual, stock, torch.zeros(5, dtype=torch.float64)).tolist() == [0, 1, 0, 0, inf]


LOSS = """
    class Model(nn.Module):
        def forward(self, scores, labels):
            return F.nll_loss(scores, labels, reduction="none")

    def get_inputs():
        return [torch.rand(16, 8), torch.randint(8, (16,))]
"""


@pytest.mark.parametrize(("ending", "failed_gate"), [(".masked_fill(y == -100, 0)", None), ("", 3)])
def test_an_edit_must_ignore_the_label_that_a_loss_ignores_by_default(judge, write, ending, failed_gate):
    loss = Function(lambda scores, labels: torch.nn.functional.nll_loss(scores, labels, reduction="none"))
    with torch.no_grad():
        (graph,) = graphs_of(loss, torch.rand(16, 8), torch.arange(16) % 8)
    pattern = pattern_of(graph, "nll_loss_forward", "getitem")
    edit = edit_of(f"lambda x, y: -x.gather(1, y[:, None].clamp(min=0))[:, 0]{ending}", pattern)
    verdict = examine(judge, write(LOSS), edit, model_gate_above=0)
    assert verdict.failed_gate == failed_gate, verdict.reason


def test_a_region_that_passed_in_an_earlier_recipe_is_not_checked_again(judge, pair):
    setup = judge.prepare(pair("return x.sin() + x.cos()", "pass"))
    (graph,) = graphs_of(Function(lambda x: x.sin() + x.cos()), torch.rand(16, 64))
    sin, cos = (
        GraphEdit(op, "rule", f"entry = lambda x: x.{op}() * 1", "entry", (pattern_of(graph, op),))
        for op in ("sin", "cos")
    )

    def checked(*edits, passed=()):
        spec = p.Edited(Recipe("eager", edits), "replace")
        examination = gates.Examination(spec, "eager", "none", None, regions=passed)
        return asyncio.run(gates.examine(Client(judge.perform, "test"), setup, examination)).regions

    first, both = checked(sin), checked(sin, cos)
    assert (len(first), len(both), checked(sin, cos, passed=first)) == (1, 2, both[1:])


DEEP_HALF = """
    class Model(nn.Module):
        def __init__(self):
            super().__init__()
            self.layers = nn.Sequential(*(nn.Linear(128, 128, bias=False) for _ in range(5))).half()

        def forward(self, x):
            return self.layers(x)

    def get_inputs():
        return [torch.rand(8, 128).half()]
"""


@pytest.mark.parametrize(("last", "failed_gate"), [("e", None), ("e.T", 2)])
def test_a_region_that_overflows_on_weights_near_one_is_checked_on_smaller_ones(judge, write, last, failed_gate):
    judge.prepare(path := write(DEEP_HALF))
    with torch.no_grad():
        (graph,) = graphs_of(judge.session.problem.model, torch.rand(8, 128).half())
    pattern = pattern_of(graph, *(op.name for op in graph.of_kind("mm")))
    verdict = examine(judge, path, edit_of(f"lambda x, a, b, c, d, e: x @ a @ b @ c @ d @ {last}", pattern))
    assert (verdict.failed_gate, verdict.our_fault) == (failed_gate, False), verdict.reason


def test_a_misplaced_nan_is_named_with_its_place_and_the_draws(monkeypatch):
    monkeypatch.setattr("kernelopt.verify.worker.tensors.CHUNK", 4)
    truth, actual = torch.full((3, 2, 4), 2.0), torch.full((3, 2, 4), 2.0)
    actual[2, 1, 1:3] = torch.nan
    nowhere = torch.zeros_like(truth, dtype=torch.bool)
    found = misplaced(actual, truth, Latitude(nowhere, nowhere, True))
    assert found == (2, 0, "At [2, 1, 1] it is nan, and the truth is 2.")
    assert where_planted(((truth, actual), {})) == " In this draw input 1 has nan from [2, 1, 1]."
