"""The worker protocol: the commands that a worker takes, and its replies."""

import math
from typing import Any, Literal

from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.interface import Autocast, Interface
from kernelopt.ir.recipe import Mode, Precision, Recipe
from kernelopt.measure.ncu import Counters
from kernelopt.measure.roofline import Hardware
from kernelopt.record import Record, Tagged
from kernelopt.settings import DeviceKind, Vendor
from kernelopt.workload.spec import LiveWorkload, SourceFile, Workload

QUANTUM_SECONDS = 1.0  # for which a worker may keep an autotuning lease for its next steps
LeaseMode = Literal["none", "shared", "exclusive"]
WeightSet = Literal["given", "redrawn", "rescaled", "calibrated"]
Integers = Literal["given", "shuffled", "varied", "left-padded"]
NonFinite = Literal["a NaN", "infinities", "NaN where it is ignored"]
INPUT_DRAWS = ("as given", "signed", "negative", "x0.01", "x100", "offset by 100", "rounded")
LARGE_INPUT_BYTES = 2**30


class Draw(Record, frozen=True):
    inputs: str
    weights: WeightSet = "given"
    positive: bool = False  # for a reference that is undefined on signed data
    integers: Integers = "given"  # what is done to integer and bool inputs
    tables: bool = False  # whether the integers and masks that the model holds are varied
    nonfinite: NonFinite | None = None
    edges: tuple[tuple[str, int | None], ...] = ()  # inputs, each with a special integer or None for empty rows
    kept: tuple[str, ...] = ()  # inputs and weights left as given, for a reference that is undefined otherwise
    ignores_domains: bool = False  # it is drawn as if none were declared; a command's draws all agree in this

    def __str__(self) -> str:
        is_notable = self.integers != "given" and (self.integers != "shuffled" or self.inputs == "as given")
        inputs = f"inputs {self.inputs}{' (positive only)' * self.positive}"
        inputs += f" with {self.integers} integers" if is_notable else ""
        inputs += f" with {self.nonfinite}" if self.nonfinite else ""
        edges = dict.fromkeys("empty rows" if value is None else f"{value} in {name}" for name, value in self.edges)
        inputs += f" with {' and '.join(edges)}" if edges else ""
        inputs += ", ignoring the declared domains" * self.ignores_domains
        return f"{inputs}, {self.weights} weights{' and varied tables' * self.tables}"


class WithoutDomains(Record, frozen=True):
    """The `Facts` that declared domains narrow, as they would be with none."""

    integer_inputs: tuple[str, ...]
    edges: tuple[tuple[str, int | None], ...]


class Facts(Record, frozen=True):
    """The properties of the reference that running it shows."""

    signatures: tuple[str, ...]  # one for each case, or for each size of a range that is timed
    input_bytes: int
    least_bytes: int  # inputs, weights and outputs: what any implementation must move
    peak_bytes: int
    eager_ms: float
    changed_inputs: tuple[int, ...]  # positions among the input tensors
    changed_state: tuple[str, ...]
    has_weights: bool
    finite: bool  # its results on the sample are; a model that masks with -inf is not undefined for that
    random: bool
    narrow: bool  # some of its arithmetic has a 16-bit type
    all_narrow: bool  # and none of its inputs or parameters is wider
    tf32: bool  # the flags let some of its ops round to TF32
    products: bool = False  # it has matrix products or convolutions
    reinterprets: bool = False  # it reads the bits of a tensor as another type
    integer_inputs: tuple[str, ...] = ()  # the integer and bool inputs that may be varied
    edges: tuple[tuple[str, int | None], ...] = ()  # those that a draw may have, if the reference tolerates them
    # What it holds before its first call. Whatever a call adds is a cache, and is left alone.
    weights: tuple[str, ...] = ()  # real and complex tensors
    tables: tuple[str, ...] = ()  # integers and masks
    flags: dict[str, str] = {}  # noqa: RUF012 (those of torch's that are not at their defaults)
    interface: Interface = Interface()
    changes_containers: bool = False  # it adds to a dict or a list among its inputs, or takes from one
    steps: int = 1  # the calls that one observation makes, on the same inputs
    without_domains: WithoutDomains | None = None  # only where a domain is declared
    clears_cache: bool = False  # it is the step of our own loop, whose cache holds nothing in its unfilled places


