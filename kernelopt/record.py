"""The base classes of all data that travels between processes or is stored."""

import hashlib

import msgspec

FORMAT_VERSION = 2  # of every stored file, and of what --json prints


class Record(msgspec.Struct, frozen=True):
    """Immutable data that is validated whenever it is decoded."""


class Tagged(Record, frozen=True, tag=True):
    """A record that names its own type, so that it can be one of a union."""


def digest(*values: object) -> str:
    """A short hash of the values' content, stable across processes and releases."""
    return hashlib.sha256(msgspec.json.encode(values, order="deterministic")).hexdigest()[:16]
