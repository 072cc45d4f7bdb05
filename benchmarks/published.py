"""The published problems, and the result file of each."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

from benchmarks import tabulate
from kernelopt.errors import InputError

# By folder. They are listed so that losing a file cannot drop a problem from a geomean.
PROBLEMS = {
    "sample": [f"{level}/{id_}" for level, end in ((1, 100), (2, 100), (3, 50)) for id_ in range(4, end, 10)],
    "held_out": [f"{level}/{id_}" for level in (1, 2) for id_ in range(8, 100, 10)],
    "kernel_files": ["triton_rms_norm", "helion_gated_transpose"],
}
LIBRARY_MODELS = {
    "fp32": ["bert", "t5", "gpt2", "whisper", "convnext", "mobilenet"],
    "16 bits": ["roberta", "llama", "qwen2", "vit", "resnet", "diffusion"],
}


@dataclass(frozen=True)
class Row:
    """One problem, and the result that is published for it."""

    name: str
    result: dict[str, Any]

    @property
    def is_from_first_release(self) -> bool:
        return self.result.get("format_version") == 1


def rows_in(folder: Path) -> list[Row]:
    paths = sorted(path for path in folder.glob("*.json") if not path.name.startswith("errors_"))
    return [Row(*named) for named in tabulate.read_all(paths)]


def published(results: Path) -> dict[str, list[Row]]:
    """The rows of each folder in PROBLEMS."""
    tables = {}
    for folder, names in PROBLEMS.items():
        own = {row.name: row for row in rows_in(results / folder)}
        if differing := own.keys() ^ set(names):
            raise InputError(f"{results / folder} needs one result for each of its problems: see {min(differing)}.")
        tables[folder] = [own[name] for name in names]
    return tables


def speedup_of(rows: list[Row]) -> str:
    return tabulate.geomean_figure([row.result.get("speedup", 1.0) for row in rows], len(rows))
