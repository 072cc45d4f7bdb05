"""One Triton launch as a kernel that Inductor can take: it stands alone, and takes only tensors and integers.

The flat kernel calls the original. Tuples are put together again inside it, and None, functions and other constants
are written into its text.
"""

import ast
import functools
import inspect
import math
import textwrap
import types
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch.utils._sympy.functions import Max, Min
from triton.runtime.interpreter import InterpretedFunction
from triton.runtime.jit import ConstexprFunction
from triton.tools.tensor_descriptor import TensorDescriptor

from kernelopt.compiler import kernel_writes
from kernelopt.compiler.edit_source import load_source
from kernelopt.compiler.graph_edit import EditError
from kernelopt.record import digest

_FUNCTIONS = (triton.JITFunction, InterpretedFunction, ConstexprFunction)
_ALIGNMENT = 16  # Triton vectorises loads only where it sees that sizes and strides are multiples of this
_INT32 = range(-(2**31), 2**31)


class FlatLaunch(NamedTuple):
    kernel: Any  # an autotuner with one configuration, which is how Inductor is told the warps and stages
    arguments: dict[str, Any]  # a descriptor is given as its tensor
    blocks: dict[str, list[int]]  # the block shape of each argument that is a descriptor


def flat_launch(kernel: Any, arguments: Mapping[str, Any], options: Mapping[str, int]) -> FlatLaunch:
    """`arguments` has a value for each of the kernel's parameters. Raises EditError for one that cannot be passed."""
    text, parameters = _Text(), inspect.signature(kernel.fn).parameters
    passed = [
        text.constant(value) if "constexpr" in str(parameters[name].annotation) else text.argument(value)
        for name, value in arguments.items()
    ]
    call = f"{text.constant(kernel)}({', '.join(passed)})"
    flat = text.tensors | {name: each.base for name, each in text.descriptors.items()} | text.integers
    functions = "\n\n".join(text.functions.values())
    blocks = {name: list(each.block_shape) for name, each in text.descriptors.items()}
    dtypes = [str(value.dtype) for value in flat.values() if torch.is_tensor(value)]
    name = f"{kernel.fn.__name__.strip('_')}_{digest(functions, call, dict(options), blocks, dtypes)[:8]}"
    source = (
        f"import triton\nimport triton.language as tl\n\n{functions}\n\n"
        f"@triton.autotune([triton.Config({{}}, **{dict(options)!r})], key=[])\n"
        f"@triton.jit\ndef {name}({', '.join(flat)}):\n    {call}\n"
    )
    tuner = getattr(load_source(source), name)
    kernel_writes.declare(tuner.fn, flat, blocks)
    return FlatLaunch(tuner, flat, blocks)


class _Text:
    """Writes values as expressions, and collects the parameters and the functions that those need."""

    def __init__(self) -> None:
        self.tensors: dict[str, torch.Tensor] = {}
        self.descriptors: dict[str, Any] = {}
        self.integers: dict[str, Any] = {}
        self.functions: dict[str, str] = {}

    def argument(self, value: Any) -> str:
        """With the type that Triton's own launcher would give it."""
        if isinstance(value, tuple):
            return self._tuple(value, [self.argument(item) for item in value])
        if isinstance(value, torch.Tensor):
            return _added(self.tensors, "tensor", _unexpanded(value))
        if isinstance(value, TensorDescriptor):
            described = (*value.shape, *value.strides, getattr(value, "padding", "zero"))
            if str(described) != str((*value.base.shape, *value.base.stride(), "zero")):
                raise EditError("a tensor descriptor does not describe its whole tensor, with zeros beyond it")
            return _added(self.descriptors, "descriptor", value)
        if isinstance(value := _settled(value), bool | float):
            return f"tl.full((), {self.constant(value)}, tl.{'int1' if isinstance(value, bool) else 'float32'})"
        if isinstance(value, torch.SymInt) or (isinstance(value, int) and value != 1):
            cast = f"tl.cast({_added(self.integers, 'integer', value)}, tl.int{32 if _is_int32(value) else 64})"
            return f"{cast} // {_ALIGNMENT} * {_ALIGNMENT}" if _varies_in_aligned_steps(value) else cast
        return self.constant(value)

    def constant(self, value: Any) -> str:
        value = _settled(value.value if isinstance(value, tl.constexpr) else value)
        if isinstance(value, tuple):
            return self._tuple(value, [self.constant(item) for item in value])
        if isinstance(value, float) and not math.isfinite(value):
            return f"float('{value}')"
        if value is None or isinstance(value, bool | int | float | str):
            return repr(value)
        if isinstance(value, tl.dtype):
            return f"tl.{value.codegen_name()}"
        if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool):
            raise EditError("a kernel is compiled for a value that varies with the sizes")
        if isinstance(value, types.ModuleType) and value.__name__.partition(".")[0] == "triton":
            return "tl" if value is tl else value.__name__
        module, name = (getattr(value, part, None) or "" for part in ("__module__", "__name__"))
        if module.startswith("triton.language"):
            return f"tl.{name}" if getattr(tl, name, None) is value else f"{module}.{name}"
        if isinstance(value, _FUNCTIONS):
            name, definitions = _definitions(value)
            self.functions |= definitions
            return name
        raise EditError(f"a kernel takes a {type(value).__name__}")

    def _tuple(self, value: tuple[Any, ...], items: list[str]) -> str:
        """Inductor copies functions but no classes, so a function makes a named tuple's class."""
        listed = f"({''.join(f'{item}, ' for item in items)})"
        if not (fields := getattr(value, "_fields", None)):
            return listed
        name = f"_tuple_{digest(fields)[:8]}"
        self.functions[name] = (
            f"@triton.constexpr_function\ndef {name}():\n"
            f"    from collections import namedtuple\n    return namedtuple({name[1:]!r}, {fields!r})"
        )
        return f"{name}(){listed}"


