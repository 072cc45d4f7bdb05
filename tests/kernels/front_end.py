"""Takes each kernel for varying sizes through Triton's front end, which refuses much that its interpreter runs.

Run it as a module, with the interpreter off. It needs no GPU, and prints the names of the kernels.
"""

import functools
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.backends.nvidia.compiler import CUDABackend
from triton.runtime.autotuner import Autotuner

from kernelopt.kernels import epilogue_ops, long_norm, recurrent_steps
from kernelopt.kernels.mean_of_outputs import mean_of_outputs
from kernelopt.kernels.mean_of_pixels import mean_of_pixels
from tests.kernels import pointwise_cases, product_cases, step_cases, strided_cases
from tests.kernels.test_varying_sizes import CASES, attention

H100 = SimpleNamespace(
    get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: GPUTarget("cuda", 90, 32)
)
RUN = triton.JITFunction.run


class Accepted(Exception):
    pass


def translate(kernel, *args, **kwargs):
    try:
        RUN(kernel, *args, **kwargs)
    except Accepted:
        print(kernel.fn.__name__)


if __name__ == "__main__":
    triton.runtime.driver.set_active(H100)
    triton.JITFunction.run, CUDABackend.make_ttir = translate, mock.Mock(side_effect=Accepted)
    for case in (*CASES, functools.partial(attention, varying=False)):
        case(lambda *shape: torch.zeros(shape), 3, 5)
    product_cases.launch_all()
    step_cases.launch_all()
    pointwise_cases.launch_all()
    strided_cases.launch_all()
    for layer in (torch.nn.LSTM(4, 8, 2), torch.nn.GRU(4, 8, bidirectional=True)):
        recurrent_steps.launch(
            torch.zeros(1, 2, 4), [], layer.all_weights, layer.mode, False, layer.bidirectional, True
        )
    long_norm.unchanged, vector = epilogue_ops._epilogue, torch.zeros(1200)
    for area, passes in ((1, 2), (256, 1), (300, 1), (30, 1)):
        rows = {"length": 4 * area, "groups": 1, "area": area, "eps": 1e-5, "block": 256, "passes": passes}
        long_norm.long_norm(torch.zeros(2, 4 * area), vector, reads=["gain"], epilogue="unchanged", **rows)
    for transposed, steps in ((False, []), (True, [["standardize", 2, 1e-5], ["add", None, 2.0], ["div", 2, 1.0]])):
        geometry = {"stride": [1], "padding": [0], "dilation": [1], "groups": 1, "transposed": transposed}
        layer = {"geometry": geometry, "view": {"shape": [1, 2]}, "sizes": [1, 2, 8], "reads": [[[0, 8, 1], [1, 9, 1]]]}
        mean_of_pixels(torch.zeros(1, 2, 9), torch.zeros(2, 2, 2), torch.zeros(2), steps=steps, **layer)
    offsets = [["add", 2, 1.0], ["mul", None, 0.5], ["add", 3, -1.0]]
    for steps in ([], offsets):
        with mock.patch.object(Autotuner, "_bench", lambda *_, **__: [0.0]):
            tensors = torch.zeros(5, 40), torch.zeros(24, 40).T, torch.zeros(24), torch.zeros(())
            mean_of_outputs(*tensors, steps=steps, view={"shape": [5]})
