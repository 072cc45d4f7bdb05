"""Checks that each LLM provider's variables are set. No value is shown, no file is read and nobody is called."""

import importlib.util
import os

from kernelopt.doctor.check import Check

# For each provider, what it needs. Any one name of a group will do.
_VARIABLES: dict[str, list[tuple[str, ...]]] = {
    "anthropic": [("ANTHROPIC_API_KEY", "ANTHROPIC_AUTH_TOKEN")],
    "vertex": [("CLOUD_ML_REGION",), ("ANTHROPIC_VERTEX_PROJECT_ID",)],
    "bedrock": [("AWS_REGION", "AWS_DEFAULT_REGION")],
}
_EXTRAS = {"vertex": "google.auth", "bedrock": "botocore"}  # a module that each extra brings


def check_providers() -> list[Check]:
    return [_check(provider) for provider in _VARIABLES]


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
