"""Every rule in this package."""

import importlib
import pkgutil
from collections.abc import Iterator

import kernelopt.rules
from kernelopt.rules.proposal import Proposal, Scene


def proposals(scene: Scene) -> Iterator[Proposal]:
    for found in pkgutil.iter_modules(kernelopt.rules.__path__, prefix="kernelopt.rules."):
        module = importlib.import_module(found.name)
        if hasattr(module, "propose"):
            yield from module.propose(scene)
