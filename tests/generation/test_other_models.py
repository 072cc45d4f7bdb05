"""An artifact may be loaded on another model than was searched. It serves only one that its step is right for."""

import copy

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import kernelopt
from kernelopt.runtime.generation import likeness
from tests.generation.decoders import COMMON, decoder, prompts, served

pytestmark = pytest.mark.filterwarnings("ignore::kernelopt.errors.KernelOptWarning")
NEW = {"max_new_tokens": 24, "min_new_tokens": 24}


def windowed():
    sizes = {"vocab_size": 48, "hidden_size": 32, "num_layers": 2, "num_heads": 4, "window_size": 4}
    config = hf.GPTNeoConfig(**sizes, **COMMON, attention_types=[[["global", "local"], 1]], max_position_embeddings=32)
    return hf.GPTNeoForCausalLM(config).eval()


def short():
    return hf.GPT2LMHeadModel(hf.GPT2Config(**COMMON, vocab_size=48, n_embd=32, n_head=4, n_positions=31)).eval()


def missed_for(fast, model):
    inputs = prompts(2)
    assert_close(fast.generate(**inputs, **NEW), model.generate(**inputs, **NEW))
    return " ".join(kernelopt.stats(fast)["reasons"])


@pytest.mark.parametrize(
    ("searched", "other", "serving", "reason"),
    [
        (lambda: decoder("gpt2"), windowed, {}, "other logits"),
        (lambda: decoder("gpt2"), windowed, {"stock_mode": "default"}, "other logits"),
        (decoder, lambda: decoder(num_hidden_layers=1), {}, "other layers or heads"),
        (decoder, lambda: decoder("gpt2"), {}, "other layers or heads"),
        (decoder, short, {}, "this model has 31"),
    ],
)
def test_a_model_that_the_step_does_not_suit_is_a_miss(searched, other, serving, reason):
    fast = served(model := other(), on_miss="compile", searched=searched(), **serving)
    assert reason in missed_for(fast, model)
    assert kernelopt.stats(fast)["optimized"] == 0


def test_other_weights_are_served_after_one_check(monkeypatch):
    checks, check = [], likeness.check_like_the_model
    monkeypatch.setattr(likeness, "check_like_the_model", lambda *given: checks.append(check(*given)))
    fast = served(model := decoder(), searched=decoder())
    assert (missed_for(fast, model), missed_for(fast, model), len(checks)) == ("", "", 1)


def test_a_first_request_under_autocast_does_not_fail_the_check():
    check = likeness.Likeness(decoder(), 32, None)
    with torch.autocast("cpu", torch.bfloat16):
        assert check.why_not() is None


def test_a_later_change_to_the_configuration_is_checked():
    fast = served(model := decoder(), on_miss="compile")
    assert not missed_for(fast, model)
    model.config.sliding_window = 22
    assert "other logits" in missed_for(fast, model)


def test_the_check_leaves_no_mark_on_a_rotary_embedding_that_grows():
    rope = {"rope_type": "dynamic", "factor": 4.0, "rope_theta": 100.0}
    model = decoder(rope_parameters=rope, max_position_embeddings=32)
    model.model.rotary_emb.max_seq_len_cached = model.model.rotary_emb.original_max_seq_len = 8
    fresh, inputs = copy.deepcopy(model), prompts(1, 9) | {"max_new_tokens": 1, "output_logits": True}
    fast = served(model, searched=copy.deepcopy(model))
    assert_close(*(each.generate(**inputs, return_dict_in_generate=True).logits for each in (fast, fresh)))


def test_the_models_generate_may_be_set_to_ours():
    fast, inputs = served(model := decoder()), prompts(2)
    expected = model.generate(**inputs, **NEW)
    model.generate = fast.generate
    assert_close(model.generate(**inputs, **NEW), expected)
    assert kernelopt.stats(fast)["optimized"] == 1
