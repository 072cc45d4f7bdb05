"""The published models, and the result file of each."""

from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import tabulate
from kernelopt.errors import InputError

# They are listed so that losing a file cannot drop a model from a table or a geomean unseen.
KERNEL_FILES = {"triton_rms_norm", "helion_gated_transpose"}
LIBRARY_MODELS = {
    "fp32": ["bert", "t5", "gpt2", "whisper", "convnext", "mobilenet"],
    "16 bits": ["roberta", "llama", "qwen2", "vit", "resnet", "diffusion"],
}


class Row(NamedTuple):
    """One problem, and the result that is published for it."""

    name: str
    result: dict[str, Any]


def rows_in(folder: Path) -> list[Row]:
    paths = sorted(path for path in folder.glob("*.json") if not path.name.startswith("errors_"))
    return [Row(*named) for named in tabulate.read_all(paths)]


def kernel_files(folder: Path) -> list[Row]:
    rows = rows_in(folder)
    if differing := {row.name for row in rows} ^ KERNEL_FILES:
        raise InputError(f"{folder} needs one result for each of its problems: see {min(differing)}.")
    return rows


def speedup_of(rows: list[Row]) -> str:
    return tabulate.geomean_figure([row.result.get("speedup", 1.0) for row in rows], len(rows))
