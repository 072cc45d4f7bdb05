from types import SimpleNamespace

import pytest
import torch

from kernelopt.dispatch import flags
from kernelopt.workload.identity import structure_of, values_of
from kernelopt.workload.live import pack


def test_what_the_gates_depend_on_is_part_of_a_live_models_identity(tmp_path):
    def identity(domains):
        return pack(torch.nn.Linear(2, 2), [torch.rand(2)], domains, tmp_path).hash

    plain = identity({})
    assert identity({}) == plain
    assert len({plain, identity({0: (0, 1)}), identity({0: (0, 2)})}) == 3
    with flags.applied({"cuda.matmul.allow_tf32": True}):
        assert identity({}) != plain


def network(method=lambda self, x: x.norm(p="fro"), **attributes):
    model = type("Net", (torch.nn.Linear,), {"helper": torch.no_grad()(method)})(2, 2)
    vars(model).update({"scale": 1.0, "sizes": [1, 2], "config": SimpleNamespace(causal=True)} | attributes)
    return model


@pytest.mark.parametrize(
    "change",
    [
        {"scale": 2.0},
        {"sizes": [1, 3]},
        {"config": SimpleNamespace(causal=False)},
        {"method": lambda self, x: x.norm(p="nuc")},
    ],
)
def test_attributes_and_methods_are_part_of_a_models_structure(change):
    assert structure_of(network(**change)) != structure_of(network())


def test_weights_mode_and_caches_are_not():
    first, second = network(), network(_cache=3).eval()
    assert structure_of(first) == structure_of(second)
    assert values_of(first) != values_of(second)
    second.load_state_dict(first.state_dict())
    assert values_of(first) == values_of(second)