@functools.cache
def _definitions(function: Any) -> tuple[str, dict[str, str]]:
    """The function's new name, and by name the text of it and of all that it calls."""
    definition, text = ast.parse(textwrap.dedent(inspect.getsource(function.fn))).body[0], _Text()
    assert isinstance(definition, ast.FunctionDef)
    if ast.get_docstring(definition) is not None:  # Inductor puts the text into strings and C++ comments
        definition.body = definition.body[1:] or [ast.Pass()]
    definition.decorator_list, definition.returns = [], None
    _WithoutGlobals(function.fn, text).visit(definition)
    definition.name += f"_{digest(ast.unparse(definition))[:8]}"
    decorator = "constexpr_function" if isinstance(function, ConstexprFunction) else "jit"
    return definition.name, text.functions | {definition.name: f"@triton.{decorator}\n{ast.unparse(definition)}"}


class _WithoutGlobals(ast.NodeTransformer):
    """Writes out what a function reads from its module. Inductor would copy only some of it: not `math.inf`."""

    def __init__(self, function: types.FunctionType, text: _Text) -> None:
        code, cells = function.__code__, function.__closure__ or ()
        own = {*code.co_varnames, *code.co_cellvars}
        self._outer = {name: value for name, value in function.__globals__.items() if name not in own}
        self._outer |= {name: cell.cell_contents for name, cell in zip(code.co_freevars, cells, strict=True)}
        self._text = text

    def visit_Name(self, node: ast.Name) -> ast.AST:
        return self._written(self._outer[node.id]) if node.id in self._outer else node

    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        owner = self._outer.get(node.value.id) if isinstance(node.value, ast.Name) else None
        is_foreign = isinstance(owner, types.ModuleType) and owner.__name__.partition(".")[0] != "triton"
        if is_foreign or (isinstance(owner, tl.constexpr) and node.attr == "value"):
            return self._written(getattr(owner, node.attr))
        return self.generic_visit(node)

    def _written(self, value: Any) -> ast.AST:
        return ast.parse(self._text.constant(value), mode="eval").body


def _added(parameters: dict[str, Any], kind: str, value: Any) -> str:
    parameters[name := f"{kind}{len(parameters)}"] = value
    return name


def _settled(value: Any) -> Any:
    """A plain number in place of a symbolic one that does not vary."""
    if isinstance(value, torch.SymInt | torch.SymFloat | torch.SymBool) and not _simplest(value).free_symbols:
        return value.node.pytype(_simplest(value))
    return value


def _simplest(value: Any) -> Any:
    """A view's strides hold terms such as `min(768, 768 * length)`, which are constant over the range."""
    expression = value.node.expr
    bounds = {term: value.node.shape_env.bound_sympy(term) for term in expression.atoms(Min, Max)}
    return expression.xreplace({term: each.lower for term, each in bounds.items() if each.is_singleton()})


def _varies_in_aligned_steps(value: Any) -> bool:
    """Inductor may not see it, and would compile slower code."""
    return isinstance(value, torch.SymInt) and bool((_simplest(value) / _ALIGNMENT).is_integer)


def _is_int32(value: Any) -> bool:
    if isinstance(value, int):
        return value in _INT32
    bounds = value.node.shape_env.bound_sympy(value.node.expr)
    return bool(bounds.lower >= _INT32[0] and bounds.upper <= _INT32[-1])


def _unexpanded(tensor: torch.Tensor) -> torch.Tensor:
    """The same address, without the repeats that Inductor might write out."""
    for dim, stride in enumerate(tensor.stride()):
        if isinstance(stride, int) and stride == 0:
            tensor = tensor.narrow(dim, 0, 1)
    return tensor
