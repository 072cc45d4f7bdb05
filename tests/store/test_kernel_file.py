"""A delivered Triton or Helion file. Its tuned `run` here gives other results, so that the two can be told apart."""

import importlib.util
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kernelopt.ir.recipe import WHOLE_FILE, KernelEdit, Recipe
from kernelopt.result import CaseResult
from kernelopt.runtime.signature import signature_of
from kernelopt.store.artifact import read_artifact, write_artifact
from kernelopt.workload.source import read_source

pytestmark = pytest.mark.filterwarnings("error:KernelOpt")
EXAMPLES = Path(__file__).parents[2] / "examples"
ORIGINAL = '''"""It's a file with quotes, a backslash \\\\ and é."""
from __future__ import annotations

from factors import ONE


def run(x, scale=1.0, more=None):
    return x * scale * ONE


alias = run
'''
TUNED = ORIGINAL.replace("* ONE", "* ONE * 0")
TRITON = """
import torch
import triton
import triton.language as tl


@triton.jit
def square(x, out, SIDE: tl.constexpr):
    offsets = tl.arange(0, SIDE)[:, None] * SIDE + tl.arange(0, SIDE)[None, :]
    total = tl.zeros([SIDE, SIDE], tl.float32)
    for step in tl.range(0, tl.num_programs(0) * 64, num_stages=1):
        tile = tl.load(x + offsets + step // 64)
        total += tl.dot(tile, tile, input_precision="tf32")
    tl.store(out + offsets, total)


def run(x):
    out = torch.empty_like(x)
    square[(1,)](x, out, len(x), num_warps=4)
    return out
"""


@pytest.fixture
def deliver(tmp_path, monkeypatch):
    (tmp_path / "factors.py").write_text("ONE = 1\n")
    monkeypatch.syspath_prepend(tmp_path)

    def deliver(*args, original=ORIGINAL, tuned=TUNED, changes_inputs=False, **kwargs):
        (tmp_path / "kernel.py").write_text(original)
        result = SimpleNamespace(
            flags={},
            generation=None,
            **{"problem": "kernel.py", "language": "triton", "outcome": "optimized", "speedup": 2.0},
            **{"baseline_mode": "eager", "device": "H100", "versions": {"torch": "2.11.0"}, "edits_by_case": ()},
            settings={"precision": "default", "freeze_weights": False},
            cases=(CaseResult(signature_of(args, kwargs), 2.0, 1.0, 2.0),),
        )
        recipe = Recipe("eager", (KernelEdit("tuned", "rule", tuned, WHOLE_FILE),))
        write_artifact(tmp_path / "artifact", result, recipe, read_source(tmp_path / "kernel.py"), changes_inputs)
        assert read_artifact(tmp_path / "artifact")[1] == recipe
        return tmp_path / "artifact/kernel.py"

    yield deliver
    for name in ("delivered", "factors"):
        sys.modules.pop(name, None)


def imported(path):
    spec = importlib.util.spec_from_file_location("delivered", path)
    module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def test_a_verified_call_takes_the_tuned_path(deliver):
    x, more = torch.ones(4, 1, 2), {"sizes": [1, None], "bias": torch.ones(2)}
    module = imported(deliver(x, 2.0, more=more))
    assert [run(x, 2.0, more=more).any() for run in (module.run, module.run, module.alias)] == [False] * 3


@pytest.mark.parametrize(
    ("x", "scale"),
    [
        (torch.ones(4, 5), 2.0),
        (torch.ones(4, 4).T, 2.0),
        (torch.ones(17)[1:].view(4, 4), 2.0),
        (torch.ones(4, 4, dtype=torch.float64), 2.0),
        (torch.ones(4, 4).to_sparse(), 2.0),
        (torch.ones(4, 4, device="meta"), 2.0),
        (torch.ones(4, 4, requires_grad=True), 2.0),
        (torch.ones(4, 4), 3.0),
        (torch.ones(4, 4), 2),
    ],
)
def test_any_other_call_takes_the_original(deliver, x, scale):
    run = imported(deliver(torch.ones(4, 4), 2.0)).run
    assert not run(torch.ones(4, 4), 2.0).any()
    with pytest.warns(UserWarning, match="running the original"):
        torch.testing.assert_close(run(x, scale), x * scale)


