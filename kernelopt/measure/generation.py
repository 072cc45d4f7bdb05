"""Gate 4 for generation: timing `generate()` itself, through our loop and in each stock mode, in turns."""

import functools
import statistics
import time
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple

import torch

from kernelopt.compiler.internals import synchronize
from kernelopt.compiler.tracing import room_to_compile
from kernelopt.errors import describe
from kernelopt.ir.generation import Pace, Timed
from kernelopt.ir.recipe import WITHOUT_CUDA_GRAPHS, Mode
from kernelopt.measure import speed
from kernelopt.runtime.device import lease_name
from kernelopt.runtime.generation.buffers import Buffers
from kernelopt.runtime.generation.prompt import chunk_width, read_prompt
from kernelopt.runtime.generation.step import prefill, prompt_inputs
from kernelopt.runtime.generation.stock import GREEDY, stock_generate
from kernelopt.workers.host_lock import alone_on

TIMED_TOKENS = 128  # of the prompt, and as many new ones
_WARM_RUNS = 2  # a stock CUDA graph is recorded in the second
_FAR_BEHIND, _LEAST_ROUNDS = 2.0, 2  # a mode that takes so many times the fastest's time is timed for no more rounds
_PROMPT_RUNS = 5

Generate = Callable[..., Any]
Runs = list[list[tuple[float, float]]]  # by round and then by batch, the time for all new tokens and for one


class Comparison(NamedTuple):
    timed: tuple[Timed, ...]
    speeds: dict[Mode, speed.Speed]  # of our loop, against each mode
    missing: dict[Mode, str]

    @property
    def best(self) -> Mode:
        return min(self.speeds, key=lambda mode: self.speeds[mode].baseline_ms)


def compare(
    model: Any, ours: Generate, prompts: Sequence[Mapping[str, torch.Tensor]], new_tokens: int, modes: Sequence[Mode],
    rounds: int, floors_ms: Sequence[float],
) -> Comparison:  # fmt: skip
    """Greedily, with one prompt for each batch. A mode that fails is named, but eager is always timed."""

    def run(generate: Generate) -> list[tuple[float, float]]:
        return [(milliseconds(generate, each, new_tokens), milliseconds(generate, each, 1)) for each in prompts]

    sides: dict[Any, Generate] = {None: ours}
    missing: dict[Mode, str] = {}
    for mode in dict.fromkeys(("eager", *modes)):
        if mode in WITHOUT_CUDA_GRAPHS and model.device.type != "cuda":
            continue
        try:
            generate = stock_generate(model, mode)
            with room_to_compile():
                for _ in range(1 if mode == "eager" else _WARM_RUNS):
                    run(generate)
            sides[mode] = generate
        except Exception as error:
            if mode == "eager":
                raise
            missing[mode] = describe(error, 300)
    for _ in range(_WARM_RUNS):  # last, since a stock mode's first run may change what our guards watch
        run(ours)
    runs: dict[Any, Runs] = {side: [] for side in sides}
    for done in range(1, rounds + 1):
        with alone_on(lease_name(model.device)):
            for side, generate in sides.items():
                runs[side].append(run(generate))
        if done == _LEAST_ROUNDS:
            ms = {mode: speed.typical_ms(_totals(runs[mode])) for mode in sides if mode}
            sides = {side: sides[side] for side in sides if not side or ms[side] < _FAR_BEHIND * min(ms.values())}
    timed = []
    for case, (prompt, floor) in enumerate(zip(prompts, floors_ms, strict=True)):
        paces = {side: _pace([each[case] for each in own], new_tokens) for side, own in runs.items()}
        batch, length = prompt["input_ids"].shape
        timed.append(Timed(batch, length, new_tokens, paces.pop(None), paces, floor))
    speeds = {mode: speed.compare(_totals(own), _totals(runs[None][: len(own)])) for mode, own in runs.items() if mode}
    return Comparison(tuple(timed), speeds, missing)


def gaining_chunks(chunk: Any, buffers: Buffers) -> int:
    """How many of a prompt's chunks take clearly less time than the model's own pass over even the shortest prompt."""
    decoder, (rows, max_length) = chunk.decoder, buffers.tokens.shape
    tokens = buffers.tokens.new_zeros(rows, chunk_width(max_length))
    mask = torch.ones_like(tokens, dtype=torch.bool)
    ours = functools.partial(read_prompt, chunk, buffers, tokens, mask)
    theirs = functools.partial(prefill, decoder, tokens[:1, :2], **prompt_inputs(decoder, mask[:1, :2]))
    ours(), theirs()
    with alone_on(lease_name(decoder.device)):
        chunk_ms, eager_ms = (min(_wall_ms(each) for _ in range(_PROMPT_RUNS)) for each in (ours, theirs))
    return int(eager_ms / (chunk_ms * speed.MARGIN))


def _totals(runs: Runs) -> speed.Rounds:
    return [[total for total, _ in each] for each in runs]


def milliseconds(generate: Generate, prompt: Mapping[str, torch.Tensor], count: int) -> float:
    return _wall_ms(lambda: generate(**prompt, **GREEDY, min_new_tokens=count, max_new_tokens=count))


def _wall_ms(call: Callable[[], object]) -> float:
    synchronize()
    began = time.perf_counter()
    call()
    synchronize()
    return (time.perf_counter() - began) * 1000


def _pace(runs: Sequence[tuple[float, float]], new_tokens: int) -> Pace:
    total, first = map(statistics.median, zip(*runs, strict=True))
    return Pace(total, first, max(total - first, 1e-6) / (new_tokens - 1))


def floor_ms(model: Any, cache: Sequence[torch.Tensor], filled: float, bytes_per_ms: float) -> float:
    """Of an embedding table a step reads one row, unless the output head is the same table."""
    tables = {id(each.weight) for each in model.modules() if isinstance(each, torch.nn.Embedding)}
    tables -= {id(getattr(model.get_output_embeddings(), "weight", None))}
    weights = sum(each.nbytes for each in model.parameters() if id(each) not in tables)
    return float(weights + sum(each.nbytes * filled / each.shape[2] for each in cache)) / bytes_per_ms
