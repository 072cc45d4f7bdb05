"""The result of a run, as in result.json. What was not measured is None."""

from typing import Any, Literal

from kernelopt.ir.generation import Generation
from kernelopt.ir.interface import Autocast, Dimension
from kernelopt.ir.provenance import Provenance
from kernelopt.ir.recipe import Mode, Origin
from kernelopt.record import FORMAT_VERSION, Record
from kernelopt.workload.spec import Language

Outcome = Literal["optimized", "matched", "fallback"]
Cause = Literal[
    "gemm_dominant",
    "conv_dominant",
    "at_roofline",
    "no_triton_kernels",
    "correctness",
    "performance_gate",
    "budget",
    "no_plan",
    "unverifiable",
]


class EditSummary(Record, frozen=True, omit_defaults=True):
    kind: str
    name: str
    origin: Origin
    provenance: Provenance | None = None  # where the origin is "memory"


class CaseResult(Record, frozen=True, omit_defaults=True):
    inputs: str
    baseline_ms: float | None
    optimized_ms: float | None
    speedup: float
    sizes: dict[str, int] = {}  # noqa: RUF012 (by dimension, in a range of shapes)
    runs_stock: bool = False  # it is under `Result.least_elements`

    @property
    def label(self) -> str:
        return ", ".join(f"{name} {size}" for name, size in self.sizes.items()) or self.inputs


class NextStep(Record, frozen=True):
    """Something to try after a search with no gain."""

    topic: str  # for programs; mostly the name of a setting
    text: str


class RoleUsage(Record, frozen=True):
    calls: int = 0
    tokens: int = 0
    dollars: float | None = 0.0  # None for a model whose price is not known


class LlmUsage(RoleUsage, frozen=True):
    by_role: dict[str, RoleUsage] = {}  # noqa: RUF012
    failures: dict[str, int] = {}  # noqa: RUF012 (requests that got no usable reply, by kind)


class Result(Record, frozen=True, kw_only=True):
    format_version: int = FORMAT_VERSION
    problem: str
    language: Language = "torch"  # for a kernel file, the mode "eager" is the user's own `run`
    outcome: Outcome
    verified: bool
    cause: Cause | None
    reason: str
    speedup: float  # of what is delivered
    measured_speedup: float | None  # of the best candidate
    speedup_interval: tuple[float, float] | None
    batch_speedup: float | None
    speedup_vs: dict[Mode, float]
    missing_modes: dict[Mode, str]
    baseline_mode: Mode
    baseline_ms: float
    optimized_ms: float
    floor_ms: float
    error_ratio: float | None  # over the worst error that a stock mode showed
    eager_error_ratio: float | None = None  # over eager's alone
    degenerate: bool
    dropped_draws: tuple[str, ...]
    mode: Mode  # that the delivered module starts from
    edits: tuple[EditSummary, ...]
    cases: tuple[CaseResult, ...]
    edits_by_case: tuple[tuple[int, ...], ...] = ()  # positions in `edits`, of those compiled into each case
    candidates: int
    remembered: tuple[Provenance, ...] = ()  # every kept edit that was tried, whether or not it is delivered
    device: str
    versions: dict[str, str | None]
    settings: dict[str, Any]
    flags: dict[str, str] = {}  # noqa: RUF012 (those of torch's that were not at their defaults)
    source_hash: str
    gpu_seconds: float | None
    wall_seconds: float
    stage_seconds: dict[str, float] = {}  # noqa: RUF012 (they add up to `wall_seconds`)
    lease_seconds: dict[str, float] = {}  # noqa: RUF012 (by purpose; on a GPU they add up to `gpu_seconds`)
    waiting_seconds: dict[str, float] = {}  # noqa: RUF012 (for a "lease", or for "memory" and cores)
    llm: LlmUsage = LlmUsage()
    next_steps: tuple[NextStep, ...] = ()
    dimensions: tuple[Dimension, ...] = ()  # of the range of shapes; `cases` are then the sizes that were timed
    autocast: Autocast | None = None
    least_elements: int = 0  # a call whose varying tensors have fewer elements runs the stock mode
    generation: Generation | None = None  # times and speedups are then those of whole `generate()` calls
