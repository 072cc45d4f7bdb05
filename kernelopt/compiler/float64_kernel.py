"""A float64 copy of an Inductor Triton kernel: the truth that a kernel edit is held to."""

import ast
from typing import Any

_NARROW = ("float32", "float16", "bfloat16")
_SIGNATURES = {"*fp32": "*fp64", "*fp16": "*fp64", "*bf16": "*fp64", "fp32": "fp64"}
_TUNING = ("max_autotune", "max_autotune_pointwise", "coordinate_descent_tuning", "autotune_pointwise")


class _Widen(ast.NodeTransformer):
    def visit_Attribute(self, node: ast.Attribute) -> ast.AST:
        if node.attr in _NARROW and isinstance(node.value, ast.Name) and node.value.id == "tl":
            node.attr = "float64"
        return self.generic_visit(node)

    def visit_Constant(self, node: ast.Constant) -> ast.AST:
        return ast.Constant(_SIGNATURES[node.value]) if node.value in _SIGNATURES else node

    def visit_Dict(self, node: ast.Dict) -> ast.AST:
        for index, key in enumerate(node.keys):
            if isinstance(key, ast.Constant) and key.value in _TUNING:
                node.values[index] = ast.Constant(False)
        return self.generic_visit(node)

    def visit_Call(self, node: ast.Call) -> ast.AST:
        if ast.unparse(node.func) in ("tl.sqrt_rn", "triton.language.sqrt_rn"):  # exists for float32 only
            node.func = ast.parse("libdevice.sqrt", mode="eval").body
        elif ast.unparse(node.func) in ("tl.div_rn", "triton.language.div_rn"):
            return self.visit(ast.BinOp(node.args[0], ast.Div(), node.args[1]))
        return self.generic_visit(node)


def widened(kernel_source: str) -> str:
    return ast.unparse(_Widen().visit(ast.parse(kernel_source)))


def compile_kernel(name: str, source: str) -> Any:
    """An object with the `run` method that the wrapper calls."""
    from torch._inductor.async_compile import AsyncCompile

    compiler = AsyncCompile()
    scope = {name: compiler.triton(name, source, device_str="cuda")}
    compiler.wait(scope)
    return scope[name]
