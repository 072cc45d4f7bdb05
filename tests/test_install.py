"""What an install needs, as far as that shows without a search."""

import os
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[1]


@pytest.fixture
def python(tmp_path):
    """Runs Python in a folder whose own modules have the names of two of our packages."""
    (tmp_path / "actors.py").write_text("NAME = 'their actors'\n")
    (tmp_path / "cluster.py").write_text("NAME = 'their cluster'\n")

    def run(*arguments):
        environment = os.environ | {"PYTHONPATH": str(ROOT)}
        done = subprocess.run(
            [sys.executable, *arguments], cwd=tmp_path, env=environment, capture_output=True, text=True
        )
        assert done.returncode == 0, done.stderr
        return done.stdout

    return run


def test_the_command_starts_beside_modules_named_like_ours(python):
    assert "optimize" in python("-m", "kernelopt", "--help")


def test_a_script_keeps_its_own_modules_whether_imported_before_or_after_ours(python):
    script = """
import actors, kernelopt
try:
    kernelopt.optimize(None)
except kernelopt.InputError:
    import actors as again, cluster
    print(again is actors, actors.NAME, cluster.NAME)
"""
    assert python("-c", script) == "True their actors their cluster\n"


def test_loading_imports_neither_ray_nor_an_llm_client(python):
    script = "import sys; from kernelopt import load; print({'ray', 'anthropic', 'actors'} & set(sys.modules))"
    assert python("-c", script) == "set()\n"


@pytest.mark.skipif(not (ROOT / ".git").exists(), reason="needs a git checkout")
def test_no_prompt_or_template_is_left_out_of_the_wheel():
    """Hatch packs all of a listed package, but for the files that git ignores."""
    wheel = tomllib.loads((ROOT / "pyproject.toml").read_text())["tool"]["hatch"]["build"]["targets"]["wheel"]
    assert wheel == {"packages": ["kernelopt", "actors", "cluster"]}
    data = [*ROOT.glob("kernelopt/agents/prompts/*.md"), *ROOT.glob("kernelopt/report/templates/*")]
    assert {"planner_system.md", "run.html", "style.css"} <= {path.name for path in data}
    ignored = subprocess.run(["git", "check-ignore", "--no-index", *data], cwd=ROOT, capture_output=True, text=True)
    assert (ignored.returncode, ignored.stdout) == (1, "")


def test_the_command_gives_the_version(python):
    version = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
    assert python("-m", "kernelopt", "--version") == f"kernelopt {version}\n"
