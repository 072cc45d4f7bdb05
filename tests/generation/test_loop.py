"""`generate()` on a delivered module gives what the model's own gives."""

import copy
import functools
import sys
from concurrent.futures import ThreadPoolExecutor
from unittest import mock

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import kernelopt
from kernelopt.ir.recipe import Recipe
from kernelopt.runtime.generation.likeness import check_like_the_model
from kernelopt.runtime.generation.step import DecodeStep, cache_argument
from tests.compiler.replay import setting
from tests.generation.decoders import CONFIGS, decoder, prompts, served


def both(model, fast, inputs, **options):
    results = []
    for side in (model, fast):
        torch.manual_seed(1)
        results.append(side.generate(**inputs, **{"max_new_tokens": 16} | options))
    return results


@pytest.mark.parametrize("name", CONFIGS)
def test_requests_of_any_batch_give_the_models_tokens_one_after_another(name, device):
    fast = served(model := decoder(name).to(device))
    for rows, length in ((3, 12), (1, 7), (4, 5), (2, 3), (1, 1)):
        assert_close(*both(model, fast, prompts(rows, length, device)))
    assert kernelopt.stats(fast)["optimized"] == 5
    assert kernelopt.stats(fast.forward.step)["optimized"] > 30


@pytest.mark.parametrize(
    "options",
    [
        {"do_sample": True, "temperature": 0.7, "top_k": 9, "top_p": 0.9},
        {"do_sample": True, "num_return_sequences": 2},
        {"repetition_penalty": 1.5, "no_repeat_ngram_size": 2, "min_new_tokens": 5},
        {"eos_token_id": list(range(10, 20))},
        {"stopping_criteria": hf.StoppingCriteriaList([lambda tokens, scores: tokens[:, -1] > 40])},
        {"min_new_tokens": 4, "eos_token_id": [*range(5, 48), 9999]},
        {"min_length": 12, "eos_token_id": list(range(5, 48))},
        {"logits_processor": [lambda tokens, scores: scores.roll(1, 1)], "min_new_tokens": 3},
        {"max_new_tokens": 1},
        {"max_new_tokens": 25, "min_new_tokens": 25},
    ],
    ids=lambda options: next(iter(options)),
)
def test_the_options_of_generate_mean_the_same(options, device):
    fast = served(model := decoder().to(device))
    assert_close(*both(model, fast, prompts(2, device=device), **options))


@pytest.mark.parametrize("rows", [1, 3])
def test_a_text_ends_at_its_one_end_token(rows, device):
    fast, inputs = served(model := decoder().to(device)), prompts(rows, device=device)
    whole = model.generate(**inputs, max_new_tokens=16, min_new_tokens=16)
    theirs, ours = both(model, fast, inputs, eos_token_id=int(whole[0, -9]))
    assert_close(ours, theirs)
    assert not torch.equal(theirs, whole)


@pytest.mark.parametrize("count", [1, 6])
def test_a_detailed_result_has_the_scores_and_a_cache_that_goes_on(count, device):
    fast, inputs = served(model := decoder().to(device)), prompts(3, device=device)
    options = {"return_dict_in_generate": True, "output_scores": True, "output_logits": True, "min_new_tokens": count}
    theirs, ours = both(model, fast, inputs, max_new_tokens=count, **options)
    for field in ("sequences", "scores", "logits"):
        assert_close(ours[field], theirs[field], atol=1e-4, rtol=1e-4)
    shown = torch.cat([inputs["attention_mask"], torch.ones(3, count - 1, device=device)], 1)[:, None, :, None]
    keys = [each[cache_argument(model)].layers[1].keys * shown for each in (ours, theirs)]
    assert_close(*keys, atol=1e-4, rtol=1e-4)


def test_a_streamer_gets_the_prompt_each_token_and_the_end(device):
    fast, inputs, streamers = (
        served(model := decoder().to(device)),
        prompts(1, device=device),
        (mock.Mock(), mock.Mock()),
    )
    for side, streamer in zip((model, fast), streamers, strict=True):
        side.generate(**inputs, max_new_tokens=6, streamer=streamer)
    theirs, ours = (
        [(name, [x.tolist() for x in args]) for name, args, _ in each.mock_calls if name in ("put", "end")]
        for each in streamers
    )
    assert ours == theirs
    assert len(ours) > 3


