import json
import shutil
from pathlib import Path

import pytest

from benchmarks import llm_tables, results_page, tabulate
from benchmarks.library_models import MODELS
from benchmarks.published import LIBRARY_MODELS
from kernelopt.errors import InputError

ROOT = Path(__file__).parents[2]
RESULTS = ROOT / "benchmarks" / "results"


@pytest.fixture
def results(tmp_path):
    """A copy of the pages, and of most result files."""
    (tmp_path / "docs").mkdir()
    for page in ("README.md", "docs/results.md"):
        shutil.copy(ROOT / page, tmp_path / page)
    newer = shutil.ignore_patterns("accuracy", "max_autotune", "host_time.json", "recurrent.txt", "cudnn_search.json")
    return shutil.copytree(RESULTS, tmp_path / "benchmarks" / "results", ignore=newer)


def write(path, content):
    path.parent.mkdir(exist_ok=True)
    path.write_text(content if isinstance(content, str) else json.dumps(content))


def result(**changes):
    edits = [{"name": "tiled pooling"}]
    base = json.loads((RESULTS / "first_problems" / "1_24.json").read_text())
    return base | {"format_version": 1, "edits": edits, "speedup": 2.0, "batch_speedup": 2.0} | changes


def page_of(results):
    root = results.parents[1]
    return results_page.pages(root)[root / "docs" / "results.md"]


def test_the_published_pages_are_what_the_result_files_give():
    for path, text in results_page.pages().items():
        assert path.read_text("utf-8") == text, f"{path.name} is out of date: run python -m benchmarks.results_page"


def test_an_llms_gain_is_over_the_rules_and_a_run_with_no_result_keeps_its_row(tmp_path):
    write(tmp_path / "rules" / "done.json", result(speedup=1.25))
    write(tmp_path / "rules" / "stopped.json", result())
    write(tmp_path / "llm" / "done.json", result(speedup=5.0))
    done, stopped = llm_tables.beyond_rules(tmp_path).splitlines()[2:]
    assert ("| 4.00x |" in done, "| not finished |" in stopped) == (True, True)


def test_a_table_is_listed_as_not_run_until_its_files_are_there(results):
    assert page_of(results).count("there is no result file yet") == 5
    write(results / "accuracy" / "2_27.json", result(format_version=2))
    write(
        results / "accuracy" / "errors_2_27.json", {"errors": {"as given": {"ratio": 0.5}, "signed": {"ratio": 1.25}}}
    )
    times = {"matmul": {"stock": 50, "fallback": 51}, "four launches": {"a tape alone": 9}}
    write(results / "host_time.json", {"device": "NVIDIA H100"} | times)
    write(results / "recurrent.txt", "NVIDIA H100\nheader\n   9.0  300.0  100.0  1.0e-07  2.0e-07  LSTM(64, 64) \n")
    page = page_of(results)
    assert page.count("there is no result file yet") == 2
    assert "| 2/27 | H200 | 0.50 | 1.25 | tiled pooling |" in page
    assert "| matmul | H100 | 50 | 51 |" in page
    assert "| four launches | H100 | 9 |" in page
    assert "| `LSTM(64, 64)` | H100 | 300.0 | 100.0 | 3.00x | 1.0e-07 | 2.0e-07 |" in page


def test_no_problem_and_no_result_is_dropped_silently(results):
    (results / "kernel_files" / "triton_rms_norm.json").unlink()
    with pytest.raises(InputError, match="triton_rms_norm"):
        page_of(results)
    write(results / "kernel_files" / "triton_rms_norm.json", result())
    write(results / "kernel_files" / "misnamed.json", result())
    with pytest.raises(InputError, match="misnamed"):
        page_of(results)


def test_a_mode_that_missed_its_deadline_is_named_in_its_row(tmp_path):
    write(path := tmp_path / "3_44" / "result.json", result(missing_modes={"max-autotune": "was still compiling"}))
    row = tabulate.table(tabulate.read_all([path])).splitlines()[-1]
    assert row.startswith("| 3/44 |")
    assert "(not timed: max-autotune)" in row


@pytest.mark.parametrize(("outside", "note"), [(1.9, ""), (None, ""), (1.5, " (outside clock: 1.50x)")])
def test_the_outside_clock_is_shown_where_it_disagrees(outside, note):
    assert tabulate.interval(result(speedup_interval=[1.9, 2.1], batch_speedup=outside)) == f"1.90 to 2.10{note}"


@pytest.mark.parametrize("text", ["words", "3", "[{}]", '{"problems": [{}]}', '{"outcome": "fallback"}'])
def test_a_file_that_is_no_result_is_named(tmp_path, text):
    (path := tmp_path / "other.json").write_text(text)
    with pytest.raises(InputError, match=r"other\.json is not the result"):
        tabulate.read_all([path])


def test_a_geomean_counts_a_missing_problem_as_no_gain_and_refuses_results_that_are_too_many():
    results = [("1/4", {"speedup": 8.0}), ("1/14", {}), ("2/4", {"speedup": 5.0})]
    assert tabulate.geomean(results, "1", 2) == "Level 1: 2.83x, with results for 2 of 2 problems"
    assert tabulate.geomean(results, "1", 4) == "Level 1: at least 1.68x, with results for 2 of 4 problems"
    with pytest.raises(InputError, match=r"has 2 results, which is more than 1\. .* finished or not"):
        tabulate.geomean(results, "1", 1)
    with pytest.raises(InputError, match="1/4 has several"):
        tabulate.geomean([*results, results[0]], "1", 10)


def test_the_table_of_library_models_lists_the_whole_suite(results):
    assert [name for names in LIBRARY_MODELS.values() for name in names] == list(MODELS)
    for name in LIBRARY_MODELS["16 bits"]:
        (results / "library_models" / f"{name}.json").unlink(missing_ok=True)
    write(results / "library_models" / "vit.json", result(format_version=2, remaining={"products": 0.75}))
    page = page_of(results)
    assert "| tiled pooling | products 75% |" in page
    assert "| Library models in 16 bits, vit alone | 2.00x |" in page
    assert "| qwen2 | 16 bits |  |  |  | not run |" in page


@pytest.mark.parametrize(("tuned", "figure"), [(1.0, "| 3 | 1.60x |"), (1.5, "| 4.5 | 2.00x |")])
def test_a_speedup_is_cut_where_max_autotune_beats_the_other_modes(results, tuned, figure):
    write(results / "library_models" / "vit.json", result(format_version=2))
    stock = result(baseline_ms=3.0, speedup_vs={"eager": 2.0, "default": 1.25, "max-autotune": tuned})
    write(results / "max_autotune" / "vit.json", stock)
    assert f"| 3.75, default {figure}" in page_of(results)
