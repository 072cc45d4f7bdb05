"""Many modules' names as a few: `encoder.layer.{0-11}.attention.{key,query}`."""

from collections import defaultdict
from collections.abc import Iterable
from itertools import groupby

_MOST = 3
_Path = tuple[str, ...]


def module_label(names: Iterable[str]) -> str:
    """Empty for no names."""
    folded = _folded({tuple(name.split(".")) for name in names})
    return ", ".join(folded[:_MOST]) + (f" and {len(folded) - _MOST} more" if len(folded) > _MOST else "")


def _folded(paths: set[_Path]) -> list[str]:
    """Patterns that stand for exactly these paths. The empty path is the empty pattern."""
    rests: dict[str, set[_Path]] = defaultdict(set)
    for path in filter(None, paths):
        rests[path[0]].add(path[1:])
    heads: dict[str, list[str]] = defaultdict(list)  # by what follows them
    for head in sorted(rests, key=lambda head: (0, int(head), head) if _is_number(head) else (1, 0, head)):
        for rest in _folded(rests[head]):
            heads[rest].append(head)
    return [""] * (() in paths) + [_choice(each) + (f".{rest}" if rest else "") for rest, each in heads.items()]


def _choice(heads: list[str]) -> str:
    if len(heads) == 1:
        return heads[0]
    numbers = [int(head) for head in heads if _is_number(head)]
    runs = [[number for _, number in run] for _, run in groupby(enumerate(numbers), lambda pair: pair[1] - pair[0])]
    spans = [f"{run[0]}-{run[-1]}" if len(run) > 1 else str(run[0]) for run in runs]
    return "{" + ",".join([*spans, *(head for head in heads if not _is_number(head))]) + "}"


def _is_number(part: str) -> bool:
    return part.isdecimal() and part == str(int(part))
