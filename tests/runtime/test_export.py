import json
import subprocess
import sys

import msgspec
import pytest
import torch
from torch import nn
from torch.export import Dim
from torch.testing import assert_close
from transformers.modeling_outputs import BaseModelOutputWithPooling

from kernelopt.errors import InputError, KernelOptWarning
from kernelopt.ir.pattern import Site, patterns_of
from kernelopt.ir.recipe import GraphEdit, KernelEdit
from kernelopt.rules.fusion import two_term_matmul
from kernelopt.rules.proposal import kernel_source
from kernelopt.runtime import export as exporting
from kernelopt.runtime import export_accuracy, export_package, export_refusals
from kernelopt.runtime.export import export
from kernelopt.verify import accuracy
from tests.compiler.replay import Function, setting
from tests.rules.contexts import GPU, context
from tests.runtime.delivered import ROWS, Net, Verified

pytestmark = pytest.mark.filterwarnings("error::kernelopt.errors.KernelOptWarning")
SAME_SINE = "lambda x: 2 * (x / 2).sin() * (x / 2).cos()"
SERVE = """
import json, sys
sys.modules.update(kernelopt=None, transformers=None)
import torch
package, calls = torch._inductor.aoti_load_package(sys.argv[1]), torch.load(sys.argv[2])
results = []
for call in calls:
    try:
        results.append({name: value.tolist() for name, value in package(**call).items()})
    except RuntimeError as error:
        print(error, file=sys.stderr)
        results.append("refused")
print(json.dumps(results))
"""


class Encoder(nn.Module):
    def __init__(self):
        super().__init__()
        self.embedding, self.linear = nn.Embedding(50, 8), nn.Linear(8, 8)
        self.eval()

    def forward(self, ids, mask, scale=1):
        hidden = self.linear(self.embedding(ids)).sin() * mask[..., None] * scale
        return BaseModelOutputWithPooling(last_hidden_state=hidden, pooler_output=hidden.sum(1))


def tokens(batch, length):
    return {"mask": torch.rand(batch, length), "ids": torch.randint(50, (batch, length))}


@pytest.fixture
def programs(monkeypatch):
    """In AOTInductor's place, which takes seconds: a package is the exported program itself."""
    made = {}

    def compile_and_package(program, package_path, inductor_configs):
        export_refusals._WAITING.get().clear()
        made[package_path] = program
        with open(package_path, "w") as file:  # noqa: PTH123
            file.write(package_path)

    monkeypatch.setattr(torch._inductor, "aoti_compile_and_package", compile_and_package)
    monkeypatch.setattr(exporting, "aoti_load_package", lambda path, **_: made[path].module())
    return lambda path: made[path.read_text()]


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.pt2"


def targets(program):
    return [str(node.target) for node in program.graph.nodes]


def test_a_package_serves_its_range_without_kernelopt_and_refuses_all_else(path, tmp_path):
    dims = {0: Dim("batch", max=6), 1: Dim("length", min=4, max=24)}
    verified = Verified(model := Encoder(), **tokens(3, 5), scale=2, dynamic={"ids": dims, "mask": dims})
    package = export(verified.module(verified.edit(SAME_SINE, "sin")), path)
    assert (package.edits, package.left_out, package.inputs) == (("edit",), {}, ("mask", "ids"))
    assert {"batch": 1, "length": 24} in package.checked

    served, usual = [tokens(1, 4), tokens(6, 24), dict(reversed(tokens(2, 7).items()))], tokens(3, 8)
    odd = [tokens(3, 9)["mask"], usual["mask"].double(), usual["mask"][0], tokens(3, 16)["mask"][:, ::2]]
    refused = [tokens(7, 8), tokens(2, 3), tokens(2, 25), *(usual | {"mask": mask} for mask in odd)]
    torch.save([*served, *refused], tmp_path / "calls.pt")
    child = subprocess.run([sys.executable, "-c", SERVE, path, tmp_path / "calls.pt"], capture_output=True, text=True)
    assert child.returncode == 0, child.stderr
    results = json.loads(child.stdout)
    for call, result in zip(served, results, strict=False):
        assert_close({name: torch.tensor(value) for name, value in result.items()}, dict(model(**call, scale=2)))
    assert results[len(served) :] == ["refused"] * len(refused)
    assert "This package takes batch 1 to 6, not 7" in child.stderr


