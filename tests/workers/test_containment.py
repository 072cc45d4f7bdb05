"""An accident costs the candidate that had it, and no other."""

import pytest

from kernelopt.workers.environment import worker_environment

IMPORTS = "import ctypes, os, resource, time"
ACCIDENTS = {
    "segfault": ("resource.setrlimit(resource.RLIMIT_CORE, (0, 0))\nctypes.string_at(0)", {}, "ended by SIGSEGV"),
    "memory": ("held = torch.ones(2**28)\ntime.sleep(60)", {"memory_gb": 1}, "used over 1 GiB of host memory"),
    "printing": ("while True:\n    print('x' * 1000)", {"output_mb": 1}, "printed over 1 MiB"),
    "busy loop": ("while True:\n    pass", {"run_seconds": 3}, "gave no result within 3 s"),
}


@pytest.mark.parametrize("name", ACCIDENTS)
def test_the_candidate_after_an_accident_is_verified_normally(verify, pair, name):
    accident, limits, reason = ACCIDENTS[name]
    result = verify(pair("return x + 1", accident, top=IMPORTS), limits=limits)
    assert (result.correct, result.failed_gate) == (False, 1)
    assert reason in result.reason
    after = verify(pair("return x + 1", "return 1 + x"))
    assert after.correct, after.reason


def test_a_worker_has_no_credentials_in_its_environment(verify, pair):
    new = "raise ValueError([name for name in os.environ if name in ('PATH', 'SERVICE_API_KEY')])"
    assert "ValueError: ['PATH']" in verify(pair("return x + 1", new, top=IMPORTS)).reason


def test_secrets_are_left_out_even_under_a_prefix_that_is_kept():
    base = dict.fromkeys(("TORCH_HUB_TOKEN", "NVIDIA_API_KEY", "HF_TOKEN", "DATABASE_URL", "TORCH_LOGS"), "dummy")
    assert base.keys() & worker_environment(base, "cpu", None).keys() == {"TORCH_LOGS"}
