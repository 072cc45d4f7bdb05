"""A whole CPU search against a llama.cpp server, which this starts on loopback and stops again.

    python -m benchmarks.local_llm MODEL.gguf [--server PATH] [--context 8192] [--max-tokens 256] [--first-plan]

A small model's answers are poor, so this shows that the search survives them and costs nothing, and not a speedup.
Such a model may never write a usable plan. --first-plan relays one, so that it is asked for code and a lesson too.
It prints one JSON object, and exits with 1 unless the search ended in a verdict at 0 dollars.
"""

import argparse
import contextlib
import json
import os
import shutil
import socket
import subprocess
import sys
import tempfile
import time
import urllib.request
from collections import Counter
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from kernelopt.errors import AwaitingRelay
from kernelopt.llm.relay import answer_path
from kernelopt.llm.transcript import Transcript

PROBLEM = Path(__file__).parents[1] / "examples" / "pooled_scorer.py"
FIRST_PLAN = {
    "name": "average the weight first",
    "kind": "graph",
    "target": ["t", "addmm", "div", "mean"],
    "direction": "algebra",
    "approach": "Average the weight's rows and the bias, and then take one matrix-vector product.",
    "evidence": "Only the mean of the product is read.",
    "predicted_gain": 10,
}
START_SECONDS = 300
SETTINGS = """\
memory = "run"
search = {{ iterations = 2, plans = 1, beam = 1, retries = 2 }}
timing = {{ modes = ["eager", "default"] }}
llm = {{ concurrency = 1, max_tokens = {max_tokens} }}
"""


@contextlib.contextmanager
def served(options: argparse.Namespace, log: Path) -> Iterator[str]:
    """Yields the server's address, once it has loaded the model."""
    with socket.socket() as unused:
        unused.bind(("127.0.0.1", 0))
        port = unused.getsockname()[1]
    command = [options.server, "--model", options.model, "--host", "127.0.0.1", "--port", port, "--offline"]
    command += ["--ctx-size", options.context, "--threads", options.threads, "--parallel", 1, "--seed", options.seed]
    command += ["--flash-attn", "off"]  # on a CPU it is the slower way
    environment = os.environ | {"OMP_NUM_THREADS": str(options.threads)}
    with log.open("wb") as output:
        server = subprocess.Popen(list(map(str, command)), stdout=output, stderr=output, env=environment)
    try:
        url, deadline = f"http://127.0.0.1:{port}", time.monotonic() + START_SECONDS
        while not _is_ready(url):
            if server.poll() is not None or time.monotonic() > deadline:
                sys.exit(f"The server did not start:\n{log.read_text(errors='replace')[-1000:]}")
            time.sleep(0.5)
        yield url
    finally:
        server.kill()
        server.wait()


def _is_ready(url: str) -> bool:
    direct = urllib.request.build_opener(urllib.request.ProxyHandler({}))
    with contextlib.suppress(OSError), direct.open(f"{url}/health", timeout=5):
        return True
    return False


def _kernelopt(*arguments: object, status: int = 0) -> Any:
    keyless = {name: value for name, value in os.environ.items() if not name.startswith("ANTHROPIC_")}
    command = [sys.executable, "-m", "kernelopt", *map(str, arguments), "--json"]
    ended = subprocess.run(command, stdout=subprocess.PIPE, env=keyless | {"no_proxy": "127.0.0.1"})
    if ended.returncode != status:
        sys.exit(f"The search ended with status {ended.returncode}.")
    return json.loads(ended.stdout)


def search(options: argparse.Namespace, url: str, folder: Path) -> dict[str, Any]:
    run = options.out or folder / "run"
    (config := folder / "settings.toml").write_text(SETTINGS.format(max_tokens=options.max_tokens))
    start = ["optimize", PROBLEM, "--device", "cpu", "--effort", "quick", "--config", config, "--out", run]
    start += [] if options.rules else ["--no-rules"]
    if options.first_plan:
        _kernelopt(*start, "--llm", "relay", status=AwaitingRelay.exit_status)
        (entry,) = Transcript(run).entries()
        answer_path(run, entry.prompt).write_text(json.dumps({"plans": [FIRST_PLAN]}))
        start = ["resume", run]
    result = _kernelopt(*start, "--llm", "anthropic", "--llm-base-url", url, "--budget-usd", "0.01")
    asked = (entry for entry in Transcript(run).entries() if entry.reply and entry.reply.model != "relay")
    replies = Counter(f"{entry.prompt.role}: {entry.reply.failure or 'whole'}" for entry in asked)
    kept = ("outcome", "cause", "reason", "speedup", "edits", "candidates", "device", "wall_seconds", "llm")
    return {key: result[key] for key in kept} | {"replies": replies}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
    parser.add_argument("model", type=Path, help="a GGUF file")
    parser.add_argument("--server", default="llama-server")
    parser.add_argument("--context", type=int, default=8192)
    parser.add_argument("--max-tokens", type=int, default=256)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--rules", action="store_true", help="let the built-in rules plan too")
    parser.add_argument("--first-plan", action="store_true", help="give the first plan, and not ask for it")
    parser.add_argument("--out", type=Path, help="keep the run here")
    options = parser.parse_args()
    if not shutil.which(options.server):
        parser.error(f"there is no {options.server}. Install llama.cpp, or give its path with --server")
    version = subprocess.run([options.server, "--version"], capture_output=True, text=True).stderr
    with tempfile.TemporaryDirectory() as folder, served(options, Path(folder, "server.log")) as url:
        found = search(options, url, Path(folder))
    server = next((line for line in version.splitlines() if line.startswith("version")), None)
    setup = {"llama.cpp": server, "model": options.model.name, "context": options.context}
    chosen = {name: getattr(options, name) for name in ("max_tokens", "threads", "rules", "first_plan")}
    print(json.dumps(setup | chosen | found))
    sys.exit(0 if found["replies"] and found["llm"]["dollars"] == 0 else 1)


if __name__ == "__main__":
    main()
