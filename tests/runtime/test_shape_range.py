"""A range of shapes, from its declaration through the gates to the delivered module."""

import itertools
import random
import sys
import threading
from collections import UserDict

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace
from torch import nn
from torch.export import Dim
from torch.testing import assert_close

import kernelopt
from kernelopt.ir.interface import Dimension
from kernelopt.ir.recipe import Recipe
from kernelopt.rules.algebra import pool_through_layer, sum_through_convolution, sum_through_linear
from kernelopt.runtime.verified_calls import Terms, VerifiedCalls
from kernelopt.workload.shape_range import fixed_interface
from tests.in_process import LiveProblem
from tests.runtime.delivered import Verified

pytestmark = pytest.mark.filterwarnings("error::kernelopt.KernelOptWarning")
BATCH, LENGTH = Dim("batch", min=1, max=12), Dim("length", min=2, max=40)
RANGE = {"x": {0: BATCH, 1: LENGTH}}
WIDE = 50


@pytest.fixture(autouse=True)
def own_path(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))


class Net(nn.Module):
    def __init__(self, then=lambda y: y.sum(-1), layer=None):
        super().__init__()
        self.layer, self.then = layer or nn.Linear(8, WIDE), then
        self.eval()

    def forward(self, x, scale=1.0):
        return self.then(self.layer(x)) * scale


def is_rewritten(call):
    with torch.profiler.profile(record_shapes=True) as profile:
        call()
    return not any("mm" in event.name and [8, WIDE] in event.input_shapes for event in profile.events())


@pytest.fixture(scope="module")
def ranged(tmp_path_factory):
    problem = LiveProblem(Net(), [torch.randn(4, 10, 8)], tmp_path_factory.mktemp("range"), RANGE)
    return problem, problem.recipe(sum_through_linear)


def test_the_sizes_that_are_verified_hold_the_ends_the_example_and_edges_of_tiles(ranged):
    interface = ranged[0].interface
    tried = {(sizes["batch"], sizes["length"]) for sizes in interface.compile_order}
    assert {(1, 2), (12, 40), (1, 40), (12, 2), (4, 10), (2, 2)} <= tried
    assert {length % 4 for _, length in tried} == {0, 1, 2, 3}


@pytest.mark.parametrize("mode", ["eager", "default"])
def test_after_warmup_every_size_is_optimized_and_nothing_compiles(ranged, mode):
    problem, recipe = ranged
    fast, generator = problem.delivered(replace(recipe, mode=mode)), random.Random(0)
    kernelopt.warmup(fast)
    compiled = kernelopt.stats(fast)["compiled"]
    with torch.compiler.set_stance("fail_on_recompile"):
        for turn in range(30):
            with (torch.no_grad, torch.inference_mode)[turn % 2]():
                x = torch.randn(generator.choice([1, 2, 7, 12]), generator.randint(2, 40), 8)
                assert_close(fast(x), problem.model(x), atol=1e-4, rtol=1e-4)
    assert kernelopt.stats(fast) == {"optimized": 30, "missed": 0, "reasons": {}, "compiled": compiled}
    x = torch.randn(5, 9, 8)
    assert is_rewritten(lambda: fast(x))
    assert not vars(x)


class Masked(Net):
    def forward(self, x, mask):
        return super().forward(x) * mask


@pytest.mark.parametrize("is_range", [True, False])
def test_slices_and_inference_tensors_in_any_mix_compile_nothing_after_warmup(is_range):
    x, mask = torch.randn(12, 40, 8), torch.rand(12, 40)
    cuts = [(slice(1), slice(10)), (slice(3, 4), slice(5, 15)), (slice(4),), (slice(4, 8),), (slice(1, 5), slice(9))]
    dynamic = is_range and RANGE | {"mask": RANGE["x"]}
    example = [each[: 1 + 3 * is_range, :10].clone() for each in (x, mask)]
    verified = Verified(Masked(), *example, dynamic=dynamic, only_reads=True)
    fast = verified.module(verified.edit("torch.addmm", "addmm"), on_miss="error")
    kernelopt.warmup(fast)
    compiled = kernelopt.stats(fast)["compiled"]
    with torch.inference_mode():
        made_inside = x.clone(), mask.clone()
    modes, cuts = (torch.no_grad, torch.inference_mode), cuts if is_range else cuts[:2]
    for mode, cut, *tensors in itertools.product(modes, cuts, *zip((x, mask), made_inside, strict=True)):
        with mode():
            inputs = [each[cut] for each in tensors]
            assert_close(fast(*inputs), verified.model(*inputs))
    assert kernelopt.stats(fast)["compiled"] == compiled


