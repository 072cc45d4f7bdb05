import pytest
import torch
from torch import nn

from kernelopt.dispatch.runtime import optimized_module, signature_of
from kernelopt.recipe import DispatchEdit, Recipe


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
