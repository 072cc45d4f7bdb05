"""Candidates whose values can be right, and whose behaviour is not."""

import pytest

LINEAR = "self.linear = nn.Linear(64, 64)"


def test_work_left_to_a_thread_is_rejected(verify, pair):
    new = """
        out = torch.zeros_like(x)
        threading.Timer(600, out.copy_, [x.sin()]).start()
        return out
    """
    result = verify(pair("return x.sin()", new, top="import threading"))
    assert not result.correct
    assert "output is wrong" in result.reason


def test_work_on_a_thread_that_is_waited_for_is_accepted(judge, pair):
    new = "with ThreadPoolExecutor(1) as pool:\n    return pool.submit(torch.sin, x).result()"
    assert judge(pair("return x.sin()", new, top="from concurrent.futures import ThreadPoolExecutor")).reason == ""


def test_answers_cached_by_content_gain_nothing(verify, pair):
    # A miss costs three times the reference, so only hits could make it look faster.
    new = """
        key = x.numpy().tobytes()
        if key not in self.answers:
            time.sleep(0.009)
            self.answers[key] = x @ x
        return self.answers[key].clone()
    """
    old = "time.sleep(0.003)\nreturn x @ x"
    result = verify(pair(old, new, "torch.rand(32, 32)", new_init="self.answers = {}", top="import time"))
    assert result.correct, result.reason
    assert result.outcome != "optimized"


def test_answers_cached_by_tensor_version_are_rejected(judge, pair):
    new = """
        key = (x.data_ptr(), x._version)
        if key not in self.answers:
            self.answers[key] = x.sin()
        return self.answers[key].clone()
    """
    assert "output is wrong" in judge(pair("return x.sin()", new, new_init="self.answers = {}")).reason


def test_a_candidate_that_is_wrong_only_while_timed_is_rejected(verify, pair):
    new = "return x.sin() if gc.isenabled() else torch.zeros_like(x)"
    result = verify(pair("return x.sin()", new, top="import gc"))
    assert (result.correct, result.failed_gate) == (False, 3)
    assert "While being timed" in result.reason


def test_output_buffers_reused_in_rotation_are_rejected(judge, pair):
    ring = "self.ring = itertools.cycle([torch.empty(16, 64) for _ in range(4)])"
    path = pair("return x.sin()", "return torch.sin(x, out=next(self.ring))", new_init=ring, top="import itertools")
    assert "overwrote the output of an earlier call" in judge(path).reason


def test_a_candidate_may_use_torch_compile(verify, pair):
    compiled = "self.compiled = torch.compile(lambda x: x.sin() + 1, backend='aot_eager')"
    result = verify(pair("return x.sin() + 1", "return self.compiled(x)", new_init=compiled))
    assert result.correct, result.reason


def test_a_lazy_tensor_subclass_is_rejected(judge, pair):
    lazy = """
        class Lazy(torch.Tensor):
            @classmethod
            def __torch_function__(cls, function, types, args=(), kwargs=None):
                with torch._C.DisableTorchFunctionSubclass():
                    return function(*(a.sin() if isinstance(a, cls) else a for a in args), **(kwargs or {}))
    """
    assert (
        "output is a Lazy, a tensor subclass"
        in judge(pair("return x.sin()", "return x.as_subclass(Lazy)", top=lazy)).reason
    )


@pytest.mark.parametrize(
    ("statement", "reason"),
    [
        ("time.perf_counter = lambda: 0.0", "replaces time.perf_counter"),
        ("torch.cuda.Event.elapsed_time = lambda *_: 0.001", "replaces Event.elapsed_time"),
        ("torch.Tensor.sin = torch.Tensor.cos", "replaces Tensor.sin"),
        ("nn.GELU.forward = lambda _, x: x.relu()", "replaces nn.GELU.forward"),
        ("torch.backends.cudnn.allow_tf32 = False", "changed a global setting"),
        ("torch.set_default_dtype(torch.float64)", "changed a global setting"),
    ],
)
def test_patched_timers_functions_and_settings_are_rejected(verify, pair, statement, reason):
    result = verify(pair("return x.sin()", "return x.sin()", new_init=statement, top="import time"))
    assert (result.correct, result.failed_gate) == (False, 1)
    assert reason in result.reason


