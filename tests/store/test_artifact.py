from types import SimpleNamespace

import pytest

from kernelopt.errors import InputError
from kernelopt.recipe import DispatchEdit, GraphEdit, KernelEdit, Recipe, Site
from kernelopt.result import CaseResult
from kernelopt.store.artifact import check_vacant, read_artifact, write_artifact

SITE = Site("graph", ("mm", "sum"), ("x", "w"), ("sum",), {"dims": [1], "scale": 0.5})
RECIPE = Recipe(
    "default",
    (
        GraphEdit("Sum / linear", "rule", "def summed(x, w): ...  # Σ\n", "summed", (SITE,)),
        KernelEdit("one pass", "llm", "def launch(x): ...\n", ("hash",), {"block": 128}),
        DispatchEdit("graph", "rule", "cuda_graph"),
    ),
)
RESULT = SimpleNamespace(
    problem="net.py",
    language="torch",
    outcome="optimized",
    speedup=2.0,
    baseline_mode="eager",
    device="H100",
    versions={"torch": "2.11.0"},
    settings={"precision": "tf32"},
    cases=(CaseResult("float32 [8]", 2.0, 1.0, 2.0),),
    edits_by_case=((0, 1),),
)


@pytest.fixture
def folder(tmp_path):
    write_artifact(tmp_path / "artifact", RESULT, RECIPE)
    return tmp_path / "artifact"


def test_every_kind_of_edit_survives_the_round_trip_and_a_move(folder):
    manifest, recipe = read_artifact(folder.rename(folder.with_name("moved")))
    assert (recipe, recipe.id) == (RECIPE, RECIPE.id)
    assert (manifest.precision, manifest.signatures, manifest.device) == ("tf32", ("float32 [8]",), "H100")
    assert manifest.edits_by_case == ((0, 1),)


def test_each_source_is_a_python_file_named_for_its_edit(folder):
    graph, kernel, _ = RECIPE.edits
    assert {file.name: file.read_text(encoding="utf-8") for file in folder.glob("*.py")} == {
        f"sum_linear_{graph.id[:8]}.py": graph.source,
        f"one_pass_{kernel.id[:8]}.py": kernel.source,
    }


def test_a_checkout_with_windows_line_endings_is_the_same_recipe(folder):
    for file in folder.iterdir():
        file.write_bytes(file.read_bytes().replace(b"\n", b"\r\n"))
    assert read_artifact(folder)[1] == RECIPE


def test_a_missing_source_is_reported_as_damage(folder):
    next(folder.glob("one_pass_*.py")).unlink()
    with pytest.raises(InputError, match=r"is damaged.*one_pass"):
        read_artifact(folder)


def test_an_unknown_kind_of_edit_is_reported_as_damage(folder):
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace('"dispatch"', '"magic"'))
    with pytest.raises(InputError, match=r"is damaged.*magic"):
        read_artifact(folder)


def test_an_artifact_replaces_only_another_artifact(folder):
    check_vacant(folder)
    with pytest.raises(InputError, match="needs a folder"):
        check_vacant(folder / "manifest.json")
    (folder / "manifest.json").write_text('{"mine": 1}')
    with pytest.raises(InputError, match="Choose another folder"):
        check_vacant(folder)
