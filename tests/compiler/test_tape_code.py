"""A replay ends in the very call of C that Triton's own launcher makes. Only that C function is a stand-in."""

from types import SimpleNamespace

import pytest
import torch
from triton.backends.nvidia import driver
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelopt.compiler import tape_code
from kernelopt.compiler.launch_tape import Tape
from kernelopt.compiler.raw_launch import Launch, Pointer, described
from kernelopt.compiler.tape_code import Code, Form, Terms, replay_of

SIGNATURE = {"rows": "tensordesc<fp32[4, 4]>", "pair": ("*fp32", "i32"), "count": "i32", "BLOCK": "constexpr"}


def compiled_kernel(calls, scratch=0):
    launcher = object.__new__(driver.CudaLauncher)
    launch = driver.wrap_handle_tensordesc(lambda *arguments: calls.append(arguments), SIGNATURE, [])
    sizes = {f"{kind}_scratch_{what}": 0 for kind in ("global", "profile") for what in ("size", "align")}
    vars(launcher).update(sizes, launch=launch, num_ctas=1, launch_cooperative_grid=False, launch_pdl=True)
    vars(launcher).update(arg_annotations=["annotations"], kernel_signature=b"types", global_scratch_size=scratch)
    launcher.gsan_enabled = False
    return SimpleNamespace(run=launcher, function=77, packed_metadata=(4, 1, 0))


def addresses(value):
    if isinstance(value, tuple | list):
        return type(value)(map(addresses, value))
    return value.data_ptr() if hasattr(value, "data_ptr") else value


@pytest.mark.parametrize("scratch", [0, 8])
def test_each_size_and_address_reaches_the_launcher_as_triton_would_pass_it(scratch, monkeypatch):
    monkeypatch.setattr(driver._allocation, "_allocator", SimpleNamespace(get=lambda: lambda size, *_: size))
    monkeypatch.setitem(tape_code.SYMPY_INTERP, "stream", 5)  # a CPU has none
    monkeypatch.setattr("triton.runtime.driver._active", SimpleNamespace())  # Triton 3.9 asks for its driver
    calls, example, rows = [], torch.zeros(6, 8), Code("rows")
    kernel, pointer = compiled_kernel(calls, scratch), Pointer(0, 0, torch.float32, 0)
    descriptor = described(TensorDescriptor.from_tensor(example, [4, 4]), pointer, (rows, 8), (8, 1))
    arguments = descriptor, (pointer._replace(offset=Code("last")), 3), rows, 4
    tape = Tape([], [Launch(None, kernel, (rows, 1, 1), arguments)], [0])
    form = Form.of([example])._replace(numbers=(None, 8, 8, 1))
    replay = replay_of(tape, form, Terms(["rows"], ["rows < 10"], [("last", "32 * (rows - 1)")]))
    memory = torch.zeros(20, 8)
    for x in (example, memory[:9], memory[:7], memory[2:9], example):
        assert replay(x)[0] is x
        given = TensorDescriptor.from_tensor(x, [4, 4]), (x[-1], 3), len(x), 4
        kernel.run(len(x), 1, 1, 5, 77, (4, 1, 0), None, None, None, *given)
        assert addresses(calls[-2]) == addresses(calls[-1])
    others = memory, memory[:1], memory[:6, :4], memory.view(-1)[1:49].view(6, 8), example.double(), example[None]
    assert [replay(x) for x in others] == [None] * len(others)
    assert len(calls) == 10