def test_edits_that_no_package_can_hold_are_named_and_the_rest_is_timed(programs, path):
    verified = Verified(Net(), torch.randn(5, 4), dynamic=ROWS)
    python_op = (
        "import torch\n@torch.library.custom_op('tests::addmm', mutates_args=())\n"
        "def entry(b: torch.Tensor, x: torch.Tensor, w: torch.Tensor) -> torch.Tensor: return x @ w + b\n"
        "entry.register_fake(lambda b, x, w: x @ w + b)\n"
    )
    edits = verified.edit(python_op, "addmm", name="op"), KernelEdit("launch", "llm", "", ("hash",))
    with pytest.warns(KernelOptWarning, match="as fast as the stock model's package"):
        package = export(verified.module(*edits, verified.edit(SAME_SINE, "sin"), setting("cuda_graph")), path)
    assert package.left_out.keys() == {"op", "launch", "cuda_graph"}
    assert "tests::addmm, which is written in Python" in package.left_out["op"]
    assert package.speedup > 0 and package.speedup_at_smallest > 0
    assert "aten.cos.default" in targets(programs(path))


@pytest.mark.parametrize(
    "wrong", ["torch.cos", "lambda x: x.half().sin().float()", "lambda x: x.sin() + (x.new_ones(x.shape).sum() < 4)"],
    ids=["gross", "rounded", "at one row"],
)  # fmt: skip
def test_an_edit_that_fails_the_check_is_left_out_alone(wrong, programs, path):
    verified = Verified(model := Net(), x := torch.randn(5, 4), dynamic=ROWS)
    edits = verified.edit("lambda b, x, w: x @ w + b", "addmm", name="right"), verified.edit(wrong, "sin", name="wrong")
    with pytest.warns(KernelOptWarning, match="Left out: wrong, since the package with it failed its check"):
        assert export(verified.module(*edits), path, x, measure=False).edits == ("right",)
    assert_close(programs(path).module()(x), model(x))


def test_a_failure_of_the_compiler_leaves_the_stock_package(programs, path, monkeypatch):
    def compile_package(root, *rest):
        assert hasattr(root, "model"), "no cubin"
        export_package.compile_package(root, *rest)

    monkeypatch.setattr(exporting, "compile_package", compile_package)
    verified = Verified(Net(), torch.randn(5, 4))
    with pytest.warns(KernelOptWarning, match="(?s)the stock package.*AOTInductor failed on it.*no cubin"):
        assert export(verified.module(verified.edit(SAME_SINE, "sin")), path).edits == ()


@pytest.mark.parametrize("has_edit", [False, True])
def test_autocast_is_built_into_the_package(has_edit, programs, path):
    verified = Verified(model := Net(), x := torch.randn(5, 4), autocast="bf16")
    edits = [verified.edit("lambda x: x.float().sin().bfloat16()", "sin")] * has_edit
    assert len(export(verified.module(*edits), path).edits) == has_edit
    with torch.autocast("cpu"):
        expected = model(x)
    assert_close(programs(path).module()(x), expected)


def test_a_frozen_recipe_stores_what_it_derives_from_the_weights(programs, path):
    verified = Verified(model := Net(), x := torch.randn(5, 4), dynamic=ROWS)
    export(verified.module(verified.edit("lambda b, x, w: x @ (w * 2) / 2 + b", "addmm"), frozen=True), path)
    assert "aten.mul.Tensor" not in targets(programs(path))
    assert_close(programs(path).module()(x), model(x))


