"""The templates for Slurm and Kubernetes. Slurm's commands are stand-ins, the GPUs are simulated, and Ray is real."""

import contextlib
import os
import random
import shlex
import shutil
import signal
import socket
import sys
from pathlib import Path

import psutil
import pytest
import yaml

from benchmarks.simulation.command import Command
from cluster import loopback

DEPLOY = Path(loopback.__file__).parent / "deploy"
PYTHON = shlex.quote(sys.executable)
STAND_INS = {
    "srun": 'while [[ $1 == --* ]]; do shift; done; exec "$@"',
    "scontrol": f"[[ $1 != show ]] || printf '%s\\n' {loopback.ADDRESS} second",
    "kernelopt": f'exec {PYTHON} -m benchmarks.simulation "$@"',
    "python": f'exec {PYTHON} "$@"',
    # Whatever the script comes to say, Ray only starts, and only on loopback.
    "ray": "[[ $1 == start && -f $HOME/ray_bootstrap_config.yaml ]] || exit 1\n"
    "[[ $RAY_USAGE_STATS_ENABLED$RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER == 00 ]] || exit 1\n"
    f'exec {PYTHON} -m ray.scripts.scripts "$@"',
    "pkill": "exit 1",
    "killall": "exit 1",
}


@pytest.fixture
def job_id():
    """One whose ports are free, and whose temporary folder is nobody's."""
    while True:
        number = random.SystemRandom().randrange(10**6, 10**7)
        folder = Path(f"/tmp/ko{number}")
        with contextlib.suppress(OSError), socket.socket() as probe:
            probe.bind((loopback.ADDRESS, 20000 + 2 * (number % 5000)))
            folder.mkdir()
            break
    yield number
    shutil.rmtree(folder, ignore_errors=True)


def test_the_slurm_job_runs_a_campaign_requeues_when_time_is_up_and_ends_its_own_ray(local_campaign, job_id, tmp_path):
    """On loopback Ray refuses a second node, once it has accepted its options. The job must go on without it."""
    campaign, commands, calls = local_campaign, tmp_path / "bin", tmp_path / "calls"
    commands.mkdir()
    for name, body in STAND_INS.items():
        (commands / name).write_text(f'#!/usr/bin/env bash\necho {name} "$@" >>{shlex.quote(str(calls))}\n{body}\n')
        (commands / name).chmod(0o755)
    campaign.add(1)
    campaign.add(1, latched=True)
    environment = loopback.environment(campaign.environment, tmp_path) | {
        "PATH": f"{commands}{os.pathsep}{os.environ['PATH']}",
        "SLURM_JOB_ID": str(job_id),
        "SLURM_JOB_NODELIST": "both",
        "SLURMD_NODENAME": loopback.ADDRESS,
        "SLURM_CPUS_PER_TASK": "2",
        "SLURM_GPUS_ON_NODE": "1",
    }
    (tmp_path / "ray_bootstrap_config.yaml").unlink()  # the script must bring its own
    (tmp_path / "settings.toml").write_text("[search]\niterations = 1")
    arguments = (campaign.out, campaign.models, "--effort", "quick", "--config", tmp_path / "settings.toml")
    with Command(*arguments, environment=environment, program=["bash", DEPLOY / "slurm.sbatch"]) as job:
        campaign.started.append(job)
        job.until(lambda: campaign.events("problem_done", run="p0"))
        job.until(lambda: "Multi-node Ray clusters are not supported" in job.stderr)
        assert "raylet" in map(name_of, job.descendants)
        job.process.send_signal(signal.SIGUSR1)
        assert job.wait() == 143, job.stderr
        campaign.check_nothing_left()
    called = [line.split() for line in calls.read_text().splitlines()]
    assert called[-1] == ["scontrol", "requeue", str(job_id)]
    assert [words[1] for words in called if words[0] in ("ray", "pkill", "killall")] == ["start", "start"]
    assert [path.parent.name for path in campaign.out.glob("problems/*/result.json")] == ["p0"]
    assert not list(tmp_path.glob("out.ray.*")), "the token was left behind"


def name_of(process):
    with contextlib.suppress(psutil.Error):
        return process.name()
    return None


def test_the_rayjob_starts_with_one_gpu_and_asks_for_the_others():
    """KubeRay submits a job only once `replicas` pods are running."""
    job = yaml.safe_load((DEPLOY / "rayjob.yaml").read_text())["spec"]
    (group,) = job["rayClusterSpec"]["workerGroupSpecs"]
    assert (group["replicas"], group["minReplicas"], job["rayClusterSpec"]["enableInTreeAutoscaling"]) == (1, 1, True)
    request, bench = (part.split() for part in shlex.split(job["entrypoint"])[-1].split("&&"))
    assert request[-2:] == ["cluster.request_gpus", str(group["maxReplicas"])]
    assert "--device cuda" in " ".join(bench)
