"""An fp32 product as three fp16 products on tensor cores: (hi + lo)(hi' + lo') without lo * lo'."""

from collections.abc import Iterator

from kernelopt.profile.roofline import Hardware
from kernelopt.recipe import GraphEdit, Site
from kernelopt.rules.proposal import Product, Proposal, Scene, kernel_source, products

_TENSOR_CORE_SHARE = 0.75  # of the fp16 ceiling, which the kernel reaches on large products
_LAUNCHES_MS = 0.03
_TILE = 128
_STAGE_BYTES = 4 * _TILE * 2  # four fp16 tiles, for each step of K


def propose(scene: Scene) -> Iterator[Proposal]:
    hardware = scene.hardware
    if scene.precision != "default" or (hardware.capability or (0, 0)) < (8, 0):
        return
    sites, saving = [], 0.0
    for graph in scene.dispatch.graphs:
        for product in products(graph, "mm", "addmm", "bmm", "baddbmm"):
            kind = product.op.tensor
            if (kind.dtype, kind.device) == ("float32", "cuda") and (saved := _saving_ms(product, hardware)) > 0:
                inputs = tuple(op.name for op in (product.a, product.b, product.bias) if op)
                sites.append(Site(graph.fingerprint, (product.op.name,), inputs, (product.op.name,), _tiles(hardware)))
                saving += saved
    if sites:
        edit = GraphEdit("two-term matmul", "rule", kernel_source("split_matmul"), "matmul", tuple(sites))
        yield Proposal(edit, "tensor_cores", f"{len(sites)} fp32 products run without tensor cores", saving)


def _saving_ms(product: Product, hardware: Hardware) -> float:
    rows, columns = product.op.tensor.shape[-2:]
    padded = product.flops * (-(-rows // _TILE) * _TILE / rows) * (-(-columns // _TILE) * _TILE / columns)
    splits = hardware.memory_ms(8 * (product.a.tensor.numel + product.b.tensor.numel))
    ours = 3 * padded / (hardware.flops_per_ms["half"] * _TENSOR_CORE_SHARE) + splits + _LAUNCHES_MS
    return product.flops / hardware.flops_per_ms["float32"] - ours


def _tiles(hardware: Hardware) -> dict[str, int]:
    """Three stages, as deep in K as shared memory allows."""
    return {"block_k": 64 if (hardware.shared_memory_bytes or 0) >= 3 * 64 * _STAGE_BYTES else 32}
