import json
from types import SimpleNamespace

import pytest

from kernelopt.errors import InputError
from kernelopt.ir.graph import Op
from kernelopt.ir.pattern import Pattern
from kernelopt.ir.recipe import DispatchEdit, GraphEdit, KernelEdit, Recipe
from kernelopt.result import CaseResult
from kernelopt.store.artifact import read_artifact, write_artifact

OPS = Op("x", "input", {}), Op("sum", "aten.sum.default", {"self": {"ref": "x"}})
PATTERN = Pattern(OPS[:1], OPS[1:], ("x",), ("sum",), constants={"dims": [1], "scale": 0.5})
RECIPE = Recipe(
    "default",
    (
        GraphEdit("Sum / linear", "rule", "def summed(x, w): ...  # Σ\n", "summed", (PATTERN,)),
        KernelEdit("one pass", "llm", "def launch(x): ...\n", ("hash",), {"block": 128}),
        DispatchEdit("graph", "rule", "cuda_graph"),
    ),
    {"triton/kernel": {"BLOCK": 128}},
)
RESULT = SimpleNamespace(
    problem="net.py",
    language="torch",
    outcome="optimized",
    speedup=2.0,
    baseline_mode="eager",
    device="H100",
    versions={"torch": "2.11.0"},
    settings={"precision": "tf32", "freeze_weights": False},
    cases=(CaseResult("float32 [8]", 2.0, 1.0, 2.0),),
    edits_by_case=((0, 1),),
    flags={"cudnn.enabled": "False"},
    generation=None,
)


@pytest.fixture
def folder(tmp_path):
    write_artifact(tmp_path / "artifact", RESULT, RECIPE)
    return tmp_path / "artifact"


def test_every_kind_of_edit_survives_the_round_trip_and_a_move(folder):
    manifest, recipe = read_artifact(folder.rename(folder.with_name("moved")))
    assert (recipe, recipe.id) == (RECIPE, RECIPE.id)
    assert (manifest.precision, manifest.signatures, manifest.device) == ("tf32", ("float32 [8]",), "H100")
    assert (manifest.edits_by_case, manifest.flags) == (((0, 1),), {"cudnn.enabled": "False"})


def test_each_source_is_a_python_file_named_for_its_edit(folder):
    graph, kernel, _ = RECIPE.edits
    assert {file.name: file.read_text(encoding="utf-8") for file in folder.glob("*.py")} == {
        f"sum_linear_{graph.id[:8]}.py": graph.source,
        f"one_pass_{kernel.id[:8]}.py": kernel.source,
    }


def test_a_checkout_with_windows_line_endings_is_the_same_recipe(folder):
    for file in folder.iterdir():
        file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert read_artifact(folder)[1] == RECIPE


def test_a_missing_source_is_reported_as_damage(folder):
    next(folder.glob("one_pass_*.py")).unlink()
    with pytest.raises(InputError, match=r"is damaged.*one_pass"):
        read_artifact(folder)


def test_a_changed_source_is_refused_by_name(folder):
    (file,) = folder.glob("one_pass_*.py")
    file.write_text(file.read_text() + "CHANGED = True\n")
    with pytest.raises(InputError, match=f"{file.name} has changed since it was verified"):
        read_artifact(folder)


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ('"dispatch"', '"magic"'),
        ('"scale": 0.5', '"scale": 0.25'),
        ("aten.sum.", "aten.mean."),
        ("float32 [8]", "float32 [9]"),
        ('"mode": "default"', '"mode": "eager"'),
        ('"frozen": false', '"frozen": true'),
        ('"format_version": 2', '"format_version": 1'),
        ('"frozen"', '"a later field": 1, "frozen"'),
    ],
)
def test_a_manifest_with_another_meaning_is_refused(folder, old, new):
    manifest = folder / "manifest.json"
    manifest.write_text(manifest.read_text().replace(old, new))
    with pytest.raises(InputError, match=r"manifest\.json has changed since it was verified"):
        read_artifact(folder)


def test_a_manifest_may_be_laid_out_differently(folder):
    manifest = folder / "manifest.json"
    manifest.write_text(json.dumps(json.loads(manifest.read_text()), sort_keys=True))
    assert read_artifact(folder)[1] == RECIPE


def test_any_damage_to_a_manifest_is_bad_input(folder):
    manifest = folder / "manifest.json"
    text = manifest.read_text()
    whole = json.loads(text)
    damaged = ["", "[]", "null", "\0" * 99, text[:200], '{"format_version": 2, "edits": ' + "[" * 100_000]
    damaged += [json.dumps({key: whole[key] for key in whole if key != lost}) for lost in whole]
    damaged += [
        json.dumps(whole | {key: value})
        for key in whole
        for value in (None, [[]], {"a": "b"}, -1)
        if value != whole[key]
    ]
    for content in damaged:
        manifest.write_text(content)
        with pytest.raises(InputError, match=r"is damaged|has changed"):
            read_artifact(folder)


def test_an_artifact_replaces_an_earlier_one(folder):
    next(folder.glob("*.py")).write_text("spoilt")
    write_artifact(folder, RESULT, RECIPE)
    assert read_artifact(folder)[1] == RECIPE


@pytest.mark.parametrize("name", ["manifest.json", f"one_pass_{RECIPE.edits[1].id[:8]}.py"])
def test_an_artifact_replaces_no_other_file(tmp_path, name):
    (tmp_path / name).write_text('{"mine": 1}')
    with pytest.raises(InputError, match="Choose another folder"):
        write_artifact(tmp_path, RESULT, RECIPE)
    assert {file.name: file.read_text() for file in tmp_path.iterdir()} == {name: '{"mine": 1}'}