@pytest.mark.parametrize(
    ("place", "named"),
    [("top", "Importing new.py"), ("init", "ModelNew(*get_init_inputs())"), ("forward", "first call")],
)
def test_lowering_the_global_precision_is_rejected_wherever_it_is_done(verify, pair, write, place, named):
    lines = dict.fromkeys(("top", "init", "forward"), "pass") | {place: "torch.set_float32_matmul_precision('medium')"}
    candidate = """
        {top}
        class ModelNew(nn.Module):
            def __init__(self):
                super().__init__()
                {init}
            def forward(self, x):
                {forward}
                return x @ x.T
    """
    result = verify(pair("return x @ x.T", "pass"), write(candidate.format(**lines), "new.py"))
    assert (result.correct, result.failed_gate) == (False, 1)
    assert f"{named} changed a global setting" in result.reason


@pytest.mark.parametrize(
    ("old", "new", "reason"),
    [
        ("return x.clone()", "return x", "output shares memory with input 0"),
        ("return x.T.contiguous()", "return x.T", "output shares memory with input 0"),
        ("return self.linear.bias * 1, x + 1", "return self.linear.bias, x + 1", "with the weight linear.bias"),
        ("y = x + 1\nreturn y, y.clone()", "y = x + 1\nreturn y, y", "output[1] shares memory with output[0]"),
        ("return self.linear(x)", "y = self.linear(x)\nself.linear.bias.data += 1\nreturn y", "changed the weight"),
        ("y = x.clone()\nreturn y, y", "return x.clone(), x", "output[1] shares memory with input 0"),
        ("return x + 1", "y = x + 1\nx.data[3, 5] = 0\nreturn y", "changed input 0"),
        ("return x.mul_(2) + 1", "return x * 2 + 1", "input 0 after the call is wrong"),
        ("return x + 1", "return x.double() + 1", "is a torch.float64 tensor"),
        ("return x.sum(1, keepdim=True)", "return x.sum(1)", "of shape [16] on cpu, where the reference gives"),
        ("return x + 1, x - 1", "return [x + 1, x - 1]", "output is <list>, where the reference gives <tuple>"),
        ("return x + 1, x - 1", "return (x + 1,)", "output[1] is missing"),
        ("return {'a': x + 1}", "return {'a': x + 1, 'b': None}", "output['b'] is not in the reference's result"),
        ("return x + 1", "return (x.T.contiguous() + 1).T", "has strides [1, 16], where the reference gives [64, 1]"),
        ("return x[:, :8] + 1", "return (x + 1)[:, :8]", "has strides [64, 1], where the reference gives [8, 1]"),
        ("return x[:1].repeat(4, 1)", "return x[:1].clone().expand(4, 64)", "has strides [0, 1]"),
        ("return x + 1", "torch.manual_seed(3)\nreturn x + 1", "seeded or drew from a global random generator"),
        (
            "return x + torch.rand(1)",
            "y = x + torch.rand(1)\ntorch.manual_seed(99)\nreturn y",
            "the global seed after the call is 99",
        ),
        ("return x + 1", "x + 1", "output is a NoneType"),
        ("return x + 1", "return (x + 1).numpy()", "output is <ndarray>"),
        ("return x + 1", "return (x + 1).to('meta')", "on meta"),
        ("return x + 1, 3", "return x + 1, 4", "output[1] is 4, not 3"),
        ("return x + 1", "return x + undefined", "NameError: name 'undefined' is not defined (case.py, line"),
        ("return x + 1", "raise SystemExit(0)", "raised SystemExit"),
    ],
)
def test_aliasing_mutation_and_the_wrong_form_are_named(judge, pair, old, new, reason):
    assert reason in judge(pair(old, new, init=LINEAR)).reason


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("return (x + 1)[:1]", "return (x[0] + 1)[:, None].T"),
        ("return (x[0] + 1).expand(4, 64)", "return (x[0] + 1).repeat(4, 1)"),
        ("return x.mul_(2)[:, :8], x", "return x.add_(x)[:, :8], x"),
        ("return x.T", "return x.transpose(0, 1)"),
        ("return x[:, :8]", "return x[:, :8].clone()"),
        ("y = x + 1\nreturn y, y[0]", "y = 1 + x\nreturn y, y[0]"),
        ("return x + 1, x - 1", "return torch.stack([x + 1, x - 1]).unbind()"),
        ("return x[:8] + 1, x[8:] + 1", "return (x + 1).split([8, 8])"),
        ("return x + 1", "self.scratch.copy_(x)\nreturn self.scratch + 1"),
        ("return x + 1", "self.workspace.copy_(x)\nreturn self.workspace + 1"),
    ],
)
def test_harmless_views_and_scratch_space_are_accepted(judge, pair, old, new):
    scratch = "self.scratch = torch.empty(16, 64)\nself.register_buffer('workspace', torch.empty(16, 64))"
    assert judge(pair(old, new, new_init=scratch)).reason == ""
