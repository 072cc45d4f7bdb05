"""A second handle on a model. It shares the model's weights and children, and follows its own attributes."""

import contextlib
import operator
from collections.abc import Iterator

import torch
from torch.utils.hooks import RemovableHandle

_UNSHARED = frozenset({"forward", "_compiled_call_impl"})


def second_handle(model: torch.nn.Module) -> torch.nn.Module:
    module = object.__new__(type(model))
    vars(module).update({name: value for name, value in vars(model).items() if name not in _UNSHARED})
    return module


class Tie:
    """The two need a `forward` each, and so cannot share one `__dict__`."""

    def __init__(self, handle: torch.nn.Module, original: torch.nn.Module) -> None:
        self._handle, self._original = handle, original
        self._known = dict(vars(original))

    def follow(self) -> None:
        """Give the handle what has been assigned to the original since the last time, as by `train()`."""
        theirs, known = vars(self._original), self._known
        if len(theirs) == len(known) and all(map(operator.is_, theirs.values(), known.values())):
            return
        ours = vars(self._handle)
        for name in (theirs.keys() | known.keys()) - _UNSHARED:
            if name not in theirs:
                ours.pop(name, None)
            elif name not in known or known[name] is not theirs[name]:
                ours[name] = theirs[name]
        self._known = dict(theirs)

    @contextlib.contextmanager
    def hooking_once(self) -> Iterator[None]:
        """A forward may hook its children on first use and note that on itself, as Hugging Face models do.

        The two share their children, so they must share that note, or every hook would run twice.
        """
        ours = vars(self._handle)
        names, hooks = set(ours), RemovableHandle.next_id
        try:
            yield
        finally:
            if RemovableHandle.next_id != hooks:
                vars(self._original).update({name: ours[name] for name in ours.keys() - names})
