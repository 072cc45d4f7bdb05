"""Sharing the devices of a joined cluster."""

import csv
import math
import shutil

import pytest

from benchmarks.simulation.problem import Behaviour
from tests import summed
from tests.cluster.campaign import overlaps
from tests.llm.answers import dollars, plans
from tests.llm.server import Answer, Server


def test_gpus_that_join_get_work_and_nothing_overlaps_a_timing(campaign, nodes):
    campaign.add(6, latched=True, check_seconds=0.02, timing_seconds=0.01)
    command = campaign.bench()
    command.until(lambda: len(campaign.events("problem_started")) == 4)
    node = nodes.add(gpus=2)
    try:
        command.until(lambda: len(campaign.events("device_joined")) == 4)
        command.until(lambda: len(campaign.events("problem_started")) == 6)
        campaign.release()
        campaign.check_finished(command.result())
    finally:
        nodes.remove(node)
    leases = campaign.events("lease")
    timed = {lease["device"] for lease in leases if lease["purpose"] == "timing"}
    assert timed == {"device-0", "device-1", "device-2", "device-3"}
    assert overlaps(leases, "shared"), "the devices were never contended, so the check on timings proves nothing"
    assert len({(lease["run"], lease["device"]) for lease in leases if lease["run"]}) == 6


def test_bad_problems_and_a_bad_node_do_not_stop_a_campaign(campaign, nodes, tmp_path):
    campaign.add(2, latched=True)
    Behaviour(error="The checkpoint is missing.").write(campaign.models / "unloadable.py")
    (campaign.models / "unparsed.py").write_text("class Model(:\n")
    (tmp_path / "structlog.py").write_text("raise ImportError('It is not installed on this node.')")
    node = nodes.add(gpus=1, variables={"PYTHONPATH": str(tmp_path)})
    try:
        command = campaign.bench()
        (unusable,) = command.until(lambda: campaign.events("device_unusable") or campaign.events("device_lost"))
        campaign.release()
        result = command.result()
    finally:
        nodes.remove(node)
    assert "It is not installed on this node." in unusable["why"]
    *_, unloadable, unparsed = result["problems"]
    assert unloadable["error"] == "The checkpoint is missing."
    assert "unparsed.py, line 1: syntax error" in unparsed["error"]
    assert result["summary"]["all"]["outcomes"] == {"optimized": 2, "matched": 0, "fallback": 0, "error": 2}
    assert result["summary"]["all"]["geomean"] == pytest.approx(math.prod([2, 3, 1, 1]) ** (1 / 4), rel=0.02)
    with (campaign.out / "results.csv").open() as table:
        assert [row["outcome"] for row in csv.DictReader(table)] == ["optimized", "optimized", "error", "error"]


def test_the_total_budget_holds_over_all_problems(campaign):
    campaign.add(4)
    # A reply costs 10 cents and its prompt under 2, so 25 cents pay for two of the four.
    with Server(lambda request: Answer(plans(), output_tokens=10_000)) as server:
        campaign.environment["ANTHROPIC_API_KEY"] = server.key
        llm = ("--llm", "anthropic", "--llm-base-url", server.url, "--no-rules", "--memory", "off")
        result = campaign.bench(*llm, "--total-budget-usd", 0.25, config="[llm]\nmax_tokens = 10000").result()
    assert 0.2 < dollars(server.requests) <= 0.25
    assert result["summary"]["all"]["dollars"] == pytest.approx(dollars(server.requests))
    assert result["summary"]["all"]["causes"] == {"budget": 2, "gemm_dominant": 2}


def test_real_workers_solve_a_problem_whose_file_no_node_can_read(campaign, compile_cache):
    campaign.models.mkdir()
    shutil.copy(summed.__file__, campaign.models)
    config = '[timing]\nmodes = ["eager"]\n[search]\niterations = 1\nplans = 1'
    command = campaign.bench("--device", "cpu", "--cache-dir", compile_cache, config=config, module="kernelopt")
    command.until(lambda: command.driver and (campaign.out / "problems/summed/run.json").exists())
    (campaign.models / "summed.py").unlink()
    command.until(lambda: campaign.events("stock_compiled"))
    (device,) = campaign.actors("Device")
    command.descendants.update(device.children(recursive=True))
    (row,) = command.result()["problems"]
    assert (row["outcome"], row["baseline_mode"]) == ("optimized", "eager")
    assert [edit["kind"] for edit in row["edits"]] == ["graph"]
    assert overlaps(campaign.events("lease")) == []
    campaign.check_nothing_left()


def test_a_wrong_token_is_refused(campaign, tmp_path):
    campaign.add()
    (tmp_path / "token").write_text("0" * 64)
    campaign.environment["RAY_AUTH_TOKEN_PATH"] = str(tmp_path / "token")
    error = campaign.bench().result(2)["error"]
    assert error.startswith(f"Cannot join Ray at {campaign.address}")
    assert "token" in error
