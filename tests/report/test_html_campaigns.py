from kernelopt.report.html import write_report
from tests.report.finished_runs import ProfiledTeam, Rewrite, campaign_of, finish
from tests.search.scripted_team import Idea, ScriptedTeam


def test_a_campaign_is_summed_up_by_level_with_errors_counting_as_one(page, won, lost, tmp_path):
    text = page(campaign_of(tmp_path / "all", {"1/1": won, "1/2": lost, "2/1": "It does not import."})).text
    assert "Level 1 Level 2 All Problems 2 1 3 Geomean against the fastest stock mode 1.73x 1.00x 1.44x" in text
    assert "under 1.03x 2 " in text
    assert "2 to 5x 1 " in text
    assert "Causes of no gain Not clearly faster 1" in text
    assert "1/1 optimized a, b 10 → 3.33 3.00x" in text
    assert "2/1 error It does not import." in text


def test_a_campaign_in_which_nothing_ran_can_be_reported_and_compared(page, won, tmp_path):
    campaign = campaign_of(tmp_path / "all", {"1/1": "It does not import."})
    assert "0 optimized 0 matched 0 fallback 1 error" in page(campaign).text
    assert "No problem is in all of them" in page(campaign, won).text


def test_one_damaged_problem_does_not_cost_a_campaign_its_report(page, won, tmp_path):
    campaign = campaign_of(tmp_path / "all", {"1/1": won, "1/2": won})
    (campaign.path / "problems" / "1_1" / "search.json").write_text("{")
    text = page(campaign).text
    assert (text.count("missing or damaged"), text.count("Search tree")) == (1, 1)


def test_a_campaign_of_250_problems_with_long_sources_stays_small(tmp_path):
    source = "\n".join(f"    value_{line} = tl.load(pointer + {line} * stride, mask=mask)" for line in range(500))
    ideas = [Rewrite(f"idea {n}", 1.1 + n / 10, kernel="k", source=f"{source} # {n}") for n in range(12)]
    run = finish(tmp_path / "run", ProfiledTeam(ideas), search={"plans": 12})
    campaign = campaign_of(tmp_path / "all", {f"1/{number}": run for number in range(250)})
    write_report([campaign.path], campaign.report)
    assert campaign.report.read_text().count("6 slower or rejected candidates are not shown") == 250
    assert campaign.report.stat().st_size < 5e6


def test_a_comparison_lists_only_the_settings_that_differ(page, won, lost):
    text = page(won, lost).text
    assert "What differs Setting won lost seed 0 7 search.iterations 1 5 Cost" in text
    assert "won 3.00x reference lost 1.00x -66.7%" in text


def test_campaigns_are_compared_on_the_problems_that_they_share(page, won, lost, tmp_path):
    elsewhere = finish(tmp_path / "other", ScriptedTeam([Idea("a", 1.5)], device="GPU B"), text="# edited")
    first = campaign_of(tmp_path / "full" / "bench", {"1/1": won, "1/2": lost})
    text = page(first, campaign_of(tmp_path / "part" / "bench", {"1/1": elsewhere})).text
    assert "full/bench 3.00x reference part/bench 1.50x -50.0%" in text
    for warning in ("1 of 2 problems", "different devices", "The source is not the same in all of them for: 1/1"):
        assert warning in text
