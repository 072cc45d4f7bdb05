"""Failures that reach the user. Each message names the cause and, where there is one, the fix."""

import contextlib
from collections.abc import Iterable, Iterator
from pathlib import Path

from kernelopt.credentials import redacted


class KernelOptError(Exception):
    """A fault of KernelOpt's own, and the base of all its errors."""

    exit_status = 4


class InputError(KernelOptError):
    """The model, a setting or a stored run cannot be used as given."""

    exit_status = 2


class ChangedArtifact(InputError):
    """An artifact's file is no longer what was verified."""

    FIX = "Copy it again from its run, or optimize the model again."

    def __str__(self) -> str:
        return f"{self.args[0]} has changed since it was verified, so the artifact is not loaded. {self.FIX}"


class StaleEditError(KernelOptError):
    """An artifact's edit does not apply to this model, device or torch version."""

    exit_status = 2


class UnverifiedCall(KernelOptError):
    """A module that was loaded with `on_miss="error"` got a call that was not verified."""

    exit_status = 2


class StorageError(InputError):
    """A write failed, as on a full disk. No problem or candidate is blamed for it."""


class RunBusy(InputError):
    """Another process is writing the run."""


class Paused(KernelOptError):
    """A step cannot continue for now, while steps that do not depend on it can."""

    exit_status = 3


class AwaitingRelay(Paused):
    """A relayed request has no answer yet."""

    @classmethod
    def in_folder(cls, folder: Path) -> "AwaitingRelay":
        return cls(
            f"The run waits for answers to the requests in {folder}. "
            "Have an LLM answer them with `kernelopt relay RUN`, or write the answers yourself: "
            "`kernelopt relay RUN --llm relay` lists those that wait. "
            "Then go on with `kernelopt resume RUN`."
        )


class ActorLost(KernelOptError):
    """An actor died in the middle of a step. The step can be repeated."""


class DeviceLost(ActorLost):
    """A device, or the actor that owned it, went away."""


class KernelOptWarning(UserWarning):
    """An optimized module took the stock path, or dropped an edit."""


def describe(error: BaseException, limit: int = 2000, secrets: Iterable[str] = ()) -> str:
    """An exception's type and text, less credentials. A long one keeps both ends, where compilers put the cause."""
    text = redacted(f"{type(error).__name__}: {str(error).strip()}".removesuffix(": "), secrets)
    return text if len(text) <= limit else f"{text[: limit // 2]}\n[...]\n{text[-limit // 2 :]}"


@contextlib.contextmanager
def search_dependencies() -> Iterator[None]:
    """Round the imports that an install for serving alone cannot make."""
    try:
        yield
    except ModuleNotFoundError as error:
        raise InputError(
            f"The package {error.name} is not installed. Only kernelopt.load works after `pip install --no-deps`: "
            "install KernelOpt with its dependencies."
        ) from None


@contextlib.contextmanager
def generation_dependencies() -> Iterator[None]:
    """Round the imports of generation, which alone needs transformers."""
    try:
        yield
    except ImportError as error:
        if (error.name or "").partition(".")[0] != "transformers":
            raise
        raise InputError("Generation needs transformers 5.17 or newer. Install KernelOpt's generation extra.") from None
