"""Finds every rule in this package and its folders, and gathers their proposals."""

import importlib
import pkgutil
from collections.abc import Iterator

import structlog

import kernelopt.rules
from kernelopt.errors import describe
from kernelopt.rules.proposal import Proposal, RuleContext

log = structlog.get_logger()


def proposals(context: RuleContext) -> Iterator[Proposal]:
    for found in pkgutil.walk_packages(kernelopt.rules.__path__, prefix="kernelopt.rules."):
        module = importlib.import_module(found.name)
        try:
            yield from module.propose(context) if hasattr(module, "propose") else ()
        except Exception as error:  # a graph that one rule cannot read must not cost the user the others
            log.error("rule_failed", rule=found.name, error=describe(error))
