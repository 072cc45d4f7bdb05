import asyncio
import os
import textwrap

import pytest

from kernelopt.settings import resolve
from kernelopt.verify import standalone
from kernelopt.verify.bench import Bench
from kernelopt.verify.client import Client
from kernelopt.workload.source import read_source, read_workload


class Verifier:
    """What `kernelopt verify --effort quick` does, on one bench that stays warm between tests."""

    def __init__(self, device):
        self.runner = asyncio.Runner()
        self.bench = Bench("device", device, os.environ | {"SERVICE_API_KEY": "dummy"}, None)

    def __call__(self, reference, candidate=None, **settings):
        async def run():
            client = Client(self.bench.perform, "test")
            chosen = resolve(**{"effort": "quick", "timing": {"modes": ["eager"], "final_rounds": 3}} | settings)
            setup = await standalone.set_up(client, read_workload(reference), chosen)
            return await standalone.verify(client, setup, candidate and read_source(candidate))

        return self.runner.run(run())


def _verifier(device):
    verifier = Verifier(device)
    yield verifier
    verifier.bench.close()
    verifier.runner.close()


@pytest.fixture(scope="session")
def verify():
    yield from _verifier("cpu")


@pytest.fixture(scope="session")
def verify_on_gpu():
    yield from _verifier("cuda")


@pytest.fixture
def write(tmp_path):
    """Write a Python file that already imports torch, nn and F."""

    def write(text, name="case.py"):
        path = tmp_path / name
        path.write_text("import torch\nimport torch.nn.functional as F\nfrom torch import nn\n" + textwrap.dedent(text))
        return path

    return write
