"""Layers whose products the rules take in groups."""

import torch
import torch.nn.functional as F
from msgspec.structs import replace

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.edit_source import load_source
from kernelopt.compiler.graph_edit import replacement
from kernelopt.rules.fusion import narrow_products, two_term_groups
from kernelopt.rules.matching.epilogue import with_bodies
from tests.rules.contexts import GPU, context
from tests.rules.measured import on_gpu

# With slow memory and slower fp32 units, every fusion pays on tiny tensors. Few programs take many tiles each.
SLOW = replace(GPU, multiprocessors=2, bytes_per_ms=1e4, flops_per_ms={"float32": 1.0, "half": 6e11})
AMPERE = replace(SLOW, capability=(8, 0))


def block(x, residual, gain, q, k, v, bias, gate, up, down):
    """A norm, three products of it with their own widths and epilogues, a gate, and a residual."""
    total = x + residual
    normed = F.layer_norm(total, gain.shape, gain, gain)
    shared = F.linear(normed, q, bias) * 0.25, F.linear(normed, k), F.gelu(F.linear(normed, v))
    return *shared, total + (F.silu(total @ gate) * (total @ up)) @ down


def block_shapes(batch, length, depth, wide, narrow):
    rows = (batch, length, depth)
    shared = (wide, depth), (narrow, depth), (narrow, depth), (wide,)
    return [rows, rows, (depth,), *shared, (depth, wide), (depth, wide), (wide, depth)]


def under_autocast(x, q, k, bias, lone, lone_bias):
    """The casts that autocast writes into a graph."""
    first, second = F.linear(x.half(), q.half(), bias.half()), F.linear(x.half(), k.half())
    return first, F.linear(second, lone.half(), lone_bias.half())


def autocast_shapes(batch, length, depth, wide, narrow):
    return [(batch, length, depth), (wide, depth), (narrow, depth), (wide,), (depth, narrow), (depth,)]


def exported(dtype, tma):
    """Two products of one input, as a case for `traced_cases.traced`."""
    kernel, settings = (
        ("split_products", {"block_k": 32}) if dtype == "float32" else ("narrow_products", {"dtype": dtype})
    )
    source, names = with_bodies(kernel, "_tile_epilogue", [[], []])
    settings |= {"transposed": [True] * 2, "gated": False, "epilogues": names, "orders": [[0, 1]] * 2}
    settings |= {"operand_orders": [], "multiprocessors": 1, "tma": tma, "tile": "paired"}
    entry = getattr(load_source(source), "split_products" if dtype == "float32" else "products")

    def case(new, batch, length):
        x, first, second = new(batch * length, 48), new(32, 48), new(16, 48)
        results = entry(x, first, second, shapes=[[-1, 32], [-1, 16]], **settings)
        return results, lambda: [x @ first.T, x @ second.T]

    return case


def launch_sites(rule, function, inputs, hardware, **changes):
    """Calls the replacement at each site of the rule's first proposal, on tensors that hold anything."""
    graph = on_gpu(describe(trace(function, inputs)))
    edit = next(rule.propose(context([graph], hardware=hardware))).edit
    for site in edit.sites_in(graph):
        types = [graph.by_name[name].tensor for name in site.inputs]
        site = replace(site, constants=site.constants | (changes if "tile" in site.constants else {}))
        replacement(edit, site)(
            *(torch.empty_strided(t.shape, t.strides, dtype=getattr(torch, t.dtype)) for t in types)
        )


def launch_all():
    sizes = 2, 40, 48, 80, 16
    launch_sites(narrow_products, under_autocast, [torch.empty(shape) for shape in autocast_shapes(*sizes)], AMPERE)
    for rule, dtype, tile in ((narrow_products, torch.bfloat16, "wide"), (two_term_groups, torch.float32, "tall")):
        launch_sites(rule, block, [torch.empty(shape, dtype=dtype) for shape in block_shapes(*sizes)], SLOW, tile=tile)
