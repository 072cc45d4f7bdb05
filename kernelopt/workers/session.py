"""A worker's session: it loads one problem, builds one candidate at a time, and answers commands."""

import contextlib
import functools
import gc
import math
import socket
import traceback
from collections.abc import Callable, Iterator
from typing import Any

import msgspec
import torch

from kernelopt.autotune import kernel_file
from kernelopt.compiler import compile_pool, early_stop, flags, phases, shared_timings
from kernelopt.compiler.backend import Program
from kernelopt.compiler.internals import on_cuda_init
from kernelopt.errors import InputError, describe
from kernelopt.ir.recipe import DispatchEdit, Recipe
from kernelopt.measure import counters
from kernelopt.measure.call_times import dispatch_map, expose_calls, recurrent_calls
from kernelopt.measure.ceilings import measure_hardware
from kernelopt.measure.registers import kernel_uses
from kernelopt.measure.stopwatch import Stopwatch
from kernelopt.runtime.examples import mapped
from kernelopt.runtime.generation.stepping import Stepper
from kernelopt.runtime.module import optimized_module
from kernelopt.runtime.recurrent import has_recurrent_layer
from kernelopt.verify import accuracy
from kernelopt.verify.worker import candidates, kernel_files, paper, side_effects
from kernelopt.verify.worker.inspection import inspect
from kernelopt.verify.worker.judge import Candidate, Judge
from kernelopt.verify.worker.recurrent_layers import check_recurrent_edit
from kernelopt.verify.worker.reference import Undefined, restored
from kernelopt.verify.worker.regions import check_regions
from kernelopt.verify.worker.self_test import self_test
from kernelopt.verify.worker.steps import check_steps
from kernelopt.verify.worker.tensors import Rejected, prefixed
from kernelopt.verify.worker.tuning import tune_sparingly
from kernelopt.workers import protocol as p
from kernelopt.workers.link import Link
from kernelopt.workload.problem import KernelModule, import_libraries, load_problem

_AS_GIVEN = p.Draw("as given")
_BRIEF_SHARE, _LEAST_SHARE = 0.4, 0.2  # of a full round: for all cases, and for one


