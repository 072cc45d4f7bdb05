"""An LLM's module that imports our kernels."""

import asyncio
import re

import pytest
import torch
from msgspec.structs import replace
from torch.nn import functional

from kernelopt.agents import own_kernels
from kernelopt.agents.bundling import as_written, bundled
from kernelopt.agents.executor import execute
from kernelopt.agents.prompt_text import render
from kernelopt.compiler.edit_source import load_source
from kernelopt.ir.graph import Op, TensorType
from kernelopt.ir.plan import Plan
from kernelopt.ir.recipe import Recipe
from kernelopt.llm.exchange import Reply
from kernelopt.rules.proposal import whole_source
from kernelopt.verify import static
from tests.agents.layered import GPU, Layers, context_of
from tests.llm.answers import code

IMPORT = "from kernelopt.kernels.split_matmul import matmul\n"
ENTRY = "def replacement(x, w):\n    return matmul(x, w)\n"
PLAN = Plan("mine", "llm", "tensor_cores", ("mm_0",), "", 2.0)


def executed(source, plan=PLAN, recipe=None, **settings):
    prompts = []

    async def ask(prompt):
        prompts.append(prompt)
        return Reply(code(source))

    context = context_of(Layers().stage("a", 2, 64), recipe, **settings)
    return asyncio.run(execute(ask, context, plan, ())), prompts[0].request


@pytest.mark.usefixtures("interpreted_loop_bounds")
def test_the_edit_holds_the_kernels_text_and_runs_without_our_package(device):
    source = "from kernelopt.kernels.split_matmul import (\n    matmul as mm,\n)\n" + ENTRY.replace("matmul", "mm")
    execution, request = executed(source)
    assert "matmul(a: Tensor, b: Tensor, bias: Tensor | None=None, *, epilogue" in request
    assert static.objection(execution.edit, "replace") is None  # which allows no import of kernelopt
    x, w = torch.randn(2, 32, 32, device=device)
    torch.testing.assert_close(load_source(execution.edit.source).replacement(x, w), x @ w)


@pytest.mark.parametrize(
    ("source", "objection"),
    [
        (IMPORT + "import os\n" + ENTRY, "imports os"),
        (IMPORT + "torch.backends.cuda.matmul.allow_tf32 = True\n" + ENTRY, "Line 2 uses torch.backends"),
        (IMPORT, "no top-level function `replacement`"),
        ("from kernelopt.workers.link import Link\n" + ENTRY, "only its kernels"),
        ("import kernelopt.kernels.split_matmul\n" + ENTRY, "only its kernels"),
        (f"def replacement(x, w):\n    {IMPORT}", "at the top level"),
        (IMPORT.replace("\n", "; import os\n") + ENTRY, "on lines of its own"),
        (IMPORT.replace("split_matmul", "magic") + ENTRY, "no module magic"),
        (IMPORT.replace("import matmul", "import *") + ENTRY, "split_matmul has no *"),
        (IMPORT + "def _split(x): ...\n_LARGE, n = 1, 2\n" + ENTRY, "define _LARGE, _split themselves"),
        ("from __future__ import annotations\n" + IMPORT + ENTRY, "cannot import from __future__"),
        (
            "from kernelopt.kernels.depthwise import convolution\n"
            "from kernelopt.kernels.implicit_gemm import convolution as dense\n" + ENTRY,
            "depthwise and implicit_gemm both define",
        ),
    ],
)
def test_the_llms_own_text_is_judged_as_strictly_as_ever(source, objection):
    execution, _ = executed(source)
    assert execution.edit is None
    assert objection in execution.problem


def test_with_the_setting_off_our_kernels_are_neither_offered_nor_allowed():
    execution, request = executed(IMPORT + ENTRY, search={"own_kernels": False})
    assert "imports kernelopt" in execution.problem
    assert "kernelopt.kernels" not in request


def test_a_file_that_two_imports_need_is_put_in_once():
    source = IMPORT + "from kernelopt.kernels.split_products import split_products\n" + ENTRY
    whole = bundled(source).whole
    assert whole.count("\ndef matmul(") == 1
    assert as_written(whole) == source


def test_a_revision_shows_the_regions_and_the_llms_own_text_alone():
    edit = executed(IMPORT + ENTRY)[0].edit
    _, request = executed("", replace(PLAN, kind="revise", target=("0",)), Recipe("default", (edit,)))
    assert "# mm_0 = replacement(input0, input1)" in request
    assert IMPORT + ENTRY in request
    assert "def _product_kernel" not in request


def test_a_revision_of_a_rules_edit_can_call_that_edits_entry():
    ruled = replace(
        executed(IMPORT + ENTRY)[0].edit, origin="rule", source=whole_source("split_matmul"), entry="matmul"
    )
    recipe = Recipe("default", (ruled,))
    execution, request = executed(IMPORT + ENTRY, replace(PLAN, kind="revise", target=("0",)), recipe)
    assert "the results of the present `matmul`" in request
    assert [(edit.origin, edit.entry) for edit in recipe.extended(execution.edit).edits] == [("llm", "replacement")]


def offers(kind, shape, dtype="float32", hardware=GPU):
    op = Op("op", f"aten.{kind}.default", {"groups": 2}, TensorType(shape, shape, dtype, "cuda"))
    return own_kernels.offers_for([op], context_of(Layers().stage("a", 1, 8), hardware=hardware).setup)


@pytest.mark.parametrize("kind", ["convolution", "avg_pool2d", "cumsum", "_softmax", "mm", "bmm"])
def test_whatever_is_offered_can_be_imported_and_passes_the_static_gate(kind):
    found = offers(kind, (64, 64))
    assert found
    for each in found:
        assert executed(f"from kernelopt.kernels.{each.module} import {each.function}\n{ENTRY}")[0].edit
    assert offers(kind, (64, 64), hardware=replace(GPU, capability=None)) == []


@pytest.mark.usefixtures("interpreted_loop_bounds")
@pytest.mark.parametrize(
    ("kind", "rows", "dtype", "module"),
    [
        ("mm", 32, "float32", "split_matmul"),
        ("mm", 32, "float32", "split_products"),
        ("mm", 32, "float16", "narrow_products"),
        ("mm", 1, "float32", "few_rows"),
        ("_softmax", 16, "float16", "tiled_attention"),
    ],
)
def test_the_prompts_examples_compute_what_they_seem_to(kind, rows, dtype, module, device):
    (offer,) = (each for each in offers(kind, (rows, 32), dtype) if each.module == module)
    text = render("own_kernels", own_kernels=[offer], hardware=replace(GPU, capability=(8, 0), multiprocessors=2))
    parts = re.search(r"## `(.*?)`.*```python\n(.*?)```", text, re.DOTALL).groups()
    example = load_source(bundled("\n".join(["import triton\nimport triton.language as tl", *parts])).whole).example
    x, weight, bias, scale = (
        torch.randn(shape, device=device, dtype=getattr(torch, dtype)) for shape in ((rows, 32), (48, 32), 48, 48)
    )
    if module == "tiled_attention":
        q, k, v = torch.randn(3, 1, 2, rows, 16, device=device, dtype=x.dtype)
        result, expected = example(q, k, v), functional.scaled_dot_product_attention(q, k, v, is_causal=True)
    elif module == "split_matmul":
        result, expected = example(x, weight, bias, scale), functional.linear(x, weight, bias) * scale
    else:
        result, expected = example(x, weight, bias), functional.linear(x, weight, bias)
    torch.testing.assert_close(result, expected, atol=1e-2, rtol=1e-2)