def test_fused_attention_keeps_its_repair_in_a_package(programs, path):
    def attention(q, keys, v, hidden):
        return (q @ keys).masked_fill(hidden, -torch.inf).softmax(-1) @ v

    q, keys, v, hidden = torch.randn(2, 6, 4), torch.randn(2, 4, 6), torch.randn(2, 6, 4), torch.arange(6) > 3
    verified = Verified(Function(attention), q, keys, v, hidden)
    ops = tuple(op.name for op in verified.graph.ops if op.target.startswith("aten"))
    constants = {"slots": [0, 1, 2], "batch": [1, 2], "scale": 1.0, "masks": [["fill", 3, None]], "shape": [2, 6, 4]}
    site = Site(verified.graph.fingerprint, ops, ("arg0", "arg1", "arg3", "arg2"), ops[-1:], constants)
    edit = GraphEdit(
        "fused", "rule", kernel_source("masked_attention"), "attention", patterns_of([verified.graph], [site])
    )
    assert export(verified.module(edit), path, (q, keys, v, hidden)).edits == ("fused",)
    keys[..., 4:] = torch.nan
    assert_close(programs(path).module()(q, keys, v, hidden), attention(q, keys, v, hidden))


def test_the_entries_of_a_mapping_become_keywords():
    call = ("x", 3, {"a": "nested", "b": ["b0", "b1"]}), {"a": "keyword", "flag": None}
    tensors = {name: torch.zeros(()) for name in ("x", "nested", "b0", "b1", "keyword")}
    parameters = export_package.Parameters(torch.utils._pytree.tree_map_only(str, tensors.get, call))
    spelt = parameters.spelt(list(tensors))
    assert spelt == (("x",), {"a": "nested", "b": ["b0", "b1"], "_a": "keyword"})
    assert parameters.tensors(spelt) == list(tensors)


class Counting(Net):
    def __init__(self):
        super().__init__()
        self.register_buffer("calls", torch.zeros(()))

    def forward(self, x):
        return super().forward(x) + self.calls.add_(1)


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (Counting, "changes the model's calls"),
        (lambda: Function(lambda x: x + torch.rand_like(x)), "random numbers"),
        (lambda: Function(lambda x: (x.sin(), range(3))), "returns a range"),
        (lambda: Function(lambda x: (x - 50).log()), "never finite.*example_inputs"),
        (lambda: Function(lambda x: x.sin() if len(x) > 9 else x.cos()), "cannot serve the whole range.*at rows 2"),
    ],
)
def test_a_model_that_no_package_can_repeat_is_refused_and_the_old_file_stays(model, message, programs, path):
    path.write_text("earlier")
    module = Verified(model(), torch.randn(5, 4), dynamic=[ROWS["x"]]).module()
    state = {name: value.clone() for name, value in module.state_dict().items()}
    with pytest.raises(InputError, match=message):
        export(module, path)
    assert [file.read_text() for file in path.parent.iterdir()] == ["earlier"]
    assert_close(dict(module.state_dict()), state)


def test_wrong_arguments_are_named(path):
    module = Verified(Net(), torch.randn(5, 4)).module()
    for arguments, message in [
        ((Net(), path), "what kernelopt.load returns"),
        ((module, path.with_suffix(".so")), "ends in .pt2"),
        ((module, path, torch.randn(6, 4)), "needs a call that was verified"),
    ]:
        with pytest.raises(InputError, match=message):
            export(*arguments)


def test_the_error_rule_has_the_limits_of_gate_3():
    for name in ("FACTOR", "COARSE_RMS_FACTOR", "FLOOR"):
        assert getattr(export_accuracy, name) == getattr(accuracy, name)


@pytest.mark.gpu
def test_the_two_term_matmul_runs_in_a_package_at_every_size(path):
    model = nn.Sequential(nn.Linear(768, 3072), nn.GELU(), nn.Linear(3072, 768)).cuda().eval()
    verified = Verified(model, torch.randn(8, 768, device="cuda"), dynamic=[{0: Dim("rows", max=8192)}])
    hardware = msgspec.structs.replace(GPU, capability=torch.cuda.get_device_capability(), shared_memory_bytes=0)
    *_, proposal = two_term_matmul.propose(context([verified.graph], hardware=hardware))
    package = export(verified.module(proposal.edit), path)
    assert package.edits == (proposal.edit.name,)
    with torch.profiler.profile() as profile:
        torch._inductor.aoti_load_package(str(path))(torch.randn(300, 768, device="cuda"))
        torch.cuda.synchronize()
    assert any(event.name.startswith("product_kernel") for event in profile.events())