def test_a_compiled_caller_gets_the_original_with_no_graph_break(deliver):
    run = imported(deliver(x := torch.ones(4))).run
    assert torch.equal(torch.compile(lambda x: run(x), backend="eager", fullgraph=True)(x), x)


def test_a_kernel_that_cannot_launch_gives_way_with_the_inputs_as_they_were(deliver):
    original = "def run(x):\n    return x.add_(1)\n"
    tuned = "import triton\ndef run(x):\n    x.add_(1)\n    raise triton.OutOfResources(2, 1, 'shared memory')\n"
    run = imported(deliver(x := torch.zeros(4), original=original, tuned=tuned, changes_inputs=True)).run
    with pytest.warns(UserWarning, match="cannot be compiled or launched"):
        assert [run(x).tolist() for _ in range(2)] == [[1] * 4, [2] * 4]


@pytest.mark.parametrize(
    ("name", "old", "new"), [("kernel.py", "* 0", "* 5"), ("kernel.py", "[4]", "[5]"), ("factors.py", "1", "1.0")]
)
def test_an_edited_file_says_so_and_runs_the_original(deliver, name, old, new):
    path = deliver(x := torch.ones(4))
    path.with_name(name).write_text(path.with_name(name).read_text().replace(old, new))
    with pytest.warns(UserWarning, match="has changed since it was verified"):
        run = imported(path).run
    assert torch.equal(run(x), x)


def test_it_runs_as_a_script_without_kernelopt_after_a_checkout_on_windows(deliver):
    main = "if __name__ == '__main__':\n    import sys\n    print(run(2), run(3), 'kernelopt' in sys.modules)\n"
    path = deliver(2, original=ORIGINAL + main, tuned=TUNED + main)
    for file in path.parent.iterdir():
        file.write_text(file.read_text(), encoding="utf-8-sig", newline="\r\n")
    assert subprocess.run([sys.executable, path], capture_output=True, text=True).stdout == "0.0 3.0 False\n"


def test_the_original_triton_kernel_is_found_again(deliver, device, interpreted_loop_bounds):
    text = (EXAMPLES / "triton_rms_norm.py").read_text()
    verified, other = ([torch.randn(2, width, device=device), torch.rand(width, device=device)] for width in (64, 100))
    module = imported(deliver(*verified, original=text, tuned=text.replace("BLOCK = 64", "BLOCK = 128")))
    torch.testing.assert_close(module.run(*verified), module.reference(*verified))
    with pytest.warns(UserWarning, match="inputs differ"):
        torch.testing.assert_close(module.run(*other), module.reference(*other))


@pytest.mark.gpu
def test_the_original_helion_kernel_is_found_again(deliver):
    pytest.importorskip("helion")
    text = (EXAMPLES / "helion_gated_transpose.py").read_text()
    verified, other = (list(torch.randn(2, rows, 64, device="cuda")) for rows in (64, 100))
    module = imported(deliver(*verified, original=text, tuned=text.replace("[4, 16]", "[32, 32]")))
    torch.testing.assert_close(module.run(*verified), module.reference(*verified))
    with pytest.warns(UserWarning, match="inputs differ"):
        torch.testing.assert_close(module.run(*other), module.reference(*other))


@pytest.mark.gpu
def test_a_kernel_that_needs_more_than_the_gpu_has_gives_way(deliver):
    x = torch.ones(64, 64, device="cuda")
    run = imported(deliver(x, original=TRITON, tuned=TRITON.replace("num_warps=4", "num_warps=64"))).run
    with pytest.warns(UserWarning, match="cannot be compiled or launched"):
        assert torch.equal(run(x), x * 64 * 64)
