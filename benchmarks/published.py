"""Choose which result file stands for each published problem, and whether its speedup still counts."""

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
NOT_MEASURED = "not measured again"
_REMOVED_SETTINGS = {"cuDNN algorithm search", "cuBLASLt"}
_SLOWED_RULES = {"sum through linear", "sum through convolution", "pool through layer", "scale into weights"}


@dataclass(frozen=True)
class Row:
    """One problem, and the result that is published for it."""

    name: str
    result: dict[str, Any]

    @property
    def is_from_first_release(self) -> bool:
        return self.result.get("format_version") == 1

    @property
    def is_outdated(self) -> bool:
        """Whether 0.1.0 won with a setting that is gone, a rule that now does more, or maybe with undue TF32."""
        if not self.is_from_first_release:
            return False
        edits = {edit["name"] for edit in self.result["edits"]}
        inputs = " ".join(case["inputs"] for case in self.result["cases"])
        is_16_bit = "float16" in inputs and "float32" not in inputs
        return bool(edits & (_REMOVED_SETTINGS | _SLOWED_RULES)) or (
            "implicit-GEMM convolution" in edits and not is_16_bit
        )


def rows_in(folder: Path) -> list[Row]:
    paths = sorted(path for path in folder.glob("*.json") if not path.name.startswith("errors_"))
    return [Row(*named) for named in tabulate.read_all(paths)]


def published(results: Path) -> dict[str, list[Row]]:
    """The rows of each folder in PROBLEMS. A newer result replaces one from 0.1.0, whether it is faster or slower."""
    quick = rows_in(results / "quick")
    if unknown := {row.name for row in quick}.difference(*PROBLEMS.values()):
        raise InputError(f"No table has {min(unknown)}, from {results / 'quick'}. Name files as 1_24.json.")
    newer = {row.name: row for row in (*rows_in(results / "accuracy"), *quick) if not row.is_from_first_release}
    tables = {}
    for folder, names in PROBLEMS.items():
        own = {row.name: row for row in rows_in(results / folder)}
        if differing := own.keys() ^ set(names):
            raise InputError(f"{results / folder} needs one result for each of its problems: see {min(differing)}.")
        tables[folder] = [
            newer.get(name, own[name]) if own[name].is_from_first_release else own[name] for name in names
        ]
    return tables


def speedup_of(rows: list[Row]) -> str:
    """The geomean, in which an outdated row counts as 1.0."""
    speedups = [row.result.get("speedup", 1.0) for row in rows if not row.is_outdated]
    return tabulate.geomean_figure(speedups, len(rows)) if speedups else NOT_MEASURED
