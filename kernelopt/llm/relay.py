"""The relay: LLM requests as readable files, for a machine with no network. Anyone may write the answers."""

import json
import time
from pathlib import Path

from kernelopt.llm.exchange import Prompt, Reply
from kernelopt.store.files import write_bytes
from kernelopt.text import decoded

_SETTLE_SECONDS = 1.0  # a younger answer may still be being written


def request_path(run: Path, prompt: Prompt) -> Path:
    return run / "relay" / f"{prompt.id}.request.md"


def answer_path(run: Path, prompt: Prompt) -> Path:
    return run / "relay" / f"{prompt.id}.answer.md"


def write_request(run: Path, prompt: Prompt) -> None:
    parts = [
        prompt.text,
        "# How to answer",
        f"Write the file `{answer_path(run, prompt).name}`, in the folder of this one. "
        "It holds one JSON object, bare or in a fenced `json` block, that fits this schema:",
        f"```json\n{json.dumps(prompt.schema)}\n```",
    ]
    if "source" in prompt.schema["properties"]:
        parts.append("You may leave `source` out of the object, and give it unescaped in a fenced `python` block.")
    write_bytes(request_path(run, prompt), "\n\n".join(part.strip() for part in parts).encode() + b"\n")


def read_answer(run: Path, prompt: Prompt) -> Reply | None:
    path = answer_path(run, prompt)
    if not path.is_file():
        return None
    time.sleep(min(max(path.stat().st_mtime + _SETTLE_SECONDS - time.time(), 0), _SETTLE_SECONDS))
    text = decoded(path.read_bytes(), "replace")
    return Reply(text, model="relay") if text.strip() else None