def test_warmup_leaves_room_for_changes_and_a_call_past_dynamos_limit_is_a_miss():
    verified = Verified(Net(), torch.randn(4, 10, 8), dynamic=RANGE)
    fast, x = verified.module(verified.edit("torch.addmm", "addmm")), torch.randn(4, 10, 8)

    def call_with_a_new_function(number):
        fast.then = eval(f"lambda y: y.sum(-1) + {number}")
        with torch.no_grad():
            assert_close(fast(x), verified.model(x))

    with torch._dynamo.config.patch(recompile_limit=2):
        kernelopt.warmup(fast)
        call_with_a_new_function(1)
        call_with_a_new_function(2)
        with pytest.warns(kernelopt.KernelOptWarning, match="stopped compiling"):
            call_with_a_new_function(3)
    assert kernelopt.stats(fast)["missed"] == 1


CONVOLUTION = {"x": {0: BATCH}}


@pytest.mark.parametrize(
    ("rule", "model", "shape", "declared"),
    [
        (sum_through_linear, lambda: Net(lambda y: y.sum(1) / y.shape[1]), (4, 10, 8), RANGE),
        (sum_through_linear, lambda: Net(lambda y: (y * 2 + 1).mean((0, 2))), (4, 10, 8), RANGE),
        (sum_through_convolution, lambda: Net(layer=nn.Conv1d(2, 9, 3)), (4, 2, 30), CONVOLUTION),
        (
            sum_through_convolution,
            lambda: Net(layer=nn.Conv1d(2, 9, 3)),
            (4, 2, 30),
            {"x": {2: Dim("n", min=9, max=40)}},
        ),
        (pool_through_layer, lambda: Net(lambda y: F.avg_pool1d(y, 8), nn.Conv1d(2, 9, 3)), (4, 2, 34), CONVOLUTION),
    ],
)
def test_an_edit_whose_constants_follow_the_sizes_passes_at_all_of_them(rule, model, shape, declared, tmp_path):
    problem = LiveProblem(model(), [torch.randn(shape)], tmp_path, declared)
    verdict = problem.verdict(problem.recipe(rule))
    assert verdict.model_checked, verdict.reason


@pytest.mark.parametrize("wrong", ["total[:, 32:] = 0", "total[:1] *= 1 + (x.shape[0] == 1)"])
def test_an_edit_that_is_wrong_at_some_sizes_fails(ranged, wrong):
    problem, recipe = ranged
    (edit,) = recipe.edits
    source = f"{edit.source}\ndef wrong(x, *others, **constants):\n"
    source += f"    total = {edit.entry}(x, *others, **constants).clone()\n"
    source += f"    {wrong.replace('x.shape[0]', 'total.shape[0]')}\n    return total\n"
    verdict = problem.verdict(Recipe("eager", (replace(edit, source=source, entry="wrong"),)))
    assert verdict.failed_gate in (2, 3)
    assert "is wrong" in verdict.reason


def test_a_size_outside_the_range_takes_the_path_that_was_asked_for(ranged):
    problem, recipe = ranged
    x, reason = torch.randn(13, 5, 8), "batch is outside the verified range of 1 to 12"
    with pytest.warns(kernelopt.KernelOptWarning, match=reason):
        assert_close((fast := problem.delivered(recipe, on_miss="eager"))(x), problem.model(x), atol=0, rtol=0)
    fast(x)
    assert kernelopt.stats(fast) == {"optimized": 0, "missed": 2, "reasons": {reason: 2}, "compiled": 0}
    strict = problem.delivered(recipe, on_miss="error")
    for _ in range(2):
        with pytest.raises(kernelopt.UnverifiedCall, match=reason):
            strict(x)
    with torch.enable_grad(), pytest.raises(kernelopt.UnverifiedCall, match="gradients"):
        strict(x[:2])


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda fast, x: fast(x.double()), "argument 0 is cpu torch.float64, not cpu torch.float32"),
        (lambda fast, x: fast(x=x.half()), "x is cpu torch.float16, not cpu torch.float32"),
        (lambda fast, x: fast(x.tolist()), "argument 0 is not as in the example"),
    ],
)
def test_a_miss_names_the_input_of_another_type(ranged, call, cause):
    problem, recipe = ranged
    with pytest.raises(kernelopt.UnverifiedCall, match=cause):
        call(problem.delivered(recipe, on_miss="error"), torch.randn(5, 10, 8))


def test_a_miss_names_the_argument_that_the_example_lacks_or_has():
    x = torch.randn(5)
    calls = VerifiedCalls(lambda x, scale=1.0, **others: x, Terms(None, fixed_interface([((x,), {"shift": 1})])))
    assert calls.fit(((x, 3.0), {"shift": 1})).endswith("(the example does not give scale)")
    assert calls.fit(((x,), {})).endswith("(shift is missing)")


