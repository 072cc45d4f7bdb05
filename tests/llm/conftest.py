import asyncio
import os

import pytest

from kernelopt.config import resolve
from kernelopt.llm.exchange import Prompt
from kernelopt.llm.gateway import Gateway
from tests.llm import scripted_device
from tests.llm.server import KEY, Server

SCHEMA = {"type": "object", "properties": {"source": {"type": "string"}}}
_PROVIDERS = ("ANTHROPIC_", "AWS_", "GOOGLE_", "CLOUD_ML_", "CLOUDSDK_")


@pytest.fixture(autouse=True)
def server(monkeypatch, tmp_path):
    """No test can see a real credential, and a client's default address is this server too."""
    for name in list(os.environ):
        if name.startswith((*_PROVIDERS, "XDG_")) or name.lower().endswith("_proxy"):
            monkeypatch.delenv(name)
    (tmp_path / "home").mkdir()
    monkeypatch.setenv("HOME", str(tmp_path / "home"))
    monkeypatch.setenv("ANTHROPIC_API_KEY", KEY)
    monkeypatch.setenv("AWS_EC2_METADATA_DISABLED", "true")
    with Server(lambda request: "{}") as server:
        for name in ("ANTHROPIC_BASE_URL", "ANTHROPIC_VERTEX_BASE_URL", "ANTHROPIC_BEDROCK_BASE_URL"):
            monkeypatch.setenv(name, server.url)
        yield server


@pytest.fixture
def settings(server):
    def settings(config=None, **changes):
        base = (
            resolve(config)
            if config
            else resolve(rules=False, memory="run", search={"iterations": 1, "beam": 1, "improvements": 0})
        )
        served = {"provider": "anthropic", "base_url": server.url, "retry_seconds": 0.001, "tries": 3}
        return resolve(None, resolve(None, base, llm=served), **changes)

    return settings


@pytest.fixture
def ask(settings, tmp_path):
    """Check the service, and send it so many different requests at once."""

    def ask(count=1, **changes):
        async def together():
            gateway = Gateway(settings(**changes))
            await gateway.check()
            prompts = (Prompt(f"p{n}", "executor", "Rules. " * 100, f"Task {n}.", SCHEMA) for n in range(count))
            return await asyncio.gather(*(gateway.ask(tmp_path, prompt) for prompt in prompts))

        return asyncio.run(together())

    return ask


@pytest.fixture
def search(settings, tmp_path, monkeypatch):
    """A second search in the same `run` resumes the first."""
    monkeypatch.setattr("os.fsync", lambda _descriptor: None)  # there are hundreds of writes

    def search(run="run", on=None, **changes):
        return scripted_device.search(tmp_path / run, settings(**changes), **on or {})

    return search
