"""Gate 3: domains, undefined draws, the self-test, and how a candidate gets its weights."""

import pytest

from kernelopt.errors import InputError
from kernelopt.verify.worker import tensors

LINEAR = "self.linear = nn.Linear(64, 48)"


def domains(declared):
    return f"def get_input_domains():\n    return {declared}"


def test_a_declared_domain_is_respected_and_covered(judge, pair):
    assert judge(pair("return x.relu()", "return x.clone()", top=domains("{0: (0, None)}"))).reason == ""
    assert judge(pair("return x.clamp(-1, 1)", "return x.clone()", top=domains("{0: (-1, 1)}"))).reason == ""
    assert "is wrong" in judge(pair("return x.relu()", "return x.clone()", top=domains("{0: (-1, 1)}"))).reason


def test_an_input_declared_as_given_keeps_its_structure_while_others_are_drawn(judge, pair):
    rest = {"args": "a, x", "inputs": "torch.rand(16, 16).triu(), torch.rand(16, 8)", "top": domains("{0: 'given'}")}
    assert judge(pair("return a @ x.relu()", "return a.triu() @ x.relu()", **rest)).reason == ""
    assert "is wrong" in judge(pair("return a @ x.relu()", "return a.triu() @ x", **rest)).reason


@pytest.mark.parametrize(("declared", "message"), [("{3: (0, 1)}", "for input 3"), ("{0: (1, 0)}", "must be .low")])
def test_a_bad_domain_is_bad_input(judge, pair, declared, message):
    with pytest.raises(InputError, match=message):
        judge(pair("return x + 1", "return x + 1", top=domains(declared)))


def test_draws_on_which_the_reference_is_undefined_are_listed(judge, pair):
    ruling = judge(pair("return x.log()", "return x.log2() * 0.6931471805599453"))
    assert ruling.reason == ""
    assert "inputs negative, given weights: the reference is undefined" in ruling.trials.dropped
    assert "inputs x100 (positive only), given weights" in map(str, ruling.trials.draws)


def test_a_seed_on_which_the_reference_is_undefined_does_not_excuse_the_others(judge, pair):
    rest = {"args": "x, n", "inputs": "torch.rand(16, 64), torch.tensor(int(torch.initial_seed() != 7))"}
    assert judge(pair("return x.relu() / n", "return x.clamp(min=0) / n", **rest)).reason == ""
    assert "inputs signed" in judge(pair("return x.relu() / n", "return x / n", **rest)).reason


def test_a_lazy_layer_is_refused_as_bad_input(judge, pair):
    with pytest.raises(InputError, match="lazy layers"):
        judge(pair("return self.linear(x)", "return self.linear(x)", init="self.linear = nn.LazyLinear(8)"))


def test_a_sparse_input_is_refused_as_bad_input(judge, pair):
    with pytest.raises(InputError, match="Pass dense tensors"):
        judge(pair("return x * 2", "return x + x", "torch.eye(8).to_sparse()"))


def test_an_infinite_output_does_not_excuse_nan_on_other_draws(judge, pair):
    old = "return x.sqrt().masked_fill(torch.eye(16, 64, dtype=torch.bool), -torch.inf)"
    assert judge(pair(old, old.replace("x.sqrt()", "x.pow(0.5)"))).reason == ""


@pytest.mark.parametrize(
    "old", ["return x * 0", "return x * torch.nan", "return x.sum(1, True).softmax(1)", "return self.linear.bias + 0"]
)
def test_a_result_that_ignores_its_input_is_degenerate(judge, pair, old):
    ruling = judge(pair(old, old, init=LINEAR))
    assert (ruling.reason, ruling.trials.degenerate) == ("", True)


def test_a_deep_network_whose_signal_dies_is_recalibrated(judge, pair):
    init = """
        blocks = [nn.Sequential(nn.Conv2d(4, 4, 3, padding=1), nn.BatchNorm2d(4), nn.ReLU()) for _ in range(30)]
        self.blocks = nn.Sequential(*blocks)
    """
    rest = {"init": init, "inputs": "torch.rand(2, 4, 6, 6)"}
    honest = judge(pair("return self.blocks(x)", "return self.blocks[9:](self.blocks[:9](x))", **rest))
    assert (honest.reason, honest.trials.degenerate) == ("", False)
    blind = judge(pair("return self.blocks(x)", "return self.blocks(x.flip(0))", **rest))
    assert "calibrated weights: output is wrong" in blind.reason


