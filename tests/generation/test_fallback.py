"""A fallback's `generate()` is the stock mode, and still answers as the model would."""

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import kernelopt
from kernelopt.errors import KernelOptWarning, UnverifiedCall
from tests.generation.decoders import decoder, prompts, served
from tests.generation.test_loop import both

pytestmark = pytest.mark.usefixtures("without_inductor")
NEW = {"max_new_tokens": 6, "min_new_tokens": 6}
CHANGES = {
    "a hook": lambda model, patch: model.model.layers[0].mlp.register_forward_hook(lambda m, a, y: y * -3),
    "a hook on the root": lambda model, patch: model.register_forward_hook(
        lambda m, a, y: type(y)(**{**y, "logits": -y.logits})
    ),
    "a method": lambda model, patch: patch.setattr(type(model.model.layers[0].mlp), "forward", lambda self, x: x * -9),
}


@pytest.mark.parametrize("mode", ["eager", "default"])
def test_it_generates_as_the_model_and_leaves_nothing_on_it(mode):
    fast, inputs = served(model := decoder(num_hidden_layers=1), stock_mode=mode), prompts(2)
    before = set(vars(model))
    assert_close(fast.generate(**inputs, **NEW), model.generate(**inputs, **NEW))
    assert_close(fast.generate(**inputs, generation_config=hf.GenerationConfig(**NEW)), model.generate(**inputs, **NEW))
    assert kernelopt.stats(fast) == {"optimized": 2, "missed": 0, "reasons": {}, "compiled": int(mode != "eager")}
    assert kernelopt.stats(fast.forward.step)["optimized"] == 0
    assert set(vars(model)) == before


def test_a_sampled_call_is_a_plain_one():
    fast = served(model := decoder(num_hidden_layers=1), stock_mode="default")
    assert_close(*both(model, fast, prompts(1), do_sample=True, **NEW))
    assert kernelopt.stats(fast) == {"optimized": 1, "missed": 0, "reasons": {}, "compiled": 1}


@pytest.mark.filterwarnings("ignore::kernelopt.errors.KernelOptWarning")
@pytest.mark.parametrize("change", CHANGES)
def test_a_change_after_the_first_call_takes_effect(change, monkeypatch):
    fast, inputs = served(model := decoder(num_hidden_layers=1), on_miss="compile", stock_mode="default"), prompts(2)
    first = fast.generate(**inputs, **NEW)
    CHANGES[change](model, monkeypatch)
    expected = model.generate(**inputs, **NEW)
    assert not torch.equal(expected, first)
    assert_close(fast.generate(**inputs, **NEW), expected)


@pytest.mark.parametrize(
    ("options", "reason"),
    [
        ({"num_beams": 2}, "beam search"),
        ({"generation_config": hf.GenerationConfig(num_beams=2)}, "beam search"),
        ({"prompt_lookup_num_tokens": 2}, "assisted generation"),
        ({"use_cache": False}, "its own cache"),
        ({"position_ids": torch.arange(7)[None]}, "position_ids"),
        ({"return_dict_in_generate": True}, "static cache"),
    ],
)
def test_a_call_that_is_not_plain_is_a_miss(options, reason):
    model, inputs = decoder(), prompts(1) | NEW | options
    with pytest.raises(UnverifiedCall, match=reason):
        served(model, stock_mode="default").generate(**inputs)
    with pytest.warns(KernelOptWarning, match=reason) as seen:
        ours = served(model, on_miss="compile", stock_mode="default").generate(**inputs)
    assert [each.filename for each in seen if each.category is KernelOptWarning] == [__file__]
    assert_close(*(getattr(each, "sequences", each) for each in (ours, model.generate(**inputs))))


def test_a_served_modules_warning_names_the_callers_line():
    with pytest.warns(KernelOptWarning, match="beam search") as seen:
        served(decoder(), on_miss="compile").generate(**prompts(1), **NEW, num_beams=2)
    assert [each.filename for each in seen if each.category is KernelOptWarning] == [__file__]
