"""A prompt that is read in chunks gives what the model's own pass gives."""

import pytest
import torch
from torch.testing import assert_close

import kernelopt
from kernelopt.generation import with_prompt_chunks
from kernelopt.ir.generation import Serving
from kernelopt.runtime.generation.likeness import reads_like_the_model
from kernelopt.runtime.generation.prompt import PromptChunk
from tests.generation.decoders import CONFIGS, decoder, prompts, served
from tests.generation.test_loop import both


@pytest.fixture(autouse=True)
def narrow_chunks(monkeypatch):
    monkeypatch.setattr("kernelopt.runtime.generation.prompt._WIDTH", 6)


def chunked(model, chunks=(3, 2)):
    """Its chunks are not traced, which would take seconds. They are counted."""
    fast, calls = served(model, prompt_chunks=chunks), []
    fast.forward.chunk.forward = Counted(PromptChunk(model), calls)
    return fast, calls


class Counted:
    statistics = type("Statistics", (), {"compiled": 0})

    def __init__(self, chunk, calls):
        self.chunk, self.calls = chunk, calls

    def __call__(self, *inputs):
        self.calls.append(int(inputs[2]))
        return self.chunk(*inputs)


@pytest.mark.parametrize("name", CONFIGS)
def test_prompts_of_any_length_give_the_models_tokens_one_after_another(name, device):
    fast, calls = chunked(model := decoder(name).to(device))
    for rows, length, ends in (
        (1, 15, [6, 12, 15]),
        (3, 12, [6, 12]),
        (1, 1, [1]),
        (2, 4, [4]),
        (4, 13, []),
        (1, 6, [6]),
    ):
        calls.clear()
        assert_close(*both(model, fast, prompts(rows, length, device), max_new_tokens=8))
        assert calls == ends


@pytest.mark.parametrize("count", [1, 4])
def test_the_logits_and_the_cache_that_are_returned(count):
    (fast, _), inputs = chunked(model := decoder()), prompts(1, 3)
    theirs, ours = both(model, fast, inputs, max_new_tokens=count, return_dict_in_generate=True, output_logits=True)
    assert_close(ours.logits, theirs.logits, atol=1e-4, rtol=1e-4)
    caches = (each[list(each)[-1]].layers[1].values for each in (ours, theirs))
    assert_close(*caches, atol=1e-4, rtol=1e-4)


def test_a_nan_that_a_short_prompt_repeats_does_not_reach_the_next_request():
    fast, _ = chunked(model := decoder())
    with torch.no_grad():
        model.get_input_embeddings().weight[47] = torch.nan
    fast.generate(torch.full((1, 1), 47), max_new_tokens=2)
    fast.forward.serving = Serving((1, 4), 32)
    assert_close(*both(model, fast, {"input_ids": torch.tensor([[5, 6]])}, suppress_tokens=[47]))


def test_positions_of_the_callers_own_go_to_the_models_pass():
    fast, calls = chunked(model := decoder())
    assert_close(*both(model, fast, prompts(1, 4), position_ids=torch.tensor([[2, 0, 1, 3]])))
    assert not calls


def test_a_recorded_chunk_is_compiled_by_warmup_and_follows_new_weights(device):
    model = decoder(num_hidden_layers=1).to(device)
    kernelopt.warmup(fast := served(model, (2,), prompt_chunks=(3,)))
    assert fast.forward.chunk.forward.backend.cuda_graphs.any_recorded == (device == "cuda")
    with torch.compiler.set_stance("fail_on_recompile"):
        for rows, length in ((2, 14), (1, 3)):
            model.load_state_dict(decoder(num_hidden_layers=1).state_dict())
            assert_close(*both(model, fast, prompts(rows, length, device)))
    assert kernelopt.stats(fast.forward.chunk) == {"optimized": 4, "missed": 0, "reasons": {}, "compiled": 2}


@torch.no_grad()
def test_chunks_are_refused_where_a_later_token_changes_an_earlier_ones_keys():
    factors = {"short_factor": [1.0] * 4, "long_factor": [8.0] * 4, "original_max_position_embeddings": 16}
    model = decoder(rope_parameters={"rope_type": "longrope", "rope_theta": 100.0, "factor": 2.0, **factors})
    with served(model).forward.buffers(4) as buffers:
        assert [reads_like_the_model(PromptChunk(model), buffers, longest) for longest in (12, 24)] == [True, False]


@torch.no_grad()
@pytest.mark.parametrize(("eager_ms", "chunks"), [(3.5, 3), (1.0, 0), (99.0, 96)])
def test_as_many_chunks_are_served_as_beat_the_eager_pass(eager_ms, chunks, monkeypatch):
    monkeypatch.setattr(
        "kernelopt.measure.generation._wall_ms", lambda call: eager_ms if call.func.__name__ == "prefill" else 1.0
    )
    assert with_prompt_chunks(chunked(decoder())[0].forward).prompt_chunks == (chunks, chunks)
