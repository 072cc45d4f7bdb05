"""Running a function of tensors from launch tapes, once its calls have been seen."""

import functools
from collections.abc import Callable, Sequence
from itertools import chain, repeat
from typing import Any

from kernelopt.compiler.launch_tape import Tensors, record
from kernelopt.compiler.range_tape import Family
from kernelopt.compiler.tape_code import Form, Replay, Terms, replay_of

_MOST_FORMS = 256  # whose tapes are kept
_MOST_RECENT = 4  # replays that a call tries before it looks its own up


def taped(function: Callable[..., Tensors], varies: Sequence[bool] = ()) -> Callable[..., Tensors]:
    """What `function` launches must follow from its tensors' shapes, strides and types, and the sizes after them.

    For each kind of inputs, the first call compiles and tunes, and the second is recorded. A function that does more
    than allocate, take views and launch goes on running as it is. `varies` is for each of the inputs' `numbers_of`.
    """
    routes: dict[Form, Replay | None] = {}
    families: dict[Form, Family] = {}
    recent: tuple[Replay, ...] = ()

    def call(*values: Any) -> Tensors:
        for replay in (tried := recent):
            if (results := replay(*values)) is not None:
                if replay is not tried[0]:
                    put_first(replay)
                return results
        return look_up(values)

    def put_first(replay: Replay) -> None:
        nonlocal recent
        recent = (replay, *[other for other in recent if other is not replay])[:_MOST_RECENT]

    def look_up(values: Sequence[Any]) -> Tensors:
        form = Form.of(values)
        # Equal edits share one function, so `varies` may be another site's. That costs only time.
        flagged = zip(form.numbers, chain(varies, repeat(False)), strict=False)
        loose = form._replace(numbers=tuple(None if flag and n and n > 1 else n for n, flag in flagged))
        family = families.get(loose)
        if route := routes.get(form) or (family and family.replay(form)):
            if route is not function:
                put_first(route)
            results = route(*values)
            assert results is not None
            return results
        if len(routes) >= _MOST_FORMS:
            routes.clear()
        if form in routes or (family and family.may_learn):
            return learn(values, form, family)
        results, routes[form] = function(*values), None
        if loose != form:
            families.setdefault(loose, Family(loose))
        return results

    def learn(values: Sequence[Any], form: Form, family: Family | None) -> Tensors:
        inputs = values[: len(form.tensors)]
        if len({tensor.untyped_storage() for tensor in inputs}) < len(inputs):  # which of two is read cannot be told
            return function(*values)
        results, tape = record(functools.partial(function, *values), inputs)
        general = family.learn(form, tape, function, values) if family and family.may_learn else None
        routes[form] = general or (replay_of(tape, form, Terms()) if tape else function)
        return results

    return call
