"""No loop of ours overwrites the left operand of a dot that Hopper's tensor cores may still be reading."""

import os
import subprocess
import sys
from pathlib import Path

import pytest
import triton


@pytest.mark.skipif(tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9), reason="this Triton has no such race")
def test_only_the_loop_that_is_written_to_race_does(tmp_path):
    environment = os.environ | {"TRITON_INTERPRET": "0", "TRITON_CACHE_DIR": str(tmp_path)}
    command, root = [sys.executable, "-m", "tests.kernels.dot_loops"], Path(__file__).parents[2]
    done = subprocess.run(command, cwd=root, env=environment, capture_output=True, text=True, check=False)
    assert done.returncode == 0, done.stderr
    found = dict(line.split(": ") for line in done.stdout.splitlines())
    assert found.pop("computed") == "races"
    assert len(found) > 10 and found == dict.fromkeys(found, "safe")
