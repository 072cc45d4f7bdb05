"""`kernelopt relay`: answering a run's requests away from its device."""

import contextlib
import os
from collections.abc import Collection, Sequence
from dataclasses import dataclass
from pathlib import Path

import msgspec

from kernelopt.errors import Paused, RunBusy
from kernelopt.llm import relay
from kernelopt.llm.exchange import FINAL, Prompt
from kernelopt.llm.gateway import Gateway
from kernelopt.llm.transcript import Transcript
from kernelopt.measure.roofline import Hardware
from kernelopt.search.loop import Coordinator
from kernelopt.search.offline_team import OfflineTeam
from kernelopt.search.stored_steps import LATEST_HARDWARE, StoredSteps
from kernelopt.settings import Settings
from kernelopt.store.files import write_bytes
from kernelopt.store.run import RunDirectory, locked
from kernelopt.store.snapshot import Snapshot
from kernelopt.waiting import together


@dataclass(frozen=True)
class Relayed:
    answered: int
    waiting: list[Path]
    why: str  # the service gave no answer, if it did not


def _waiting(run: RunDirectory, asked: Collection[str] | None) -> list[Prompt]:
    """`asked` has the ids that the search still asks for, where those are known."""
    entries = (entry for entry in Transcript(run.path).entries() if not entry.reply or entry.reply.failure not in FINAL)
    prompts = (entry.prompt for entry in entries if asked is None or entry.prompt.id in asked)
    return [prompt for prompt in prompts if relay.read_answer(run.path, prompt) is None]


async def answer_requests(runs: Sequence[RunDirectory], gateway: Gateway) -> Relayed:
    await gateway.check()
    parts = await together(*(_answer_run(run, gateway) for run in runs))
    paths = [path for part in parts for path in part.waiting]
    return Relayed(sum(part.answered for part in parts), paths, next((part.why for part in parts if part.why), ""))


async def _answer_run(run: RunDirectory, gateway: Gateway) -> Relayed:
    """An answer often leads to more requests, as a plan does to its code. Those are answered too."""
    answered = 0
    failed: dict[str, str] = {}  # why, by request; each is tried once, and does not hold the others up
    while True:
        waiting = _waiting(run, await _advance(run))
        prompts = [prompt for prompt in waiting if prompt.id not in failed]
        if not prompts or gateway.llm.provider == "relay":
            paths = [relay.request_path(run.path, prompt) for prompt in waiting]
            return Relayed(answered, paths, next(iter(failed.values()), ""))
        replies = await together(*(gateway.ask(run.path, prompt) for prompt in prompts))
        for prompt, reply in zip(prompts, replies, strict=True):
            path = relay.answer_path(run.path, prompt)
            if reply.failure is None and not os.path.lexists(path):  # someone may have begun to write one
                write_bytes(path, reply.text.encode())
            if reply.failure not in FINAL:
                failed[prompt.id] = reply.detail.rstrip(".")
        answered += sum(reply.failure in FINAL for reply in replies)


async def _advance(run: RunDirectory) -> set[str] | None:
    """Go through the search on stored steps alone, and give the ids of its requests. A polling run does so itself."""
    run_request = run.read_request()
    settings: Settings = msgspec.structs.replace(
        run_request.settings, llm=msgspec.structs.replace(run_request.settings.llm, relay_wait=0)
    )
    with contextlib.suppress(RunBusy), locked(run.path, patient=False):
        snapshot = Snapshot(run.snapshot)
        team = OfflineTeam(run.path, Gateway(settings), snapshot.get(LATEST_HARDWARE, Hardware))
        with contextlib.suppress(Paused):
            await Coordinator(StoredSteps(team, snapshot, run_request.workload, settings)).optimize()
        return team.asked
    return None
