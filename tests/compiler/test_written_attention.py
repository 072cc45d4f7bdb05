import pytest
import torch
import torch.nn.functional as F
from torch._subclasses import FakeTensorMode
from torch.testing import assert_close

from kernelopt.compiler import written_attention
from kernelopt.compiler.precision import Widened

aten = torch.ops.aten
CALLS = {
    "efficient": lambda q, k, v, bias: aten._scaled_dot_product_efficient_attention(q, k, v, bias, False, scale=0.2),
    "cudnn": lambda q, k, v, bias: aten._scaled_dot_product_cudnn_attention(q, k[:, :1], v[:, :1], bias, False),
    "flash": lambda q, k, v, bias: aten._scaled_dot_product_flash_attention(q, k, v, 0.0, True),
}
EXACT = {
    "efficient": lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, bias, scale=0.2),
    "cudnn": lambda q, k, v, bias: F.scaled_dot_product_attention(q, k[:, :1], v[:, :1], bias, enable_gqa=True),
    "flash": lambda q, k, v, bias: F.scaled_dot_product_attention(q, k, v, torch.ones_like(bias).tril(2).bool()),
}


@pytest.mark.parametrize("by_query", [False, True])
@pytest.mark.parametrize("name", CALLS)
def test_a_gpus_attention_op_has_a_truth_in_its_own_layout(name, by_query, device, monkeypatch):
    monkeypatch.setattr(written_attention, "_CHUNK", 50)
    parts = [torch.randn(2, length, 3, 8, device=device).half().transpose(1, 2) for length in (5, 7, 7)]
    inputs = [*(part if by_query else part.contiguous() for part in parts), torch.randn(2, 1, 5, 7).to(parts[0])]
    with Widened(torch.float64, {}):
        truth = CALLS[name](*inputs)[0]
    assert_close(truth, EXACT[name](*(each.double() for each in inputs)))
    with FakeTensorMode() as mode:
        assert truth.stride() == CALLS[name](*map(mode.from_tensor, inputs))[0].stride()
