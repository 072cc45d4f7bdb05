"""Convolutions and linear layers with the sums, average pools, scales and shifts after them folded in.

Each entry takes the layer's input, its weight, and then the operands of `steps`. A step is `[kind, slot, number]`,
where `slot` indexes those tensors or is None. `geometry` holds a convolution's arguments. For the product
`x @ weight` it holds only `flipped`, which says that both are given transposed. `view` lays out the result: it is
reshaped to `sizes`, permuted by `order` and reshaped to `shape`. `ieee` keeps a convolution from using TF32.

An infinite input that meets weights of both signs gives `inf - inf` in the model, which their sum would lose. So summed
weights get a *twin*, with zeros where their terms differ in sign. Its product is NaN exactly there, by `inf * 0`.
Infinite factors and convolution weights have no twin. `_folds_finitely` keeps such a model from these entries.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F

Steps = list[list[Any]]
Geometry = dict[str, Any]
View = dict[str, list[int]]
_ROUNDING = 2.0**-16  # of a product of factors; more is lost only where a step overflows or underflows
_MOST_ADDED = 16  # places of a window
_LEAST_FOLDED = 2.0**-110  # its share of a mean is still a normal number


def _without_tf32(*arguments: Any) -> torch.Tensor:
    benchmark, deterministic, allow_tf32 = False, True, False
    return torch._convolution(*arguments, benchmark, deterministic, torch._C._get_cudnn_enabled(), allow_tf32)


# An op of its own, since Inductor drops `allow_tf32` from ATen's. Its name and arguments are those of ATen's, so
# that later rules match it. Each edit that holds this file runs these lines.
if not hasattr(torch.ops.ieee_fp32, "convolution"):
    torch.library.define(
        "ieee_fp32::convolution",
        "(Tensor input, Tensor weight, Tensor? bias, int[] stride, int[] padding, int[] dilation, bool transposed, "
        "int[] output_padding, int groups) -> Tensor",
        tags=[torch.Tag.needs_exact_strides],
    )
    torch.library.impl("ieee_fp32::convolution", "default", _without_tf32)
    torch.library.register_fake("ieee_fp32::convolution", lambda *arguments: torch.convolution(*arguments))


def scaled_layer(*tensors: torch.Tensor, steps: Steps, geometry: Geometry, view: View) -> torch.Tensor:
    x, weight = tensors[:2]
    if "flipped" not in geometry:
        weight, bias, _ = _folded(tensors, steps, geometry)
        return _arranged(_convolve(x, weight, bias, geometry), view)
    x, weight = _matrices(x, weight, geometry)
    scale, shift = _scale_and_shift(tensors, steps, weight.shape[-1])
    # The operands go back to their own sides, so that the result has the layout that the model gave it.
    a, b, shift = ((weight * scale).mT, x.mT, shift[:, None]) if geometry["flipped"] else (x, weight * scale, shift)
    if x.ndim == 3:
        a, b = a.expand(x.shape[0], -1, -1), b.expand(x.shape[0], -1, -1)
    total = (torch.addmm if x.ndim == 2 else torch.baddbmm)(shift, a, b) if _is_shifted(steps) else a @ b
    return _arranged(total.mT if geometry["flipped"] else total, view)


def summed_convolution(
    *tensors: torch.Tensor,
    steps: Steps,
    geometry: Geometry,
    view: View,
    sizes: list[int],
    dims: list[int],
    ieee: bool,
) -> torch.Tensor:
    """The mean over `dims` of the scaled and shifted convolution, whose own shape is `sizes`."""
    x, weight = tensors[0], _by_group(tensors[1], geometry)
    scale, shift = _scale_and_shift(tensors, steps, sizes[1])
    weight, scale = _nan_for_infinity(weight.to(scale.dtype)), _nan_for_infinity(scale)
    if 1 in dims:
        scale, gain = _shrinking(scale, steps)
        weight = weight * (scale / sizes[1]).view(*weight.shape[:2], *[1] * (weight.ndim - 2))
        scale, shift = scale.new_ones(1) * gain, shift.mean(0, keepdim=True)
    summed = [dim for dim in range(2, x.ndim) if dim in dims or sizes[dim] == 1]
    kept = [dim for dim in range(2, x.ndim) if dim not in summed]
    sums = _tap_sums(x, tensors[1].shape, sizes, summed, 0 in dims, geometry)
    sums = (sums / math.prod(sizes[dim] for dim in dims if dim != 1)).to(weight.dtype)
    alike = [dim + 1 for dim in summed if sums.shape[dim] == 1 < weight.shape[dim + 1]]

    def add_up(terms: torch.Tensor) -> torch.Tensor:
        terms = terms.sum(1).flatten(0, 1)[None, None] if 1 in dims else terms
        return terms.sum(alike, keepdim=True) if alike else terms

    has_twin = bool(alike) or 1 in dims
    weight = torch.cat(_sums_and_twin(weight, add_up), 1) if has_twin else weight
    # The taps of the summed dimensions become input channels.
    sums = sums.permute(0, 1, *summed, *kept).flatten(1, 1 + len(summed))
    weight = weight.permute(0, 1, 2, *(dim + 1 for dim in (*summed, *kept))).flatten(2, 2 + len(summed))
    if kept:
        along_kept = {name: [v[dim - 2] for dim in kept] for name, v in geometry.items() if isinstance(v, list)}
        total = _convolve(sums, weight, None, geometry | along_kept, ieee)
    else:
        # A matmul could round to TF32, an error that the original averages away and this form does not.
        total = (sums.unflatten(1, (weight.shape[0], 1, -1)) * weight).sum(-1).flatten(1)
    total = _without_twin(total, len(weight)) if has_twin else total
    scale, shift = (value.view(-1, *[1] * len(kept)) for value in (scale, shift))
    return _arranged((total * scale + shift).to(x.dtype), view)


def pooled_layer(
    *tensors: torch.Tensor,
    steps: Steps,
    geometry: Geometry,
    view: View,
    sizes: list[int],
    windows: list[list[int]],
    ieee: bool,
) -> torch.Tensor:
    """The layer averaged over `windows`, a size and a stride for each dimension, which leaves `sizes`."""
    x, weight = tensors[:2]
    if "flipped" in geometry:
        x, weight = _matrices(x, weight, geometry)
        scale, shift = _scale_and_shift(tensors, steps, weight.shape[-1])
        scale, gain = _shrinking(scale, steps)
        rows = (weight * _nan_for_infinity(scale)).mT
        rows, twin = _sums_and_twin(rows, lambda terms: _window_sums(terms / windows[2][0], -2, *windows[2]))
        total = torch.where(_gives_nan(x, twin.mT), math.nan, x @ rows.to(x.dtype).mT) * gain
        return _arranged(total + shift.unfold(0, *windows[2]).mean(-1).to(x.dtype), view)
    weight, bias, gain = _folded(tensors, steps, geometry, shrinks=True)
    weight = _nan_for_infinity(weight)
    padded = any(geometry["padding"] + geometry["output_padding"])
    if not padded and set(weight.shape[3:]) | set(geometry["stride"]) == {1}:
        shares = x.to(weight.dtype) / math.prod(size for size, _ in windows[2:])  # first, or the sum could overflow
        for dim in range(2, len(sizes)):
            shares = shares.unfold(dim, *windows[dim])
        means = shares.sum(list(range(len(sizes), shares.ndim))).to(x.dtype)
        total = _convolve(means, weight.to(x.dtype), None, geometry, ieee)
    elif geometry["transposed"]:
        total = _smeared_convolution(x, weight, geometry, sizes, windows, ieee)
    else:
        total = _convolution_of_means(x, weight, geometry, windows[2:], ieee)
    total = total * gain
    return _arranged(total if bias is None else total + bias.view(-1, *[1] * (total.ndim - 2)), view)


def _shrinking(scale: torch.Tensor, steps: Steps) -> tuple[torch.Tensor, Any]:
    """Factors of at most 1, and what the result is then multiplied by.

    A larger one, folded into the weights, could make terms overflow that cancel in the model.
    """
    if all(kind == "add" for kind, _, _ in steps):
        return scale, 1
    gain = scale.abs().amax().clamp(min=1)
    return scale / gain, gain


def _folds_finitely(
    *tensors: torch.Tensor, steps: Steps, most_factor: float = math.inf, **_: Any
) -> list[torch.Tensor]:
    """Whether no factor, and no weight times its factor, underflows, and no sum of them overflows."""
    weight, factors = tensors[1], [step for step in steps if step[0] != "add"]
    wide = torch.promote_types(weight.dtype, torch.float32)
    sizes, limit = weight.abs().to(wide), torch.finfo(wide).max / 2**24
    # One reduction of booleans takes Inductor a quarter of the time of a minimum and a maximum.
    if not factors:
        return [((sizes <= limit) & ((sizes > _LEAST_FOLDED) | (sizes == 0))).all()]
    scale, exact = (
        _scale_and_shift([weight.new_ones(1, dtype=each), *tensors[1:]], factors, 1)[0]
        for each in (wide, torch.float64)
    )
    lowest, highest = scale.abs().masked_fill(scale == 0, math.inf).amin(), scale.abs().amax()
    gain = highest.clamp(min=1)
    return [
        ((scale - exact).abs() <= _ROUNDING * exact.abs()).all(),
        highest <= min(limit, most_factor),
        ((gain * sizes <= limit) & ((lowest / gain * sizes > _LEAST_FOLDED) | (sizes == 0))).all(),
    ]


summed_convolution_holds = pooled_layer_holds = _folds_finitely
scaled_layer_holds = functools.partial(_folds_finitely, most_factor=1)  # it has no later step to take a larger one


def _matrices(x: torch.Tensor, weight: torch.Tensor, geometry: Geometry) -> list[torch.Tensor]:
    """The operands of `x @ weight`, each without its batch if that has only one matrix."""
    plain = [
        one.reshape(one.shape[-2:]) if one.ndim > 2 and math.prod(one.shape[:-2]) == 1 else one for one in (x, weight)
    ]
    return [one.mT for one in plain] if geometry["flipped"] else plain


def _arranged(result: torch.Tensor, view: View) -> torch.Tensor:
    if view["order"] != sorted(view["order"]):
        result = result.reshape(view["sizes"]).permute(view["order"])
    return result.reshape(view["shape"])


def _sums_and_twin(weight: torch.Tensor, add_up: Callable[[torch.Tensor], torch.Tensor]) -> list[torch.Tensor]:
    total = add_up(weight)
    below, above = (add_up(side.to(weight.dtype)) > 0 for side in (weight <= 0, weight >= 0))
    return [total, torch.where(below & above, 0, total)]


def _without_twin(both: torch.Tensor, groups: int) -> torch.Tensor:
    """Each group's first half of the channels, with NaN where the second half, which is the twin's, has one."""
    total, twin = both.unflatten(1, (groups, 2, -1)).unbind(2)
    return torch.where(twin.isnan(), twin, total).flatten(1, 2)


def _gives_nan(x: torch.Tensor, twin: torch.Tensor) -> torch.Tensor:
    """Where the infinities and NaN of `x` make `x @ twin` NaN. Only signs matter, which fp16 holds exactly."""
    dtype = torch.float16 if x.is_cuda else x.dtype
    return (torch.where(x.isfinite(), 0, x).to(dtype) @ twin.sign().to(dtype)).isnan()


def _nan_for_infinity(values: torch.Tensor) -> torch.Tensor:
    """For a convolution's weights and for factors, so that an infinite one hides no NaN even in exported code."""
    return values - (values - values)


