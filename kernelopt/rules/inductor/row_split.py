"""Read a long row once: f(x, reduce(x)) = f(chunk, combine(reduce(chunk) for each chunk)), chunk by chunk.

Inductor gives a row to one program, which loops over it once for each reduction and once more for the
output. Here each chunk has a program that keeps it in registers, and the programs of a row trade partial
results. A softmax or a norm then moves two units of memory instead of three.
"""

import ast
from typing import Any, NamedTuple

from kernelopt.rules.inductor.kernel_syntax import NotUnderstood, callee, require, statement, targets, used_imports
from kernelopt.rules.inductor.row_split_loops import Flattener
from kernelopt.rules.proposal import kernel_source

# Elements. Shorter rows are still in cache when Inductor reads them again.
MIN_ROW_LENGTH = 16384
# Elements a program, and warps; best guess first. Larger tiles leave too few resident to hide the wait.
TILES = ((8192, 4), (16384, 4), (8192, 8), (16384, 8))
MAX_BLOCK = max(block for block, _ in TILES)


class RowSplit(NamedTuple):
    """A kernel rewritten so that many programs share each row."""

    source: str  # a module that defines launch(*args, block, num_warps)
    row_length: int


def split_rows(kernel_source: str) -> RowSplit | None:
    """Rewrite the text of one `async_compile.triton` call, or return None if the rule does not apply."""
    try:
        return _rewrite(ast.parse(kernel_source))
    except (NotUnderstood, SyntaxError):
        return None


def launch_settings(row_length: int, multiprocessors: int) -> list[dict[str, int]]:
    """Up to three keyword sets for `launch`, best guess first."""
    if row_length < MIN_ROW_LENGTH:
        return []
    # A row's programs must all be resident. One fits on each multiprocessor; half is a margin.
    safe = [(block, warps) for block, warps in TILES if row_length <= block * (multiprocessors // 2)]
    return [{"block": block, "num_warps": warps} for block, warps in safe[:3]]


def _rewrite(module: ast.Module) -> RowSplit:
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    require(len(functions) == 1)
    kernel = functions[0]
    require([callee(node) for node in kernel.decorator_list] == ["triton_heuristics.reduction", ""])
    pointers = _pointers(kernel)
    row_length = _row_length(kernel)
    flat = Flattener(pointers, row_length)
    flat.flatten(kernel.body)
    require(flat.masked or row_length % MAX_BLOCK == 0)

    parameters = ", ".join([*pointers, "workspace"])
    constants = ", ".join(f"{name}: tl.constexpr" for name in ("XBLOCK", "R0_BLOCK", "CHUNKS", "LANES"))
    rewritten = _function(
        f"@triton.jit\ndef {kernel.name}({parameters}, {constants})",
        statement(f"row, chunk, boards = claim_chunk(workspace, CHUNKS, {flat.exchanges})"),
        statement("r0_offset = chunk * R0_BLOCK"),
        *flat.body,
    )
    fp_fusion = _metadata(kernel, "enable_fp_fusion", True)
    facts = f"exchanges={flat.exchanges}, masked={flat.masked}, fp_fusion={fp_fusion}"
    launch = _function(
        "def launch(*args, block: int, num_warps: int) -> None",
        statement(f"launch_chunks({kernel.name}, args, block, num_warps, {facts})"),
    )
    exchange = kernel_source("row_exchange")
    imports = "\n".join(map(ast.unparse, used_imports(module, [rewritten])))
    parts = [exchange.rstrip(), imports, ast.unparse(rewritten), ast.unparse(launch)]
    return RowSplit("\n\n\n".join(parts) + "\n", row_length)


def _metadata(kernel: ast.FunctionDef, key: str, default: Any) -> Any:
    """A literal entry of the decorator's `triton_meta` or `inductor_meta`."""
    for node in ast.walk(kernel.decorator_list[0]):
        if isinstance(node, ast.Dict):
            for name, value in zip(node.keys, node.values, strict=True):
                if isinstance(name, ast.Constant) and name.value == key:
                    try:
                        return ast.literal_eval(value)
                    except ValueError:
                        raise NotUnderstood from None
    return default


def _pointers(kernel: ast.FunctionDef) -> list[str]:
    names = [argument.arg for argument in kernel.args.args]
    require(names[-4:] == ["xnumel", "r0_numel", "XBLOCK", "R0_BLOCK"])
    require(_metadata(kernel, "grid_type", None) == "Grid1D" and not _metadata(kernel, "disable_ftz", False))
    # Triton would infer a scalar's type from its value, which may be narrower than Inductor declared.
    signature = _metadata(kernel, "signature", {})
    require(all(signature.get(name, "").startswith("*") for name in names[:-4]))
    # Any other mutated argument may be the same buffer as an input, under a second name.
    require(all(name.startswith("in_out_ptr") for name in _metadata(kernel, "mutated_arg_names", [])))
    return names[:-4]


def _row_length(kernel: ast.FunctionDef) -> int:
    for node in kernel.body:
        if isinstance(node, ast.Assign) and targets(node) == ("r0_numel",):
            value = node.value
            if isinstance(value, ast.Constant) and isinstance(value.value, int):
                return value.value
    raise NotUnderstood


def _function(header: str, *body: ast.stmt) -> ast.stmt:
    function = statement(f"{header}: ...")
    assert isinstance(function, ast.FunctionDef)
    function.body = list(body)
    return function
