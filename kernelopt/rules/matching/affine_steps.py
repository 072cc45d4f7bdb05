"""The factors and offsets that an op applies to a value, in one form however the op is spelt."""

from dataclasses import dataclass
from typing import Any, Literal

from kernelopt.ir.graph import Graph, Op
from kernelopt.rules.matching.views import constant_factor


@dataclass(frozen=True)
class Step:
    """One factor or offset. Without an operand, `mul` and `add` use the number alone.

    mul: y * operand    div: y / operand    add: y + number * operand    standardize: y / sqrt(operand + number)
    """

    kind: Literal["mul", "div", "add", "standardize"]
    operand: Op | None = None
    number: float = 1.0


def factor(number: float) -> list[Step]:
    """The steps that multiply by a number: none for 1."""
    return [] if number == 1 else [Step("mul", None, number / 1)]  # unlike float(), this keeps a `Size`'s formula


def arithmetic_steps(graph: Graph, op: Op, value: Op) -> list[Step] | None:
    """What a pointwise op does to `value`, or None where it does more than scale and shift it."""
    if op.operands.count(value.name) != 1:
        return None
    if (number := constant_factor(op)) is not None:
        return factor(number)
    is_first = graph.operand(op, "self") is value
    other = graph.operand(op, "other" if is_first else "self")
    if other and op.kind == "mul":
        return [Step("mul", other)]
    if other and op.kind == "div" and is_first and not op.args.get("rounding_mode"):
        return [Step("div", other)]
    alpha, term = op.args.get("alpha"), 1 if other else op.args.get("other")
    if not (_is_number(alpha) and alpha and _is_number(term)):
        return None
    signs = {"add": (1, alpha), "sub": (1, -alpha), "rsub": (-alpha, 1)}.get(op.kind)
    if not signs:
        return None
    own, others = signs if is_first else signs[::-1]
    return [*factor(own), Step("add", other, others * term / 1)]


def batch_norm_steps(graph: Graph, op: Op, value: Op) -> list[Step] | None:
    """What a batch norm in eval mode does to `value`. Each operand runs along dimension 1."""
    if "batch_norm" not in op.kind or op.args.get("training", "no_training" not in op.kind):
        return None
    mean, variance, gain, bias = (graph.operand(op, name) for name in ("running_mean", "running_var", "weight", "bias"))
    if not (mean and variance) or graph.operand(op, "input") is not value or op.operands.count(value.name) != 1:
        return None
    epsilon = op.args["eps" if "eps" in op.args else "epsilon"]
    steps = (Step("add", mean, -1.0), Step("standardize", variance, epsilon), Step("mul", gain), Step("add", bias))
    return [step for step in steps if step.operand]


def _is_number(value: Any) -> bool:
    """Infinities and NaN are captured as text, and so are not."""
    return isinstance(value, int | float)
