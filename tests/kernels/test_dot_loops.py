"""No loop of ours overwrites the left operand of a dot that Hopper's tensor cores may still be reading."""

import pytest
import triton


@pytest.mark.skipif(tuple(map(int, triton.__version__.split(".")[:2])) >= (3, 9), reason="this Triton has no such race")
def test_only_the_loop_that_is_written_to_race_does(run_uninterpreted):
    printed = run_uninterpreted("tests.kernels.dot_loops")
    found = dict(line.split(": ") for line in printed.splitlines())
    assert found.pop("computed") == "races"
    assert len(found) > 10 and found == dict.fromkeys(found, "safe")