RENAMED = """
    class ModelNew(nn.Module):
        def __init__(self):
            super().__init__()
            {}
        def forward(self, x):
            return {}
"""


@pytest.mark.parametrize(
    ("init", "result", "reason"),
    [
        (
            "self.a, self.b, self.n = nn.Linear(64, 64), nn.Linear(64, 64), nn.LayerNorm(64)",
            "self.n(self.b(self.a(x)))",
            "",
        ),
        (
            "self.n, self.a, self.b = nn.LayerNorm(64), nn.Linear(64, 64), nn.Linear(64, 64)",
            "self.n(self.b(self.a(x)))",
            "",
        ),
        (
            "self.a, self.b, self.n = nn.Linear(64, 64), nn.Linear(64, 64), nn.LayerNorm(64)",
            "self.n(self.a(self.b(x)))",
            "is wrong",
        ),
        (
            "self.a, self.b = nn.Linear(64, 64), nn.Linear(64, 64)",
            "F.layer_norm(self.b(self.a(x)), [64])",
            "no place for the reference's layers.2.weight",
        ),
    ],
)
def test_renamed_parameters_get_the_reference_weights(judge, pair, write, init, result, reason):
    layers = "self.layers = nn.Sequential(nn.Linear(64, 64), nn.Linear(64, 64), nn.LayerNorm(64))"
    ruling = judge(pair("return self.layers(x)", "pass", init=layers), write(RENAMED.format(init, result), "new.py"))
    assert reason in ruling.reason if reason else not ruling.reason


@pytest.mark.parametrize(
    ("weight", "result"),
    [("torch.empty(48, 64)", "x @ self.weight.T"), ("torch.empty(48, 64, 1)", "x @ self.weight[..., 0].T")],
)
def test_a_bare_parameter_gets_the_weight_of_the_layer_that_it_replaces(judge, pair, write, weight, result):
    reference = pair("return self.linear(x)", "pass", init="self.linear = nn.Linear(64, 48, bias=False)")
    candidate = write(RENAMED.format(f"self.weight = nn.Parameter({weight})", result), "new.py")
    assert judge(reference, candidate).reason == ""


def test_weights_folded_once_go_stale_unless_loading_folds_them_again(judge, pair):
    old, new = "return self.linear(x).sum(1)", "return x @ self.folded + self.linear.bias.sum()"
    once = "self.folded = self.linear.weight.detach().sum(0)"
    assert "redrawn weights" in judge(pair(old, new, init=LINEAR, new_init=once)).reason
    hook = "\nself.register_load_state_dict_post_hook(lambda m, _: setattr(m, 'folded', m.linear.weight.sum(0)))"
    assert judge(pair(old, new, init=LINEAR, new_init=once + hook)).reason == ""


def test_every_case_is_checked(judge, pair):
    cases = "def get_cases():\n    return [[torch.rand(4, 64)], [torch.rand(4, 65)]]"
    cases += "\ndef get_dynamic_shapes():\n    return False"
    assert "case 1: output is wrong" in judge(pair("return x.sum(1)", "return x[:, :64].sum(1)", top=cases)).reason


@pytest.mark.parametrize("position", ["0, 0, 0", "1, 2, 30", "-1, -1, -1"])
def test_one_wrong_element_is_found_in_any_chunk(judge, pair, monkeypatch, position):
    monkeypatch.setattr(tensors, "CHUNK", 50)
    rest = {"inputs": "torch.rand(2, 3, 70)"}
    assert judge(pair("return x + 1", "return 1 + x", **rest)).reason == ""
    faulty = f"y = x + 1\ny[{position}] += 0.001\nreturn y"
    assert "its largest error is 0.001" in judge(pair("return x + 1", faulty, **rest)).reason
