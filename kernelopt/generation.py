"""`kernelopt.optimize_generation`: a search on the decode step, and a verdict on `generate()` itself."""

import functools
import time
import warnings
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import msgspec
import torch
from msgspec.structs import replace

from kernelopt.api import Optimization, searched, settings_for
from kernelopt.errors import InputError, KernelOptWarning, describe
from kernelopt.ir.generation import Generation, Serving
from kernelopt.ir.recipe import Recipe
from kernelopt.measure.generation import TIMED_TOKENS, Comparison, compare, floor_ms, gaining_chunks
from kernelopt.measure.roofline import Hardware
from kernelopt.report.html import write_report
from kernelopt.report.terminal import show_verdict
from kernelopt.result import CaseResult, Result
from kernelopt.runtime.generation.likeness import check_like_the_model, most_tokens, reads_like_the_model
from kernelopt.runtime.generation.prompt import chunk_width
from kernelopt.runtime.generation.serving import Generator, decode_step, generating_module
from kernelopt.runtime.generation.step import DecodeStep, example_inputs
from kernelopt.runtime.handle import uncompiled
from kernelopt.runtime.loading import delivered_module, replaying_module
from kernelopt.search.stored_steps import LATEST_HARDWARE
from kernelopt.settings import Settings
from kernelopt.store.artifact import read_artifact, write_artifact
from kernelopt.store.files import write_json
from kernelopt.store.snapshot import Snapshot

STEPS = 64  # in a row, over which gate 3 holds the logits and the cache
_LEAST_LENGTH = 8
_POSITION = 2  # its place among the step's inputs


def optimize_generation(
    model: torch.nn.Module,
    *,
    batch: int | tuple[int, int] = 1,
    max_length: int = 2048,
    out: str | Path | None = None,
    config: str | Path | None = None,
    progress: bool = True,
    **settings: Any,
) -> Optimization:
    """Search for a faster `generate()` for a decoder-only model of transformers, which is left as it is.

    `batch` is the most rows of a request, or the usual least and the most. `max_length` is the most tokens of a
    prompt and its continuation together. The other arguments are as for `optimize`.
    """
    began, decoder = time.time(), uncompiled(model)
    step, serving = decode_step(decoder), _serving(decoder, batch, max_length)
    if misnamed := [name for name in settings if name.startswith(("batch", "max_"))]:
        raise InputError(f"Unknown argument '{misnamed[0]}'. The limits of a request are 'batch' and 'max_length'.")
    if decoder.device.type not in ("cpu", "cuda"):
        raise InputError(f"The model is on the {decoder.device.type} device. Load it on a CUDA GPU or the CPU.")
    chosen = settings_for(decoder.device.type, config, {"steps": STEPS} | settings)
    if chosen.device != decoder.device.type or chosen.autocast:
        raise InputError("Generation is optimized where the model is, and without autocast. Move or cast it first.")
    with torch.no_grad(), torch.random.fork_rng([decoder.device] if chosen.device == "cuda" else []):
        cases = _cases(step, serving)
        with searched(step, cases, {_POSITION: "given"}, False, out, _for_step(chosen), progress, began) as (
            run,
            result,
        ):
            manifest, recipe = read_artifact(run.artifact)
            deliver = functools.partial(replaying_module, manifest=manifest, recipe=recipe, strict=False)
            ours = generating_module(decoder, deliver, serving, "error")
            if chosen.device == "cuda":
                serving = ours.forward.serving = with_prompt_chunks(ours.forward)
            hardware = Snapshot(run.snapshot).get(LATEST_HARDWARE, Hardware)
            assert hardware
            measured = _timed(decoder, ours, cases[: len(serving.batches)], chosen, hardware)
            result, recipe = _verdict(result, recipe, serving, measured, chosen)
            write_artifact(run.artifact, result, recipe, interface=manifest.interface)
            write_json(run.result, result)
            write_report([run.path], run.report)
            manifest, recipe = read_artifact(run.artifact)
    if progress:
        show_verdict(result, run if out else None)
    return Optimization(delivered_module(decoder, manifest, recipe, strict=False), result, recipe, manifest.interface)


def _for_step(settings: Settings) -> Settings:
    """The step's own stock modes are only where its search starts: the verdict is against those of `generate()`."""
    compiles = set(settings.timing.modes) != {"eager"}
    return replace(settings, timing=replace(settings.timing, modes=("eager", "default") if compiles else ("eager",)))


