import torch

from kernelopt.dispatch import flags
from kernelopt.workload.live import pack


def test_what_the_gates_depend_on_is_part_of_a_live_models_identity(tmp_path):
    def identity(domains):
        return pack(torch.nn.Linear(2, 2), [torch.rand(2)], domains, tmp_path).hash

    plain = identity({})
    assert identity({}) == plain
    assert len({plain, identity({0: (0, 1)}), identity({0: (0, 2)})}) == 3
    with flags.applied({"cuda.matmul.allow_tf32": True}):
        assert identity({}) != plain