def test_sizes_under_the_recipes_limit_run_stock_and_still_count(ranged):
    problem, recipe = ranged
    fast = problem.delivered(replace(recipe, least_elements=6 * 10 * 8))
    kernelopt.warmup(fast)
    assert [is_rewritten(lambda rows=rows: fast(torch.randn(rows, 10, 8))) for rows in (5, 6)] == [False, True]
    assert kernelopt.stats(fast)["optimized"] == 2


def test_warmup_finds_the_branches_that_a_model_takes_by_size(tmp_path):
    model = Net(lambda y: y.sum(-1) + (1 if y.shape[0] * y.shape[1] == 7 * 23 else 2 if y.shape[1] % 19 == 0 else 3))
    problem = LiveProblem(model, [torch.randn(4, 10, 8)], tmp_path, RANGE)
    fast = problem.delivered(problem.recipe(sum_through_linear))
    kernelopt.warmup(fast)
    with torch.compiler.set_stance("fail_on_recompile"):
        for x in (torch.randn(7, 23, 8), torch.randn(3, 38, 8), torch.randn(1, 19, 8)):
            assert_close(fast(x), model(x), atol=1e-4, rtol=1e-4)


def test_several_cases_imply_the_range_between_them(tmp_path):
    cases = [torch.randn(2, 5, 8), torch.randn(6, 5, 8)]
    assert LiveProblem(Net(), cases, tmp_path).interface.dimensions == (Dimension("dimension 0 of input 0", 2, 6),)
    assert LiveProblem(Net(), cases, tmp_path, False).interface.dimensions == ()


@pytest.mark.parametrize(
    ("then", "message"),
    [
        (lambda y: y.unflatten(1, (-1, 2)), r"cannot run the range\. With batch = \d+, length = \d*[13579]: Model"),
        (lambda y: sum(y[:, step] for step in range(y.shape[1])), "takes length as a constant"),
    ],
)
def test_a_range_that_cannot_be_served_is_refused_if_declared_and_dropped_if_implied(then, message, tmp_path):
    cases = [torch.randn(2, 4, 8), torch.randn(2, 10, 8)]
    with pytest.raises(kernelopt.InputError, match=message):
        LiveProblem(Net(then), cases, tmp_path, RANGE)
    assert len(LiveProblem(Net(then), cases, tmp_path).interface.examples) == 2


@pytest.mark.parametrize(
    ("declared", "message"),
    [
        ({"y": {0: BATCH}}, "names 'y', but the inputs are x"),
        ({"x": {3: BATCH}}, "dimension 3 of x, which has 3"),
        ({"x": {0: Dim("batch")}}, "needs a name and a largest size"),
        ({"x": {0: Dim.AUTO}}, "needs a name and a largest size"),
        ({"x": BATCH}, "must map dimensions to Dims"),
        ({"x": {0: Dim("batch", min=5, max=9)}}, "batch is outside the verified range of 5 to 9"),
        ({"x": {0: BATCH, 1: BATCH}}, "sizes of one name disagree"),
        ([None, None], "one entry for each of x"),
    ],
)
def test_a_bad_declaration_names_its_fault(declared, message, tmp_path):
    with pytest.raises(kernelopt.InputError, match=message):
        LiveProblem(Net(), [torch.randn(4, 10, 8)], tmp_path, declared)


def test_a_derived_dimension_allows_only_its_own_sizes(tmp_path):
    model = Net(lambda y: y.unflatten(1, (-1, 4)).sum(-1))
    problem = LiveProblem(model, [torch.randn(2, 8, 8)], tmp_path, ({1: 4 * Dim("quads", min=2, max=9)},))
    fast = problem.delivered(Recipe("eager"), on_miss="error")
    fast(torch.randn(2, 36, 8))
    with pytest.raises(kernelopt.UnverifiedCall):
        fast(torch.randn(2, 10, 8))


class Encoder(Net):
    """Like a SentenceTransformer, it takes one mapping, adds its result to it, and returns it."""

    def forward(self, features):
        features["scores"] = super().forward(features["x"]) * features["mask"]
        return features


def test_a_mapping_that_the_model_adds_to_is_taken_as_it_comes(tmp_path):
    def features(rows):
        return UserDict(x=torch.randn(rows, 6, 8), mask=torch.ones(rows, 6, dtype=torch.long), kind="text")

    problem = LiveProblem(Encoder(), [features(2), features(9)], tmp_path)
    verdict = problem.verdict(recipe := problem.recipe(sum_through_linear))
    assert verdict.model_checked, verdict.reason
    kernelopt.warmup(fast := problem.delivered(recipe))
    given = features(5)
    with torch.compiler.set_stance("fail_on_recompile"):
        assert fast(given) is given
    assert_close(given["scores"], problem.model.layer(given["x"]).sum(-1), atol=1e-4, rtol=1e-4)