class Trials(Record, frozen=True):
    """The draws that a candidate must pass."""

    draws: tuple[Draw, ...]
    dropped: tuple[str, ...] = ()
    degenerate: bool = False  # no output depends on the input
    blind: tuple[str, ...] = ()  # the outputs that do, and for which a wrong answer would still pass


class Error(Record, frozen=True):
    """A distance from the truth, in a form that can be pooled."""

    largest: float = 0.0
    squares: float = 0.0
    count: int = 0

    def __add__(self, other: "Error") -> "Error":
        return Error(max(self.largest, other.largest), self.squares + other.squares, self.count + other.count)

    @property
    def is_finite(self) -> bool:
        return math.isfinite(self.squares)

    @property
    def rms(self) -> float:
        return (self.squares / max(self.count, 1)) ** 0.5


# The errors of the TF32 emulation and of the stock modes, by sample and then by output.
KnownErrors = dict[str, dict[str, Error]]


class KernelUse(Record, frozen=True):
    """What a compiled Triton kernel takes of a multiprocessor."""

    name: str
    settings: str  # of its launch, among them an autotuner's choice
    registers: int  # of a thread
    spills: int  # 32-bit words of a thread's local memory
    shared_bytes: int


class Stock(Tagged, frozen=True):
    mode: Mode


class Edited(Tagged, frozen=True):
    recipe: Recipe
    vendor: Vendor
    baseline: Mode = "default"  # for the sizes that are too small for the recipe


class Foreign(Tagged, frozen=True):
    """A candidate that is a user's or another tool's ModelNew. With no source, it is in the reference's file."""

    source: SourceFile | None


CandidateSpec = Stock | Edited | Foreign


class Done(Tagged, frozen=True):
    pass


class Measured(Tagged, frozen=True):
    hardware: Hardware


class Inspected(Tagged, frozen=True):
    facts: Facts


class Answered(Tagged, frozen=True):
    yes: bool


class SelfTested(Tagged, frozen=True):
    """The outputs, grouped by what the self-test found."""

    proven: tuple[str, ...] = ()  # wrong answers fail
    blind: tuple[str, ...] = ()  # it depends on the input, and yet a wrong answer passes
    constant: tuple[str, ...] = ()


class Passed(Tagged, frozen=True):
    error_ratio: float
    dropped: tuple[str, ...]
    known: KnownErrors
    alone: dict[str, float] = {}  # noqa: RUF012 (each kernel edit's speedup on its own, by name)
    edits_by_case: tuple[tuple[int, ...], ...] = ()
    eager_error_ratio: float | None = None
    configurations: dict[str, Any] | None = None
    regions: tuple[str, ...] = ()  # a hash of each graph edit's region that gate 2 has now checked


class Timed(Tagged, frozen=True):
    ms: tuple[float, ...]  # for each case


class Batched(Tagged, frozen=True):
    calls: tuple[int, ...]  # for each case; the host has the clock readings


class Mapped(Tagged, frozen=True):
    dispatch: DispatchMap


class Listed(Tagged, frozen=True):
    kernels: tuple[KernelUse, ...]


class Counted(Tagged, frozen=True):
    counters: tuple[Counters, ...]
    problem: str | None  # why there are none


class Cleared(Tagged, frozen=True):
    bytes: int  # of the GPU's memory, that its tensors still hold


class Failed(Tagged, frozen=True):
    """The reply to a command that failed.

    `lost` is a worker that died or was killed, and cannot say whose fault it was.
    """

    blame: Literal["candidate", "input", "ours", "memory", "lost"]
    reason: str
    error_ratio: float | None = None
    overdue: bool = False  # it was killed at a deadline


