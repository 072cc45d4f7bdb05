"""The functions of `kernelopt.kernels` that an LLM is offered for a region, described from their own source."""

import ast
import functools
from collections.abc import Iterable, Iterator
from typing import NamedTuple

from kernelopt.ir.graph import CONVOLUTION_OPS, Op
from kernelopt.rules.matching.views import SIXTEEN_BITS
from kernelopt.rules.proposal import kernel_source
from kernelopt.workers.client import Setup

_TENSOR_CORES = (8, 0)
_FEW_ROWS = 16


class Offer(NamedTuple):
    module: str
    function: str
    summary: str  # the first line of its file's docstring
    signature: str
    docstring: str


def offers_for(ops: Iterable[Op], setup: Setup) -> list[Offer]:
    if not setup.settings.search.own_kernels or (setup.hardware.capability or (0, 0)) < _TENSOR_CORES:
        return []
    editable = (op for op in ops if setup.settings.vendor == "replace" or not op.is_vendor)
    return [_offer(*pair) for pair in dict.fromkeys(pair for op in editable for pair in _functions_for(op))]


def _functions_for(op: Op) -> Iterator[tuple[str, str]]:
    if op.type and op.kind in ("mm", "addmm", "bmm", "baddbmm"):
        is_plain, is_wide = len(op.tensor.shape) == 2, op.tensor.dtype == "float32"
        if is_plain and op.tensor.shape[0] <= _FEW_ROWS:
            yield "few_rows", "few_rows"
        elif is_wide:
            yield "split_matmul", "matmul"
            yield from [("split_products", "split_products")] * is_plain
        elif is_plain and op.tensor.dtype in SIXTEEN_BITS:
            yield "narrow_products", "products"
    elif op.kind in CONVOLUTION_OPS:
        yield "implicit_gemm", "convolution"
        yield from [("depthwise", "convolution")] * (op.args["groups"] > 1)
    elif "attention" in op.kind or op.kind in ("_softmax", "_safe_softmax"):
        yield "tiled_attention", "attention"
    elif op.kind.startswith(("avg_pool", "max_pool")):
        yield "pooling", "pool"
    elif op.kind in ("cumsum", "cumprod"):
        yield "scan", "scan"


@functools.cache
def _offer(module: str, function: str) -> Offer:
    tree = ast.parse(kernel_source(module))
    (node,) = (each for each in tree.body if isinstance(each, ast.FunctionDef) and each.name == function)
    summary = (ast.get_docstring(tree) or "").partition("\n")[0]
    signature = f"{function}({ast.unparse(node.args)})".replace("torch.Tensor", "Tensor")
    return Offer(module, function, summary, signature, " ".join((ast.get_docstring(node) or "").split()))
