import csv
import io
from pathlib import Path

import msgspec
import pytest
from rich.console import Console

from kernelopt.report.campaign import show_campaign
from kernelopt.report.summary import Row, as_csv, summarize
from kernelopt.result import EditSummary, LlmUsage, Result
from kernelopt.workload.discovery import Listing


def solved(name, speedup, versus, cause=None, edit="fused", **changes):
    """A problem with a `cause` fell back to its best stock mode."""
    unused = dict.fromkeys(Result.__struct_fields__)
    result = Result(
        **unused
        | {
            "outcome": "fallback" if cause else "optimized",
            "cause": cause,
            "speedup": speedup,
            "speedup_interval": (speedup - 0.25, speedup + 0.25),
            "speedup_vs": versus,
            "edits": () if cause else (EditSummary("graph", edit, "rule"),),
            "degenerate": False,
            "device": "GPU A",
            "gpu_seconds": 10.0,
            "llm": LlmUsage(dollars=0.5),
        }
    )
    return Row(listing(name), msgspec.structs.replace(result, **changes))


def listing(name):
    return Listing(name, name.partition("/")[0] if "/" in name else None, "")


ROWS = [
    solved("10/1", 8.0, {"eager": 16.0, "default": 8.0}, degenerate=True),
    solved("2/1", 2.0, {"eager": 2.0, "default": 4.0, "max-autotune": 16.0}),
    solved("2/2", 1.0, {"eager": 3.0, "default": 1.5, "max-autotune": 1.0}, cause="gemm_dominant"),
    Row(listing("2/3"), None, "It does not parse."),
]
CAMPAIGN = summarize(ROWS, 100.0)
ALL = CAMPAIGN.summary["all"]


def table(rows):
    return list(csv.DictReader(io.StringIO(as_csv(summarize(rows, 1.0)))))


def test_every_problem_counts_in_a_geomean_and_unsolved_ones_as_one():
    assert list(CAMPAIGN.summary) == ["2", "10", "all"]
    assert [level.geomean for level in CAMPAIGN.summary.values()] == pytest.approx([2 ** (1 / 3), 8, 2])
    assert ALL.outcomes == {"optimized": 2, "matched": 0, "fallback": 1, "error": 1}


def test_degenerate_problems_are_left_out_of_the_second_geomean():
    assert (ALL.degenerate, ALL.geomean_without_degenerate) == (1, pytest.approx(2 ** (1 / 3)))
    assert CAMPAIGN.summary["10"].geomean_without_degenerate is None


def test_a_fallback_or_an_untimed_mode_earns_nothing_against_a_stock_mode():
    assert ALL.geomean_vs["default"] == pytest.approx((8 * 4) ** (1 / 4))
    assert ALL.geomean_vs["max-autotune"] == pytest.approx(16 ** (1 / 4))
    assert ALL.geomean_vs["reduce-overhead"] is None
    assert ALL.not_timed == {"eager": 0, "default": 0, "max-autotune": 1}


def test_fast_p_is_the_share_of_all_problems_strictly_over_p():
    assert ALL.fast_p == {"0": 0.5, "0.5": 0.5, "0.8": 0.5, "1": 0.5, "1.5": 0.5, "2": 0.25}
    slow = summarize([solved("a", 1.0, {"eager": 0.8})], 1.0).summary["all"]
    assert [p for p, share in slow.fast_p.items() if share] == ["0", "0.5"]
    assert ALL.fast_p_vs_best == {"1": 0.5, "1.5": 0.5, "2": 0.25, "5": 0.25}
    without_eager = summarize([solved("a", 1.5, {"default": 1.5})], 1.0).summary["all"]
    assert set(without_eager.fast_p.values()) == {None}
    assert without_eager.fast_p_vs_best == {"1": 1, "1.5": 0, "2": 0, "5": 0}


def test_the_histogram_causes_and_costs_add_up():
    assert {name: count for name, count in ALL.histogram.items() if count} == {"<1.03": 2, "2-5": 1, "5-10": 1}
    assert (ALL.causes, ALL.gpu_seconds, ALL.dollars) == ({"gemm_dominant": 1}, 30.0, 1.5)


def test_what_was_not_measured_is_null():
    rows = [solved("a", 2.0, {}, gpu_seconds=None, llm=LlmUsage(dollars=None)), solved("b", 2.0, {}, gpu_seconds=None)]
    overall = summarize(rows, 1.0).summary["all"]
    assert (overall.gpu_seconds, overall.dollars) == (None, None)


def test_the_table_has_a_row_for_each_problem():
    columns = ("problem", "outcome", "speedup", "interval_low", "edits", "speedup_vs_max-autotune", "error")
    assert [tuple(row[column] for column in columns) for row in table(ROWS)] == [
        ("10/1", "optimized", "8.0", "7.75", "fused", "", ""),
        ("2/1", "optimized", "2.0", "1.75", "fused", "16.0", ""),
        ("2/2", "fallback", "1.0", "", "", "1.0", ""),
        ("2/3", "error", "", "", "", "", "It does not parse."),
    ]


@pytest.mark.parametrize("text", ["=1+1", "+1", "-1", "@SUM(A1)", "\t=1", " =1", '=A1,"b"\nc'])
def test_no_cell_is_a_formula(text):
    named, failed = table([solved(text, 2.0, {}, edit=text), Row(listing("b"), None, text)])
    assert named["problem"] == named["edits"] == failed["error"] == f"'{text}"


def test_the_terminal_shows_each_level_and_the_whole():
    console = Console(file=io.StringIO(), width=120)
    show_campaign(console, CAMPAIGN, Path("out"))
    lines = [" ".join(line.split()) for line in console.file.getvalue().splitlines()]
    assert "Geomean against the best stock mode 1.26x 8.00x 2.00x" in lines
    assert "against max-autotune 2.52x - 2.00x" in lines
    assert "fast_0.8 (against eager) 33% 100% 50%" in lines
    assert "Wall time 100 s, or 25 s a problem" in lines
