"""Gates 2 and 3: a candidate against the reference, on draws of inputs and weights."""

import contextlib
import functools
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch

from kernelopt.dispatch.internals import synchronize
from kernelopt.dispatch.recompiles import room_to_compile
from kernelopt.dispatch.runtime import stock_module
from kernelopt.recipe import Mode
from kernelopt.verify import accuracy
from kernelopt.verify.accuracy import Tally
from kernelopt.verify.protocol import Draw, Error, Facts, KnownErrors, Passed
from kernelopt.verify.worker import conduct
from kernelopt.verify.worker.link import Link
from kernelopt.verify.worker.reference import Parts, Reference, Runner, observe, once
from kernelopt.verify.worker.samples import Samples
from kernelopt.verify.worker.tensors import Rejected, distance, magnitude, prefixed
from kernelopt.verify.worker.ties import unexplained
from kernelopt.workload.problem import Inputs, Problem


class Undefined(Exception):
    """The reference itself has no answer on a draw."""


@dataclass
class Entrant:
    """What is being judged: a way to call it, the module that holds its state, and how it gets weights."""

    call: Callable[..., Any]
    module: torch.nn.Module
    take_weights: Callable[[], object] = lambda: None
    own: frozenset[str] = frozenset()  # stored tensors that stand for none of the reference's, such as workspaces
    unplaced: tuple[str, ...] = ()  # weights of the reference that it could not be given


@dataclass
class Expected:
    """The reference's answer to one sample."""

    truth: Parts
    eager: Parts  # floating tensors are only described, to free their memory
    errors: dict[str, Error]
    magnitudes: dict[str, float]
    aliases: dict[str, str]


def _is_real(part: Any) -> bool:
    return isinstance(part, float | complex) or (
        torch.is_tensor(part) and (part.is_floating_point() or part.is_complex())
    )


def _tensor(part: Any) -> torch.Tensor:
    return part.detach().to_dense() if torch.is_tensor(part) else torch.tensor(part, dtype=torch.complex128)


def _errors(parts: Parts, truth: Parts) -> tuple[dict[str, Error], dict[str, int]]:
    measured = {path: distance(_tensor(parts[path]), _tensor(true)) for path, true in truth.items() if _is_real(true)}
    return {path: pair[0] for path, pair in measured.items()}, {
        path: pair[1] for path, pair in measured.items() if pair[1]
    }


