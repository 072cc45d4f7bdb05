"""Decode steps, and the rules' edits on them."""

import pytest
import torch
import torch.nn.functional as F
from msgspec.structs import replace

from kernelopt.compiler.capture import describe, trace
from kernelopt.compiler.graph_edit import replacement
from kernelopt.rules.fusion import few_rows, step_attention
from tests.rules.contexts import GPU, context

HARDWARE = replace(GPU, capability=torch.cuda.get_device_capability()) if torch.cuda.is_available() else GPU
SIZES = {"vocab_size": 40, "hidden_size": 32, "intermediate_size": 48, "num_hidden_layers": 1}
HEADS = {"num_attention_heads": 2, "num_key_value_heads": 1}


def edit_for(rule, graphs, clears_cache=True):
    """The rule's proposal, or None. The call is so short that any saving counts."""
    hardware = replace(HARDWARE, kind=graphs[0].ops[0].tensor.device)
    found = list(rule.propose(context(graphs, hardware=hardware, ms=1e-6, clears_cache=clears_cache)))
    return found[0].edit if found else None


def decoder_step(family, rows, dtype=torch.float32, device="cpu", length=24, **sizes):
    transformers = pytest.importorskip("transformers")
    from kernelopt.runtime.generation.step import DecodeStep, example_inputs  # it imports transformers

    if family == "GPT2":
        config = transformers.GPT2Config(**{"n_embd": 32, "n_head": 2, "n_layer": 1, "vocab_size": 41} | sizes)
    else:
        config = getattr(transformers, f"{family}Config")(**SIZES | HEADS | {"head_dim": 16} | sizes)
    model = transformers.AutoModelForCausalLM.from_config(config).to(device, dtype).eval()
    with torch.no_grad():
        for vector in (each for each in model.parameters() if each.ndim == 1):
            vector += torch.randn_like(vector) / 4
        return DecodeStep(model), example_inputs(model, rows, length, length // 2)


def rms(x, gain):
    wide = x.float() if x.element_size() < 4 else x
    return gain * (wide * torch.rsqrt(wide.pow(2).mean(-1, keepdim=True) + 1e-6)).to(x.dtype)


def layer(x, gain, q, k, bias, gate, up, down):
    """Both norms, both layouts of a weight, a shared input, a gate and a residual."""
    normed, centered = rms(x, gain), F.layer_norm(x, gain.shape, gain, gain)
    return F.linear(normed, q, bias), F.linear(normed, k), x + (F.silu(centered @ gate) * (centered @ up)) @ down


def layer_shapes(rows, depth, wide, narrow):
    shared = (wide, depth), (narrow, depth), (wide,)
    return [(rows, 1, depth), (depth,), *shared, (depth, wide), (depth, wide), (wide, depth)]


def launch_sites(rule, function, inputs, **changes):
    """Calls the replacement at each site of the rule's proposal, on tensors that hold anything."""
    graph = describe(trace(function, inputs))
    edit = edit_for(rule, [graph])
    for site in edit.sites_in(graph):
        types = [graph.by_name[name].tensor for name in site.inputs]
        replacement(edit, replace(site, constants=site.constants | changes))(
            *(torch.empty_strided(t.shape, t.strides, dtype=getattr(torch, t.dtype)) for t in types)
        )


def rotated(x, cos, sin):
    low, high = x.chunk(2, -1)
    return x * cos + torch.cat([-high, low], -1) * sin


def step(q, k, v, keys, values, position, mask, gain, cos, sin):
    keys.index_copy_(2, position, rotated(rms(k, gain), cos, sin))
    values.index_copy_(2, position, v)
    return F.scaled_dot_product_attention(rotated(rms(q, gain), cos, sin), keys, values, mask, enable_gqa=True)


def step_inputs(samples, key_heads, group, count, size, dtype=torch.float32, device="cpu"):
    """The position is two thirds in. The mask hides what follows, some padding on the left, and a few other keys."""
    new, cache, table = (samples, key_heads, 1, size), (samples, key_heads, count, size), (samples, 1, 1, size)
    shapes = (samples, key_heads * group, 1, size), new, new, cache, cache, (size,), table, table
    drawn = [torch.randn(shape).to(dtype) for shape in shapes]
    places, position = torch.arange(count), torch.tensor([2 * count // 3])
    mask = (places >= torch.randint(count // 2, (samples, 1, 1, 1))) & (places < position) & (places % 7 != 3)
    return [each.to(device) for each in (*drawn[:5], position, mask | (places == position), *drawn[5:])]


def launch_all():
    for rows in (1, 3):
        launch_sites(few_rows, layer, [torch.empty(shape).bfloat16() for shape in layer_shapes(rows, 48, 80, 16)])
    launch_sites(step_attention, step, step_inputs(1, 1, 2, 600, 24, torch.bfloat16), fill=-65504)
