"""The published models, and the result file of each."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import tabulate

# They are listed so that losing a file cannot drop a model from a geomean unseen.
LIBRARY_MODELS = {
    "fp32": ["bert", "t5", "gpt2", "whisper", "convnext", "mobilenet"],
    "16 bits": ["roberta", "llama", "qwen2", "vit", "resnet", "diffusion"],
}


@dataclass(frozen=True)
class Row:
    """One problem, and the result that is published for it."""

    name: str
    result: dict[str, Any]


def rows_in(folder: Path) -> list[Row]:
    paths = sorted(path for path in folder.glob("*.json") if not path.name.startswith("errors_"))
    return [Row(*named) for named in tabulate.read_all(paths)]


def speedup_of(rows: list[Row]) -> str:
    return tabulate.geomean_figure([row.result.get("speedup", 1.0) for row in rows], len(rows))
