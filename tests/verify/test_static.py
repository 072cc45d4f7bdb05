import pytest

from kernelopt.ir.dispatch_map import KernelFile
from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import Site, patterns_of
from kernelopt.ir.recipe import WHOLE_FILE, DispatchEdit, GraphEdit, KernelEdit, Recipe
from kernelopt.verify.static import objection
from kernelopt.workers import protocol as p

GRAPHS = [Graph("g", (Op("mm", "aten.mm.default", {}), Op("relu", "aten.relu.default", {})))]
SOURCE = "import torch\nimport triton.language as tl\n\ndef launch(x):\n    return x\n"


def graph_edit(*ops):
    return GraphEdit("edit", "llm", SOURCE, "launch", patterns_of(GRAPHS, [Site("g", ops, (), ops[-1:])]))


def kernel_edit(source):
    return KernelEdit("edit", "llm", source, ("hash",))


@pytest.mark.parametrize(
    ("edit", "allowed"),
    [
        (kernel_edit(SOURCE), ["keep", "tune", "replace"]),
        (graph_edit("relu"), ["keep", "tune", "replace"]),
        (DispatchEdit("edit", "rule", "cuda_graph"), ["tune", "replace"]),
        (graph_edit("mm", "relu"), ["replace"]),
    ],
)
def test_each_vendor_setting_allows_more_than_the_one_before(edit, allowed):
    assert [vendor for vendor in ("keep", "tune", "replace") if not objection(edit, vendor)] == allowed


def test_the_vendor_objection_names_the_call_and_the_option():
    assert objection(graph_edit("mm"), "keep") == "mm is a vendor call, which --vendor keep leaves as it is."


@pytest.mark.parametrize(
    ("source", "cause"),
    [
        ("def launch(x:\n", "does not parse"),
        (SOURCE + "\0", "does not parse"),
        (SOURCE.replace("launch", "run"), "no top-level function `launch`"),
        ("import numpy as np\n" + SOURCE, "imports numpy."),
        (SOURCE + "    from scipy.special import erf\n", "imports scipy."),
        (SOURCE + "torch.backends.cuda.matmul.allow_tf32 = True\n", "Line 6 uses torch.backends"),
        (SOURCE + "torch.set_float32_matmul_precision('high')\n", "leave global settings alone"),
    ],
)
def test_a_bad_source_is_refused_with_its_cause(source, cause):
    assert cause in objection(kernel_edit(source), "replace")


@pytest.mark.parametrize("line", ["from torch.backends import cudnn", "from torch import manual_seed"])
def test_a_global_setting_imported_by_name_is_refused_too(line):
    assert "leave global settings alone" in (objection(kernel_edit(f"{line}\n{SOURCE}"), "replace") or "")


def test_a_worker_refuses_a_dispatch_edit_under_vendor_keep(judge, write):
    model = write("""
        class Model(nn.Module):
            def forward(self, x):
                return F.conv2d(x, x)

        def get_inputs():
            return [torch.rand(2, 2, 3, 3)]
    """)
    judge.prepare(model, effort="quick")
    recipe = Recipe("eager", (DispatchEdit("channels-last", "rule", "channels_last"),))
    assert judge.session.answer(p.Build(p.Edited(recipe, "tune"))) == p.Done()
    assert "allows no dispatch edits" in judge.session.answer(p.Build(p.Edited(recipe, "keep"))).reason


@pytest.mark.parametrize(
    ("decorator", "is_refused"),
    [
        ("triton.autotune([a, b], [])", True),
        ("autotune(configs=many, key=[])", True),
        ("triton.autotune([a], [])", False),
    ],
)
def test_a_rewritten_kernel_file_may_not_tune_itself(decorator, is_refused):
    source = f"import triton\n@{decorator}\ndef kernel(): ...\ndef run(x): ...\n"
    refusal = objection(KernelEdit("new", "llm", source, WHOLE_FILE), "replace", KernelFile(source))
    assert ("one configuration" in (refusal or "")) == is_refused
