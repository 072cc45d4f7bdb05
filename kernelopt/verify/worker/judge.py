"""Gates 2 and 3: comparing a candidate with the reference, on draws of inputs and weights."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch

from kernelopt.compiler.stock import stock_module
from kernelopt.compiler.tracing import room_to_compile
from kernelopt.ir.recipe import WITHOUT_CUDA_GRAPHS, Mode, Precision
from kernelopt.verify import accuracy
from kernelopt.verify.accuracy import Tally
from kernelopt.verify.worker import nonfinite, side_effects
from kernelopt.verify.worker.expected import Expected, eager_result, expect, undefined_if_it_raises
from kernelopt.verify.worker.reference import Parts, Reference, Runner, Undefined, observe, once
from kernelopt.verify.worker.samples import AS_GIVEN, Samples
from kernelopt.verify.worker.tensors import Rejected, dense, is_real, prefixed
from kernelopt.verify.worker.ties import unexplained
from kernelopt.workers.link import Link
from kernelopt.workers.protocol import Draw, Error, Facts, KnownErrors, Passed
from kernelopt.workload.problem import Inputs, Problem

Tallies = dict[str, Tally]


@dataclass
class Candidate:
    """A built candidate: a way to call it, the module that holds its state, and how it gets weights."""

    call: Callable[..., Any]
    module: torch.nn.Module
    take_weights: Callable[[], object] = lambda: None
    own: frozenset[str] = frozenset()  # stored tensors that stand for none of the reference's, such as workspaces
    unplaced: tuple[str, ...] = ()  # weights of the reference that it could not be given
    exact: bool = False  # it must keep every NaN and infinity of the reference, and may not give one for the other


class Judge:
    def __init__(self, problem: Problem, facts: Facts, link: Link, precision: Precision = "default") -> None:
        self.problem, self.facts, self.link = problem, facts, link
        self.allows_tf32 = precision == "tf32" and facts.tf32
        self.reference = Reference(problem, facts, link)
        self.samples = Samples(self.reference)
        self.known: KnownErrors = {}
        self.stock_modes: tuple[Mode, ...] = ()  # those whose errors count, beside the baseline's
        self._stock = functools.cache(
            lambda mode: stock_module(problem.model, mode, facts.random, has_range=bool(self.samples.sizes))
        )

    def check(
        self, candidate: Candidate, draws: Sequence[Draw], baseline: Mode = "eager", drop_in: bool = True
    ) -> Passed:
        """Raises Rejected at the first draw that fails."""
        tallies, dropped, compared = [Tally()], [], False
        watch = side_effects.Watch(self.problem.device, self.facts, drop_in=drop_in)
        with self.weights_kept(candidate):
            for turn, draw in enumerate(draws):
                for case in self.samples.for_draw(draws, turn):
                    try:
                        tallies += self.check_draw(candidate, draw, case, baseline, once(candidate.call), watch)
                        compared = True
                    except Undefined as why:
                        dropped.append(f"{draw}: {why}")
        if not compared:
            raise Undefined(f"nothing was compared: the reference is undefined on every draw ({dropped[0]})")
        return Passed(
            max(tally.ratio for tally in tallies),
            tuple(dict.fromkeys(dropped)),
            self.known,
            eager_error_ratio=max(tally.eager_ratio for tally in tallies if tally.magnitude or not tally.elements),
        )

    @contextlib.contextmanager
    def weights_kept(self, candidate: Candidate | None = None) -> Iterator[None]:
        try:
            yield
        finally:
            if self.samples.has_other_weights:
                with self.link.lease("shared", "weights"):
                    self.samples.use_weights(AS_GIVEN)
                    if candidate:
                        candidate.take_weights()

    def check_draw(
        self,
        candidate: Candidate,
        draw: Draw,
        case: int,
        baseline: Mode,
        run: Runner,
        watch: side_effects.Watch,
        seeds: Sequence[int] | None = None,
        floor: float = accuracy.FLOOR,
    ) -> list[Tally]:
        """The draw's errors, if they pass. A draw that fails gets every allowance before the verdict."""
        trial = _Trial(self, candidate, draw, case, baseline, run, watch, self.new_tallies(floor))
        with prefixed(f"On {draw}{self.samples.in_words(case)}: "):
            trial.judge_on(seeds or range(1 if self.samples.large else accuracy.SEEDS))
        return list(trial.tallies.values())

    def new_tallies(self, floor: float = accuracy.FLOOR) -> Tallies:
        return defaultdict(lambda: Tally(narrow=self.facts.narrow, floor=floor, allows_tf32=self.allows_tf32))

    def add_reference(self, tallies: Tallies, expected: Expected) -> None:
        for scales in expected.scales.values():
            whole = next(iter(scales.values()))
            for name, scale in scales.items():
                tally, error = tallies[name], expected.errors[name]
                tally.eager += error
                # A raised floor is for finding a gross fault, which is one beside the whole output.
                size = scale.magnitude if tally.floor == accuracy.FLOOR else whole.magnitude
                tally.magnitude, tally.elements = max(tally.magnitude, size), error.count

    def errors_of(self, source: Mode | Literal["tf32"], draw: Draw, case: int, seed: int) -> dict[str, Error]:
        """Those of a stock mode, or of emulated TF32. They cost a compile or a wide run, so they are kept."""
        key = f"{source}/{draw}/{self.samples.sizes[case] if self.samples.sizes else case}/{seed}"
        if key not in self.known:
            with self.link.lease("shared", "verify"):
                inputs = self.samples.fresh(draw, case, seed)
                expected = expect(self.reference, inputs, seed, draw.nonfinite)
                if source == "tf32":
                    parts: Parts | None = self.reference.truth(inputs, seed, tf32=True)
                else:
                    parts = self.run_stock(source, inputs, seed)
                self.known[key] = {}
                if parts and side_effects.shapes(parts) == side_effects.shapes(expected.truth):
                    errors, misplaced = expected.measure(parts)
                    if draw.nonfinite or not misplaced:
                        self.known[key] = {name: error for name, error in errors.items() if error.is_finite}
        return self.known[key]

    def run_stock(self, mode: Mode, inputs: Inputs, seed: int) -> Parts | None:
        """None for a mode that cannot run the model, and so shows no error."""
        with contextlib.suppress(Undefined), undefined_if_it_raises(), room_to_compile():
            return self.reference.run(self._stock(mode), inputs, seed)
        return None

    def is_defined(self, draw: Draw, seeds: int = 1) -> bool:
        with self.link.lease("shared", "calibrate"), self.weights_kept():
            for seed in range(seeds):
                try:
                    with undefined_if_it_raises():  # calibrated weights take a call
                        self.samples.use_weights(draw)
                    for case in range(1 if self.samples.sizes else len(self.facts.signatures)):
                        inputs = self.samples.inputs(draw, case, seed)
                        if draw == AS_GIVEN or not self.facts.finite:
                            expect(self.reference, inputs, seed, draw.nonfinite)
                        else:  # the truth costs most, and gate 3 drops the rare draw that only it makes undefined
                            eager_result(self.reference, inputs, seed, draw.nonfinite)
                except Undefined:
                    if seed == 0:
                        return False
            return True


