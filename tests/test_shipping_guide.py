"""The code of docs/shipping.md, against eager alone, which spares minutes of compiling."""

import functools
import re
import sys
import types
from pathlib import Path

import pytest
import torch

import kernelopt

GUIDE = Path(__file__).parents[1] / "docs" / "shipping.md"


def test_the_guide_ends_in_a_warm_optimized_module(tmp_path, monkeypatch, compile_cache, capsys):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("TORCHINDUCTOR_CACHE_DIR", str(compile_cache / "inductor"))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setattr(kernelopt, "optimize", functools.partial(kernelopt.optimize, timing={"modes": ["eager"]}))
    monkeypatch.setitem(sys.modules, "guide", guide := types.ModuleType("guide"))
    with pytest.warns(UserWarning, match="rows is outside the verified range"):
        for block in re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL):
            exec(block, vars(guide))
    assert [edit.name for edit in guide.result.edits] == ["sum through linear"], guide.result.reason
    assert "optimized" in capsys.readouterr().err
    items = torch.randn(333, 256)
    with torch.no_grad(), torch.compiler.set_stance("fail_on_recompile"):
        torch.testing.assert_close(guide.fast(items), guide.model(items))
