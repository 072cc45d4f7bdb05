import json
import xml.dom.minidom

import pytest

from benchmarks import campaign_tables, results_page
from benchmarks.whole_campaign import PROBLEMS, RELOADED, SAMPLE, as_text, compact, furthest, results_in
from kernelopt.errors import InputError
from tests.report.test_published_tables import ROOT, page_of, result, results, write  # noqa: F401


def won(speedup, name="tiled pooling", effort="quick", **changes):
    edits = [{"name": name, "origin": "rule"}] if speedup > 1 else []
    figures = {"speedup": speedup, "speedup_vs": {"default": 2 * speedup}, "cause": None if edits else "at_roofline"}
    return result(edits=edits, settings=result()["settings"] | {"effort": effort}, **figures) | changes


def campaign(folder, rows):
    problems = [row | {"problem": name} for name, row in rows.items()]
    write(folder / "result.json", {"problems": problems, "wall_seconds": 1000.0})
    return folder


@pytest.fixture
def figures(tmp_path):
    def figures(sample=SAMPLE, **changes):
        rows = dict.fromkeys(PROBLEMS, won(2.0)) | {name[1:].replace("_", "/"): row for name, row in changes.items()}
        quick = campaign(tmp_path / "quick", {name: row for name, row in rows.items() if row})
        standard = campaign(tmp_path / "standard", dict.fromkeys(sample, won(1.5, effort="standard")))
        return json.loads(as_text(compact(quick, standard, "abc")))

    return figures


def test_every_problem_counts_and_algebra_is_shown_apart(figures):
    collapsed, constant = won(2.0**51, "sum through linear"), won(2.0**51, degenerate=True)
    table = campaign_tables.summary(figures(_2_1=collapsed, _2_2=constant, _3_1={"error": "lost"}, _3_2=won(1.0)))
    level_3 = f"{2 ** (48 / 50):.2f}x"
    assert f"| **2.00x** | **4.00x** | **{level_3}** |" in table
    assert "| Median | 2.00x | 2.00x | 2.00x |" in table
    assert f"| 2.00x (100) | 2.00x (98) | {level_3} (50) |" in table
    assert f"no gain as 1.0 | 4.00x | 8.00x | {4 ** (48 / 50):.2f}x |" in table
    assert "| Errors | 0 | 0 | 1 |" in table
    assert "max-autotune | 1.50x | 1.50x | 1.50x |" in table


def test_the_rules_that_are_shown_apart_exist():
    sources = "".join(path.read_text() for path in (ROOT / "kernelopt/rules/algebra").glob("*.py"))
    assert [name for name in campaign_tables.COLLAPSING if f'"{name}"' not in sources] == []


@pytest.mark.parametrize(
    ("row", "message"),
    [
        (None, "lacks 1 problems, from 2/9"),
        (won(2.0, device="NVIDIA H100"), "mix"),
        (won(2.0, effort="standard"), "2/9 in .* is not of quick effort"),
        (won(2.0, verified=False), "default settings"),
        (won(2.0, edits=[{"name": "kept", "origin": "memory"}]), "built-in rules"),
    ],
)
def test_a_campaign_that_is_not_one_whole_is_refused(figures, row, message):
    with pytest.raises(InputError, match=message):
        figures(_2_9=row)


def test_the_page_shows_the_campaign_and_each_artifact_that_did_not_hold(figures, results, tmp_path):  # noqa: F811
    held = {"speedup": 2.1, "reported_speedup": 2.0, "within_the_rule": True}
    checks = [held, held | {"speedup": 1.7}, held | {"within_the_rule": False}, {"error": "crashed"}]
    write(tmp_path / "quick" / RELOADED, dict(zip(PROBLEMS, checks, strict=False)))
    write(results / "kernelbench.json", whole := figures(_3_1={"error": "lost"}, _3_2=won(1.0)))
    page = page_of(results)
    assert (page.count("| yes |"), page.count("| **no** |"), page.count("| 3/50 |")) == (1, 3, 1)
    speedups = f"2.00x, 2.00x, {2 ** (48 / 50):.2f}x (medians 2.00x, 2.00x, 2.00x)"
    readme = results_page.pages(tmp_path)[tmp_path / "README.md"]
    assert (
        f"| KernelBench levels 1, 2 and 3, all 250 problems | {speedups} | H200, quick effort, commit abc |" in readme
    )
    assert xml.dom.minidom.parseString(chart := campaign_tables.chart(whole))
    assert chart.count("V") == len(PROBLEMS)


def test_a_sample_that_lacks_a_problem_is_refused(figures):
    with pytest.raises(InputError, match="standard lacks 2 problems, from 1/4 on"):
        figures(sample=SAMPLE[2:])


def test_the_sample_at_quick_effort_is_the_ids_that_end_in_4(figures):
    assert "quick effort | 4.00x | 2.00x | 2.00x |" in campaign_tables.summary(figures(_1_4=won(2.0**11)))


@pytest.mark.parametrize("text", [None, "words", "[]", '{"problems": []}'])
def test_a_file_that_is_not_the_compact_one_is_named(tmp_path, text):
    if text:
        write(tmp_path / "other.json", text)
    with pytest.raises(InputError, match=r"other\.json.*`make bench` writes"):
        campaign_tables.read(tmp_path / "other.json")


def test_a_campaigns_cost_is_spread_over_all_its_problems(figures):
    rows = {f"_{name.replace('/', '_')}": won(2.0, lease_seconds={"timing": 5.0}) for name in PROBLEMS[:100]}
    assert "| 250 problems | H200 | 4.0 | 2.0 | 0.0 |" in campaign_tables.cost(figures(**rows))


def test_an_unfinished_campaign_lists_what_is_furthest_from_its_floor(tmp_path):
    for name, speedup, floor in (("1_1", 1.0, 1.0), ("1_2", 1.1, 0.1), ("1_3", 3.0, 0.01)):
        (tmp_path / "problems").mkdir(exist_ok=True)
        write(tmp_path / "problems" / name / "result.json", won(speedup, optimized_ms=1.0, floor_ms=floor))
    assert furthest(results_in(tmp_path)).splitlines()[2:] == [
        "| 1/2 | 1.10x | 10.0x | tiled pooling |",
        "| 1/1 | 1.00x | 1.0x | at_roofline |",
    ]
