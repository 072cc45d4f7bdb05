"""Turning a planning context into the text of a prompt. The wording is in prompts/."""

import ast
import functools
import math
from collections.abc import Iterable, Sequence
from typing import Any

import jinja2

from kernelopt.agents.planning_context import PlanningContext
from kernelopt.ir.dispatch_map import DispatchMap
from kernelopt.ir.graph import Graph, Op, TensorType
from kernelopt.workload.spec import FileWorkload

_MOST_CHARACTERS = 9000  # of one file or kernel


@functools.cache
def _templates() -> jinja2.Environment:
    templates = jinja2.Environment(
        loader=jinja2.PackageLoader("kernelopt.agents", "prompts"),
        undefined=jinja2.StrictUndefined,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    templates.filters |= {
        "op": op_line,
        "brief": brief_type,
        "kernel": readable_kernel,
        "clip": _clip,
        "figure": "{:.3g}".format,
        "percent": "{:.0%}".format,
    }
    return templates


def render(template: str, **values: Any) -> str:
    return _templates().get_template(f"{template}.md").render(**values).strip()


def about(context: PlanningContext) -> dict[str, Any]:
    """What every template may use."""
    setup, dispatch = context.setup, context.profile.dispatch
    source = setup.workload.source if isinstance(setup.workload, FileWorkload) else None
    triton = tuple(int(part) for part in (setup.hardware.versions.get("triton") or "0.0").split(".")[:2])
    return {
        "context": context,
        "settings": setup.settings,
        "hardware": setup.hardware,
        "facts": setup.facts,
        "analysis": context.analysis,
        "profile": context.profile,
        "dispatch": dispatch,
        "model_source": dispatch.file.source if dispatch.file else source and source.texts[source.name],
        "tf32_convolutions": tf32_convolutions(dispatch),
        "triton": triton,
    }


def tf32_convolutions(dispatch: DispatchMap) -> list[str]:
    """Those that stock PyTorch runs as TF32, named as in the graphs that the prompts show."""
    numbers = {graph.fingerprint: number for number, graph in enumerate(dispatch.graphs)}
    return [
        f"`{name}`" + f" of graph {numbers[graph]}" * (len(numbers) > 1) for graph, name in dispatch.tf32_convolutions
    ]


def op_line(op: Op, brief: bool = False, remark: str = "") -> str:
    """A `brief` one has no argument that is None."""
    given = {name: value for name, value in op.args.items() if value is not None or not brief}
    arguments = ", ".join(f"{'' if name.isdigit() else name + '='}{_value(value)}" for name, value in given.items())
    what = op.target if op.target in ("input", "weight", "constant") else f"{op.target}({arguments})"
    comment = "; ".join(str(each) for each in (op.type and (brief_type(op.type) if brief else op.type), remark) if each)
    return f"{op.name} = {what}" + (f"  # {comment}" if comment else "")


def brief_type(value: TensorType | str) -> str:
    """Without the strides of a contiguous tensor."""
    if isinstance(value, str):
        return value
    dense = (math.prod(value.shape[dim + 1 :]) for dim in range(len(value.shape)))
    is_contiguous = all(size == 1 or a == b for size, a, b in zip(value.shape, value.strides, dense, strict=True))
    return str(value).partition(" strides")[0] if is_contiguous else str(value)


def _value(value: Any) -> str:
    if isinstance(value, dict):
        return str(value["ref"] if "ref" in value else value["size"])
    return f"[{', '.join(map(_value, value))}]" if isinstance(value, list) else str(value)


def ops_named(graph: Graph, names: Iterable[str]) -> Sequence[Op]:
    return [graph.by_name[name] for name in names]


def readable_kernel(source: str) -> str:
    """The kernel with its imports, without Inductor's page of launch heuristics."""
    tree = ast.parse(source)
    tree.body = [statement for statement in tree.body if not isinstance(statement, ast.Expr)]
    for statement in tree.body:
        if isinstance(statement, ast.FunctionDef):
            statement.decorator_list = statement.decorator_list[-1:]
    return ast.unparse(tree)


def _clip(text: str) -> str:
    return text.strip() if len(text) <= _MOST_CHARACTERS else f"{text[:_MOST_CHARACTERS]}\n# [the rest is left out]"
