"""Finding the blocks of ops that a graph repeats back to back, as a model's layers or an unrolled loop's steps."""

from collections import Counter, defaultdict
from collections.abc import Iterator
from dataclasses import dataclass
from itertools import groupby

from kernelopt.ir.graph import Graph, Op
from kernelopt.ir.pattern import signatures_of

LEAVES = ("input", "weight", "constant")
_LEAST_FOLDED = 24  # ops; shorter repeats, such as three projections, are clearer written out
_MOST_PERIODS = 48  # that are tried in one stretch
_OCCURRENCES = 4  # a block may hold each of its ops this often, and its period is still tried


@dataclass(frozen=True)
class Stretch:
    """Consecutive ops of a graph, which are `count` repeats of one block."""

    ops: tuple[Op, ...]
    count: int = 1

    @property
    def period(self) -> int:
        return len(self.ops) // self.count


def stretches(graph: Graph) -> list[Stretch]:
    """All of the graph's ops but its leaves, in order. Repeats are alike in the way that a pattern needs."""
    return list(_Folding(graph).between(0, sum(op.target not in LEAVES for op in graph.ops)))


class _Folding:
    def __init__(self, graph: Graph) -> None:
        self.ops = tuple(op for op in graph.ops if op.target not in LEAVES)
        signatures, places = signatures_of(graph), {op.name: place for place, op in enumerate(self.ops)}
        self.signatures = [signatures[op.name] for op in self.ops]
        self.reads = [[places.get(name) for name in op.operands] for op in self.ops]  # None for a leaf

    def between(self, start: int, end: int) -> Iterator[Stretch]:
        """The run that folds most ops away is taken first, so a layer wins over any repeat inside it."""
        runs = [run for period in self._periods(start, end) for run in self._runs(start, end, period)]
        if not runs:
            yield from [Stretch(self.ops[start:end])] if start < end else ()
            return
        first, length, period = max(runs, key=lambda run: ((run[1] // run[2] - 1) * run[2], -run[2]))
        count, slack = divmod(length, period)
        first = min(range(first, first + slack + 1), key=lambda place: self._crossing(place, period))
        yield from self.between(start, first)
        yield Stretch(self.ops[first : first + count * period], count)
        yield from self.between(first + count * period, end)

    def _periods(self, start: int, end: int) -> list[int]:
        """The commonest distances between like ops."""
        places, distances = defaultdict[str, list[int]](list), Counter[int]()
        for place in range(start, end):
            earlier = places[self.signatures[place]]
            distances.update(place - other for other in earlier[-_OCCURRENCES:])
            earlier.append(place)
        return [distance for distance, _ in distances.most_common(_MOST_PERIODS)]

    def _runs(self, start: int, end: int, period: int) -> Iterator[tuple[int, int, int]]:
        """The first place, the length and the period of each run that is worth folding."""
        for is_alike, group in groupby(range(start, end - period), lambda place: self._recurs(place, period)):
            places = list(group)
            if is_alike and len(places) // period * period >= _LEAST_FOLDED:
                yield places[0], len(places) + period, period

    def _recurs(self, place: int, period: int) -> bool:
        """Whether the op a period later is the same, and reads its own block in the same way."""
        if self.signatures[place] != self.signatures[place + period]:
            return False
        return all(
            later in (own, own + period) or self._is_outside(own, place, period)
            for own, later in zip(self.reads[place], self.reads[place + period], strict=True)
            if own is not None and later is not None
        )

    def _is_outside(self, read: int, place: int, period: int) -> bool:
        """Of the reader's block. The first repeat gets from elsewhere what the others get from the one before."""
        return place - read >= period or self.signatures[read] != self.signatures[read + period]

    def _crossing(self, first: int, period: int) -> int:
        """The values that a block which starts here hands to the next. A layer's end has the fewest."""
        if self.ops[first].kind == "getitem":  # it belongs with its tuple
            return period
        following = self.reads[first + period : first + 2 * period]
        return len({read for reads in following for read in reads if read is not None and 0 <= read - first < period})