@dataclass
class _Trial:
    """One candidate on one draw of one case, with its errors pooled over seeds."""

    judge: Judge
    candidate: Candidate
    draw: Draw
    case: int
    baseline: Mode
    run: Runner
    watch: side_effects.Watch
    tallies: Tallies

    def __post_init__(self) -> None:
        self.pooled: list[int] = []
        # A CUDA graph changes no number, so one compile serves two modes.
        modes = (WITHOUT_CUDA_GRAPHS.get(mode, mode) for mode in (self.baseline, *self.judge.stock_modes))
        self.modes = [mode for mode in dict.fromkeys(modes) if mode != "eager"]

    def judge_on(self, seeds: Sequence[int]) -> None:
        self._pool(seeds)
        failing = self._failing()
        if failing and all(map(self._may_be_chance, failing.values())):
            self._pool(range(seeds[-1] + 1, seeds[0] + accuracy.SEEDS_FOR_FEW))
        for mode in self.modes:
            failing = self._failing()
            is_baseline = mode == WITHOUT_CUDA_GRAPHS.get(self.baseline, self.baseline)
            if not failing or (not is_baseline and any(tally.is_gross for tally in failing.values())):
                break
            for name, error in self._pooled_errors(mode).items():
                self.tallies[name].add_stock_mode(error)
        for name, tally in self._failing().items():
            reason = f"{name} is wrong: {tally.violation()}"
            if self.candidate.unplaced:
                names = ", ".join(self.candidate.unplaced[:3])
                reason += f" ModelNew has no place for the reference's {names}: keep each weight's name or shape."
            raise Rejected(reason, tally.ratio)

    def _may_be_chance(self, tally: Tally) -> bool:
        """Many elements can share a few errors, as a decoder's do where one rounding tips a head's attention."""
        return tally.elements < accuracy.FEW_ELEMENTS or (tally.misses_narrowly and not self.judge.samples.large)

    def _failing(self) -> Tallies:
        if self.judge.facts.tf32 and any(tally.turns_on_tf32 or tally.tf32.count for tally in self.tallies.values()):
            for name, error in self._pooled_errors("tf32").items():
                self.tallies[name].tf32 = error
        return {name: tally for name, tally in self.tallies.items() if tally.violation()}

    def _pooled_errors(self, source: Mode | Literal["tf32"]) -> dict[str, Error]:
        pooled: dict[str, Error] = defaultdict(Error)
        for seed in self.pooled:
            with contextlib.suppress(Undefined):
                for name, error in self.judge.errors_of(source, self.draw, self.case, seed).items():
                    pooled[name] += error
        return pooled

    def _pool(self, seeds: Sequence[int]) -> None:
        """A seed on which the reference is undefined must not excuse the errors on the others."""
        for seed in seeds:
            try:
                with self.judge.link.lease("shared", "verify"):
                    self._sample(seed)
                self.pooled.append(seed)
            except Undefined:
                if seed == seeds[-1] and not self.pooled:
                    raise

    def _sample(self, seed: int) -> None:
        judge, candidate = self.judge, self.candidate
        if judge.samples.use_weights(self.draw):
            candidate.take_weights()
        inputs = judge.samples.inputs(self.draw, self.case, seed)
        expected = expect(judge.reference, inputs, seed, self.draw.nonfinite, candidate.exact)
        judge.add_reference(self.tallies, expected)
        parts = self.watch.call(
            lambda: observe(self.run, candidate.module, inputs, judge.facts, seed),
            candidate.module,
            inputs,
            expected.eager,
            expected.aliases,
            candidate.own,
        )
        errors, misplaced = expected.measure(parts)
        for path, (count, reason) in misplaced.items():
            if not (self.draw.nonfinite and self._stock_misplaces(expected, parts, path, count, seed)):
                raise Rejected(reason + (nonfinite.where_planted(inputs) if self.draw.nonfinite else ""))
        for name, error in errors.items():
            self.tallies[name].candidate += error
        self._check_exact(parts, expected, seed)

    def _stock_misplaces(self, expected: Expected, parts: Parts, path: str, count: int, seed: int) -> bool:
        """Whether a stock mode itself treats a NaN or an infinity unlike eager, at as many positions.

        For an exact candidate they must be the same positions.
        """
        for mode in self.modes:
            stock = self.judge.run_stock(mode, self.judge.samples.fresh(self.draw, self.case, seed), seed)
            if not stock or side_effects.shapes(stock) != side_effects.shapes(expected.truth):
                continue
            if self.candidate.exact:
                own = nonfinite.excused(*(dense(each[path]) for each in (parts, stock, expected.truth)))
                if path not in expected.measure(parts | {path: own})[1]:
                    return True
            elif expected.measure(stock)[1].get(path, (0,))[0] >= count:
                return True
        return False

    def _check_exact(self, parts: Parts, expected: Expected, seed: int) -> None:
        for path, true in expected.truth.items():
            actual, eager = parts[path], expected.eager[path]
            if is_real(true):
                continue
            if not torch.is_tensor(true):
                if actual not in (true, eager):
                    raise Rejected(f"{path} is {actual!r}, not {eager!r}.")
            elif (wrong := (actual != true.to(actual.device)) & (actual != eager)).any():
                inputs = self.judge.samples.fresh(self.draw, self.case, seed)
                if count := unexplained(self.judge.reference, inputs, seed, path, true, wrong):
                    raise Rejected(
                        f"{path} differs at {count} of {true.numel()} positions, where rounding explains no difference."
                    )
