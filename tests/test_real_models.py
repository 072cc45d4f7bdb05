"""Models as users bring them, through a worker's own code but in this process."""

import asyncio
import contextlib
import dataclasses
import sys
from collections import UserDict
from types import SimpleNamespace

import msgspec
import pytest
import structlog
import torch
from torch import nn
from torch.testing import assert_close

import kernelopt
from kernelopt.compiler import flags
from kernelopt.config import resolve
from kernelopt.ir.recipe import Recipe
from kernelopt.measure.roofline import Hardware
from kernelopt.result import Result
from kernelopt.rules.catalog import proposals
from kernelopt.runtime.generation.step import cache_argument
from kernelopt.runtime.module import optimized_module
from kernelopt.runtime.signature import signature_of
from kernelopt.store.artifact import read_artifact, write_artifact
from kernelopt.verify import calibration, gates
from kernelopt.workers import protocol as p
from kernelopt.workers.client import Client, Setup
from kernelopt.workers.scheduler import Answer, Ask, Book, Describe
from kernelopt.workers.session import Session
from kernelopt.workload.live import pack
from kernelopt.workload.problem import Arguments, host_random_state
from tests.compiler.replay import edit_of, pattern_of, setting
from tests.rules.contexts import GPU, context

CPU = Hardware("cpu", "test", 2**36, 1, None, None, None, 1e7, {"float32": 1e8}, {})
SIZES = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 1, "num_attention_heads": 2}


@pytest.fixture(autouse=True)
def own_process_state(monkeypatch):
    monkeypatch.setattr(sys, "path", list(sys.path))
    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # on small tensors, threads only wait for each other
    yield
    torch.set_num_threads(threads)


class Worker:
    def __init__(self, model, cases, folder, domains=None):
        workload, settings = pack(model, cases, domains or {}, folder / "model.pt"), resolve(effort="quick")
        prepared = asyncio.run(calibration.prepare(Client(self.perform, "test"), workload, settings))
        self.setup = Setup(workload, settings, CPU, prepared.facts, prepared.trials)

    def lease(self, mode, purpose):
        return contextlib.nullcontext()

    async def perform(self, operation):
        match operation:
            case Describe():
                return Answer(p.Measured(CPU))
            case Book():
                torch._dynamo.reset()
                self.session = Session(self)
            case Ask(command=command):
                return Answer(self.session.answer(command))
        return Answer()

    def graphs(self):
        return self.session.answer(p.MapDispatch(Recipe("eager", (setting("contiguous"),)))).dispatch.graphs

    def verdict(self, edit):
        examination = gates.Examination(p.Edited(Recipe("eager", (edit,)), "replace"), "eager", "none")
        return asyncio.run(gates.examine(Client(self.perform, "test"), self.setup, examination))


def tokens(batch=2, length=8):
    """What a tokenizer returns: a mapping that is no dict, with padding."""
    mask = torch.ones(batch, length, dtype=torch.long)
    mask[0, -2:] = 0
    return UserDict(input_ids=torch.randint(3, 64, (batch, length)), attention_mask=mask)


def bert(dtype=torch.float32):
    transformers = pytest.importorskip("transformers")
    return transformers.BertForMaskedLM(transformers.BertConfig(**SIZES)).to(dtype).eval(), [tokens()]


def llama(dtype=torch.bfloat16):
    transformers = pytest.importorskip("transformers")
    config = transformers.LlamaConfig(**SIZES, num_key_value_heads=1, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config).to(dtype).eval(), [tokens()]


class Residual(nn.Module):
    def __init__(self):
        super().__init__()
        self.stem = nn.Sequential(nn.Conv2d(3, 8, 3, 2, 1), nn.BatchNorm2d(8), nn.ReLU(True), nn.MaxPool2d(3, 2, 1))
        self.block = nn.Sequential(nn.Conv2d(8, 8, 3, padding=1, groups=8, bias=False), nn.BatchNorm2d(8))
        self.head = nn.Sequential(nn.ReLU(True), nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Dropout(), nn.Linear(8, 10))

    def forward(self, x):
        x = self.stem(x)
        out = self.block(x)
        out += x
        return self.head(out)


def residual(dtype=torch.float16):
    return Residual().to(dtype).eval(), [torch.randn(2, 3, 16, 16, dtype=dtype)]


@dataclasses.dataclass
class Scores:
    best: torch.Tensor
    parts: dict


