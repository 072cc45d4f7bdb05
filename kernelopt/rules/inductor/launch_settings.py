"""Runs a kernel of Inductor's, unchanged, with the fastest of a few block sizes and warp counts."""

import ast
import math
from collections.abc import Iterator
from typing import Any

from kernelopt.ir.recipe import KernelEdit
from kernelopt.rules.inductor.kernel_syntax import NotUnderstood, callee, require, statement, targets, used_imports
from kernelopt.rules.matching.own_calls import LAUNCH_MS
from kernelopt.rules.proposal import Proposal, RuleContext, kernel_source

_WELL_ABOVE = 1.2  # times the memory floor
_SHORTEST_MS = 0.05  # a launch; below it, the slower launcher costs more than a setting can gain
# Of the time above the floor. On an H200 reductions mostly recovered over half, and pointwise kernels under a tenth.
_RECOVERED_BY_REDUCTION, _RECOVERED_BY_POINTWISE = 0.6, 0.1
_LEFT_BY_AUTOTUNE = 0.25  # of that; a guess, as max-autotune has searched already
_MAX_Y_GRID = 65535
_MAX_PERSISTENT_TILE = 16384  # elements: 32 a thread at 16 warps

# By Inductor's decorator and the kernel's block parameters: their values and then the warps, best guess first.
_SETTINGS: dict[tuple[str, ...], tuple[tuple[int, ...], ...]] = {
    ("pointwise", "XBLOCK"): ((1024, 4), (2048, 4), (512, 4), (256, 4), (2048, 8), (4096, 8)),
    ("pointwise", "YBLOCK", "XBLOCK"): ((32, 32, 4), (64, 64, 8), (16, 128, 4), (128, 16, 4), (4, 256, 4), (256, 4, 4)),
    ("reduction", "XBLOCK", "R0_BLOCK"): (
        (1, 2048, 8),
        (1, 4096, 16),
        (1, 1024, 4),
        (8, 256, 8),
        (32, 64, 8),
        (128, 8, 4),
        (256, 16, 8),
    ),
    ("persistent_reduction", "XBLOCK"): (),  # these depend on the length of a row
}
_SIZES = {"XBLOCK": ("xnumel", "xmask"), "YBLOCK": ("ynumel", "ymask"), "R0_BLOCK": ("r0_numel", "r0_mask")}


def propose(context: RuleContext) -> Iterator[Proposal]:
    if context.has_range:  # the edit holds the grids
        return
    left = _LEFT_BY_AUTOTUNE if context.recipe.mode.startswith("max-autotune") else 1
    for kernel, source in context.dispatch.kernel_sources.items():
        calls = [call for call in context.dispatch.calls if call.kernel == kernel]
        ms = sum(call.ms for call in calls)
        floor = sum(context.hardware.memory_ms(call.bytes) for call in calls)
        share = _RECOVERED_BY_POINTWISE if calls[0].name.startswith("triton_poi") else _RECOVERED_BY_REDUCTION
        saving = (ms - floor) * share * left - LAUNCH_MS * len(calls)
        if ms > max(floor * _WELL_ABOVE, _SHORTEST_MS * len(calls)) and saving > 0 and (tuned := retuned(source)):
            evidence = f"{calls[0].name} takes {ms:.3g} ms, where its memory traffic needs {floor:.3g} ms"
            edit = KernelEdit(f"tune the launch of {calls[0].name}", "rule", tuned, (kernel,))
            yield Proposal(edit, "launch_settings", evidence, saving)


def retuned(source: str) -> str | None:
    """A module that defines `launch(*args)` for the text of one `async_compile.triton` call, if it is understood."""
    try:
        return _rewrite(ast.parse(source))
    except (NotUnderstood, SyntaxError, ValueError):
        return None