def _serving(decoder: Any, batch: Any, max_length: Any) -> Serving:
    """Between the two ends, each batch of the step is eight times the one before."""
    ends = tuple(batch) if isinstance(batch, tuple | list) else (batch, batch)
    if len(ends) != 2 or not all(type(end) is int for end in ends) or not 1 <= ends[0] <= ends[1]:
        raise InputError(f"batch must be a number of rows, or the least and the most, as (1, 8), not {batch!r}.")
    most = most_tokens(decoder, max_length)
    if type(max_length) is not int or not _LEAST_LENGTH <= max_length <= most:
        raise InputError(f"max_length must be from {_LEAST_LENGTH} to this model's {most} tokens, not {max_length!r}.")
    if decoder.training:
        raise InputError("optimize_generation() needs the model in eval mode. Call .eval() first.")
    between = (8**power for power in range(8) if ends[0] < 8**power < ends[1])
    return Serving(tuple(sorted({*ends, *between})), max_length)


def _cases(step: DecodeStep, serving: Serving) -> list[list[torch.Tensor]]:
    """Each batch after a short prompt, and the smallest at the end of a longer cache."""
    length, decoder = serving.max_length, step.decoder
    short = min(TIMED_TOKENS, length // 2)
    try:
        cases = [example_inputs(decoder, rows, length, short) for rows in serving.batches]
        check_like_the_model(step, length)
    except (InputError, torch.OutOfMemoryError):
        raise
    except Exception as error:
        raise InputError(
            f"{type(decoder).__name__} cannot decode over a static cache of keys and values: {describe(error, 300)}"
        ) from None
    if length - STEPS > short + STEPS:
        cases.append(example_inputs(decoder, serving.batches[0], length, length - STEPS))
    return cases


def with_prompt_chunks(generator: Generator) -> Serving:
    """For each batch, as many chunks as are faster than the model's own pass, if they give its results."""
    serving, counts = generator.serving, []
    for rows in serving.batches:
        with generator.buffers(rows) as buffers:
            try:
                count = gaining_chunks(generator.chunk, buffers)
                longest = min(count * chunk_width(serving.max_length), serving.max_length - 1)
                counts.append(count if count and reads_like_the_model(generator.chunk, buffers, longest) else 0)
            except Exception as error:  # the model's own pass serves as well, only more slowly
                warnings.warn(f"Prompts are read eagerly: {describe(error, 300)}", KernelOptWarning, stacklevel=3)
                counts.append(0)
    return replace(serving, prompt_chunks=tuple(counts))


def _timed(
    decoder: Any, ours: Any, cases: Sequence[list[torch.Tensor]], settings: Settings, hardware: Hardware
) -> Comparison:
    filled = int(cases[0][_POSITION])
    prompts = [
        {"input_ids": tokens[:, :filled], "attention_mask": mask[:, :filled].long()} for tokens, mask, *_ in cases
    ]
    floors = [floor_ms(decoder, case[_POSITION + 1 :], 1.5 * filled, hardware.bytes_per_ms) for case in cases]
    return compare(decoder, ours.generate, prompts, filled, settings.timing.modes, settings.timing.rounds, floors)


def _verdict(
    step: Result, recipe: Recipe, serving: Serving, measured: Comparison, settings: Settings
) -> tuple[Result, Recipe]:
    """The step's result, with the times of whole `generate()` calls in place of its own."""
    mode = measured.best
    speed = measured.speeds[mode]
    is_gated, wins = settings.gates.performance, speed.wins_by(settings.gates.least_speedup)
    is_served = wins or not is_gated
    ours_ms = speed.ms if is_served else speed.baseline_ms
    cases = [CaseResult(case.inputs, None, None, 1.0) for case in step.cases]
    for place, each in enumerate(speed.cases if is_served else ()):
        cases[place] = CaseResult(cases[place].inputs, each.baseline_ms, each.ms, each.baseline_ms / each.ms)
    result = replace(
        step,
        generation=Generation(serving if is_served else replace(serving, stock_mode=mode), measured.timed),
        outcome="optimized" if wins else "matched" if is_served else "fallback",
        cause=None if wins else step.cause or "performance_gate",
        reason=f"generate() measured {speed.speedup:.2f}x through the decode step. For the step alone: {step.reason}",
        next_steps=() if wins else step.next_steps,
        speedup=speed.baseline_ms / ours_ms,
        measured_speedup=speed.speedup,
        speedup_interval=speed.interval,
        batch_speedup=None,
        speedup_vs={other: each.baseline_ms / ours_ms for other, each in measured.speeds.items()},
        missing_modes={mode: why for mode, why in step.missing_modes.items() if mode not in settings.timing.modes}
        | measured.missing,
        settings=step.settings | {"timing": msgspec.to_builtins(settings.timing)},
        baseline_mode=mode,
        baseline_ms=speed.baseline_ms,
        optimized_ms=ours_ms,
        floor_ms=measured.timed[0].floor_ms * measured.timed[0].new_tokens,
        cases=tuple(cases),
    )
    if is_served:
        return result, recipe
    return replace(result, mode=mode, edits=(), edits_by_case=()), Recipe(mode)
