"""A plan: one thing to try on one recipe."""

from typing import Literal

from kernelopt.ir.recipe import Edit, Origin
from kernelopt.record import Record

# A fixed vocabulary, so that rewording an approach does not make it a new one.
OfferedDirection = Literal[
    "algebra",
    "tensor_cores",
    "replace_vendor_call",
    "fusion",
    "fewer_passes",
    "tiling",
    "memory_access",
    "parallelism",
    "cheaper_arithmetic",
    "launch_settings",
    "memory_format",
    "cuda_graph",
]
# A rule's "unfolding" gains nothing itself, and shows other rules what an op holds.
Direction = Literal[OfferedDirection, "unfolding", "vendor_settings"]  # only stored plans and lessons have the last
Kind = Literal["graph", "kernel", "dispatch", "revise"]


class Plan(Record, frozen=True):
    name: str
    origin: Origin
    direction: Direction
    target: tuple[str, ...]  # op names, kernels or calls, an edit's number, or a dispatch setting
    evidence: str
    predicted_gain: float  # the whole model's speedup over the recipe that the plan is for
    recipe: str | None = None  # the id of the recipe that a rule will give
    kind: Kind = "graph"  # this and the next two are an LLM's
    graph: int = 0
    approach: str = ""
    edit: Edit | None = None  # a rule's; it is not stored, since the recipe has it