def _rewrite(module: ast.Module) -> str:
    functions = [node for node in module.body if isinstance(node, ast.FunctionDef)]
    require(functions and len(functions[-1].decorator_list) == 2)
    kernel = functions[-1]
    decorator = kernel.decorator_list.pop(0)
    facts = _facts(decorator)
    require(facts.get("grid_type") in ("Grid1D", "Grid2D", "Grid2DWithYZOverflow"))
    require(not any(facts.get(name) for name in ("disable_ftz", "launch_pdl", "native_matmul", "min_elem_per_thread")))
    called = {callee(node) for node in ast.walk(kernel)}
    require(called.isdisjoint({"tl.dot", "tl.make_tensor_descriptor"}))  # these limit the block sizes

    # The body sets its own sizes. Any other scalar would get its type from its value, and not as declared.
    names = [argument.arg for argument in kernel.args.args]
    pointers = [name for name in names if facts.get("signature", {}).get(name, "").startswith("*")]
    blocks = [name for name in names if name in _SIZES]
    sizes = {name: _size(kernel, name) for name in names if name.endswith("numel")}
    require(pointers and names == [*pointers, *sizes, *blocks] and all("ptr" in name for name in pointers))
    kernel.args.args = [argument for argument in kernel.args.args if argument.arg not in sizes]
    settings = _settings(kernel, callee(decorator).removeprefix("triton_heuristics."), blocks, sizes, facts)
    require(settings)

    mutated = facts.get("mutated_arg_names", [])
    in_place = [name for name in pointers if name in mutated or name.startswith("in_out_ptr")]
    options = {"enable_fp_fusion": facts.get("enable_fp_fusion", True)}
    if "tl.device_assert" in called:  # Triton drops Inductor's bounds checks unless it is debugging
        options |= {"debug": True, "sanitize_overflow": False}
    tuner = statement(f"tuned = TunedLaunch({kernel.name}, {len(pointers)}, {in_place}, {settings}, **{options})")
    launch = statement("def launch(*args) -> None: tuned(*args)")
    body = ast.Module([*used_imports(module, functions), *functions, tuner, launch], [])
    return f"{kernel_source('tuned_launch')}\n\n{ast.unparse(body)}\n"


def _settings(
    kernel: ast.FunctionDef, family: str, blocks: list[str], sizes: dict[str, int], facts: dict[str, Any]
) -> list[tuple[tuple[int, int, int], dict[str, int]]]:
    require((family, *blocks) in _SETTINGS)
    choices = _SETTINGS[(family, *blocks)]
    expected = {_SIZES[block][0] for block in blocks} | (set() if choices else {"r0_numel"})
    require(set(sizes) == expected and ("YBLOCK" in blocks) == (facts["grid_type"] != "Grid1D"))
    compared = {
        name
        for node in ast.walk(kernel)
        if isinstance(node, ast.Assign) and isinstance(node.value, ast.Compare)
        for name in targets(node)
    }
    settings = []
    for *values, warps in choices or _persistent(sizes["r0_numel"]):
        chosen, counts, safe = {}, {}, True
        for block, value in zip(blocks, values, strict=True):
            size, mask = _SIZES[block]
            chosen[block] = min(value, _power_of_two(sizes[size]))
            counts[block] = -(-sizes[size] // chosen[block])
            # Inductor leaves out a mask where every block that it would choose divides the size.
            safe &= mask in compared or sizes[size] % chosen[block] == 0
        down = counts.get("YBLOCK", 1)
        layers = -(-down // _MAX_Y_GRID)
        if layers > 1:
            safe &= facts["grid_type"] == "Grid2DWithYZOverflow" and "ymask" in compared
        if choices:  # fewer warps for a block that was cut down to the size
            warps = max(warps * math.prod(chosen.values()) // math.prod(values), 1)
        setting = ((counts["XBLOCK"], -(-down // layers), layers), chosen | {"num_warps": warps})
        if safe and counts["XBLOCK"] < 2**31 and setting not in settings:
            settings.append(setting)
    return settings


def _persistent(row_length: int) -> list[tuple[int, int]]:
    """Rows and warps, for tiles of a few sizes with 8 to 32 elements a thread."""
    row = _power_of_two(row_length)
    tiles = [(max(tile, row), each) for tile, each in ((1024, 8), (2048, 16), (4096, 16), (256, 8), (4096, 32))]
    return [(tile // row, min(tile // (32 * each), 16)) for tile, each in tiles if tile <= _MAX_PERSISTENT_TILE]


def _power_of_two(least: int) -> int:
    return 1 << (least - 1).bit_length()


def _facts(decorator: ast.expr) -> dict[str, Any]:
    """The literal arguments of the decorator, and the literal entries of its `triton_meta` and `inductor_meta`."""
    entries: list[tuple[Any, ast.expr]] = []
    for keyword in getattr(decorator, "keywords", ()):
        entries.append((keyword.arg, keyword.value))
        if isinstance(keyword.value, ast.Dict):
            keys = (getattr(key, "value", None) for key in keyword.value.keys)
            entries += zip(keys, keyword.value.values, strict=True)
    return {
        name: ast.literal_eval(value)
        for name, value in entries
        if not any(isinstance(node, ast.Name) for node in ast.walk(value))
    }


def _size(kernel: ast.FunctionDef, name: str) -> int:
    for node in kernel.body:
        match node:
            case ast.Assign([ast.Name(target)], ast.Constant(int(size))) if target == name and size > 0:
                return size
    raise NotUnderstood
