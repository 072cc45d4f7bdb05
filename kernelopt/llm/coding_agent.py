"""The base of the providers that run a coding agent's command: one process a request, in an empty folder."""

import abc
import asyncio
import contextlib
import json
import os
import re
import shutil
import tempfile
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import IO, ClassVar

import psutil

from kernelopt.credentials import redacted
from kernelopt.errors import describe
from kernelopt.llm.exchange import Failure, Prompt, Reply, Usage
from kernelopt.llm.provider import Allowance, Price, Try, is_spend_limit, unusable
from kernelopt.settings import Llm

MOST_PROCESSES = 8  # each is a whole program, and they share one account's rate limit
_MOST_BYTES = 2**24  # that are read of an output
_REASON_LENGTH = 300
_LOGGED_OUT = re.compile(r"\b40[13]\b|log(ged)? ?in|api key|authenticat|unauthorized", re.IGNORECASE)
_BAD_OPTION = re.compile(r"unknown option|unexpected argument|unrecognized", re.IGNORECASE)
_BAD_REQUEST = re.compile(r"\b(400|404|413|422)\b|invalid_request|too long|context window|schema", re.IGNORECASE)
_OUT_OF_QUOTA = re.compile(r"hit your [\w ]*limit|insufficient.quota|quota exceeded", re.IGNORECASE)


@dataclass(frozen=True)
class Finished:
    """A command that has ended."""

    status: int
    output: str
    errors: str

    @property
    def complaint(self) -> str:
        """For a command that gave no result in its own format."""
        said = (self.errors.strip() or self.output.strip() or "it printed nothing").splitlines()
        return f"it ended with status {self.status} and no answer: {' '.join(said[-6:])}"


class CodingAgent(abc.ABC):
    command: ClassVar[str]
    login: ClassVar[str]  # what the user types to log in

    def __init__(self, settings: Llm) -> None:
        self.settings = settings
        if settings.base_url:
            why = f"`{self.command}` chooses its own server"
            raise unusable(settings.provider, why, "Leave out --llm-base-url, or use --llm anthropic.")
        if not (program := shutil.which(self.command)):
            fix = f"Install it, and log in with `{self.login}`."
            raise unusable(settings.provider, f"there is no `{self.command}` on the PATH", fix)
        self._program = str(Path(program).absolute())
        self._slots = asyncio.Semaphore(MOST_PROCESSES)
        self._is_structured = True

    @abc.abstractmethod
    def price(self, model: str) -> Price | None: ...

    @abc.abstractmethod
    def arguments(self, prompt: Prompt, allowance: Allowance, structured: bool, files: Path) -> Sequence[str]:
        """The prompt goes on standard input. `files` is a folder for this call, which is not the agent's own."""

    @abc.abstractmethod
    def read(self, finished: Finished, model: str, files: Path) -> Try: ...

    def variables(self, allowance: Allowance) -> Mapping[str, str]:
        return {}

    async def probe(self, prompt: Prompt, allowance: Allowance) -> Try:
        return await self.send(prompt, allowance, lambda: None)

    async def send(self, prompt: Prompt, allowance: Allowance, on_begin: Callable[[], None]) -> Try:
        on_begin()  # nothing shows before the end, which is too long for the others to wait
        async with self._slots:
            structured = self._is_structured
            tried = await self._run(prompt, allowance, structured)
            refused = tried.reply.failure == "rejected" and re.search("schema|structured", tried.reply.detail.lower())
            if structured and refused and not tried.usage.tokens:
                tried = await self._run(prompt, allowance, structured=False)
                self._is_structured &= tried.reply.failure is not None
            return tried

    async def _run(self, prompt: Prompt, allowance: Allowance, structured: bool) -> Try:
        model = self.settings.model_for(prompt.role)
        try:
            with tempfile.TemporaryDirectory(prefix="kernelopt-agent-", ignore_cleanup_errors=True) as name:
                files = Path(name)
                arguments = self.arguments(prompt, allowance, structured, files)
                async with asyncio.timeout(self.settings.timeout_seconds):
                    finished = await self._execute(arguments, _question(prompt), self.variables(allowance), files)
                return self.read(finished, model, files)
        except TimeoutError:
            detail = f"`{self.command}` gave no answer in {self.settings.timeout_seconds:g} s"
            # What it had spent by then is not known, so a budget takes it to be all that was allowed.
            usage = Usage(calls=1, dollars=allowance.dollars or 0.0)
            fix = f"Check that `{self.command}` answers by itself, or raise llm.timeout_seconds."
            return Try(Reply(failure="unavailable", detail=detail, model=model), usage, fix=fix)
        except OSError as error:
            detail = f"`{self.command}` could not be run: {describe(error, _REASON_LENGTH)}"
            return Try(Reply(failure="unavailable", detail=detail, model=model), Usage(), fix="Install it again.")

    async def _execute(
        self, arguments: Sequence[str], question: str, variables: Mapping[str, str], files: Path
    ) -> Finished:
        """Files stand in for pipes, which a child of the command could hold open for ever.

        They have no names, so a run that is killed leaves no copy of the user's source behind.
        """
        (folder := files / "empty").mkdir()
        with tempfile.TemporaryFile() as stdin, tempfile.TemporaryFile() as stdout, tempfile.TemporaryFile() as stderr:
            stdin.write(question.encode(errors="replace"))
            stdin.seek(0)
            # It stays in this process group, and so ends with the Gateway actor.
            process = await asyncio.create_subprocess_exec(
                self._program,
                *arguments,
                cwd=folder,
                env={**os.environ, **variables, "PWD": str(folder)},
                stdin=stdin,
                stdout=stdout,
                stderr=stderr,
            )
            try:
                status = await process.wait()
            finally:
                if process.returncode is None:
                    _kill_tree(process.pid)
                    await process.wait()
            return Finished(status, text_of(stdout), text_of(stderr))

    def failed(self, reason: str, model: str, usage: Usage) -> Try:
        """The commands report failures in words, so words tell their kind. An unknown one may pass."""
        failure: Failure
        if is_spend_limit(reason) or _OUT_OF_QUOTA.search(reason):
            failure, fix = "spend_limit", "Wait for the limit to reset, or raise it."
        elif _BAD_OPTION.search(reason):
            failure, fix = "rejected", f"Update `{self.command}`."
        elif _LOGGED_OUT.search(reason):
            failure, fix = "unavailable", f"Log in with `{self.login}`."
        elif _BAD_REQUEST.search(reason):
            failure, fix = "rejected", "Check --llm-model and llm.effort."
        else:
            failure, fix = "unavailable", ""
        detail = f"`{self.command}` failed: {' '.join(redacted(reason).split())[:_REASON_LENGTH]}"
        return Try(Reply(failure=failure, detail=detail, model=model), usage, fix=fix)


def text_of(file: IO[bytes]) -> str:
    """The end of a file, where the result is."""
    file.seek(max(file.seek(0, os.SEEK_END) - _MOST_BYTES, 0))
    return file.read(_MOST_BYTES).decode(errors="replace")


def _question(prompt: Prompt) -> str:
    how = "Use no tools: all that you need is above. Answer with one JSON object that fits this schema:"
    return f"{prompt.text}\n\n# How to answer\n\n{how}\n{json.dumps(prompt.schema)}\n"


def _kill_tree(pid: int) -> None:
    """The command may be a launcher, whose child does the work."""
    with contextlib.suppress(psutil.Error):
        root = psutil.Process(pid)
        for process in (root, *root.children(recursive=True)):
            with contextlib.suppress(psutil.Error):
                process.kill()
