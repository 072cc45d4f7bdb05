"""What a rule sees, built by hand."""

from kernelopt.ir.dispatch_map import Call, DispatchMap
from kernelopt.ir.recipe import Recipe
from kernelopt.measure.roofline import Hardware
from kernelopt.rules.proposal import RuleContext

# Round figures of the order of an H100's.
GPU = Hardware(
    "cuda", "GPU", 80 << 30, 132, (9, 0), 50 << 20, 227 << 10, 3e9, {"float32": 5e10, "tf32": 3e11, "half": 6e11}, {}
)


def call(name, ms, kind="vendor", arguments=(), moved=0, flops=0, kernel=None):
    return Call(0, kind, name, (), (), (), arguments, ms, moved, flops, kernel)


def product_calls(graph, ms, kinds=("bmm",)):
    """A measured call of `ms` for each of the graph's products."""
    operands = (tuple(graph.by_name[name].type for name in op.operands) for op in graph.of_kind(*kinds))
    return [call("bmm", ms, arguments=each) for each in operands]


def context(
    graphs=(), calls=(), kernels=None, mode="default", edits=(), ms=1.0, hardware=GPU, precision="default", tf32=(),
    clears_cache=False,
):  # fmt: skip
    """`tf32` names the convolutions that eager runs as TF32."""
    rounded = tuple((graph.fingerprint, name) for graph in graphs for name in tf32)
    dispatch = DispatchMap(tuple(graphs), tuple(calls), kernels or {}, None, rounded)
    return RuleContext(Recipe(mode, edits), ms, dispatch, hardware, precision, clears_cache=clears_cache)
