"""The checks with which an AOTInductor package refuses inputs that it was not built for.

Torch's own run only where an environment variable is set, and compare no size with another. Asserts in the graph
cannot stand in for them, since the compiler drops each one that its assumptions imply.
"""

import contextlib
import contextvars
import functools
import json
from collections.abc import Iterator, Mapping, Sequence
from typing import Any

import sympy  # type: ignore[import-untyped]
from torch._inductor.codegen.cpp_wrapper_cpu import CppWrapperCpu
from torch.utils._sympy.printers import CppPrinter

from kernelopt.errors import KernelOptError
from kernelopt.ir.interface import Dimension, TensorInput
from kernelopt.runtime.examples import strides_at

_WAITING: contextvars.ContextVar[list[str] | None] = contextvars.ContextVar("package_checks", default=None)
_FUNCTIONS = """
static int64_t checked_size(AtenTensorHandle tensor, int64_t dim, const char* refusal) {
    int64_t rank, size;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &rank));
    if (dim >= rank) throw std::runtime_error(refusal);
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_size(tensor, dim, &size));
    return size;
}

static void check_range(int64_t size, int64_t low, int64_t high, const char* refusal) {
    if (size < low || size > high) throw std::runtime_error(refusal + std::to_string(size));
}

static void check_tensor(
    AtenTensorHandle tensor, int32_t dtype, int32_t device,
    std::initializer_list<int64_t> shape, std::initializer_list<int64_t> layout, const char* refusal
) {
    int32_t given_dtype, given_device;
    int64_t rank, *sizes, *strides;
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dtype(tensor, &given_dtype));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_device_type(tensor, &given_device));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_dim(tensor, &rank));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_sizes(tensor, &sizes));
    AOTI_TORCH_ERROR_CODE_CHECK(aoti_torch_get_strides(tensor, &strides));
    bool fits = given_dtype == dtype && given_device == device && rank == static_cast<int64_t>(shape.size());
    for (int64_t dim = 0; fits && dim < rank; ++dim) {
        fits = sizes[dim] == shape.begin()[dim] && (sizes[dim] <= 1 || strides[dim] == layout.begin()[dim]);
    }
    if (!fits) throw std::runtime_error(refusal);
}
"""


@contextlib.contextmanager
def inputs_checked(tensors: Mapping[str, TensorInput], dimensions: Sequence[Dimension]) -> Iterator[None]:
    """Round the compile of one package, whose inputs are these tensors, by name and in order."""
    _watch_inductor()
    waiting = [_source(tensors, dimensions)]
    token = _WAITING.set(waiting)
    try:
        yield
    finally:
        _WAITING.reset(token)
    if waiting:
        raise KernelOptError("This release of torch left the checks of its inputs out of the package.")


def _source(tensors: Mapping[str, TensorInput], dimensions: Sequence[Dimension]) -> str:
    variables = {each.name: sympy.Symbol(f"size{place}", integer=True) for place, each in enumerate(dimensions)}
    unread, lines = {each.name: each for each in dimensions}, []
    for place, (name, tensor) in enumerate(tensors.items()):
        refusal = json.dumps(f"This package takes {name} as {_described(tensor)}")
        for axis in tensor.axes:
            if each := unread.pop(axis.name, None):
                size, outside = variables[each.name], json.dumps(f"This package takes {each}, not ")
                read = f"checked_size(inputs[{place}], {axis.dim}, {refusal})"
                lines.append(f"const int64_t {size} = ({read} - ({axis.offset})) / {axis.scale};")
                lines.append(f"check_range({size}, {each.low}, {each.high}, {outside});")
        shape = tensor.shape_at(variables)
        kinds = f"aoti_torch_dtype_{tensor.like.dtype}(), aoti_torch_device_type_{tensor.like.device}()"
        layout = ", ".join(map(_braced, (shape, strides_at(tensor, shape))))
        lines.append(f"check_tensor(inputs[{place}], {kinds}, {layout}, {refusal});")
    body = "".join(f"    {line}\n" for line in lines)
    instead = "#define __check_inputs_outputs(inputs, outputs) check_verified(inputs)"
    return f"{_FUNCTIONS}\nstatic void check_verified(AtenTensorHandle* inputs) {{\n{body}}}\n{instead}\n"


def _braced(numbers: Sequence[Any]) -> str:
    return f"{{{', '.join(CppPrinter().doprint(sympy.sympify(number)) for number in numbers)}}}"


def _described(tensor: TensorInput) -> str:
    shape = tensor.shape_at({axis.name: sympy.Symbol(axis.name) for axis in tensor.axes})
    return f"{tensor.like.device} {tensor.like.dtype} {list(shape)} with strides {list(strides_at(tensor, shape))}"


@functools.cache
def _watch_inductor() -> None:
    """For the life of the process. Other packages keep torch's own checks."""
    generate = CppWrapperCpu.generate_input_output_runtime_checks

    @functools.wraps(generate)
    def generate_ours(wrapper: Any) -> None:
        generate(wrapper)
        if waiting := _WAITING.get():
            wrapper.prefix.splice(waiting.pop())

    CppWrapperCpu.generate_input_output_runtime_checks = generate_ours
