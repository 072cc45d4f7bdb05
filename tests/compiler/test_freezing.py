import pytest
import torch
from torch import nn

from kernelopt.errors import KernelOptWarning
from kernelopt.ir.recipe import DispatchEdit, Recipe
from kernelopt.runtime.module import optimized_module
from kernelopt.runtime.signature import signature_of


class Normalized(nn.Module):
    def __init__(self):
        super().__init__()
        self.conv = nn.Conv2d(3, 4, 1)

    def forward(self, x):
        weight = self.conv.weight / self.conv.weight.norm()
        return nn.functional.conv2d(x, weight) + self.conv.bias.exp()[:, None, None], self.conv.bias.sin()


def frozen(recipe, model, x):
    return optimized_module(model, recipe, signatures=[signature_of((x,), {})], strict=True, frozen=True)


@torch.no_grad()
def test_weight_derived_values_are_computed_once():
    model, x = Normalized().eval(), torch.randn(2, 3, 5, 5)
    fast = frozen(Recipe("eager", (DispatchEdit("layout", "rule", "channels_last"),)), model, x)
    torch.testing.assert_close(fast(x), model(x))
    with torch.profiler.profile() as profile:
        fast(x)
    ran = {event.name for event in profile.events()}
    assert "aten::sin" in ran  # it is returned, and the caller may write to it
    assert not ran & {"aten::exp", "aten::linalg_vector_norm"}


@pytest.mark.parametrize(
    "recipe", [Recipe("eager", (DispatchEdit("layout", "rule", "channels_last"),)), Recipe("default")]
)
@torch.no_grad()
def test_frozen_weights_are_rebuilt_on_load_state_dict(recipe):
    model, other, x = Normalized().eval(), Normalized().eval(), torch.randn(2, 3, 5, 5)
    fast = frozen(recipe, model, x)
    torch.testing.assert_close(fast(x), model(x))
    fast.load_state_dict(other.state_dict())
    torch.testing.assert_close(fast(x), other(x))
    assert not torch._inductor.config.freezing


WRITES = {
    "load_state_dict": lambda net: net.load_state_dict(Normalized().state_dict()),
    "assign": lambda net: net.load_state_dict(Normalized().state_dict(), assign=True),
    "child": lambda net: net.conv.reset_parameters(),
    "data": lambda net: net.conv.bias.data.add_(1),
    "there and back": lambda net: net.bfloat16().float(),
    "swap": lambda net: setattr(net.conv.bias, "data", torch.randn(4)),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("write", WRITES)
def test_frozen_values_follow_every_write_in_every_handle(write, mode):
    with mode():
        model, x = Normalized().eval(), torch.randn(2, 3, 5, 5)
        handles = [frozen(Recipe("eager", (DispatchEdit("layout", "rule", "channels_last"),)), model, x) for _ in "ab"]
        before, _ = (fast(x) for fast in handles)
        WRITES[write](handles[0])
        after = [fast(x) for fast in handles]
        assert not torch.equal(before[0], model(x)[0])
        torch.testing.assert_close(after, [model(x)] * 2)


@torch.inference_mode()
def test_a_frozen_stock_mode_is_compiled_again_only_for_other_values():
    model, x = Normalized().eval(), torch.randn(2, 3, 5, 5)
    fast, graphs = frozen(Recipe("default"), model, x), torch._dynamo.utils.counters["stats"]
    fast(x)
    compiled = graphs["unique_graphs"]
    model.conv.weight.data.mul_(1)
    with torch.profiler.profile() as profile:
        fast(x)
    assert graphs["unique_graphs"] == compiled
    assert "aten::linalg_vector_norm" not in {event.name for event in profile.events()}
    model.conv.weight.data.add_(1)
    torch.testing.assert_close(fast(x), model(x))


@torch.no_grad()
@pytest.mark.parametrize(
    "view",
    [
        lambda bias: bias.share_memory_().data,
        lambda bias: bias.detach().numpy(),
        lambda bias: torch.from_dlpack(bias.detach()),
        lambda bias: torch.from_dlpack(bias.requires_grad_(False)),
    ],
)
def test_a_weight_whose_writes_cannot_be_seen_is_read_on_every_call(view):
    model, x = Normalized().eval(), torch.randn(2, 3, 5, 5)
    bias = view(model.conv.bias)
    fast = frozen(Recipe("eager", (DispatchEdit("layout", "rule", "channels_last"),)), model, x)
    with pytest.warns(KernelOptWarning, match="shared or file-mapped"):
        fast(x)
        bias += 1
        torch.testing.assert_close(fast(x), model(x))