def _window_sums(values: torch.Tensor, dim: int, size: int, step: int) -> torch.Tensor:
    """A short window across rows is added place by place, since Inductor's reduction takes several times as long."""
    windows = values.unfold(dim, size, step)
    is_added = size <= _MOST_ADDED and values.stride(dim) != 1
    return functools.reduce(torch.add, windows.unbind(-1)) if is_added else windows.sum(-1)


def _convolution_of_means(
    x: torch.Tensor, weight: torch.Tensor, geometry: Geometry, windows: list[list[int]], ieee: bool
) -> torch.Tensor:
    """The mean of each window of a plain convolution: its own filter, on the means of what each tap reads in one.

    Where the taps fit between two windows, only their means are taken, as the patches of a matrix product. The
    flags could round that to TF32, so it is not for `ieee`.
    """
    margins = [side for padding in geometry["padding"][::-1] for side in (padding, padding)]
    means, taps = F.pad(x.to(weight.dtype) / math.prod(size for size, _ in windows), margins), weight.shape[3:]
    strides = [step * stride for (_, step), stride in zip(windows, geometry["stride"], strict=True)]
    has_patches = all(count <= stride for count, stride in zip(taps, strides, strict=True)) and not ieee
    for axis, ((size, _), stride) in enumerate(zip(windows, geometry["stride"], strict=True)):
        dim, dilation = axis - len(taps), geometry["dilation"][axis]
        length = means.shape[dim] - (size - 1) * stride
        means = functools.reduce(torch.add, [means.narrow(dim, place * stride, length) for place in range(size)])
        if has_patches:
            means = means.unfold(dim, (taps[axis] - 1) * dilation + 1, strides[axis])[..., ::dilation]
            means = _stored(means.movedim(-1, 2 + axis))
    means, weight = means.to(x.dtype), weight.to(x.dtype)
    if not has_patches:
        return _convolve(means, weight, None, geometry | {"stride": strides, "padding": [0]}, ieee)
    patches = means.flatten(-len(taps)).flatten(1, -2).unflatten(1, (len(weight), -1))
    return (weight.flatten(2) @ patches).flatten(1, 2).unflatten(2, means.shape[-len(taps) :])


