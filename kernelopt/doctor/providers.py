"""Checks that each LLM provider's variables or command are there. No value is shown, and nothing is run or called."""

import importlib.util
import os
import shutil

from kernelopt.doctor.check import Check

# For each provider, what it needs. Any one name of a group will do.
_VARIABLES: dict[str, list[tuple[str, ...]]] = {
    "anthropic": [("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")],
    "vertex": [("CLOUD_ML_REGION",), ("ANTHROPIC_VERTEX_PROJECT_ID",)],
    "bedrock": [("AWS_REGION", "AWS_DEFAULT_REGION")],
}
_EXTRAS = {"vertex": "google.auth", "bedrock": "botocore"}  # a module that each extra brings
_COMMANDS = {"claude-code": "claude", "codex": "codex"}


def check_providers() -> list[Check]:
    return [*map(_check, _VARIABLES), *map(_check_command, _COMMANDS)]


def _check_command(provider: str) -> Check:
    command = _COMMANDS[provider]
    if shutil.which(command):
        return Check(provider, "ok", f"`{command}` is on the PATH; its login was not tried")
    return Check(
        provider, "note", f"`{command}` is not on the PATH.", f"Only for --llm {provider}: install it, and log in."
    )


def _check(provider: str) -> Check:
    groups = _VARIABLES[provider]
    present = [name for group in groups for name in group if os.environ.get(name)]
    absent = [group[0] for group in groups if not any(name in present for name in group)]
    found = "; ".join([*(f"{name} is set" for name in present), *(f"{name} is not set" for name in absent)])
    steps = [f"set {' and '.join(absent)}"] if absent else []
    if provider in _EXTRAS and not _installed(_EXTRAS[provider]):
        found += "; its extra is not installed"
        steps.append(f'pip install "anthropic[{provider}]"')
    if steps:
        return Check(provider, "note", f"{found}.", f"Only for --llm {provider}: {', and '.join(steps)}.")
    return Check(provider, "ok", f"{found}; credentials were not tried")


def _installed(module: str) -> bool:
    try:
        return importlib.util.find_spec(module) is not None
    except ModuleNotFoundError:  # its parent package
        return False
