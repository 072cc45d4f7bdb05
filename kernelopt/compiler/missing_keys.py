"""Guards on a key that a dict lacks. Dynamo may have none where code catches the KeyError, as `Mapping.get` does."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

from torch._dynamo.exc import ObservedException
from torch._dynamo.variables.dicts import ConstDictVariable


@contextlib.contextmanager
def missing_keys_guarded(note: Callable[[bytes], None] | None) -> Iterator[None]:
    """While Dynamo's lock is held: a lookup that fails is guarded as `key in table` would be.

    `note` gets each key that may name an environment variable, since Dynamo guards nothing that `os.getenv` reads.
    """
    before = ConstDictVariable.getitem_const_raise_exception_if_absent

    def look_up(table: Any, translator: Any, key: Any) -> Any:
        if note and key.is_python_constant() and isinstance(name := key.as_python_constant(), bytes):
            note(name)
        try:
            return before(table, translator, key)
        except ObservedException:
            table.call_method(translator, "__contains__", [key], {})
            raise

    ConstDictVariable.getitem_const_raise_exception_if_absent = look_up
    try:
        yield
    finally:
        ConstDictVariable.getitem_const_raise_exception_if_absent = before
