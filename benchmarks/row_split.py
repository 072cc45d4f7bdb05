"""Time the row split against the Inductor kernel it replaces: python -m benchmarks.row_split

Needs a GPU with 30 GB of memory.
"""

import ast
import importlib.util
import tempfile
from collections.abc import Callable
from functools import partial
from pathlib import Path
from types import ModuleType

import torch
from torch._inductor.utils import run_and_get_code
from triton.testing import do_bench

from kernelopt.rules.inductor.row_split import split_rows

# Elements a program, and its warps.
TILES = ((8192, 4), (8192, 8), (16384, 8), (16384, 4), (4096, 4), (4096, 2))


def kernel_sources(wrapper: str) -> list[str]:
    return [
        ast.literal_eval(node.args[1])
        for node in ast.walk(ast.parse(wrapper))
        if isinstance(node, ast.Call) and ast.unparse(node.func) == "async_compile.triton"
    ]


def import_file(path: Path) -> ModuleType:
    spec = importlib.util.spec_from_file_location(path.stem, path)
    assert spec and spec.loader
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def median_ms(function: Callable[[], object]) -> float:
    return do_bench(function, warmup=10, rep=100, return_mode="median")


def compare(name: str, op: Callable[..., torch.Tensor], shape: tuple[int, ...], folder: Path) -> None:
    x = torch.rand(shape, device="cuda")
    stock = torch.compile(op, dynamic=False)
    expected, wrappers = run_and_get_code(stock, x)
    stock_ms = median_ms(partial(stock, x))
    out = torch.empty_like(x)
    copy_ms = median_ms(partial(out.copy_, x))
    print(f"{name} {list(shape)}: stock {stock_ms:.3f} ms, plain copy {copy_ms:.3f} ms", flush=True)

    sources = [source for wrapper in wrappers for source in kernel_sources(wrapper)]
    split = split_rows(sources[0]) if len(sources) == 1 else None
    if split is None:
        print("not rewritten:", *sources, sep="\n")
        return
    path = folder / f"{name}.py"
    path.write_text(split.source)
    launch = import_file(path).launch
    args = (x, out, x.numel() // split.row_length, split.row_length)
    for block, num_warps in TILES:
        run = partial(launch, *args, block=block, num_warps=num_warps)
        out.fill_(float("nan"))
        try:
            run()
        except ValueError as refusal:
            print(f"  block {block:5}, {num_warps} warps: {refusal}")
            continue
        difference = out.sub_(expected).abs_().max().item()
        ms = median_ms(run)
        result = f"{ms:.3f} ms, {stock_ms / ms:.2f}x, max difference {difference:.1e}"
        print(f"  block {block:5}, {num_warps} warps: {result}", flush=True)


def main() -> None:
    if not torch.cuda.is_available():
        raise SystemExit("This benchmark needs a CUDA device.")
    print(torch.cuda.get_device_name())
    # Starting a pool of compile workers takes longer than compiling two kernels.
    torch._inductor.config.compile_threads = 1
    with tempfile.TemporaryDirectory() as folder, torch.no_grad():
        compare("log_softmax", lambda x: torch.log_softmax(x, 1), (4096, 393216), Path(folder))
        torch.cuda.empty_cache()
        compare("instance_norm", torch.nn.InstanceNorm2d(64), (112, 64, 512, 512), Path(folder))


if __name__ == "__main__":
    main()
