"""The results page's tables on generation."""

import json
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks.tabulate import conditions, gpu, markdown


class _Request(NamedTuple):
    """One timed request of a file from `benchmarks.generation`."""

    shape: str
    result: dict[str, Any]
    timed: dict[str, Any]
    is_again: bool = False

    @property
    def stock(self) -> tuple[str, dict[str, float]]:
        """The fastest mode, and its times."""
        return min(self.timed["stock"].items(), key=lambda item: item[1]["total_ms"])

    @property
    def speedup(self) -> str:
        return f"{self.stock[1]['total_ms'] / self.timed['ours']['total_ms']:.2f}x"


def _requests(folder: Path) -> Iterator[_Request]:
    for path in sorted(folder.glob("*.json")):
        result = json.loads(path.read_text())
        for timed in result.get("long_context", result["generation"])["timed"]:
            yield _Request(path.stem.partition("_")[0], result, timed)
        for timed in result.get("timed_again", {}).get("timed", ()):
            yield _Request(f"{path.stem}, timed again", result, timed, is_again=True)


def speeds(folder: Path) -> str:
    rows = []
    for each in _requests(folder):
        (mode, stock), timed, ours = each.stock, each.timed, each.timed["ours"]
        about = (each.shape, gpu(each.result), str(timed["batch"]), str(timed["prompt_tokens"]), mode)
        times = (f"{stock[name]:.3g}, {ours[name]:.3g}" for name in ("first_token_ms", "token_ms"))
        share = f"{timed['floor_ms'] / ours['token_ms']:.0%}" if timed["floor_ms"] else ""
        edits = " + ".join(edit["name"] for edit in each.result["edits"])
        rows.append((*about, *times, each.speedup, share, f"{each.result['error_ratio']:.2f}" if edits else "", edits))
    header = ("Shape", "GPU", "Batch", "Prompt", "Fastest stock mode", "First token, ms: stock, ours")
    return markdown(
        (*header, "A token, ms: stock, ours", "Speedup", "Of the roofline", "Error ratio", "What won"), rows
    )


def headline(folder: Path) -> tuple[str, str, str]:
    requests = [
        each
        for each in _requests(folder)
        if "long_context" not in each.result and each.timed["batch"] == 1 and not each.is_again
    ]
    title = f"`generate()` in bf16 at batch 1: {', '.join(each.shape for each in requests)}"
    measured = "; ".join(dict.fromkeys(conditions(each.result) for each in requests))
    return title, ", ".join(each.speedup for each in requests), measured


def greedy_text(path: Path) -> str:
    fields = ("model", "device", "prompts", "new_tokens", "equal_in_turn", "equal_from_two_threads")
    rows = ([str(each[field]) for field in fields] for each in map(json.loads, path.read_text().splitlines()))
    return markdown(("Model", "Device", "Prompts", "New tokens", "Equal, in turn", "Equal, from two threads"), rows)
