"""Finding the compiled kernels in which a `tl.dot` races with its own loop on Hopper.

Triton lets a product run on into the next pass of its loop. Where the left operand is in registers, releases before
3.9 may then overwrite those while the tensor cores still read them (triton-lang/triton#9433). The result is wrong at
few places and on few calls, so no draw can be relied on to show it.
"""

import re
from collections.abc import Iterator, Sequence
from typing import Any

_MENDED = (3, 9)
_PRODUCT, _WAIT = "ttng.warp_group_dot", "ttng.warp_group_dot_wait"
_LOOPS = {"scf.for", "scf.while"}
_VALUE, _BOUND = re.compile(r"%[\w.$-]+"), re.compile(r"(%[\w.$-]+) = ")
ADVICE = (
    "On this GPU and release of Triton, a loop may overwrite the left operand of a `tl.dot` before it has been read, "
    "if that operand is computed or reshaped in the loop. A few results are then wrong, on some calls. Make each pass "
    "wait for its last dot: write `total = tl.fma(tl.dot(a, b), 1.0, total)` and not `total = tl.dot(a, b, total)`."
)


def races(compiled: Any) -> bool:
    """For one of Triton's compiled kernels."""
    import triton  # a CPU build of torch may come without Triton

    release = tuple(map(int, triton.__version__.split(".")[:2]))
    return release < _MENDED and overwrites_operand(compiled.asm["ttgir"])


def overwrites_operand(ttgir: str) -> bool:
    """Whether Triton's GPU IR gives a value new contents while a product that reads it from registers is in flight."""
    return _WAIT in ttgir and any(map(_overwrites, _loops(ttgir.splitlines())))


def _loops(lines: Sequence[str]) -> Iterator[Sequence[str]]:
    """Each loop's head and body."""
    for start, line in enumerate(lines):
        if not _LOOPS.isdisjoint(line.split()):
            closing = line[: len(line) - len(line.lstrip())] + "}"
            ends = (end for end in range(start, len(lines)) if lines[end].startswith(closing))
            yield lines[start : next(end for end in ends if not lines[end].endswith("do {"))]


def _varying(loop: Sequence[str]) -> set[str]:
    """The values that differ from pass to pass. LLVM moves the others out of the loop."""
    varying = set[str]()
    for line in loop:
        results, _, operation = line.partition(" = ")
        if line.lstrip().startswith("^"):  # a block's arguments
            varying.update(_VALUE.findall(line))
        elif not _LOOPS.isdisjoint(line.split()):
            varying.update(_VALUE.findall(results), _BOUND.findall(line))
        elif _may_vary(operation, varying):
            varying.update(_VALUE.findall(results))
    return varying


def _may_vary(operation: str, varying: set[str]) -> bool:
    kind, has_body = operation.partition(" ")[0], operation.endswith("{")
    return has_body or "load" in kind or not varying.isdisjoint(_VALUE.findall(operation))


def _overwrites(loop: Sequence[str]) -> bool:
    varying = _varying(loop)
    in_flight: list[str | None] = []  # oldest first, each product's left operand if that is in registers
    for line in [*loop[1:], *loop[1:]]:
        results, _, operation = line.partition(" = ")
        kind, _, rest = operation.partition(" ")
        if kind and varying.intersection(_VALUE.findall(results), in_flight):
            return True
        if kind == _PRODUCT and "isAsync = true" in rest:
            in_registers = rest.partition(" * ")[0].rpartition(" : ")[2].startswith("tensor<")
            in_flight.append(_VALUE.findall(rest)[0] if in_registers else None)
        elif kind == _WAIT:
            pending = int(rest.partition("pendings = ")[2].split()[0])
            in_flight = in_flight[-pending:] if pending else []
    return False
