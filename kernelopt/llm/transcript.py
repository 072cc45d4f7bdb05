"""The transcript: every prompt and reply of a run, one file for each exchange."""

from pathlib import Path

from kernelopt.llm.exchange import Prompt, Reply, Usage
from kernelopt.record import FORMAT_VERSION, Record
from kernelopt.store.files import read_json, write_json


class Entry(Record, frozen=True):
    prompt: Prompt
    reply: Reply | None = None  # none yet, in a relayed run
    usage: Usage = Usage()  # of every try, failed ones too
    format_version: int = FORMAT_VERSION


class Transcript:
    def __init__(self, run: Path) -> None:
        self._folder = run / "llm"

    def get(self, prompt_id: str) -> Entry | None:
        path = self._folder / f"{prompt_id}.json"
        return read_json(path, Entry, "stored exchange") if path.exists() else None

    def put(self, entry: Entry) -> None:
        write_json(self._folder / f"{entry.prompt.id}.json", entry)

    def entries(self) -> list[Entry]:
        return [read_json(path, Entry, "stored exchange") for path in sorted(self._folder.glob("*.json"))]
