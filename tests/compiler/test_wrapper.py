"""The recorded wrappers are torch 2.11's, for a GPU. Their `call` runs here on tensors without data."""

import ast
import contextlib
import textwrap
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

from kernelopt.compiler.kernel_edit import apart, instrument, replace_launches
from kernelopt.ir.dispatch_map import Call, DispatchMap
from kernelopt.ir.recipe import KernelEdit
from kernelopt.ir.wrapper import Wrapper

RECORDED = Path(__file__).parents[1] / "recorded"
CONV = (RECORDED / "inductor_conv_groupnorm_pool.txt").read_text()
MLP = (RECORDED / "inductor_mlp_block.txt").read_text()


def hashes(source):
    return [kernel.hash for kernel in Wrapper(source).kernels.values()]


def edit_for(source, *kernels):
    return KernelEdit("edit", "llm", "", tuple(hashes(source)[index] for index in kernels))


def groups_of(source, programs=None):
    calls = [
        Call(programs[index] if programs else 0, launch.kind, launch.name, (), launch.reads, launch.writes, (), 1, 0, 0)
        for index, launch in enumerate(Wrapper(source).launches)
    ]
    return DispatchMap((), tuple(calls), {}).fusible_groups()


def with_call(body):
    """A wrapper of two kernels, `first` and `second`, that each read one buffer and write another."""
    kernel = "{0} = async_compile.triton('{0}', 'def {0}(in_ptr0, out_ptr0): {0}_body')\n"
    call = textwrap.indent("\n".join(["arg0_1, = args", *body]), "    ")
    return f"{kernel.format('first')}{kernel.format('second')}def call(self, args):\n{call}\n"


def execute(source, inputs, **names):
    function = next(node for node in ast.walk(ast.parse(source)) if getattr(node, "name", "") == "call")
    scope = {"kernelopt_apart": apart, **names}
    exec(ast.unparse(function), scope)
    return scope["call"](None, inputs)


def run_conv(source):
    """Each call that the wrapper makes, with its arguments, and the wrapper's result."""
    made = []

    def recording(name, result=None):
        return lambda *args, **kwargs: made.append((name, args)) or result

    def empty(shape, strides, dtype):
        return torch.empty_strided(shape, strides, device="meta")

    cuda = SimpleNamespace(_DeviceGuard=contextlib.nullcontext, set_device=int)
    (result,) = execute(
        source,
        ["weight", "bias", "x", "gamma", "beta"],
        torch=SimpleNamespace(cuda=cuda, float32=None),
        assert_size_stride=lambda *args: None,
        get_raw_stream=int,
        empty_strided_cuda=empty,
        extern_kernels=SimpleNamespace(convolution=recording("convolution", empty((2,), (1,), None))),
        kernelopt_launch_0=recording("edit"),
        kernelopt_probe=lambda number, function, *args, **kwargs: recording(number)() or function(*args, **kwargs),
        **{name: SimpleNamespace(run=recording(f"kernel {name[-1]}")) for name in Wrapper(CONV).kernels},
    )
    return made, result


def test_calls_are_listed_with_their_buffers_through_views_and_reuse():
    assert [(launch.kind, launch.reads, launch.writes) for launch in Wrapper(MLP).launches] == [
        ("triton", ("arg2_1", "arg0_1", "arg1_1"), ("buf3",)),
        ("vendor", ("buf3", "arg3_1"), ("buf4",)),
        ("triton", ("buf4", "arg4_1"), ("buf5",)),
        ("vendor", ("buf5", "arg5_1"), ("buf6",)),
        ("triton", ("buf6", "arg2_1", "arg6_1"), ("buf9",)),
    ]


def test_calls_know_their_source_ops():
    convolution, norm = Wrapper(CONV).launches[2:4]
    assert (convolution.name, convolution.source_ops) == ("convolution", ("aten.convolution",))
    assert norm.source_ops == ("aten.convolution", "aten.native_group_norm")


def test_a_kernel_hash_survives_renumbering():
    renumbered = MLP.replace("gelu_1", "gelu_17").replace("layer_norm_0", "other_3").replace("buf", "buf1")
    assert set(Wrapper(renumbered).kernels) != set(Wrapper(MLP).kernels)
    assert hashes(renumbered) == hashes(MLP)
    (launch_site,) = replace_launches(renumbered, [edit_for(MLP, 1)])[1]
    assert launch_site.replaced[0].name == "triton_poi_fused_addmm_gelu_17"


@pytest.mark.parametrize(
    ("old", "new"),
    [("xnumel = 16777216", "xnumel = 16"), ("'*fp32', 'in_ptr0': '*fp32', 'xn", "'*fp16', 'in_ptr0': '*fp32', 'xn")],
)
def test_a_kernel_hash_changes_with_the_body_and_the_argument_types(old, new):
    assert [a == b for a, b in zip(hashes(MLP), hashes(MLP.replace(old, new)), strict=True)] == [True, False, True]


