"""Whatever dies, and wherever, each problem gets one result and no stored step is taken again."""

import os
import random
import signal
from pathlib import Path

import pytest

from tests.cluster.campaign import STEPS_BEFORE_LATCH

SEED = os.environ.get("KERNELOPT_TEST_SEED", "0")  # other seeds kill at other points
PACE = {"compile_seconds": 0.2, "timing_seconds": 0.02}  # so that a kill can land between two steps


def reach_random_point(campaign, command, victim, between=(1, 2 * STEPS_BEFORE_LATCH)):
    steps = random.Random(f"{SEED} {victim}").randint(*between)
    command.until(lambda: len(campaign.steps()) >= steps)
    campaign.note_stored()


@pytest.mark.parametrize("victim", ["Coordinator", "Verifier", "SimulatedDevice"])
def test_a_campaign_outlives_an_actor(campaign, victim):
    campaign.add(2, latched=True, **PACE)
    command = campaign.bench()
    command.until(lambda: len(campaign.events("started")) == 2)
    reach_random_point(campaign, command, victim)
    random.Random(SEED).choice(command.until(lambda: campaign.actors(victim))).kill()
    command.until(lambda: campaign.events("problem_restarted"))
    campaign.release()
    campaign.check_finished(command.result())


def test_a_campaign_resumes_however_its_command_was_ended(campaign):
    campaign.add(1)
    campaign.add(2, latched=True, **PACE)
    endings = [
        ("command", signal.SIGKILL, -signal.SIGKILL),
        ("command", signal.SIGTERM, 143),
        ("command", signal.SIGINT, 130),
        ("driver", signal.SIGKILL, 4),
    ]
    random.Random(SEED).shuffle(endings)
    for turn, (victim, number, status) in enumerate(endings):
        begun = len(campaign.events("started"))
        command = campaign.bench("--resume")
        command.until(lambda begun=begun: len(campaign.events("started")) > begun)
        reach_random_point(campaign, command, turn, (4 * turn + 1, 4 * turn + 4))
        (command.driver if victim == "driver" else command.process).send_signal(number)
        assert command.wait() == status
        if status > 128:
            assert command.result(status)["error"] == f"Stopped. To go on: kernelopt resume {campaign.out}"
        campaign.check_nothing_left()
        campaign.note_stored()
    campaign.release()
    campaign.check_finished(campaign.resume().result())


def test_a_killed_command_takes_its_own_ray_and_its_private_files_with_it(local_campaign):
    local_campaign.add(compile_seconds=600)
    command = local_campaign.bench("--device", "cpu")
    command.until(lambda: local_campaign.events("prepared"))
    assert {"gcs_server", "raylet"} <= {process.name() for process in command.process.children(recursive=True)}
    scratch = Path(command.driver.cwd())
    command.process.kill()
    local_campaign.check_nothing_left()
    assert not scratch.exists()


def test_a_lost_nodes_work_moves_to_another(campaign, nodes):
    node = nodes.add(gpus=1)
    try:
        campaign.add(3, latched=True, **PACE)
        command = campaign.bench()
        command.until(lambda: len(campaign.events("started")) == 3)
        reach_random_point(campaign, command, "node", (1, 3 * STEPS_BEFORE_LATCH))
    finally:
        nodes.remove(node, graceful=False)
    (lost,) = command.until(lambda: campaign.events("device_lost"))
    campaign.release()
    campaign.check_finished(command.result())
    (moved,) = {event["run"] for event in campaign.events("problem_restarted")}
    first, *_, last = campaign.events("problem_started", run=moved)
    assert first["device"] == lost["device"] != last["device"]
    # Both baseline processes are timed again beside the candidate, for six rounds each.
    assert len(campaign.events("lease", run=moved, device=last["device"], purpose="timing")) >= 3 * 6
