"""Later steps of a request run the compiled graph alone, unless something could make that wrong."""

import copy

import pytest
import torch
import transformers as hf
from torch.testing import assert_close

import kernelopt
from kernelopt.ir.recipe import Recipe
from tests.compiler.replay import setting
from tests.generation.decoders import decoder, prompts, served

CAPTURED = Recipe("eager", (setting("contiguous"),))
TEN = {"min_new_tokens": 10, "max_new_tokens": 10, "return_dict_in_generate": True, "output_logits": True}


def guarded_steps(fast):
    return kernelopt.stats(fast.forward.step)["optimized"]


def pair(device, name="llama", change=lambda model: model):
    model = change(decoder(name).to(device))
    return model, served(copy.deepcopy(model), batches=(2,), recipe=CAPTURED)


@pytest.mark.parametrize("name", ["llama", "gpt2"])
def test_each_request_is_guarded_twice_and_sees_new_weights(name, device):
    (model, fast), inputs = pair(device, name), prompts(2, device=device)
    for request, mode in enumerate((torch.no_grad, torch.inference_mode), 1):
        with mode():
            assert_close(*(side.generate(**inputs, **TEN).logits for side in (fast, model)), atol=1e-4, rtol=1e-4)
        assert guarded_steps(fast) == 2 * request
        for side in (model, fast):
            side.lm_head.weight = torch.nn.Parameter(side.lm_head.weight.flip(0))


def replacing_the_head(model, tokens):
    if tokens.shape[-1] == 12:
        model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.flip(0))


class Allowing:
    def __init__(self, model):
        self.model = model

    def __call__(self, row, tokens):
        return replacing_the_head(self.model, tokens) or [*range(48)]


class Streaming:
    def __init__(self, model):
        self.model, self.tokens = model, torch.zeros(0)

    def put(self, tokens):
        self.tokens = torch.cat([self.tokens, tokens.flatten().cpu()])
        replacing_the_head(self.model, self.tokens)

    def end(self):
        pass


def criteria(model):
    return hf.StoppingCriteriaList([lambda tokens, _: replacing_the_head(model, tokens) or tokens[:, -1] < 0])


CALLBACKS = {
    "logits_processor": lambda model: [lambda tokens, scores: replacing_the_head(model, tokens) or scores],
    "prefix_allowed_tokens_fn": Allowing,
    "stopping_criteria": lambda model: hf.StoppingCriteriaList([criteria(model)]),
    "streamer": Streaming,
}


@pytest.mark.parametrize("name", CALLBACKS)
def test_a_change_that_the_callers_code_makes_counts_from_the_next_step(name, device):
    (model, fast), inputs = pair(device), prompts(1, device=device)
    logits = [side.generate(**inputs, **TEN, **{name: CALLBACKS[name](side)}).logits for side in (fast, model)]
    assert_close(*logits, atol=1e-4, rtol=1e-4)


class Halving(torch.Tensor):
    @classmethod
    def __torch_function__(cls, function, types, args=(), kwargs=None):
        with torch._C.DisableTorchFunctionSubclass():
            result = function(*args, **kwargs or {})
            return result / 2 if function is torch.nn.functional.linear else result


def test_a_weight_that_overrides_an_op_does_so_once_at_every_step():
    (model, fast), inputs = pair("cpu"), prompts(2)
    for side in (model, fast):
        weight = side.lm_head.weight.detach().as_subclass(Halving)
        del side.lm_head.weight
        side.lm_head.weight = weight
    assert_close(*(side.generate(**inputs, **TEN).logits for side in (fast, model)), atol=1e-4, rtol=1e-4)


class Counting(torch.nn.Identity):
    def __init__(self, breaks):
        super().__init__()
        self.breaks, self.calls = breaks, torch.zeros(())

    def forward(self, x):
        if self.breaks:
            torch._dynamo.graph_break()
            return x + self.calls.add_(1).item()
        self.calls = self.calls + 1
        return x + self.calls


@pytest.mark.parametrize("breaks", [False, True], ids=["a new attribute", "a graph break"])
def test_a_step_with_python_of_its_own_runs_it_every_time(breaks, monkeypatch):
    # No two passes of this model agree, so it would otherwise be a miss.
    monkeypatch.setattr("kernelopt.runtime.generation.likeness.Likeness.why_not", lambda self: None)

    def counted(model):
        model.model.norm = torch.nn.Sequential(model.model.norm, Counting(breaks)).eval()
        return model

    (model, fast), inputs = pair("cpu", change=counted), prompts(2)
    fast.model.norm[1].calls.zero_()
    options = TEN | {"min_new_tokens": 6, "max_new_tokens": 6}
    assert_close(*(side.generate(**inputs, **options).logits for side in (fast, model)), atol=1e-3, rtol=1e-3)
    assert guarded_steps(fast) == 5


def test_a_stock_streamer_costs_no_guards(device):
    class Digits:
        def decode(self, tokens):
            return " ".join(map(str, tokens))

    _, fast = pair(device)
    fast.generate(**prompts(1, device=device), **TEN, streamer=(streamer := hf.TextIteratorStreamer(Digits())))
    assert (len("".join(streamer).split()), guarded_steps(fast)) == (17, 2)