class Session:
    judge: Judge
    candidate: Candidate
    spec: p.CandidateSpec | None = None

    def __init__(self, link: Link) -> None:
        self.link = link
        self.functions: dict[str, Any] = {}

    def eager_ms(self) -> float:
        return self.judge.facts.eager_ms if hasattr(self, "judge") else math.inf

    @functools.singledispatchmethod
    def handle(self, command: Any) -> p.Reply:
        raise NotImplementedError(type(command).__name__)

    @handle.register
    def _measure(self, command: p.Measure) -> p.Reply:
        with self.link.lease("exclusive", "ceilings"):
            return p.Measured(measure_hardware(command.device))

    @handle.register
    def _import(self, command: p.Import) -> p.Reply:
        import_libraries(command.workload)
        return p.Answered(not torch.cuda.is_initialized())

    @handle.register
    def _load(self, command: p.Load) -> p.Reply:
        self.load = command
        if hasattr(self, "problem"):
            return self._take_up(command)
        with contextlib.ExitStack() as held:

            def take_device() -> None:
                held.enter_context(self.link.lease("shared", "load"))  # even making a context can disturb a timing
                if command.device == "cuda":
                    torch.cuda.set_per_process_memory_fraction(command.memory_fraction)

            # Weights are mostly made on the host, which takes seconds that need not hold a GPU's timings up.
            if command.device == "cuda":
                on_cuda_init(take_device)
            else:
                take_device()
            self.problem = load_problem(command.workload, torch.device(command.device), command.seed)
            torch.empty(1, device=command.device)
        if command.device == "cuda":
            compile_pool.start_on_demand()
        if command.workload.language == "helion":
            phases.install_for_helion(functools.partial(self.link.lease, "exclusive", "autotune"))
        if command.precision == "tf32":
            torch.backends.cuda.matmul.allow_tf32 = True
        if command.facts:
            self._use(command.facts)
        return p.Done()

    def _take_up(self, command: p.Load) -> p.Reply:
        """A kept worker goes on under another booking. A baseline keeps its judge, which knows its sizes."""
        if command.device == "cuda":
            torch.cuda.set_per_process_memory_fraction(command.memory_fraction)
        if command.facts and not self.spec:
            self._use(command.facts)
        return p.Done()

    @handle.register
    def _clear(self, command: p.Clear) -> p.Reply:
        """It launches nothing, and so needs no more of a lease than a worker that ends."""
        if command.keeps_build:
            self.judge.samples.forget_inputs()
        else:
            self.spec = None
            vars(self).pop("candidate", None)
            self._use(self.judge.facts)
            torch.compiler.reset()
        gc.collect()
        if not torch.cuda.is_initialized():
            return p.Cleared(0)
        torch.cuda.empty_cache()
        return p.Cleared(torch.cuda.memory_reserved())

    def _use(self, facts: p.Facts) -> None:
        self.judge = Judge(self.problem, facts, self.link, self.load.precision)

    @handle.register
    def _inspect(self, command: p.Inspect) -> p.Reply:
        with self.link.lease("shared", "inspect"):
            if self.problem.dynamic_shapes is None and not command.implies_range:
                self.problem.dynamic_shapes = False
            self._use(inspect(self.problem))
            if isinstance(self.problem.model, KernelModule) and self.problem.model.reference:
                self._use(kernel_files.with_reference(self.judge))
        return p.Inspected(self.judge.facts)

    @handle.register
    def _is_defined(self, command: p.IsDefined) -> p.Reply:
        with self.judge.samples.domains_for([command.draw]):
            return p.Answered(self.judge.is_defined(command.draw, command.seeds))

    @handle.register
    def _self_test(self, command: p.SelfTest) -> p.Reply:
        with self.judge.samples.domains_for(command.draws):
            return self_test(self.judge, command.draws)

    @handle.register
    def _build(self, command: p.Build) -> p.Reply:
        if isinstance(command.spec, p.Stock) and command.spec == self.spec:  # a baseline that was kept
            return p.Done()
        self.spec, self.judge.stock_modes = command.spec, command.stock_modes
        if isinstance(command.spec, p.Foreign) or isinstance(self.problem.model, KernelModule):
            self.functions = side_effects.library_functions()
        with self.link.lease("shared", "first call"):
            self.candidate = candidates.build(command.spec, self.judge, self.load.frozen, command.tuned)
        return p.Done()

    @handle.register
    def _check_regions(self, command: p.CheckRegions) -> p.Reply:
        if isinstance(self.problem.model, KernelModule):  # the whole file is the edited region
            return self._check_model(p.CheckModel((command.draw,), "eager", {}))
        forward = self.candidate.module.forward

        def run_model(seed: int) -> None:
            for case in self.judge.samples.for_regions():
                args, kwargs = mapped(
                    self.judge.samples.inputs(_AS_GIVEN if self.load.paper else command.draw, case, seed)
                )
                with restored(self.candidate.module, self.judge.facts.changed_state):
                    forward.call_unrecorded(*args, **kwargs)

        passed = check_regions(
            forward.backend.programs,
            run_model,
            self.problem.device,
            self.link,
            self.load,
            command.passed,
            self.judge.stock_modes,
        )
        if recurrent := forward.recipe.recurrent:
            ratio = check_recurrent_edit(recurrent, self.judge, self._cases, self.link, self.load)
            passed = msgspec.structs.replace(passed, error_ratio=max(passed.error_ratio, ratio))
        ran = [forward.edits_by_inputs.get(signature, ()) for signature in self.judge.facts.signatures]
        if sizes := self.judge.facts.interface.timed:  # a range is known by its first case
            ran = [() if forward.is_too_small(each) else ran[0] for each in sizes]
        places = [tuple(place for place, edit in enumerate(forward.recipe.edits) if edit.id in ids) for ids in ran]
        return msgspec.structs.replace(
            passed, edits_by_case=tuple(places), configurations=forward.backend.configurations.chosen
        )

    @handle.register
    def _check_model(self, command: p.CheckModel) -> p.Reply:
        if self.load.paper:
            return paper.check(self.judge, self.candidate, _AS_GIVEN, whole_model=True)
        self.judge.known |= command.known
        with self.judge.samples.domains_for(command.draws):
            passed = self.judge.check(self.candidate, command.draws, command.baseline)
        if command.steps == 1:
            return passed
        ratio = check_steps(self.judge, self.candidate, command.steps, command.baseline)
        return msgspec.structs.replace(passed, error_ratio=max(passed.error_ratio, ratio))

    @handle.register
    def _time_round(self, command: p.TimeRound) -> p.Reply:
        judge, candidate = self.judge, self.candidate
        sharers = len(judge.facts.signatures) if command.brief or command.pooled else 1
        share = max((_BRIEF_SHARE if command.brief else 1.0) / sharers, _LEAST_SHARE)
        stopwatch = Stopwatch(self.problem, self.link, share)

        def run(inputs: Any, reset: Callable[[], None]) -> Any:
            return stopwatch.round(self._timed_call(), inputs, reset)

        times = []
        for case in range(len(judge.facts.signatures)):
            if command.check_against:
                lenient = isinstance(self.spec, p.Stock) or self.load.paper
                watch = side_effects.Watch(self.problem.device, judge.facts, timing=True, drop_in=not lenient)
                floor = accuracy.GROSS if lenient else accuracy.FLOOR  # dropping a stock mode weakens the baseline
                with prefixed("While being timed. "):
                    judge.check_draw(
                        candidate, _AS_GIVEN, case, command.check_against, run, watch, [command.seed], floor
                    )
            else:
                with self._timed_inputs(case, command.seed) as inputs:
                    run(inputs, lambda: None)
            times.append(stopwatch.ms)
        return p.Timed(tuple(times))

    @handle.register
    def _time_batch(self, command: p.TimeBatch) -> p.Reply:
        calls = []
        for case in range(len(self.judge.facts.signatures)):
            with self._timed_inputs(case, command.seed) as inputs:
                calls.append(Stopwatch(self.problem, self.link).batch(self._timed_call(), inputs))
        return p.Batched(tuple(calls))

    def _timed_call(self) -> Callable[..., Any]:
        """For one set of inputs. Our own loop drops a decode step's guards, which would hide what its edits gain."""
        return Stepper(self.candidate.call) if self.judge.facts.clears_cache else self.candidate.call

    @contextlib.contextmanager
    def _timed_inputs(self, case: int, seed: int) -> Iterator[Any]:
        with self.link.lease("exclusive", "timing"):
            inputs = self.judge.samples.inputs(_AS_GIVEN, case, seed)
            with (
                restored(self.candidate.module, self.judge.facts.changed_state),
                side_effects.candidate_code("A timed call"),
            ):
                yield inputs

    @handle.register
    def _map_dispatch(self, command: p.MapDispatch) -> p.Reply:
        if text := self._file_of(command.recipe):
            return p.Mapped(kernel_file.map_file(self.judge, self.load.workload.language, text, command.tune_seconds))
        model, cuda = self.problem.model, self.problem.device.type == "cuda"
        with self._running(command.recipe) as (programs, run_model, timing):
            dispatch = dispatch_map(programs, run_model, cuda, timing)
            recurrent = recurrent_calls(model, self._cases(), cuda, timing) if has_recurrent_layer(model) else ()
        return p.Mapped(msgspec.structs.replace(dispatch, recurrent_calls=recurrent))

    def _cases(self) -> list[Any]:
        return [
            mapped(self.judge.samples.inputs(_AS_GIVEN, case, 0)) for case in range(len(self.judge.facts.signatures))
        ]

    @handle.register
    def _list_kernels(self, command: p.ListKernels) -> p.Reply:
        assert isinstance(self.spec, p.Edited)
        recipe = self.spec.recipe
        if recipe.file or isinstance(edit := recipe.edits[command.edit], DispatchEdit):
            return p.Listed(())
        with self._running(recipe) as (_, run_model, _):
            return p.Listed(kernel_uses(edit.source, run_model))

    @handle.register
    def _count(self, command: p.Count) -> p.Reply:
        if not command.watched:
            return counters.count(self.link, [self.load, p.Count(command.recipe, command.calls, watched=True)])
        if text := self._file_of(command.recipe):
            kernel_files.expose(self.judge, candidates.kernel_candidate(self.problem, text))
            return p.Done()
        with self._running(command.recipe) as (programs, run_model, timing):
            expose_calls(programs, run_model, command.calls, timing)
        return p.Done()

    def _file_of(self, recipe: Recipe) -> str | None:
        """The text that a recipe gives a Triton or Helion input."""
        source = self.problem.source
        return (
            recipe.file or source.texts[source.name]
            if source and isinstance(self.problem.model, KernelModule)
            else None
        )

    @contextlib.contextmanager
    def _running(self, recipe: Recipe) -> Iterator[tuple[list[Program], Callable[[], None], phases.Phase]]:
        """The recipe's compiled programs, a way to run every case, and the lease for measuring."""
        samples, interface = self.judge.samples, self.judge.facts.interface
        is_built = isinstance(self.spec, p.Edited) and self.spec.recipe == recipe
        module = (
            self.candidate.module
            if is_built
            else optimized_module(self.problem.model, recipe, frozen=self.load.frozen, interface=interface)
        )
        if not is_built:
            tune_sparingly(module.forward, {}, self.link)
        call = module.forward.call_unrecorded if is_built else module

        def run_model() -> None:
            for args, kwargs in mapped(cases):
                call(*args, **kwargs)

        with self.link.lease("shared", "first call"):
            if interface.dimensions and not is_built:
                candidates.compile_range(Candidate(call, module), self.judge)
            # In a range, each graph is measured at the size that it was compiled at, which is the one that rules see.
            cases = [samples.inputs(_AS_GIVEN, case, 0) for case in samples.compiled_at] or self._cases()
            # A model that keeps state may be compiled anew after a call.
            for _ in range(candidates.WARM_CALLS if self.judge.facts.changed_state else 1):
                run_model()
            yield module.forward.backend.programs, run_model, functools.partial(self.link.lease, "exclusive", "profile")

    def answer(self, command: p.Command) -> p.Reply:
        try:
            with torch.no_grad(), self._autocast():
                reply = self.handle(command)
            side_effects.check_unpatched(self.functions)
            self._release_memory()
        except Exception as error:
            return _failure(error)
        return reply

    def _autocast(self) -> contextlib.AbstractContextManager[Any]:
        """Without its cache, which would keep the casts of weights that have been redrawn since."""
        if not (hasattr(self, "problem") and self.load.autocast):
            return contextlib.nullcontext()
        return flags.autocasting(self.load.device, self.load.autocast, cache_enabled=False)

    def _release_memory(self) -> None:
        """With no lease, as for `Clear`. One would end a phase of timings after each round."""
        if hasattr(self, "judge") and self.judge.samples.release() and torch.cuda.is_initialized():
            gc.collect(1)
            torch.cuda.empty_cache()


def _failure(error: Exception) -> p.Failed:
    # After a candidate's illegal access, our own clean-up fails too. The first error is the one to blame.
    first: BaseException | None = error
    while first and not isinstance(first, Rejected):
        first = first.__context__
    if isinstance(first, Rejected) and (first is error or isinstance(error, torch.AcceleratorError)):
        aftermath = "" if first is error else f" The device then reported: {str(error).splitlines()[0]}"
        return p.Failed("candidate", f"{first}{aftermath}", first.error_ratio)
    if isinstance(error, InputError | Undefined):
        return p.Failed("input", str(error))
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return p.Failed("memory", describe(error, 400).partition(". GPU ")[0])
    traceback.print_exc()
    return p.Failed("ours", describe(error))


def serve(connection: socket.socket) -> None:
    link = Link(connection)
    session = Session(link)
    early_stop.install(session.eager_ms)  # first, so that its launch is inside the lease
    benchmarking = functools.partial(link.lease, "exclusive", "autotune")
    phases.install(
        compiling=functools.partial(link.lease, "none", "compile"),
        running=functools.partial(link.lease, "shared", "compile"),
        benchmarking=benchmarking,
    )
    shared_timings.install(benchmarking)
    while command := link.receive():
        link.send(session.answer(command))