def test_fusible_groups_share_buffers_and_stop_at_vendor_calls_and_graph_breaks():
    assert groups_of(CONV) == [(3, 4, 5)]
    assert groups_of(CONV, programs=[0, 0, 0, 0, 0, 1]) == [(3, 4)]
    assert groups_of(MLP) == []
    assert DispatchMap((), (), {}).fusible_groups() == []


def test_one_kernel_is_replaced_and_gets_its_arguments():
    source, (launch_site,) = replace_launches(CONV, [edit_for(CONV, 4)])
    made, result = run_conv(source)
    assert [name for name, _ in made] == ["kernel 0", "kernel 1", "convolution", "kernel 2", "kernel 3", "edit"]
    normalized, pooled, *sizes = made[-1][1]
    assert normalized is made[-2][1][0] and pooled is result and sizes == [254016, 64]
    assert launch_site.needed == {"buf7"}


def test_a_group_is_one_call_with_all_arguments_even_those_deleted_in_between():
    source, (launch_site,) = replace_launches(CONV, [edit_for(CONV, 2, 3, 4)])
    made, result = run_conv(source)
    assert [name for name, _ in made] == ["kernel 0", "kernel 1", "convolution", "edit"]
    stock = [argument for _, arguments in run_conv(CONV)[0][3:] for argument in arguments]
    assert list(map(repr, made[-1][1])) == list(map(repr, stock))
    assert made[-1][1][-3] is result
    assert launch_site.needed == {"buf7"}
    assert [launch.kind for launch in Wrapper(source).launches] == ["triton", "triton", "vendor", "edit"]


@pytest.mark.parametrize("kernels", [(1, 2), (2, 4), (3, 2)], ids=["across a vendor call", "with a gap", "reversed"])
def test_only_adjacent_kernels_in_order_are_a_group(kernels):
    source, launch_sites = replace_launches(CONV, [edit_for(CONV, *kernels)])
    assert launch_sites == []
    assert source == ast.unparse(ast.parse(CONV))


def test_every_launch_of_a_kernel_is_replaced():
    source = with_call(["first.run(arg0_1, buf0)", "second.run(buf0, buf1)", "first.run(buf1, buf2)"])
    edited, _ = replace_launches(source, [edit_for(source, 0)])
    assert [launch.kind for launch in Wrapper(edited).launches] == ["edit", "triton", "edit"]


@pytest.mark.parametrize(
    ("before", "after", "needed"),
    [
        ("", "return (buf1,)", False),
        ("", "buf2 = buf0; del buf0\nextern_kernels.mm(buf1, buf1, out=buf2)\nreturn (buf2,)", False),
        ("", "return (buf0, buf1)", True),
        ("", "buf2 = buf0; del buf0\nextern_kernels.mm(buf1, buf2, out=buf3)", True),
        ("", "buf2 = reinterpret_tensor(buf0, (2,), (1,), 0)\nreturn (buf2,)", True),
        ("", "buf2 = torch.ops.aten.cat.default([buf0, buf1])", True),
        ("", "arg0_1.copy_(buf0)", True),
        ("", "first.run(buf1, buf0)", True),
        ("buf0 = reinterpret_tensor(buf9, (2,), (1,), 0)", "return (buf9,)", True),
        ("buf0 = arg0_1", "return (buf1,)", True),
    ],
)
def test_a_group_must_write_an_intermediate_that_anything_else_can_see(before, after, needed):
    source = with_call([before, "first.run(arg0_1, buf0)", "second.run(buf0, buf1)", after])
    (launch_site,) = replace_launches(source, [edit_for(source, 0, 1)])[1]
    assert launch_site.needed == ({"buf0", "buf1"} if needed else {"buf1"})


def test_a_group_must_write_an_input_that_its_members_write():
    source = with_call(["first.run(buf0, arg0_1)", "second.run(arg0_1, buf1)"])
    assert replace_launches(source, [edit_for(source, 0, 1)])[1][0].needed == {"arg0_1", "buf1"}


def run_fused(body, launch, x):
    source = with_call(body)
    return execute(replace_launches(source, [edit_for(source, 0, 1)])[0], [x], torch=torch, kernelopt_launch_0=launch)


def test_a_fused_output_does_not_reuse_a_buffer_that_the_group_still_reads():
    def launch(source, middle, same_middle, target):
        target.zero_().add_(source)

    body = ["buf0 = arg0_1 + 1; buf1 = torch.empty(2)", "first.run(buf0, buf1)", "buf2 = buf0; del buf0"]
    assert run_fused([*body, "second.run(buf1, buf2)", "return buf2"], launch, torch.ones(2)).tolist() == [2, 2]


def test_a_fused_write_to_an_input_reaches_the_caller():
    x = torch.ones(2)
    body = ["buf0 = torch.empty(2)", "first.run(arg0_1, buf0)", "second.run(buf0, arg0_1)"]
    run_fused(body, lambda source, middle, same_middle, target: target.copy_(source + 1), x)
    assert x.tolist() == [2, 2]


def test_an_instrumented_wrapper_makes_each_call_through_the_probe():
    names = [name for name, _ in run_conv(instrument(CONV))[0]]
    assert names[::2] == list(range(6))
    assert names[1::2] == [name for name, _ in run_conv(CONV)[0]]
