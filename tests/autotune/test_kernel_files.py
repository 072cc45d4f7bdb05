"""Triton and Helion files as inputs. Their kernels run in Triton's interpreter here."""

import contextlib
import runpy
from pathlib import Path

import pytest
import torch

from kernelopt.autotune import helion_file, kernel_file, triton_file
from kernelopt.ir.dispatch_map import KernelFile
from kernelopt.ir.recipe import WHOLE_FILE, DispatchEdit, KernelEdit, Recipe
from kernelopt.verify import static
from kernelopt.workers import protocol as p
from kernelopt.workers.session import Session
from kernelopt.workload.source import read_workload

EXAMPLES = Path(__file__).parents[2] / "examples"
SCALE = """
import torch
import triton
import triton.language as tl

SIZE = 16  # é, and a comment that must stay


@triton.jit
def scale(x, out, n, BLOCK: tl.constexpr):
    offsets = tl.program_id(0) * BLOCK + tl.arange(0, BLOCK)
    tl.store(out + offsets, tl.load(x + offsets, mask=offsets < n) * 3, mask=offsets < n)


def run(x):
    out = torch.empty_like(x)
    scale[(triton.cdiv(len(x), SIZE),)](x, out, len(x), BLOCK=SIZE)
    return out


def get_inputs():
    return [torch.rand(70)]
"""
REFERENCE = "\n\ndef reference(x):\n    return x * 3\n"
AUTOTUNED = SCALE.replace("@triton.jit", "@triton.autotune([triton.Config({'BLOCK': 16})], key=['n'])\n@triton.jit")


class NoLeases:
    def lease(self, mode, purpose):
        return contextlib.nullcontext()


def inspected(tmp_path, text, device):
    (tmp_path / "kernel.py").write_text(text)
    session = Session(NoLeases())
    assert session.answer(p.Load(read_workload(tmp_path / "kernel.py"), device, 0, "default", 1.0)) == p.Done()
    return session, session.answer(p.Inspect())


def verdict(session, text):
    recipe = Recipe("eager").extended(KernelEdit("new", "llm", text, WHOLE_FILE))
    assert session.answer(p.Build(p.Edited(recipe, "keep"))) == p.Done()
    return session.answer(p.CheckRegions(p.Draw("signed")))


def test_the_examples_are_known_by_their_language():
    names = ("triton_rms_norm.py", "helion_gated_transpose.py", "pooled_scorer.py")
    assert [read_workload(EXAMPLES / name).language for name in names] == ["triton", "helion", "torch"]


@pytest.mark.parametrize("reference", [REFERENCE, ""])
def test_another_file_is_held_to_the_users_own_accuracy(tmp_path, device, reference):
    session, _ = inspected(tmp_path, SCALE + reference, device)
    assert isinstance(verdict(session, SCALE.replace("= 16", "= 64")), p.Passed)
    rejected = verdict(session, SCALE.replace("* 3,", "* 3.0001,"))
    assert rejected.blame == "candidate"
    assert "output is wrong" in rejected.reason


def test_a_kernel_that_disagrees_with_its_reference_is_bad_input(tmp_path, device):
    _, reply = inspected(tmp_path, SCALE + REFERENCE.replace("3", "4"), device)
    assert reply.blame == "input"
    assert "run() and reference() disagree" in reply.reason


def test_the_search_finds_the_settings_that_time_best(tmp_path, device, monkeypatch):
    def ms(judge, candidate):
        return 1 + abs(candidate.call.__globals__["SIZE"] - 64) / 64

    monkeypatch.setattr(kernel_file, "_ms", ms)
    session, _ = inspected(tmp_path, SCALE, device)
    file = session.answer(p.MapDispatch(Recipe("default"), 600)).dispatch.file
    assert (file.tuned, file.changes) == (SCALE.replace("= 16", "= 64"), "BLOCK 16 to 64")


@pytest.mark.parametrize(
    ("source", "names"),
    [
        (SCALE, ["BLOCK", "num_warps"]),
        (SCALE.replace(", mask=offsets < n) * 3", ") * 3"), ["num_warps"]),  # a load with no mask
        (SCALE.replace("triton.cdiv(len(x), SIZE)", "5"), ["num_warps"]),  # a grid that would not follow
        (SCALE + "\nSIZE = 32\n", ["num_warps"]),
        ((EXAMPLES / "triton_rms_norm.py").read_text(), ["BLOCK", "num_warps", "num_stages"]),
    ],
)
def test_only_sizes_that_are_free_for_every_shape_are_tuned(source, names):
    assert [knob.name for knob in triton_file.knobs(source, {})] == names


def test_a_rewritten_file_runs_alone(tmp_path, device):
    block, warps = triton_file.knobs(SCALE, {})
    text = triton_file.rewritten(SCALE, {block: 128, warps: 8})
    assert text == SCALE.replace("= 16", "= 128").replace("BLOCK=SIZE", "BLOCK=SIZE, num_warps=8")
    (tmp_path / "new.py").write_text(text)
    x = torch.randn(300, device=device)
    assert torch.equal(runpy.run_path(str(tmp_path / "new.py"))["run"](x), x * 3)


def test_an_autotuned_kernel_is_pinned_to_one_configuration():
    knobs = triton_file.knobs(AUTOTUNED, {"scale": {"BLOCK": 16, "num_warps": 4, "num_stages": 3}})
    text = triton_file.rewritten(AUTOTUNED, dict(zip(knobs, (256, 8, 3), strict=True)))
    assert "([triton.Config({'BLOCK': 256}, num_warps=8, num_stages=3)], key=" in text


@pytest.mark.parametrize("decorator", ["helion.kernel", "helion.kernel()", "helion.kernel(configs=[a, b])"])
def test_a_helion_kernel_is_pinned_to_the_new_configuration(decorator):
    text = helion_file.rewritten(f"@{decorator}\ndef add(x): ...\n", {"add": {"block_sizes": [64]}})
    assert text == "@helion.kernel(\n    config={'block_sizes': [64]},\n)\ndef add(x): ...\n"


def test_a_helion_kernel_keeps_its_other_settings():
    source = "@helion.kernel(static_shapes=False)\ndef add(x): ...\n"
    assert "static_shapes=False" in helion_file.rewritten(source, {"add": {"num_warps": 8}})


@pytest.mark.parametrize(
    ("text", "words"),
    [
        (SCALE.replace("run(x)", "run(x, y)"), "must keep its parameters"),
        ("import torch\ndef run(x):\n    return x * 3\n", "own language"),
        (SCALE + "torch.backends.cuda.matmul.allow_tf32 = True\n", "global settings"),
    ],
)
def test_a_rewritten_file_keeps_the_signature_and_the_language(text, words):
    assert words in static.objection(KernelEdit("new", "llm", text, WHOLE_FILE), "keep", KernelFile(SCALE))


def test_a_kernel_file_takes_no_dispatch_edit():
    edit = DispatchEdit("CUDA graph", "llm", "cuda_graph")
    assert "only be given a new text" in static.objection(edit, "replace", KernelFile(SCALE))
