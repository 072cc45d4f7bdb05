"""A stand-in for the `claude` and `codex` commands, written from their documented options and output.

It records each call in the folder $STAND_IN, and acts on that folder's script.json. That holds, for each field that
a schema may ask for, a list of acts. The last is repeated.
"""

import argparse
import json
import os
import subprocess
import sys
import time
from pathlib import Path

FOLDER = Path(os.environ["STAND_IN"])


def parse(command):
    parser = argparse.ArgumentParser(allow_abbrev=False)
    if command == "claude":
        flags = ("-p", "--strict-mcp-config", "--no-session-persistence")
        valued = ("--output-format", "--json-schema", "--tools", "--model", "--effort", "--max-budget-usd")
    else:
        flags = ("--json", "--skip-git-repo-check", "--ephemeral")
        valued = ("--sandbox", "--output-schema", "-o", "--model")
        parser.add_argument("subcommand", choices=["exec"])
        parser.add_argument("prompt", choices=["-"])
        parser.add_argument("-c", action="append")
    for flag in flags:
        parser.add_argument(flag, action="store_true")
    for option in valued:
        parser.add_argument(option)
    return parser.parse_args()


def claude(options, act):
    tokens = {"input_tokens": 100, "output_tokens": 20, "cache_read_input_tokens": 5}
    result = {"type": "result", "subtype": "success", "is_error": "error" in act}
    if "error" in act:
        result |= {"result": act["error"], "total_cost_usd": 0}
    else:
        result |= {"result": act["answer"], "total_cost_usd": 0.01, "usage": tokens}
        result |= {"result": "", "structured_output": json.loads(act["answer"])} if options.json_schema else {}
    print(json.dumps(result | act.get("fields", {})))


def codex(options, act):
    events = [{"type": "thread.started"}, {"type": "error", "message": "Reconnecting... 1/5"}]
    if "error" in act:
        events.append({"type": "turn.failed", "error": {"message": act["error"]}})
    else:
        tokens = {"input_tokens": 105, "cached_input_tokens": 5, "output_tokens": 20}
        events.append({"type": "turn.completed", "usage": tokens})
        Path(options.o).write_text(act["answer"])
    print("\n".join(map(json.dumps, events)))


def main(command):
    options, prompt = parse(command), sys.stdin.read()
    script = json.loads((FOLDER / "script.json").read_text())
    field = next(name for name in script if name in json.loads(prompt.splitlines()[-1])["properties"])
    earlier = len(list(FOLDER.glob(f"*-{field}.call")))
    act = script[field][min(earlier, len(script[field]) - 1)]
    schema = (
        options.json_schema
        if command == "claude"
        else options.output_schema and Path(options.output_schema).read_text()
    )
    child = subprocess.Popen([sys.executable, "-c", "import time; time.sleep(60)"]) if "hang" in act else None
    call = vars(options) | {"field": field, "input": prompt, "schema": schema and json.loads(schema)}
    call |= {"files": [path.name for path in Path.cwd().iterdir()], "folder": str(Path.cwd())}
    call |= {"max_tokens": os.environ.get("CLAUDE_CODE_MAX_OUTPUT_TOKENS"), "pids": child and [os.getpid(), child.pid]}
    (partial := FOLDER / f"{time.monotonic_ns()}-{field}").write_text(json.dumps(call))
    partial.rename(partial.with_suffix(".call"))
    if child:
        child.wait()
    if "crash" in act:
        sys.exit(act["crash"])
    print(act.get("notice", ""), end="")
    {"claude": claude, "codex": codex}[command](options, act)
    sys.exit("error" in act)


if __name__ == "__main__":
    main(sys.argv.pop(1))
