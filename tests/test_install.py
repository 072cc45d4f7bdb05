"""What an install needs, as far as that shows without a search."""

import os
import re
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


def test_an_artifact_is_served_with_none_of_the_dependencies_of_the_search(python):
    declared = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["dependencies"]
    # torch itself requires Jinja2.
    absent = {re.match(r"\w+", each)[0].lower() for each in declared} - {
        "torch",
        "triton",
        "numpy",
        "msgspec",
        "jinja2",
    }
    script = f"""
import json, pathlib, sys
sys.modules.update(dict.fromkeys({[*absent, "actors", "cluster", "kernelopt.search", "kernelopt.verify"]}))
import kernelopt, torch
run = pathlib.Path({str(ROOT / "tests/store/fixtures/v1/campaign/problems/summed")!r})
exec(json.loads((run / "run.json").read_text())["workload"]["source"]["texts"]["summed.py"])
model, (x,) = Model().eval(), get_inputs()
with torch.no_grad():
    print(torch.allclose(kernelopt.load(run, model, strict=True)(x), model(x), atol=1e-3))
"""
    assert {"ray", "anthropic"} < absent
    assert python("-c", script) == "True\n"


def test_an_install_for_serving_says_what_the_command_lacks(python):
    script = """
import sys
sys.modules["typer"], sys.stderr = None, sys.stdout
from kernelopt.__main__ import main
try:
    main()
except SystemExit as ending:
    print(ending.code)
"""
    assert re.fullmatch(r"The package typer is not installed.*with its dependencies.\n2\n", python("-c", script))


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
