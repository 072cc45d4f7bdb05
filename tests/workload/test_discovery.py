import pytest

from kernelopt.errors import InputError
from kernelopt.workload import discovery
from kernelopt.workload.discovery import discover

MODEL = "class Model: ...\ndef get_inputs(): ...\n"


def write(folder, *names, text=MODEL):
    for name in names:
        (folder / name).parent.mkdir(parents=True, exist_ok=True)
        (folder / name).write_text(text)


def names(*paths, select=None):
    return [listing.name for listing in discover(paths, select)]


@pytest.fixture
def checkout(tmp_path):
    ids = {1: (1, 2, 4, 10, 14), 2: (1, 14), 3: (9, 10, 11)}
    write(tmp_path, *(f"KernelBench/level{level}/{id}_Net.py" for level in ids for id in ids[level]))
    write(tmp_path, "setup.py", "src/eval.py")
    return tmp_path


def test_a_checkout_gives_only_its_levels_in_numeric_order(checkout):
    everything = ["1/1", "1/2", "1/4", "1/10", "1/14", "2/1", "2/14", "3/9", "3/10", "3/11"]
    assert names(checkout) == names(checkout / "KernelBench") == everything
    assert [(found.name, found.level) for found in discover([checkout / "KernelBench/level2"])] == [
        ("2/1", "2"),
        ("2/14", "2"),
    ]


@pytest.mark.parametrize(
    ("select", "expected"),
    [
        ("2", ["2/1", "2/14"]),
        ("1/1", ["1/1"]),
        ("3/9-10", ["3/9", "3/10"]),
        ("1/*4", ["1/4", "1/14"]),
        ("*/14", ["1/14", "2/14"]),
        ("2/14, 1/2,2", ["1/2", "2/1", "2/14"]),
    ],
)
def test_select_takes_levels_ids_ranges_and_patterns(checkout, select, expected):
    assert names(checkout, select=select) == expected


@pytest.mark.parametrize("item", ["4", "1/3", "3/11-9", "", "level1"])
def test_an_item_that_selects_nothing_is_named(checkout, item):
    with pytest.raises(InputError, match=f"--select '{item}' matches no problem"):
        discover([checkout], f"1,{item}")


def test_a_folder_gives_its_models_but_not_their_parts_or_earlier_runs(tmp_path):
    write(tmp_path, "deep/net.py", ".venv/site.py", "_draft.py", "runs/old/artifact/edit.py", "runs/old/events.jsonl")
    write(tmp_path, "top.py", text="import layers\n" + MODEL)
    write(tmp_path, "layers.py", text="class Block: ...\n")
    assert names(tmp_path) == ["net", "top"]


def test_a_model_that_another_imports_is_still_a_problem(tmp_path):
    write(tmp_path, "small.py")
    write(tmp_path, "cases.py", text="class Model: ...\ndef get_cases(): ...\n")
    write(tmp_path, "wide.py", text="import small, cases\n" + MODEL)
    assert names(tmp_path) == ["cases", "small", "wide"]


def test_a_file_that_does_not_parse_is_listed_so_that_its_error_is_reported(tmp_path):
    write(tmp_path, "broken.py", text="class Model(:")
    assert names(tmp_path) == ["broken"]


def test_equal_names_are_told_apart_and_a_file_counts_once(tmp_path):
    write(tmp_path, "a/net.py", "b/net.py")
    assert names(tmp_path, tmp_path / "a/net.py", tmp_path / "b/../a") == ["net", "net (2)"]


def test_a_missing_path_an_empty_folder_and_too_many_files_are_refused(tmp_path, monkeypatch):
    with pytest.raises(InputError, match="absent does not exist"):
        discover([tmp_path / "absent"])
    with pytest.raises(InputError, match="There is no model file in"):
        discover([tmp_path])
    monkeypatch.setattr(discovery, "MAX_PROBLEMS", 2)
    write(tmp_path, "a.py", "b.py", "c.py")
    with pytest.raises(InputError, match="There are 3 files, and a campaign holds at most 2"):
        discover([tmp_path])