Reply = (
    Done
    | Measured
    | Inspected
    | Answered
    | SelfTested
    | Passed
    | Timed
    | Batched
    | Mapped
    | Listed
    | Counted
    | Cleared
    | Failed
)


class Measure(Tagged, frozen=True):
    """Measure the device's memory bandwidth and matrix rates."""

    device: DeviceKind


class Import(Tagged, frozen=True):
    """Import a live model's libraries ahead of loading it. The answer is whether that left the device untouched."""

    workload: LiveWorkload


class Load(Tagged, frozen=True):
    """Load the problem. A worker that was kept has it already, and takes only the facts and its share of memory."""

    workload: Workload
    device: DeviceKind
    seed: int
    precision: Precision
    memory_fraction: float
    facts: Facts | None = None
    frozen: bool = False  # weight-derived values may be kept between calls
    paper: bool = False  # use the paper's accuracy checks in place of ours
    autocast: Autocast | None = None


class Inspect(Tagged, frozen=True):
    implies_range: bool = True  # whether several cases stand for the sizes between them too


class IsDefined(Tagged, frozen=True):
    """Does the reference give an answer on this draw?"""

    draw: Draw
    seeds: int = 1  # the first must give one; the others are run to see that the process survives them


class SelfTest(Tagged, frozen=True):
    """With these weights, do zeros and the answer to the other draws fail the check, for each output?"""

    draws: tuple[Draw, ...]


class Build(Tagged, frozen=True):
    """Build the candidate and call it once, which is gate 1."""

    spec: CandidateSpec
    stock_modes: tuple[Mode, ...] = ()  # those whose errors count in the gates that follow, beside the baseline's
    tuned: dict[str, Any] = {}  # noqa: RUF012 (what Triton's autotuners chose for its edits in earlier workers)


class CheckRegions(Tagged, frozen=True):
    """Check each edited region alone, which is gate 2."""

    draw: Draw
    passed: tuple[str, ...] = ()  # the regions that have passed already, with the same edit and configurations


class CheckModel(Tagged, frozen=True):
    """Check the whole model, which is gate 3."""

    draws: tuple[Draw, ...]
    baseline: Mode
    known: KnownErrors
    steps: int = 1  # in a row, on one more draw


class TimeRound(Tagged, frozen=True):
    seed: int
    check_against: Mode | None = None  # the baseline, where the timed output is to be checked
    brief: bool = False  # a shorter round, whose time the cases share, which will do for the search
    pooled: bool = False  # the cases share a round's time, since only their mean is wanted


class TimeBatch(Tagged, frozen=True):
    seed: int


class MapDispatch(Tagged, frozen=True):
    recipe: Recipe
    tune_seconds: float = 0  # for a Triton or Helion file's launch settings


class ListKernels(Tagged, frozen=True):
    """List the Triton kernels that one edit of the built candidate launches."""

    edit: int  # its place in the recipe


class Count(Tagged, frozen=True):
    """Collect hardware counters for some calls of the dispatch map."""

    recipe: Recipe
    calls: tuple[int, ...]
    watched: bool = False  # this worker is the one that ncu started


class Clear(Tagged, frozen=True):
    """Let go of all but the problem, so that the worker can be kept."""

    keeps_build: bool = False  # and of what it has built, which is a baseline


Command = (
    Measure
    | Import
    | Load
    | Inspect
    | IsDefined
    | SelfTest
    | Build
    | CheckRegions
    | CheckModel
    | TimeRound
    | TimeBatch
    | MapDispatch
    | ListKernels
    | Count
    | Clear
)


class LeaseRequest(Tagged, frozen=True):
    """A worker's request, in the middle of a command, to exchange its lease for this one."""

    mode: LeaseMode
    purpose: str


class Tick(Tagged, frozen=True):
    """A worker's request, in the middle of a command, that the scheduler read its own clock."""
