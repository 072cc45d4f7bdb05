import json
from pathlib import Path

import pytest

from benchmarks import tabulate
from kernelopt.errors import InputError

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results"


@pytest.mark.parametrize(
    ("folder", "levels"), [("sample", {"1": 10, "2": 10, "3": 5}), ("held_out", {"1": 10, "2": 10})]
)
def test_the_published_rows_and_geomeans_are_those_of_the_result_files(folder, levels):
    results = tabulate.read_all(sorted((RESULTS / folder).glob("*.json")))
    page, readme = ((ROOT / name).read_text() for name in ("docs/results.md", "README.md"))
    assert len(results) == sum(levels.values())
    assert set(tabulate.table(results).splitlines()) <= set(page.splitlines())
    for level, problems in levels.items():
        figure = tabulate.geomean(results, level, problems).split()[2].rstrip(",")
        assert figure in page
        assert figure in readme


def test_a_mode_that_missed_its_deadline_is_named_in_its_row(tmp_path):
    result = json.loads((RESULTS / "sample" / "3_24.json").read_text())
    path = tmp_path / "3_24" / "result.json"
    path.parent.mkdir()
    path.write_text(json.dumps(result | {"missing_modes": {"max-autotune": "was still compiling"}}))
    row = tabulate.table(tabulate.read_all([path])).splitlines()[-1]
    assert row.startswith("| 3/24 |")
    assert "(not timed: max-autotune)" in row


@pytest.mark.parametrize("text", ["words", "3", "[{}]", '{"problems": [{}]}', '{"outcome": "fallback"}'])
def test_a_file_that_is_no_result_is_named(tmp_path, text):
    (path := tmp_path / "other.json").write_text(text)
    with pytest.raises(InputError, match=r"other\.json is not the result"):
        tabulate.read_all([path])