class Judge:
    def __init__(self, problem: Problem, facts: Facts, link: Link) -> None:
        self.problem, self.facts, self.link = problem, facts, link
        self.samples = Samples(problem, facts)
        self.reference = Reference(problem, facts, link)
        self.known: KnownErrors = {}
        self._stock = functools.cache(lambda mode: stock_module(problem.model, mode, facts.random))

    def check(self, entrant: Entrant, draws: Sequence[Draw], baseline: Mode = "eager") -> Passed:
        """Raises Rejected at the first draw that fails."""
        ratios, dropped = [], []
        watch = conduct.Watch(self.problem.device, self.facts)
        with self.weights_kept(entrant):
            for draw in draws:
                try:
                    ratios += [
                        self.check_draw(entrant, draw, case, baseline, once(entrant.call), watch)
                        for case in range(len(self.facts.signatures))
                    ]
                except Undefined as why:
                    dropped.append(f"{draw}: {why}")
        if not ratios:
            raise Undefined(f"nothing was compared: the reference is undefined on every draw ({dropped[0]})")
        return Passed(max(ratios), tuple(dropped), self.known)

    @contextlib.contextmanager
    def weights_kept(self, entrant: Entrant | None = None) -> Iterator[None]:
        try:
            yield
        finally:
            with self.link.lease("shared", "weights"):
                if self.samples.use_weights("given") and entrant:
                    entrant.take_weights()

    def check_draw(
        self,
        entrant: Entrant,
        draw: Draw,
        case: int,
        baseline: Mode,
        run: Runner,
        watch: conduct.Watch,
        seeds: Sequence[int] | None = None,
        floor: float = accuracy.FLOOR,
    ) -> float:
        """The draw's worst error ratio. A draw that fails gets every allowance before the verdict."""
        tallies: dict[str, Tally] = defaultdict(lambda: Tally(narrow=self.facts.narrow, floor=floor))
        seeds = seeds or range(1 if self.samples.large else accuracy.SEEDS)
        pooled: list[int] = []
        where = f"On {draw}" + (f", case {case}" if len(self.facts.signatures) > 1 else "")

        def failing() -> list[str]:
            return [path for path, tally in tallies.items() if tally.violation()]

        def pool(some: Sequence[int]) -> None:
            """A seed on which the reference is undefined must not excuse the errors on the others."""
            for seed in some:
                try:
                    self._sample(entrant, draw, case, seed, run, watch, tallies)
                    pooled.append(seed)
                except Undefined:
                    if seed == some[-1] and not pooled:
                        raise

        with prefixed(f"{where}: "):
            pool(seeds)
            if failing() and all(tallies[path].elements < accuracy.FEW_ELEMENTS for path in failing()):
                pool(range(seeds[-1] + 1, seeds[0] + accuracy.SEEDS_FOR_FEW))
        if failing() and baseline != "eager":
            for seed in pooled:
                for path, error in self._baseline_errors(baseline, draw, case, seed).items():
                    tallies[path].baseline += error
        for path in failing():
            reason = f"{where}: {path} is wrong: {tallies[path].violation()}"
            if entrant.unplaced:
                names = ", ".join(entrant.unplaced[:3])
                reason += f" ModelNew has no place for the reference's {names}: keep each weight's name or shape."
            raise Rejected(reason, tallies[path].ratio)
        return max((tally.ratio for tally in tallies.values()), default=0.0)

    def _sample(
        self,
        entrant: Entrant,
        draw: Draw,
        case: int,
        seed: int,
        run: Runner,
        watch: conduct.Watch,
        tallies: dict[str, Tally],
    ) -> None:
        with self.link.lease("shared", "verify"):
            if self.samples.use_weights(draw.weights):
                entrant.take_weights()
            inputs = self.samples.inputs(draw, case, seed)
            expected = self.expect(inputs, seed)
            self._add_reference(tallies, expected, inputs, f"{draw}/{case}/{seed}", seed)
            parts = watch.call(
                lambda: observe(run, entrant.module, inputs, self.facts, seed),
                entrant.module,
                inputs,
                expected.eager,
                expected.aliases,
                entrant.own,
            )
            errors, misplaced = _errors(parts, expected.truth)
            for path, count in misplaced.items():
                raise Rejected(
                    f"{path} differs from the reference in being NaN or infinite at {count} of {errors[path].count} "
                    "positions. Memory that is never written reads as NaN here: check masks and tails, and overflow."
                )
            for path, error in errors.items():
                tallies[path].candidate += error
            self._check_exact(parts, expected, draw, case, seed)

    def _add_reference(
        self, tallies: dict[str, Tally], expected: Expected, inputs: Inputs, key: str, seed: int
    ) -> None:
        if self.facts.tf32 and f"tf32/{key}" not in self.known:
            self.known[f"tf32/{key}"] = _errors(self.reference.truth(inputs, seed, tf32=True), expected.truth)[0]
        for path, error in expected.errors.items():
            tally = tallies[path]
            tally.eager += error
            tally.tf32 += self.known.get(f"tf32/{key}", {}).get(path, Error())
            tally.magnitude, tally.elements = max(tally.magnitude, expected.magnitudes[path]), error.count

    def _check_exact(self, parts: Parts, expected: Expected, draw: Draw, case: int, seed: int) -> None:
        for path, true in expected.truth.items():
            actual, eager = parts[path], expected.eager[path]
            if _is_real(true):
                continue
            if not torch.is_tensor(true):
                if actual not in (true, eager):
                    raise Rejected(f"{path} is {actual!r}, not {eager!r}.")
            elif (wrong := (actual != true.to(actual.device)) & (actual != eager)).any():
                inputs = self.samples.fresh(draw, case, seed)
                if count := unexplained(self.reference, inputs, seed, path, true, wrong):
                    raise Rejected(
                        f"{path} differs at {count} of {true.numel()} positions, where rounding explains no difference."
                    )

    def _baseline_errors(self, mode: Mode, draw: Draw, case: int, seed: int) -> dict[str, Error]:
        """Only a failing draw needs these, and they cost a compile."""
        key = f"{mode}/{draw}/{case}/{seed}"
        if key not in self.known:
            with self.link.lease("shared", "verify"), room_to_compile():
                inputs = self.samples.fresh(draw, case, seed)
                truth = self.reference.truth(inputs, seed)
                errors, misplaced = _errors(self.reference.run(self._stock(mode), inputs, seed), truth)
                self.known[key] = {} if misplaced else errors
        return self.known[key]

    def expect(self, inputs: Inputs, seed: int) -> Expected:
        try:
            eager = self.reference.run(self.problem.model, inputs, seed)
            synchronize()
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            raise Undefined(f"the reference raises {type(error).__name__}") from None
        aliases = conduct.aliases(eager, self.problem.model, inputs)
        truth = self.reference.truth(inputs, seed)
        if conduct.shapes(truth) != conduct.shapes(eager):
            raise Undefined("the shape of the reference's result depends on rounding")
        errors, misplaced = _errors(eager, truth)
        sizes = {path: magnitude(_tensor(truth[path])) for path in errors}
        if misplaced:
            raise Undefined("the reference overflows")
        if not all(finite for _, finite in sizes.values()) and self.facts.finite:
            raise Undefined("the reference gives NaN or infinity")
        described = {
            path: conduct.Described(part) if path in errors and torch.is_tensor(part) else part
            for path, part in eager.items()
        }
        return Expected(truth, described, errors, {path: size for path, (size, _) in sizes.items()}, aliases)

    def is_defined(self, draw: Draw) -> bool:
        with self.weights_kept(), self.link.lease("shared", "calibrate"):
            self.samples.use_weights(draw.weights)
            try:
                for case in range(len(self.facts.signatures)):
                    self.expect(self.samples.inputs(draw, case, 0), 0)
            except Undefined:
                return False
            return True

    def self_test(self, draws: Sequence[Draw]) -> bool:
        """Whether, on the first draw, the error rule rejects zeros and the answer to some other input."""
        with self.weights_kept(), self.link.lease("shared", "calibrate"):
            first = draws[0]
            self.samples.use_weights(first.weights)
            inputs = self.samples.fresh(first, 0, 0)
            try:
                expected = self.expect(inputs, 0)
            except Undefined:
                return False
            tallies: dict[str, Tally] = defaultdict(lambda: Tally(narrow=self.facts.narrow))
            self._add_reference(tallies, expected, inputs, f"{first}/0/0", 0)
            del inputs

            def rejects(parts: Parts) -> bool:
                if conduct.shapes(parts) != conduct.shapes(expected.truth):
                    return True
                errors, misplaced = _errors(parts, expected.truth)
                for path, error in errors.items():
                    tallies[path].candidate = error
                exact = [path for path, true in expected.truth.items() if torch.is_tensor(true) and path not in errors]
                differs = any(not torch.equal(parts[path].cpu(), expected.truth[path].cpu()) for path in exact)
                return bool(misplaced) or differs or any(tally.violation() for tally in tallies.values())

            zeros = {
                path: true.new_zeros(()).expand(true.shape) if torch.is_tensor(true) else true
                for path, true in expected.truth.items()
            }
            others = (self.reference.run(self.problem.model, self.samples.fresh(draw, 0, 1), 0) for draw in draws)
            return rejects(zeros) and any(map(rejects, others))