class Towers(nn.Module):
    def __init__(self):
        super().__init__()
        self.left, self.right = nn.Linear(8, 8), nn.Linear(8, 8)
        self.right.weight = self.left.weight

    def forward(self, batch, *, scale=1.0, shift=None):
        left = self.left(batch["pair"][0]) + shift
        torch._dynamo.graph_break()
        right = self.right(batch["pair"][1]) + left * scale
        return Scores(right.amax(-1), {"left": left, "count": 2})


def towers(dtype=torch.float32):
    def case(rows):
        left, right, shift = torch.randn(3, rows, 8, dtype=dtype)
        return Arguments(({"pair": [left, right]},), {"scale": 0.5, "shift": shift})

    return Towers().to(dtype).eval(), [case(4), case(6)]


def swapped_sums(graphs, expression="lambda a, b: b + a"):
    sums = [
        (graph, op)
        for graph in graphs
        for op in graph.of_kind("add")
        if len(set(op.operands)) == 2 and "float" in op.tensor.dtype
    ]
    return edit_of(expression, *(pattern_of(graph, op.name) for graph, op in sums))


def on_gpu(graph):
    text = msgspec.json.encode(graph).replace(b'"cpu"', b'"cuda"')
    return msgspec.json.decode(text, type=type(graph))


@pytest.mark.parametrize(("make", "graphs"), [(bert, 1), (llama, 1), (residual, 1), (towers, 4)])
def test_a_model_is_read_by_every_rule_and_its_gates_tell_right_from_wrong(make, graphs, tmp_path):
    worker = Worker(*make(), tmp_path)
    assert (worker.setup.trials.dropped, worker.setup.trials.degenerate) == ((), False)
    captured = worker.graphs()
    assert len(captured) == graphs
    with structlog.testing.capture_logs() as events:
        for hardware, seen in ((CPU, captured), (GPU, map(on_gpu, captured))):
            list(proposals(context(seen, hardware=hardware)))
    assert events == []
    right = worker.verdict(swapped_sums(captured))
    assert (right.reason, right.model_checked) == ("", True)
    assert worker.verdict(swapped_sums(captured, "lambda a, b: b - a")).failed_gate == 2


class Normed(nn.Linear):
    def forward(self, x):
        return super().forward(x) + x


@pytest.mark.filterwarnings("ignore::FutureWarning", "error::kernelopt.errors.KernelOptWarning")
@pytest.mark.parametrize("wrap", [nn.Sequential, lambda layer: layer], ids=["child", "root"])
@pytest.mark.parametrize(
    "norm", [nn.utils.weight_norm, nn.utils.parametrizations.weight_norm], ids=["hook", "property"]
)
def test_a_model_with_weight_norm_is_gated_and_delivered(norm, wrap, tmp_path):
    model, x = wrap(norm(Normed(8, 8))).eval(), torch.randn(4, 8)
    worker = Worker(model, [x], tmp_path)
    edit = swapped_sums(captured := worker.graphs())
    right = worker.verdict(edit)
    assert (right.reason, right.model_checked) == ("", True)
    assert worker.verdict(swapped_sums(captured, "lambda a, b: b - a")).failed_gate == 2
    fast = optimized_module(model, Recipe("eager", (edit,)), [signature_of((x,), {})], True)
    with torch.no_grad():
        for _ in range(2):
            assert_close(fast(x), model(x))
            model.load_state_dict(wrap(norm(Normed(8, 8))).state_dict())


NOTEBOOK = """
import torch

GAIN = 3

def amplified(x):
    return torch.sin(x) * GAIN

class Block(torch.nn.Module):
    def forward(self, x):
        return amplified(x) + x
"""


@pytest.mark.parametrize("name", ["__main__", "never_imported"])
def test_a_notebooks_block_inside_a_library_container_is_captured(name, tmp_path):
    cell = {"__name__": name}
    exec(NOTEBOOK, cell)
    (graph,) = Worker(nn.Sequential(cell["Block"]()), [torch.randn(4, 8)], tmp_path).graphs()
    assert [op.kind for op in graph.ops] == ["input", "sin", "mul", "add", "output"]


def test_a_growing_cache_is_refused_as_an_input(tmp_path):
    model, (batch,) = llama()
    with torch.no_grad():
        cache = model(**batch).past_key_values
    inputs = {"input_ids": batch["input_ids"], cache_argument(model): cache}
    with pytest.raises(kernelopt.InputError, match=r"replaces DynamicCache.layers\[0\].keys of an input"):
        Worker(model, [inputs], tmp_path)


