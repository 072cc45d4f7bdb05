"""Made-up profiles of models with many layers."""

from collections import Counter

from kernelopt.agents.analyst import analyze
from kernelopt.agents.planning_context import PlanningContext
from kernelopt.agents.profiler import Profile
from kernelopt.config import resolve
from kernelopt.ir.dispatch_map import Call, DispatchMap
from kernelopt.ir.graph import Graph, Op, TensorType
from kernelopt.ir.recipe import Recipe
from kernelopt.measure.roofline import Hardware
from kernelopt.workers.client import Setup
from kernelopt.workers.protocol import Draw, Facts, Trials
from tests.llm.scripted_device import WORKLOAD

RATES, VERSIONS = {"float32": 5e10, "tf32": 3e11, "half": 6e11}, {"torch": "2.11.0", "triton": "3.6.0"}
GPU = Hardware("cuda", "GPU", 80 << 30, 132, (9, 0), 50 << 20, 227 << 10, 3e9, RATES, VERSIONS)


class Layers:
    """A layer is `x + gelu(tanh(x) @ up) @ down`, on square matrices, and each stage begins by padding."""

    def __init__(self, dtype="float32"):
        self.dtype, self.calls, self.counts = dtype, [], Counter()
        self.ops = [Op("x", "input", {}, TensorType((8, 8), (8, 1), dtype, "cuda"))]

    def stage(self, name, layers, width, ms=2.0, skip=None, edit=None):
        """With an `edit`, its one call takes the place of the first product and the gelu."""
        self.type = TensorType((width, width), (width, 1), self.dtype, "cuda")
        x = self.op("pad", self=self.ops[-1].name)
        for layer in range(layers):
            squashed = self.op("tanh", self=x)
            self.call("triton", "triton_poi_fused_tanh_0", 1.0, f"{name}.{layer}")
            if edit:
                hidden = self.op("edit", "kernelopt.edit_1.default", input0=squashed, input1=self.op("w", "weight"))
                self.call("edit", edit, ms / 2, f"{name}.{layer}.up", ("kernelopt.edit_1",))
            else:
                hidden = self.op("gelu", self=self.product(squashed, ms, f"{name}.{layer}.up"))
            x = self.op("add", self=hidden if skip else x, other=self.product(hidden, ms, f"{name}.{layer}.down"))
        return self

    def product(self, x, ms, module):
        self.call("vendor", "mm", ms, module)
        return self.op("mm", self=x, mat2=self.op("w", "weight"))

    def op(self, /, kind, target=None, **operands):
        name, args = f"{kind}_{self.counts[kind]}", {key: {"ref": value} for key, value in operands.items()}
        self.counts[kind] += 1
        self.ops.append(Op(name, target or f"aten.{kind}.default", args, self.type))
        return name

    def call(self, kind, name, ms, module, ops=()):
        costs = ms, 12 * self.type.numel, 2 * self.type.shape[0] ** 3 * (name == "mm")
        self.calls.append(Call(0, kind, name, ops, (), (), (self.type, self.type), *costs, None, (module,)))

    def dispatch(self):
        output = Op("output", "output", {"0": [{"ref": self.ops[-1].name}]})
        return DispatchMap((Graph("fingerprint", (*self.ops, output)),), tuple(self.calls), {})


def context_of(model, recipe=None, hardware=GPU, **settings):
    flags = dict.fromkeys(("has_weights", "finite", "random", "narrow", "all_narrow", "tf32"), False)
    facts, profile = Facts(("x",), 1, 10**6, 1, 1.0, (), (), **flags), Profile(model.dispatch())
    setup = Setup(WORKLOAD, resolve(**{"rules": False} | settings), hardware, facts, Trials((Draw("as given"),)))
    ms = profile.dispatch.ms
    return PlanningContext(setup, recipe or Recipe("default"), ms, profile, analyze(setup, profile, ms))
