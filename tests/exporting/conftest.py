import importlib
import sys

import pytest

from kernelopt.exporting import stored_runs
from kernelopt.kernelbench import attempts


@pytest.fixture
def in_this_process(monkeypatch, tmp_path):
    """Each fresh process would cost an import of torch."""

    def perform(module, job, *_):
        return importlib.import_module(module).perform(job)

    for module in (stored_runs, attempts):
        monkeypatch.setattr(module, "in_fresh_process", perform)
    monkeypatch.setattr(sys, "path", list(sys.path))
    monkeypatch.setattr(sys, "argv", list(sys.argv))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.chdir(tmp_path)
