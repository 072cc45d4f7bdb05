"""A delivered module beside other threads, which call it or compile."""

from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.fx.experimental.proxy_tensor import make_fx
from torch.testing import assert_close

from kernelopt.ir.recipe import Recipe
from kernelopt.runtime.module import optimized_module
from tests.compiler.replay import Function, loaded, setting
from tests.runtime.delivered import Net, cosine
from tests.runtime.test_guards import Gain, Options, Reader

pytestmark = pytest.mark.filterwarnings("ignore::kernelopt.errors.KernelOptWarning")


def test_a_compile_in_another_thread_is_no_change(x):
    module = loaded(model := Net(), [cosine(model, x)], x)
    before, during = module(x), []

    @torch.no_grad()
    @torch._dynamo.config.patch(force_compile_during_fx_trace=True)  # or Dynamo takes the trace for this thread's
    def call():
        during.append(module.forward(x))

    def call_meanwhile(y):
        with ThreadPoolExecutor(1) as pool:
            pool.submit(call).result()
        return y

    make_fx(call_meanwhile)(x)  # as every compile does
    assert_close([*during, module(x)], [before] * 2)
    assert module.forward.statistics.compiled == 1


def test_threads_that_start_together_each_get_their_own_answer(device):
    model = Reader().to(device).eval()
    inputs, args = torch.randn(4, 16, 2, 4, device=device), (Gain.PLAIN, 1.0, Options())
    module = optimized_module(model, Recipe("default" if device == "cuda" else "eager", (setting("cuda_graph"),)))

    @torch.no_grad()
    def serve(x):
        with torch.cuda.stream(torch.cuda.Stream() if device == "cuda" else None):
            torch.randn(1, device=device)
            answer = model(x, *args)
            return sum(not torch.allclose(module(x, *args), answer, atol=1e-5) for _ in range(100))

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(serve, inputs)) == [0] * 4


@torch.no_grad()
def test_a_call_is_answered_while_another_thread_traces():
    model, x = Function(torch.sin), torch.randn(4)
    module = optimized_module(model, Recipe("eager", (setting("contiguous"),)))
    answers = [module(x)]

    def call_meanwhile(y):
        with ThreadPoolExecutor(1) as pool:
            answers.append(pool.submit(torch.no_grad()(module.__call__), x).result())
        return y

    make_fx(call_meanwhile)(x)
    assert_close(answers, [x.sin()] * 2)
