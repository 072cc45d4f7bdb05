"""What a rule sees, and what it gives back. A rule is a module here with a function `propose(scene)`."""

import importlib.resources
from dataclasses import dataclass

from kernelopt.dispatch.calls import DispatchMap
from kernelopt.profile.roofline import Hardware
from kernelopt.recipe import Edit, Precision, Recipe
from kernelopt.search.plan import Direction


@dataclass(frozen=True)
class Scene:
    recipe: Recipe
    ms: float  # the whole call, as timed
    dispatch: DispatchMap
    hardware: Hardware
    precision: Precision


@dataclass(frozen=True)
class Proposal:
    edit: Edit
    direction: Direction
    evidence: str
    saving_ms: float  # an estimate, which orders the proposals and drops those that promise too little


def kernel_source(module: str) -> str:
    """The text of a file in `kernelopt.kernels`, read without importing torch."""
    return importlib.resources.files("kernelopt.kernels").joinpath(f"{module}.py").read_text(encoding="utf-8")
