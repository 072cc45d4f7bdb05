"""The description of what is to be optimized, in a form that can be sent to a worker. It holds no tensors."""

from pathlib import Path
from typing import Literal

from kernelopt.record import Record, Tagged, digest

Language = Literal["torch", "triton", "helion"]


class SourceFile(Record, frozen=True):
    """A Python file, with the files of the user's that it imports."""

    path: str  # where it was read; a worker on another machine uses `texts` instead
    texts: dict[str, str]  # by path from `root`, the file itself first

    @property
    def name(self) -> str:
        return next(iter(self.texts))

    @property
    def package(self) -> str:
        """The dotted name of the package that it is imported in, if it needs one."""
        return ".".join(Path(self.name).parts[:-1])

    @property
    def root(self) -> Path:
        """The file's folder, or else the one that holds its package."""
        return Path(self.path).parents[self.name.count("/")]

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
    """A model from the Python API, pickled to a file with no name, which only local workers read."""

    name: str
    hash: str
    pickle_path: str
    import_paths: tuple[str, ...]
    directory: str
    weights: str  # a digest of their values, which may change within a run, as `hash` may not
    language: Language = "torch"
    flags: dict[str, str] = {}  # noqa: RUF012 (the caller's numerical flags, in words)
    libraries: tuple[str, ...] = ()  # the modules that its code comes from


Workload = FileWorkload | LiveWorkload
