import errno
import os

import pytest

from kernelopt.errors import InputError
from kernelopt.record import Record
from kernelopt.store.files import read_json, write_bytes, write_json


class Note(Record, frozen=True):
    text: str
    format_version: int = 1


def test_a_write_makes_its_folder_and_leaves_only_the_file(tmp_path):
    path = tmp_path / "new/note.json"
    write_json(path, Note("café"))
    assert read_json(path, Note, "note") == Note("café")
    assert list(path.parent.iterdir()) == [path]


def test_a_full_disk_leaves_the_earlier_file_intact(tmp_path, monkeypatch):
    def full(_descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    path = tmp_path / "note.json"
    write_bytes(path, b"before")
    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(InputError, match="No space left"):
        write_bytes(path, b"after")
    assert {file: file.read_bytes() for file in tmp_path.iterdir()} == {path: b"before"}


@pytest.mark.parametrize(
    ("content", "cause"),
    [
        (None, "holds no note"),
        (b"", "is damaged"),
        (b'{"format_version": 1, "te', "is damaged"),
        (b'{"format_version": 1, "text": "\xff"}', "is damaged"),
        (b'{"format_version": 1, "text": 3}', "is damaged"),
        (b'{"text": "no version"}', "is damaged"),
        (b'{"format_version": 99, "words": []}', "format version 99, from a newer KernelOpt"),
    ],
)
def test_an_unreadable_file_is_refused_with_its_cause(tmp_path, content, cause):
    path = tmp_path / "note.json"
    if content is not None:
        path.write_bytes(content)
    with pytest.raises(InputError, match=cause):
        read_json(path, Note, "note")
