"""About how long a run or a campaign has left, from its events. `now` is any steady clock's reading."""

import statistics
from collections.abc import Mapping, Sequence
from typing import Any

Span = tuple[float, float]  # the least and the most seconds


class TimeLeft:
    """One run's. Its search can end at any iteration, so until it does the estimate is a span."""

    def __init__(self) -> None:
        self._closing: float | None = None  # seconds for a final verdict and the last profile
        self._search_ends = 0.0  # at the latest
        self._searching = True
        self._verifying_since: float | None = None

    def note(self, event: Mapping[str, Any], now: float) -> None:
        match event["event"]:
            case "started":
                self._closing, self._searching, self._verifying_since = None, True, None
            case "time_left":
                self._closing, self._search_ends = event["closing"], now + event["search"]
            case "iteration":
                self._searching = True
            case "search_ended" | "final":
                self._searching, self._verifying_since = False, None
            case "verifying":
                self._searching, self._verifying_since = False, now

    def span(self, now: float) -> Span | None:
        """None before there is a basis, and once a final verdict has outlasted its estimate."""
        if self._closing is None:
            return None
        if self._searching:
            return self._closing, self._closing + max(self._search_ends - now, 0.0)
        since = self._verifying_since
        left = 0.0 if since is None else since + self._closing - now
        return (left, left) if left > 0 else None


def campaign_span(
    finished: Sequence[float], running: Sequence[tuple[float, Span | None]], waiting: int, abreast: int
) -> Span | None:
    """From the seconds that finished problems took, and those that running ones have taken, with their own spans.

    `abreast` is the most that have run at once.
    """
    if not finished:
        return None
    usual = statistics.fmean(finished)
    rests = [min(max(usual - taken, own[0]), own[1]) if own else max(usual - taken, 0.0) for taken, own in running]
    left = max(*rests, (sum(rests) + waiting * usual) / max(len(running), abreast), usual if waiting else 0.0)
    return (left, left) if left > 0 else None


def about(span: Span | None) -> str:
    if span is None:
        return ""
    return f"about {' to '.join(dict.fromkeys(map(_rounded, span)))} left"


def _rounded(seconds: float) -> str:
    if seconds < 85:
        return f"{max(round(seconds / 10), 1) * 10} s"
    return f"{max(round(seconds / 60), 2)} min" if seconds < 7200 else f"{seconds / 3600:.1f} h"
