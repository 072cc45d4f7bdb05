import os

import pytest

from kernelopt.errors import InputError, KernelOptError
from kernelopt.exporting.process import Died, in_fresh_process
from kernelopt.exporting.records import Skipped
from kernelopt.workers.environment import package_path

STEP = """
import os, time
from kernelopt.errors import InputError
from kernelopt.exporting.records import Skipped

def perform(job: Skipped):
    print("some output", flush=True)
    exec(job.reason)
"""


@pytest.mark.parametrize(
    ("statement", "error", "status", "message"),
    [
        ("raise InputError('Mend it.')", InputError, 2, "^Mend it.$"),
        ("1 / 0", KernelOptError, 4, "^ZeroDivisionError"),
        ("os._exit(9)", Died, 4, "status 9. some output"),
        ("time.sleep(600)", Died, 4, "no answer within 1 s"),
    ],
)
def test_each_way_that_a_step_fails_is_told_apart(tmp_path, statement, error, status, message):
    (tmp_path / "step.py").write_text(STEP)
    environment = os.environ | {"PYTHONPATH": package_path({"PYTHONPATH": str(tmp_path)})}
    with pytest.raises(error, match=message) as raised:
        in_fresh_process("step", Skipped("", statement), Skipped, environment, 1 if "sleep" in statement else None)
    assert raised.value.exit_status == status
