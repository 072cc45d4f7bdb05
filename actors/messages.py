"""The requests and responses between actors. They travel as msgpack, and are validated on receipt."""

import uuid
from typing import Generic, TypeVar

import msgspec

from kernelopt.agents.planning_context import PlanningContext
from kernelopt.agents.profiler import Profile
from kernelopt.agents.summarizer import Attempt
from kernelopt.cost import DeviceTime
from kernelopt.errors import ActorLost, AwaitingRelay, DeviceLost, InputError, KernelOptError, StorageError
from kernelopt.ir.plan import Plan
from kernelopt.ir.recipe import Recipe
from kernelopt.llm.exchange import Correction, Prompt
from kernelopt.record import Record, Tagged
from kernelopt.verify.operations import AnyOperation
from kernelopt.workers.client import Setup
from kernelopt.workers.scheduler import Operation

T = TypeVar("T")


class Request(Tagged, frozen=True, kw_only=True):
    id: str = msgspec.field(default_factory=lambda: uuid.uuid4().hex[:12])
    run: str  # the problem that it is about
    device: str = ""  # the name of that problem's Device actor
    directory: str = ""  # that problem's run directory, on the driver's node


class Solve(Request, frozen=True):
    """Carry out the `RunRequest` that is stored in the run's directory."""

    only_profile: bool
    began: float | None = None  # the `time.time` from which the run's clock counts, if not from now


class UseDevice(Request, frozen=True):
    operation: Operation


class Verify(Request, frozen=True):
    operation: AnyOperation


class ProfileRecipe(Request, frozen=True):
    setup: Setup
    recipe: Recipe
    counters: bool


class Analyze(Request, frozen=True):
    setup: Setup
    profile: Profile
    ms: float


class MakePlans(Request, frozen=True):
    """Ask the planner for the built-in rules' plans."""

    context: PlanningContext


class Advise(Request, frozen=True):
    """Ask the planner for an LLM's plans."""

    context: PlanningContext
    count: int


class Execute(Request, frozen=True):
    context: PlanningContext
    plan: Plan
    corrections: tuple[Correction, ...]


class CheckLlm(Request, frozen=True):
    pass


class Complete(Request, frozen=True):
    """Send one prompt to the LLM."""

    prompt: Prompt


class Summarize(Request, frozen=True):
    attempt: Attempt


class Metered(Record, Generic[T], frozen=True):
    """The answer to a request that used a device, with what it cost there."""

    value: T
    device_time: DeviceTime


class Fault(Tagged, frozen=True):
    """A request that could not be served, as the error that its sender should raise."""

    id: str
    error: str
    message: str

    def exception(self) -> KernelOptError:
        known = {kind.__name__: kind for kind in (InputError, StorageError, ActorLost, DeviceLost, AwaitingRelay)}
        return known.get(self.error, KernelOptError)(self.message)


class Response(Tagged, Generic[T], frozen=True, tag="Response"):
    id: str
    value: T
