"""Export BERT-base from an artifact for a range of shapes, and run its package where KernelOpt cannot be imported.

python -m benchmarks.exported ARTIFACT --out FOLDER [--layers 12] [--tiny]

benchmarks.changing_shapes makes the artifact. The stock model's package is made by torch alone, at the same time, in
another process. A third runs both on three sizes, times them on the largest, and tries a size out of range.
It prints one line of JSON.
"""

import argparse
import json
import multiprocessing
import subprocess
import sys
import time
from pathlib import Path
from typing import Any

import msgspec
import torch
from torch.export import Dim
from transformers import BertConfig, BertModel

import kernelopt
from benchmarks.changing_shapes import request
from benchmarks.library_models import TINY
from kernelopt.ir.interface import Dimension
from kernelopt.runtime.device import lease_name
from kernelopt.runtime.export import export
from kernelopt.workers.host_lock import alone_on

SERVE = Path(__file__).with_name("exported_serving.py")


class Plain(torch.nn.Module):
    """With a result that loads without transformers, as ours does."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, input_ids: torch.Tensor, attention_mask: torch.Tensor) -> dict[str, torch.Tensor]:
        return dict(self.model(input_ids=input_ids, attention_mask=attention_mask))


def bert(options: argparse.Namespace) -> Any:
    torch.manual_seed(0)
    config = BertConfig(**TINY) if options.tiny else BertConfig(num_hidden_layers=options.layers)
    return BertModel(config).to("cpu" if options.tiny else "cuda").eval()


@torch.no_grad()
def export_stock(options: argparse.Namespace, batch: Dimension, length: Dimension) -> None:
    """Compiled for the size that is timed, less one token: at the very end of its range torch would fix the length."""
    model = bert(options)
    inputs = request(batch.high, length.high - 1, model.config.vocab_size, model.device.type)
    sizes = {dim: Dim.DYNAMIC(min=each.low, max=each.high) for dim, each in enumerate((batch, length))}
    program = torch.export.export(Plain(model), (), inputs, dynamic_shapes=dict.fromkeys(inputs, sizes))
    torch._inductor.aoti_compile_and_package(program, package_path=str(options.out / "stock.pt2"))


@torch.no_grad()
def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("artifact", type=Path, help="or the folder of its run")
    parser.add_argument("--out", type=Path, required=True, help="gets the two packages")
    parser.add_argument("--layers", type=int, default=12)
    parser.add_argument("--tiny", action="store_true", help="toy sizes on the CPU, to check this script")
    options = parser.parse_args()
    options.out.mkdir(parents=True, exist_ok=True)
    model = bert(options)
    fast = kernelopt.load(options.artifact, model)
    batch, length = fast.forward.terms.interface.dimensions
    stock = multiprocessing.get_context("spawn").Process(target=export_stock, args=(options, batch, length))
    stock.start()

    def inputs_at(*sizes: int) -> dict[str, torch.Tensor]:
        return request(*sizes, model.config.vocab_size, model.device.type)

    began = time.perf_counter()
    package = export(fast, options.out / "ours.pt2", inputs_at(batch.high, length.high), measure=False)
    seconds = time.perf_counter() - began
    print(package, file=sys.stderr, flush=True)
    middle = [(each.low + each.high) // 3 | 1 for each in (batch, length)]
    calls = [inputs_at(batch.low, length.low), inputs_at(*middle), inputs_at(batch.high, length.high)]
    cases = {
        "served": [(call, dict(model(**call))) for call in calls],
        "outside": inputs_at(batch.high + 1, length.low),
    }
    torch.save(cases, options.out / "cases.pt")
    stock.join()
    if stock.exitcode:
        return 1
    with alone_on(lease_name(model.device)):
        served = subprocess.run(
            [sys.executable, "-P", SERVE, options.out], stdout=subprocess.PIPE, text=True, check=True
        )
    device = "cpu" if options.tiny else torch.cuda.get_device_name()
    facts = {"device": device, "torch": str(torch.__version__), "layers": model.config.num_hidden_layers}
    record = {"export_seconds": seconds, "package": msgspec.to_builtins(package)}
    print(json.dumps(facts | json.loads(served.stdout) | record))
    return 0


if __name__ == "__main__":
    sys.exit(main())
