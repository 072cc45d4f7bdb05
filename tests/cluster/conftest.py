import contextlib

import pytest

from benchmarks.simulation.nodes import running_cluster
from tests.cluster.campaign import Campaign


@pytest.fixture(scope="package")
def nodes():
    """Two nodes with a GPU each, and a head with none."""
    with running_cluster(1, 1) as nodes:
        yield nodes


@pytest.fixture
def campaign(nodes, tmp_path):
    with contextlib.ExitStack() as commands:
        yield Campaign(tmp_path, commands, nodes.home, nodes.address)


@pytest.fixture
def local_campaign(tmp_path):
    """On a Ray that the command starts itself."""
    with contextlib.ExitStack() as commands:
        yield Campaign(tmp_path, commands, tmp_path, None)
