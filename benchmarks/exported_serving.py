"""The serving process of benchmarks.exported, which can import neither KernelOpt nor transformers."""

import json
import statistics
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import torch

ROUNDS, CALLS = 9, 3


def milliseconds(package: Callable[..., Any], inputs: dict[str, torch.Tensor]) -> float:
    device = torch.get_device_module(inputs["input_ids"].device)
    device.synchronize()
    began = time.perf_counter()
    for _ in range(CALLS):
        package(**inputs)
    device.synchronize()
    return (time.perf_counter() - began) * 1000 / CALLS


def main(folder: Path) -> None:
    sys.modules.update(dict.fromkeys(("kernelopt", "transformers")))
    packages = {name: torch._inductor.aoti_load_package(str(folder / f"{name}.pt2")) for name in ("ours", "stock")}
    cases, sizes = torch.load(folder / "cases.pt"), []
    for inputs, eager in cases["served"]:
        row: dict[str, Any] = {"shape": list(inputs["input_ids"].shape)}
        for name, package in packages.items():
            result = package(**inputs)
            row[f"{name}_from_eager"] = max(float((result[key] - eager[key]).abs().max()) for key in eager)
        rounds = [{name: milliseconds(each, inputs) for name, each in packages.items()} for _ in range(ROUNDS)]
        row |= {f"{name}_ms": statistics.median(each[name] for each in rounds) for name in packages}
        sizes.append(row | {"speedup": row["stock_ms"] / row["ours_ms"]})
    try:
        packages["ours"](**cases["outside"])
        refusal = None
    except RuntimeError as error:
        refusal = str(error)
    outside = {"shape": list(cases["outside"]["input_ids"].shape), "refusal": refusal}
    print(json.dumps({"speedup_on_largest": sizes[-1]["speedup"], "sizes": sizes, "outside": outside}))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