def _stored(values: torch.Tensor) -> torch.Tensor:
    """Contiguous, and in memory: Inductor would otherwise compute the values again for each of their readers."""
    values = values.contiguous()
    return values.as_strided(values.shape, values.stride())


def _smeared_convolution(
    x: torch.Tensor,
    weight: torch.Tensor,
    geometry: Geometry,
    sizes: list[int],
    windows: list[list[int]],
    ieee: bool,
) -> torch.Tensor:
    """The mean of each window of a transposed convolution, as one plain convolution."""
    strides, margins, reached = [], [], {}
    for dim in range(2, x.ndim):
        stride, padding, dilation = (geometry[name][dim - 2] for name in ("stride", "padding", "dilation"))
        (window, step), size = windows[dim], weight.shape[dim + 1]
        taps = torch.arange(size, device=x.device)[:, None] * dilation
        # Output j gets input j * step / stride + t - margin through tap t.
        margin = ((size - 1) * dilation - padding) // stride
        count = max(margin + (padding + window - 1) // stride + 1, 1)
        offsets = taps + (torch.arange(count, device=x.device) - margin) * stride - padding
        reached[dim] = (offsets >= 0) & (offsets < window)
        strides.append(step // stride)
        margins.append((margin, (sizes[dim] - 1) * strides[-1] + count - margin - x.shape[dim]))
    paddings = [before for before, _ in margins]
    if any(before < max(after, 0) for before, after in margins):  # a convolution pads both sides alike
        x, paddings = F.pad(x, [max(side, 0) for pair in margins[::-1] for side in pair]), [0] * len(margins)
        x = x[(..., *(slice(max(-before, 0), None) for before, _ in margins))]
    plain = {"stride": strides, "padding": paddings, "dilation": [1], "transposed": False, "output_padding": [0]}

    def smear(terms: torch.Tensor) -> torch.Tensor:
        for dim, chosen in reached.items():
            terms = _gather_sums(terms, dim + 1, chosen) / windows[dim][0]
        return terms

    both = torch.cat(_sums_and_twin(weight, smear), 1).to(x.dtype)
    total = _without_twin(_convolve(x, both, None, plain, ieee), len(weight))
    return total[tuple(slice(size) for size in sizes)]


def _tap_sums(
    x: torch.Tensor, kernel: Sequence[int], sizes: list[int], dims: list[int], over_batch: bool, geometry: Geometry
) -> torch.Tensor:
    """Along each of `dims`, the sum of the places that each tap reads, or a single sum where all read every place.

    Away from the borders, places a period apart are read by the same taps. So one plain reduction shrinks that core
    to a period, and only the few places then left are masked. The model never forms these sums, which may overflow
    where none of its own do, so they are taken in float64.
    """
    cores = {dim: _core(x.shape[dim], kernel[dim], sizes[dim], geometry, dim - 2) for dim in dims}
    whole = [dim for dim in dims if cores[dim] == (0, x.shape[dim], 1)]
    if first := [0] * over_batch + whole:
        x = x.sum(first, keepdim=True, dtype=torch.float64)
    # The longest core goes first, since that pass reads the most. Ties go to the outer one, whose rows stay aligned.
    for dim in sorted(set(dims) - set(whole), key=lambda dim: (cores[dim][0] - cores[dim][1], dim)):
        (start, stop, period), length = cores[dim], x.shape[dim]
        places, pieces = torch.arange(length, device=x.device), [(x, 0)]  # each with the first place that it stands for
        if stop - start > period:
            core = x.narrow(dim, start, stop - start).unflatten(dim, (-1, period)).sum(dim, dtype=torch.float64)
            pieces = [(x.narrow(dim, 0, start), 0), (core, start), (x.narrow(dim, stop, length - stop), stop)]
        stride, padding, dilation = (geometry[name][dim - 2] for name in ("stride", "padding", "dilation"))
        taps = torch.arange(kernel[dim], device=x.device) * dilation - padding
        if geometry["transposed"]:
            targets = places[:, None] * stride + taps
            reads = (targets >= 0) & (targets < sizes[dim])
        else:
            targets = places[:, None] - taps
            reads = (targets >= 0) & (targets < sizes[dim] * stride) & (targets % stride == 0)
        sums = (
            _gather_sums(part.double(), dim, reads[at : at + part.shape[dim]]) for part, at in pieces if part.shape[dim]
        )
        x = functools.reduce(torch.add, sums)
    return x


def _core(length: int, taps: int, outputs: int, geometry: Geometry, axis: int) -> tuple[int, int, int]:
    """Start, stop and period of the input places for which no tap falls off the output."""
    stride, padding, dilation = (geometry[name][axis] for name in ("stride", "padding", "dilation"))
    reach = (taps - 1) * dilation
    if geometry["transposed"]:
        return math.ceil(padding / stride), min(math.ceil((outputs + padding - reach) / stride), length), 1
    start, stop = max(reach - padding, 0), min(outputs * stride - padding, length)
    return start, stop - (stop - start) % stride, stride


def _gather_sums(values: torch.Tensor, dim: int, chosen: torch.Tensor) -> torch.Tensor:
    """Along `dim`, entry j of the result is the sum of the entries i with `chosen[i, j]`."""
    return torch.where(chosen, values.movedim(dim, -1)[..., None], 0).sum(-2).movedim(-1, dim)


def _scale_and_shift(tensors: Sequence[torch.Tensor], steps: Steps, channels: int) -> tuple[torch.Tensor, torch.Tensor]:
    wide = torch.promote_types(tensors[0].dtype, torch.float32)
    scale, shift = tensors[0].new_ones(channels, dtype=wide), tensors[0].new_zeros(channels, dtype=wide)
    for kind, slot, number in steps:
        value = number if slot is None else tensors[slot].to(wide).reshape([-1] if tensors[slot].ndim else [])
        if kind == "add":
            shift = shift.add(value, alpha=1 if slot is None else number)
        elif kind == "mul":
            scale, shift = scale * value, shift * value
        else:
            divisor = value if kind == "div" else torch.sqrt(value + number)
            scale, shift = scale / divisor, shift / divisor
    return scale, shift


def _is_shifted(steps: Steps) -> bool:
    return any(kind == "add" for kind, _, _ in steps)


def _folded(
    tensors: Sequence[torch.Tensor], steps: Steps, geometry: Geometry, shrinks: bool = False
) -> tuple[torch.Tensor, torch.Tensor | None, Any]:
    """The scaled weight, by group and at least float32, a bias if one is needed, and the gain of `_shrinking`."""
    weight = _by_group(tensors[1], geometry)
    scale, shift = _scale_and_shift(tensors, steps, weight.shape[0] * weight.shape[1])
    scale, gain = _shrinking(scale, steps) if shrinks else (scale, 1)
    bias = shift.to(weight.dtype) if _is_shifted(steps) else None  # it costs cuDNN a pass
    return weight * scale.view(*weight.shape[:2], *[1] * (weight.ndim - 2)), bias, gain


def _by_group(weight: torch.Tensor, geometry: Geometry) -> torch.Tensor:
    """A convolution's weight as `[groups, outputs, inputs, *taps]`."""
    weight = weight.unflatten(0, (geometry["groups"], -1))
    return weight.transpose(1, 2) if geometry["transposed"] else weight


def _convolve(
    x: torch.Tensor, weight: torch.Tensor, bias: torch.Tensor | None, geometry: Geometry, ieee: bool = False
) -> torch.Tensor:
    """`weight` is laid out as by `_by_group`."""
    groups, rank = weight.shape[0], x.ndim - 2
    weight = (weight.transpose(1, 2) if geometry["transposed"] else weight).flatten(0, 1)
    arguments = {name: (value * rank)[:rank] if isinstance(value, list) else value for name, value in geometry.items()}
    arguments["groups"] = groups
    if not ieee:
        return torch.convolution(x, weight, bias, **arguments)
    total = torch.ops.ieee_fp32.convolution(x, weight, None, **arguments)
    return total if bias is None else total + bias.view(-1, *[1] * rank)  # outside, where Inductor can fuse it