@pytest.mark.parametrize("options", [{}, {"repetition_penalty": 1.1}], ids=["on the host", "on the device"])
def test_a_streamer_gets_padding_for_the_rows_that_have_ended(options, device):
    fast, inputs, streams = served(model := decoder("llama").to(device)), prompts(3, 6, device), []
    ends = model.generate(**inputs, **options, max_new_tokens=6)[[0, 1], [7, 9]].tolist()
    for side in (model, fast):
        streams.append(streamer := mock.Mock(spec=["put", "end"]))
        text = side.generate(
            **inputs, **options, max_new_tokens=9, eos_token_id=ends, pad_token_id=3, streamer=streamer
        )
        assert text[0, 8:].unique().tolist() == [3]
    assert_close(*([call.args for call in each.put.call_args_list] for each in streams))


def test_threads_do_not_share_a_cache(device):
    fast, requests = served(model := decoder().to(device)), [prompts(2, device=device) for _ in range(6)]
    with ThreadPoolExecutor(3) as pool:
        texts = list(pool.map(lambda inputs: fast.generate(**inputs, max_new_tokens=12), requests))
    assert_close(texts, [model.generate(**inputs, max_new_tokens=12) for inputs in requests])


def test_an_earlier_requests_nan_does_not_reach_the_next():
    fast = served(model := decoder())
    with torch.no_grad():
        model.get_input_embeddings().weight[47] = torch.nan
    fast.generate(torch.full((1, 20), 47), max_new_tokens=4)
    assert_close(*both(model, fast, {"input_ids": torch.tensor([[5, 6]])}, suppress_tokens=[47]))


@pytest.mark.parametrize(
    ("change", "reason"),
    [
        (lambda model, inputs: {"num_beams": 2}, "beam search"),
        (lambda model, inputs: {"max_new_tokens": 26}, "beyond the verified 32"),
        (lambda model, inputs: inputs.update(prompts(5)), "batch is over"),
        (lambda model, inputs: {"output_hidden_states": True, "use_cache": True}, "output_hidden_states"),
        (lambda model, inputs: {"use_cache": False}, "plain cache"),
        (lambda model, inputs: inputs.update(attention_mask=inputs["attention_mask"].flip(1)), "pad on the left"),
        (lambda model, inputs: model.double() and None, "verified in float32"),
        (lambda model, inputs: model.model.norm.train() and None, "training mode"),
        (lambda model, inputs: model.lm_head.register_forward_hook(lambda _, x, y: y - y.mean(0)) and None, "a hook"),
        (
            lambda model, inputs: setattr(
                model, NAME := "prepare_inputs_for_generation", functools.partial(getattr(model, NAME))
            ),
            "its own prepare",
        ),
    ],
)
def test_what_is_not_served_runs_the_models_own_loop_and_is_counted(change, reason):
    fast, inputs = served(model := decoder(), on_miss="eager"), prompts(2)
    options = change(model, inputs) or {}
    with pytest.warns(kernelopt.KernelOptWarning, match=reason):
        assert_close(*both(model, fast, inputs, **options))
    counts = kernelopt.stats(fast)
    assert (counts["optimized"], counts["missed"]) == (0, 1)


@pytest.mark.parametrize("row", [[0, 0, 0], [1, 1, 0]], ids=["empty", "padded on the right"])
def test_a_prompt_that_ends_in_padding_is_a_miss_for_a_model_that_takes_no_positions(row):
    model = hf.BloomForCausalLM(hf.BloomConfig(vocab_size=48, hidden_size=32, n_head=4, n_layer=1)).eval()
    if "prepare_inputs_for_generation" in vars(type(model)):
        pytest.skip("this release of transformers gives Bloom steps of its own, so it is refused")
    with pytest.raises(kernelopt.UnverifiedCall, match="pad on the left"):
        served(model).generate(**prompts(2, 3) | {"attention_mask": torch.tensor([[1, 1, 1], row])}, max_new_tokens=2)


@pytest.mark.parametrize(("limit", "new"), [(20, 4), (20, 60), (3, 4)])
def test_a_callers_own_limit_on_the_length_decides_what_is_served(limit, new):
    fast, options = served(model := decoder()), {"eos_token_id": None, "max_new_tokens": new}
    within, beyond = (hf.StoppingCriteriaList([hf.MaxLengthCriteria(each)]) for each in (limit, 40))
    assert_close(*both(model, fast, prompts(1), stopping_criteria=within, **options))
    with pytest.raises(kernelopt.UnverifiedCall, match="beyond the verified 32"):
        fast.generate(**prompts(1), stopping_criteria=beyond, **options)


