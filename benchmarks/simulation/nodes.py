"""A real Ray cluster of several nodes on loopback, whose GPUs are only declared.

It lives in a process of its own, since Ray's environment must be set before Ray is imported.
"""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from cluster import loopback
from kernelopt.isolation import ROOT

# No credential, and no proxy.
_INHERITED = (
    "PATH",
    "LANG",
    "LC_ALL",
    "LD_LIBRARY_PATH",
    "USER",
    "CC",
    "CXX",
    "OMP_NUM_THREADS",
    "TORCHINDUCTOR_VEC_ISA_OK",
)
_NODE = {"num_cpus": 2, "node_ip_address": loopback.ADDRESS, "include_dashboard": False, "include_log_monitor": False}


def plain_environment(home: Path) -> dict[str, str]:
    inherited = {name: os.environ[name] for name in _INHERITED if name in os.environ}
    return inherited | {"HOME": str(home), "PYTHONPATH": ROOT}


class Nodes:
    def __init__(self, process: subprocess.Popen[str], home: Path) -> None:
        self._process, self.home = process, home  # the cluster's token is under `home`
        self.address: str = self._answer()

    def add(self, gpus: int, variables: Mapping[str, str] | None = None) -> int:
        """Returns the process id of the node's raylet, which stands for the node."""
        return self._ask("add", gpus, dict(variables or {}))

    def remove(self, node: int, graceful: bool = True) -> None:
        self._ask("remove", node, graceful)

    def _ask(self, *request: object) -> Any:
        print(json.dumps(request), file=self._process.stdin, flush=True)
        return self._answer()

    def _answer(self) -> Any:
        if line := self._process.stdout.readline():
            return json.loads(line)
        raise RuntimeError(f"The cluster has ended: {(self.home / 'log').read_text()[-3000:]}")


@contextlib.contextmanager
def running_cluster(*gpus: int) -> Iterator[Nodes]:
    """A head with no GPU, and a node for each count."""
    # Ray's sockets go below this, and their paths are limited to 107 bytes.
    with tempfile.TemporaryDirectory(prefix="ko", dir="/tmp", ignore_cleanup_errors=True) as name:
        home = Path(name)
        with (home / "log").open("w") as log:
            process = subprocess.Popen(
                [sys.executable, "-m", __name__],
                cwd=home,
                env=loopback.environment(plain_environment(home), home) | {"RAY_TMPDIR": name},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=log,
                text=True,
                start_new_session=True,
            )
        try:
            nodes = Nodes(process, home)
            for count in gpus:
                nodes.add(count)
            yield nodes
        finally:
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.communicate(timeout=60)
            with contextlib.suppress(OSError):
                os.killpg(process.pid, signal.SIGKILL)  # the session is the cluster's own
            process.wait()


def _serve() -> None:
    if not loopback.is_set(os.environ):
        raise SystemExit("Ray would leave loopback. Start this through running_cluster.")
    answers = os.fdopen(os.dup(1), "w", buffering=1)
    os.dup2(2, 1)  # Ray prints too
    from ray.cluster_utils import Cluster

    cluster, nodes = Cluster(initialize_head=True, head_node_args=_NODE), {}
    print(json.dumps(cluster.address), file=answers)
    for line in sys.stdin:
        match json.loads(line):
            case ["add", gpus, variables]:
                node = cluster.add_node(num_gpus=gpus, env_vars=variables, **_NODE)
                raylet = node.all_processes["raylet"][0].process.pid
                nodes[raylet] = node
            case ["remove", raylet, graceful]:
                cluster.remove_node(nodes.pop(raylet), allow_graceful=graceful)
        print(raylet, file=answers)
    for node in (*nodes.values(), cluster.head_node):
        cluster.remove_node(node, allow_graceful=False)


if __name__ == "__main__":
    _serve()
