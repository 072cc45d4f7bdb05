"""What is to be optimized, in a form that can travel to a worker. No tensors travel."""

from typing import Literal

from kernelopt.record import Record, Tagged, digest

Language = Literal["torch", "triton", "helion"]


class SourceFile(Record, frozen=True):
    """A Python file, with the sibling files that it imports."""

    path: str  # where it was read; a worker on another machine uses `texts` instead
    texts: dict[str, str]  # by path relative to the file's folder

    @property
    def name(self) -> str:
        return next(iter(self.texts))

    @property
    def hash(self) -> str:
        return digest(self.texts[self.name], sorted(list(self.texts.items())[1:]))


class FileWorkload(Tagged, frozen=True):
    source: SourceFile
    directory: str  # the working directory, against which the model opens its own files
    language: Language = "torch"

    @property
    def name(self) -> str:
        return self.source.name

    @property
    def hash(self) -> str:
        return self.source.hash


class LiveWorkload(Tagged, frozen=True):
    """A model from the Python API, pickled to a private file that only local workers read."""

    name: str
    hash: str
    pickle_path: str
    import_paths: tuple[str, ...]
    directory: str
    language: Language = "torch"
    weights: str = ""  # a digest of their values, which may change within a run, as `hash` may not


Workload = FileWorkload | LiveWorkload
