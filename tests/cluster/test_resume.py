"""A campaign's directory: who may write it, moving it, and what is said when it is not as it was left."""

import shutil

from benchmarks.simulation.problem import Behaviour


def test_a_campaign_has_one_writer_and_goes_on_elsewhere_without_its_files(campaign):
    campaign.add(1)
    campaign.add(1, latched=True)
    command = campaign.bench()
    command.until(lambda: campaign.events("problem_done") and campaign.events("verifying", run="p1"))
    assert campaign.resume().result(2)["error"] == (
        f"Another process is writing {campaign.out}. Wait for it, or stop it."
    )
    command.process.terminate()
    assert command.wait() == 143
    campaign.note_stored()
    assert "already holds a run" in campaign.bench().result(2)["error"]

    Behaviour(gain=9).write(campaign.models / "p1.py")
    assert campaign.resume().result(2)["error"].startswith("p1.py has changed since")

    shutil.rmtree(campaign.models)
    former, campaign.out = campaign.out, campaign.out.rename(campaign.folder / "moved")
    campaign.release()
    campaign.check_finished(campaign.resume().result())
    assert not former.exists()


def test_a_failed_write_and_a_damaged_snapshot_are_named_and_can_be_mended(campaign):
    campaign.add(2, latched=True)
    command = campaign.bench()
    command.until(lambda: len(campaign.events("verifying")) == 2)
    obstacles = [campaign.out / "problems" / name / "artifact" for name in campaign.gains]
    for obstacle in obstacles:
        obstacle.touch()  # a file, where a folder must go
    campaign.release()
    error = command.result(2)["error"]
    assert error.startswith(f"Cannot write {campaign.out}/problems/p")
    assert error.endswith("What was saved is intact: mend that, and resume.")
    campaign.note_stored()
    for obstacle in obstacles:
        obstacle.unlink()

    snapshot = campaign.out / "problems/p1/snapshot.json"
    intact = snapshot.read_text()
    snapshot.write_text(intact.replace('"degenerate":false', '"degenerate":true'))
    sound, damaged = campaign.resume().result()["problems"]
    assert sound["outcome"] == "optimized"
    assert damaged["error"].startswith(f"The snapshot {snapshot} is damaged")

    snapshot.write_text(intact)
    campaign.check_finished(campaign.resume().result())


def test_a_relayed_campaign_names_the_requests_of_all_its_problems(campaign):
    campaign.add(2)
    error = campaign.bench("--llm", "relay", "--memory", "run").result(3)["error"]
    assert f"{campaign.out}/problems/*/relay." in error
    assert {path.parents[1].name for path in campaign.out.glob("problems/*/relay/*.request.md")} == {"p0", "p1"}