def test_a_callers_cache_is_a_miss_that_may_raise():
    fast = served(model := decoder())
    with pytest.raises(kernelopt.UnverifiedCall, match="cache of the caller's"):
        fast.generate(**prompts(1), max_new_tokens=2, **{cache_argument(model): hf.DynamicCache()})


def test_a_copy_generates_through_its_own_step_and_forward_is_the_models():
    fast, inputs = served(model := decoder()), prompts(2)
    assert_close(*both(model, twin := copy.deepcopy(fast), inputs))
    assert kernelopt.stats(twin)["optimized"] == 1
    assert_close(fast(**inputs).logits, model(**inputs).logits)


def test_a_traced_step_is_compiled_by_warmup_and_follows_new_weights(device):
    model, recipe = decoder(num_hidden_layers=1).to(device), Recipe("eager", (setting("cuda_graph"),))
    kernelopt.warmup(fast := served(model, (2,), recipe=recipe))
    assert fast.forward.step.forward.backend.cuda_graphs.any_recorded == (device == "cuda")
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows in (2, 1):
            model.load_state_dict(decoder(num_hidden_layers=1).state_dict())
            assert_close(*both(model, fast, prompts(rows, device=device)))
    assert kernelopt.stats(fast)["optimized"] == 2


def test_spare_rows_do_not_lengthen_the_text_for_a_rotary_embedding():
    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "original_max_position_embeddings": 16}
    model = decoder(rope_parameters={"rope_type": "longrope", "rope_theta": 100.0, "factor": 2.0, **factors})
    inputs = {"input_ids": torch.randint(3, 48, (2, 12)), "attention_mask": (torch.arange(12) >= 5).long().repeat(2, 1)}
    assert_close(*both(model, served(model, (4,)), inputs, max_new_tokens=9))


def test_another_forward_on_the_module_gets_the_models_own_loop():
    fast = served(model := decoder())
    fast.forward = functools.wraps(model.forward)(functools.partial(model.forward))
    assert_close(*both(model, fast, prompts(2)))


def test_warmup_ignores_the_models_own_ways_to_sample_and_stop():
    fast = served(model := decoder(), (1,))
    model.generation_config.update(do_sample=True, num_return_sequences=2, stop_strings=["a"])
    kernelopt.warmup(fast)
    assert any(fast.forward._pool._free.values())


@torch.no_grad()
@pytest.mark.parametrize("name", CONFIGS)
def test_a_step_is_found_to_be_like_its_model(name):
    check_like_the_model(DecodeStep(decoder(name)), 32)


@torch.no_grad()
def test_a_window_that_only_the_models_own_cache_keeps_is_refused():
    with pytest.raises(kernelopt.InputError, match="After 28 tokens"):
        check_like_the_model(DecodeStep(decoder(sliding_window=22)), 32)


@pytest.mark.parametrize(
    ("make", "settings", "message"),
    [
        (lambda: torch.nn.Linear(2, 2), {}, "decoder-only"),
        (decoder, {"batch": (4, 2)}, "batch must be"),
        (decoder, {"max_length": 10**6}, "max_length must be from 8"),
        (decoder, {"batch_size": 2}, "'batch' and 'max_length'"),
        (lambda: decoder().to("meta"), {}, "on the meta device"),
        (lambda: decoder().train(), {}, "eval mode"),
        (decoder, {"autocast": "bf16"}, "without autocast"),
    ],
)
def test_wrong_arguments_are_named(make, settings, message):
    with pytest.raises(kernelopt.InputError, match=message):
        kernelopt.optimize_generation(make(), **settings)


def test_without_transformers_the_error_names_the_extra(monkeypatch):
    monkeypatch.setitem(sys.modules, "transformers", None)
    for name in list(sys.modules):
        if name == "kernelopt.generation" or name.startswith("kernelopt.runtime.generation."):
            monkeypatch.delitem(sys.modules, name)
    with pytest.raises(kernelopt.InputError, match="generation extra"):
        kernelopt.optimize_generation(torch.nn.Identity())
