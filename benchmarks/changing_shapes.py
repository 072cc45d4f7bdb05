"""Optimize BERT-base for batch 1 to 64 and length 8 to 512, and time it on seeded sizes that the search never saw.

python -m benchmarks.changing_shapes --out FOLDER [--autocast bf16] [--layers 12] [--search-layers 12] [--tiny]

Each request is timed by the host's clock until its result is ready. `first` is a pass in which every size is new to
every side, and `repeated` has each request's median of further calls. The same command goes on after an interruption.
Edits are patterns, so a search of fewer layers gives an artifact for the whole model sooner.
"""

import argparse
import itertools
import json
import random
import statistics
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import torch
from torch.export import Dim
from transformers import BertConfig, BertModel

import kernelopt
from benchmarks.library_models import TINY
from kernelopt.runtime.device import lease_name
from kernelopt.runtime.warming import cover_range
from kernelopt.store.artifact import read_artifact
from kernelopt.workers.host_lock import alone_on

REQUESTS = 200
LEAST_REPEATS, MOST_REPEATS = 3, 45
REQUEST_MS = 150  # of all sides' repeats: a short request gets more, since the host's noise is a larger share of it
Request = dict[str, torch.Tensor]


def request(batch: int, length: int, vocabulary: int, device: str) -> Request:
    mask = torch.arange(length) < torch.randint(length // 2, length + 1, (batch, 1))
    tokens = torch.randint(vocabulary, (batch, length))
    return {"input_ids": tokens.to(device), "attention_mask": mask.long().to(device)}


def milliseconds(model: Callable[..., Any], inputs: Request) -> float:
    device = torch.get_device_module(inputs["input_ids"].device)
    device.synchronize()
    began = time.perf_counter()
    model(**inputs)
    device.synchronize()
    return (time.perf_counter() - began) * 1000


def stock_for_changing_shapes(model: torch.nn.Module, warm: list[Request]) -> Callable[..., Any]:
    compiled = torch.compile(model)
    for inputs in warm:
        for tensor in inputs.values():
            torch._dynamo.maybe_mark_dynamic(tensor, (0, 1))
        compiled(**inputs)
    return compiled


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("--out", type=Path, required=True)
    parser.add_argument("--autocast", choices=["bf16", "fp16"])
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--search-layers", type=int, help="search a model of so many layers")
    parser.add_argument("--tiny", action="store_true", help="toy sizes on the CPU, to check this script")
    options = parser.parse_args()
    torch.manual_seed(0)
    config = BertConfig(**TINY) if options.tiny else BertConfig(num_hidden_layers=options.layers)
    device, batches, lengths = ("cpu", 16, 40) if options.tiny else ("cuda", 64, 512)
    searched = model = BertModel(config).to(device).eval()
    if options.search_layers:
        searched = BertModel(BertConfig(**config.to_dict() | {"num_hidden_layers": options.search_layers}))
    sizes = {0: Dim("batch", min=1, max=batches), 1: Dim("length", min=8, max=lengths)}
    example = request(8, lengths // 4, config.vocab_size, device)
    result = kernelopt.optimize(
        searched.to(device).eval(), example, dynamic_shapes=dict.fromkeys(example, sizes), autocast=options.autocast,
        effort="quick", memory="off", out=options.out,
    )  # fmt: skip
    seen = [
        (each["batch"], each["length"]) for each in read_artifact(options.out / "artifact")[0].interface.compile_order
    ]
    unseen = [(b, n) for b in range(1, batches + 1) for n in range(8, lengths + 1) if (b, n) not in seen]
    shapes = random.Random(0).sample(unseen, REQUESTS)
    requests = [request(*shape, config.vocab_size, device) for shape in shapes]

    fast = kernelopt.load(options.out / "artifact", model)
    dtype = {"bf16": torch.bfloat16, "fp16": torch.float16}.get(options.autocast)
    with torch.no_grad(), torch.autocast(device, dtype, enabled=bool(dtype)):
        # As `kernelopt.warmup`, which would also compile for inference mode.
        cover_range(fast.forward, lambda at: fast(**request(at["batch"], at["length"], config.vocab_size, device)))
        default = stock_for_changing_shapes(model, [request(*shape, config.vocab_size, device) for shape in seen])
    warm = kernelopt.stats(fast)
    sides = {"kernelopt": fast, "default": default, "eager": model}

    def timed(side: Callable[..., Any], inputs: Request) -> float:
        with torch.no_grad(), torch.autocast(device, dtype, enabled=bool(dtype)):
            return milliseconds(side, inputs)

    # cuDNN keeps its plan for each shape by thread, so in one thread the first side would make them for all.
    threads = {name: ThreadPoolExecutor(1) for name in sides}

    orders = itertools.cycle(itertools.permutations(sides))  # a side finds the caches as the one before left them

    def in_turns(inputs: Request) -> dict[str, float]:
        return {name: threads[name].submit(timed, sides[name], inputs).result() for name in next(orders)}

    def repeated(inputs: Request) -> dict[str, float]:
        rounds = [in_turns(inputs) for _ in range(LEAST_REPEATS)]
        while len(rounds) < MOST_REPEATS and sum(sum(each.values()) for each in rounds) < REQUEST_MS:
            rounds.append(in_turns(inputs))
        return {name: statistics.median(each[name] for each in rounds) for name in sides}

    with alone_on(lease_name(model.device)):
        in_turns(example)
        firsts, medians = list(map(in_turns, requests)), list(map(repeated, requests))
    counts = kernelopt.stats(fast)
    figures: dict[str, Any] = {
        "device": result.device,
        "layers": config.num_hidden_layers,
        "searched_layers": searched.config.num_hidden_layers,
        "autocast": options.autocast,
    }
    figures |= {"outcome": result.outcome, "edits": [edit.name for edit in result.edits], "missed": counts["missed"]}
    figures |= {"search_speedup": result.speedup, "least_elements": result.least_elements}
    figures["compiled_after_warmup"] = counts["compiled"] - warm["compiled"]
    for name, times in (("first", firsts), ("repeated", medians)):
        totals = {side: sum(each[side] for each in times) for side in sides}
        best = min(("default", "eager"), key=totals.__getitem__)
        ratios = sorted((each[best] / each["kernelopt"], shape) for each, shape in zip(times, shapes, strict=True))
        figures[name] = {
            "total_ms": totals,
            "speedup": totals[best] / totals["kernelopt"],
            "over_3_percent_slower": sum(ratio < 1 / 1.03 for ratio, _ in ratios),
            "slowest": ratios[:5],
        }
    print(json.dumps(figures, indent=2))


if __name__ == "__main__":
    main()