@dataclasses.dataclass
class History:
    rows: torch.Tensor
    at: torch.Tensor


class Remembering(nn.Linear):
    def forward(self, x, history):
        history.rows.index_copy_(0, history.at, super().forward(x))
        history.at.copy_((history.at + 1) % len(history.rows))
        return history.rows.sum(0) + x[0]


@torch.no_grad()
def test_an_object_that_holds_a_cache_is_gated_and_delivered(tmp_path):
    def inputs():
        return torch.arange(8.0)[None], History(torch.eye(6, 8), torch.tensor([2]))

    worker = Worker(model := Remembering(8, 8).eval(), [inputs()], tmp_path)
    assert worker.setup.facts.changed_inputs == (1, 2)
    (graph,) = worker.graphs()
    edit = edit_of("lambda a, b: b + a", pattern_of(graph, graph.of_kind("add")[-1].name))
    assert worker.verdict(edit).reason == ""
    assert worker.verdict(edit_of("lambda a, b: b - a", *edit.patterns)).failed_gate == 2
    fast = optimized_module(model, Recipe("eager", (edit,)), worker.setup.facts.signatures, True)
    ours, theirs = inputs(), inputs()
    assert_close([fast(*ours) for _ in range(8)], [model(*theirs) for _ in range(8)])
    assert kernelopt.stats(fast)["optimized"] == 8


def test_generate_goes_through_our_forward_and_gives_the_same_tokens():
    model, (batch,) = llama(torch.float32)
    module = optimized_module(
        model, Recipe("eager", (setting("contiguous"),)), signatures=[signature_of((), {**batch})]
    )
    options = {"input_ids": batch["input_ids"], "max_new_tokens": 4, "do_sample": False}
    with pytest.warns(kernelopt.KernelOptWarning, match="differ in shape"):  # it passes a cache
        assert torch.equal(module.generate(**options), model.generate(**options))
    assert list(module.state_dict()) == list(model.state_dict())


@torch.no_grad()
@pytest.mark.parametrize("ours_first", [True, False])
def test_hidden_states_are_collected_once_whichever_handle_asks_first(ours_first):
    model, (batch,) = bert()
    handles = [optimized_module(model.bert, Recipe("eager")), model.bert]
    for handle in handles if ours_first else reversed(handles):
        assert len(handle(**batch, output_hidden_states=True).hidden_states) == 2


class Scorer(nn.Module):
    def __init__(self):
        super().__init__()
        self.linear = nn.Linear(128, 1024)

    def forward(self, features, *, scale):
        return {"score": self.linear(features["dense"]).sum(1) * scale}


@pytest.fixture(scope="module")
def run(tmp_path_factory, compile_cache):
    """The one real search. The model is in training mode, as it is when it has just been built."""
    model, inputs = Scorer(), {"features": {"dense": torch.randn(512, 128)}, "scale": 0.5}

    def state():
        weights = {name: value.tolist() for name, value in model.state_dict().items()}
        return weights, model.training, flags.current(), torch.get_rng_state().tolist(), host_random_state()

    before, out = state(), tmp_path_factory.mktemp("run")
    settings = {"effort": "quick", "timing": {"modes": ["eager"]}, "cache_dir": compile_cache}
    found = kernelopt.optimize(model, inputs, out=out, progress=False, **settings)
    return SimpleNamespace(found=found, inputs=inputs, before=before, after=state())


def test_a_search_leaves_the_model_the_flags_and_the_random_state_as_they_were(run):
    assert run.found.cases[0].inputs == signature_of((), run.inputs)
    assert run.after == run.before


@torch.no_grad()
@pytest.mark.parametrize("change", [{"device": "Another GPU"}, {"versions": {"torch": "2.0.0"}}])
def test_an_artifact_from_elsewhere_warns_and_still_answers(run, change, tmp_path):
    _, recipe = read_artifact(run.found.save(tmp_path))
    result = msgspec.convert(run.found.to_dict() | change, Result)
    write_artifact(tmp_path, result, recipe.extended(setting("contiguous")))  # on a busy machine, no edit may win
    model = Scorer().eval()
    with pytest.warns(kernelopt.KernelOptWarning, match="not what runs here"):
        module = kernelopt.load(tmp_path, model, strict=True)
    assert_close(module(**run.inputs), model(**run.inputs), rtol=1e-4, atol=1e-4)
