"""A simulated problem: a model file whose docstring says how its workers behave."""

import ast
from pathlib import Path

import msgspec

from kernelopt.record import Record


class Behaviour(Record, frozen=True):
    gain: float = 2.0  # of any edited recipe, over the best stock mode
    compile_seconds: float = 0.0  # outside any lease
    check_seconds: float = 0.0  # under a shared lease
    timing_seconds: float = 0.0  # a round, under an exclusive lease
    peak_gib: float = 1.0  # of one call, from which its bookings are estimated
    error: str | None = None  # why the model cannot be loaded
    latch: str | None = None  # the final verification waits until this file exists

    def write(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_text(f"{msgspec.json.encode(self).decode()!r}\nModel = get_inputs = None\n")


def behaviour_of(source: str) -> Behaviour:
    return msgspec.json.decode(ast.get_docstring(ast.parse(source)) or "{}", type=Behaviour)