@pytest.mark.parametrize("declared", [None, RANGE])
def test_calls_that_mean_the_same_take_the_same_path(declared, tmp_path):
    wider = torch.randn(4, 10, 11)
    problem = LiveProblem(Net(), [wider[..., :8]], tmp_path, declared)
    fast, x = problem.delivered(problem.recipe(sum_through_linear), on_miss="error"), wider[..., :8].contiguous()
    for call in (lambda: fast(x=x), lambda: fast(x, 1.0), lambda: fast(scale=1.0, x=x), lambda: fast(wider[..., :8])):
        assert_close(call(), problem.model(x), atol=1e-4, rtol=1e-4)
        assert is_rewritten(call)
    for call in (
        lambda: fast(x, 2.0),
        lambda: fast(x, 1),
        lambda: fast(x.mT.contiguous().mT),
        lambda: fast(x.double()),
    ):
        with pytest.raises(kernelopt.UnverifiedCall):
            call()


class Writer(Net):
    def forward(self, x):
        x[..., 0] *= 2
        return super().forward(x)


def test_a_write_to_an_input_is_kept_in_a_range(tmp_path):
    problem = LiveProblem(Writer(), [torch.randn(4, 10, 8)], tmp_path, RANGE)
    x = torch.ones(3, 5, 8)
    problem.delivered(problem.recipe(sum_through_linear))(x)
    assert x[..., :2].mean((0, 1)).tolist() == [2, 1]


def test_an_input_that_the_model_writes_to_is_never_copied(tmp_path):
    fast = LiveProblem(Writer(), [torch.randn(4, 8)], tmp_path).delivered(Recipe("eager"), on_miss="error")
    with pytest.raises(kernelopt.UnverifiedCall):
        fast(torch.randn(4, 11)[:, :8])


def test_a_call_is_optimized_while_another_thread_compiles(ranged):
    problem, recipe = ranged
    fast, x = problem.delivered(recipe), torch.randn(3, 5, 8)
    fast(x)
    compiling, done = threading.Event(), threading.Event()

    def backend(graph, inputs):
        compiling.set()
        done.wait(60)
        return graph.forward

    (other := threading.Thread(target=torch.compile(lambda y: y + 1, backend=backend), args=(x,))).start()
    compiling.wait(60)
    try:
        assert is_rewritten(lambda: fast(x))
    finally:
        done.set()
        other.join()


def test_warmup_leaves_state_and_random_numbers_as_they_were(tmp_path):
    class Counting(Net):
        def __init__(self):
            super().__init__()
            self.register_buffer("calls", torch.zeros(()))
            self.past = None

        def forward(self, x):
            self.calls += 1
            self.past = x.sum()
            return super().forward(x) + torch.rand(())

    problem = LiveProblem(Counting(), [torch.randn(4, 8)], tmp_path)
    fast, state = problem.delivered(problem.recipe(sum_through_linear)), torch.get_rng_state()
    kernelopt.warmup(fast)
    assert (fast.calls, fast.past, kernelopt.stats(fast)["optimized"]) == (0, None, 0)
    assert kernelopt.stats(fast)["compiled"]
    assert torch.equal(state, torch.get_rng_state())


class Mixed(Net):
    """Its last product must stay in fp32."""

    def forward(self, x):
        y = self.layer(x).sum(-1).float()
        with torch.autocast("cpu", enabled=False):
            return y @ y.T


@pytest.mark.parametrize(("mode", "declared"), [("eager", None), ("default", RANGE)])
def test_autocast_is_verified_and_served_as_a_mode_of_its_own(mode, declared, tmp_path):
    problem, x = (
        LiveProblem(Mixed(), [torch.randn(4, 10, 8)], tmp_path, declared, autocast="bf16"),
        torch.randn(4, 10, 8),
    )
    recipe = problem.recipe(sum_through_linear, mode)
    assert mode == "default" or problem.verdict(recipe).model_checked
    fast = problem.delivered(recipe, on_miss="error")
    with torch.autocast("cpu", torch.bfloat16):
        result, expected = fast(x), problem.model(x)
        assert is_rewritten(lambda: fast(x))
    assert_close(result, expected, atol=0.03 * expected.abs().max(), rtol=0)
    with pytest.raises(kernelopt.UnverifiedCall, match="verified under bf16 autocast, and is called without autocast"):
        fast(x)
