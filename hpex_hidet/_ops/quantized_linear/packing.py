"""Between float weights and the layout that `_hpex_kernels.quantized_linear.problem` describes."""

import torch
from torch import Tensor

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.quantized_linear.problem import GROUP, PANEL

BITS = (8, 4)
_SLICE = 1 << 17  # the weights that are worked on at a time on a CPU, whose temporaries stay in the cache
# The codes to which a group's extreme weight may be taken, beside the lowest. Past that it is clipped.
_STRETCHES = {8: (0.0, -0.6, -1.2, -1.8), 4: (0.0, -1.0, -0.5, 0.5, 1.0)}


def shapes(out_features: int, in_features: int, bits: int) -> tuple[tuple[int, ...], tuple[int, ...]]:
    """Of the codes and of the scales."""
    blocks = ceil_div(out_features, PANEL), ceil_div(in_features, GROUP)
    return (*blocks, bits, PANEL), (*blocks, PANEL)


def _shifts(bits: int, device: torch.device) -> Tensor:
    """Of each code in a word."""
    places = torch.arange(32 // bits, dtype=torch.int32, device=device)
    return places // 2 * bits + places % 2 * 16


def _nearest(groups: Tensor, scales: Tensor, bits: int) -> Tensor:
    lowest = -(2 ** (bits - 1))
    return (groups / scales.masked_fill(scales == 0, 1)).round_().clamp_(lowest, -lowest - 1)


def _best_scales(groups: Tensor, bits: int) -> Tensor:
    """Tries a few for each group, and then the least-squares fit to the best one's codes.

    An error counts by its weight's size. Plain least squares clips the outliers, and that costs a model too much.
    """
    low, high = groups.amin(-1, keepdim=True), groups.amax(-1, keepdim=True)
    extreme = torch.where(high > -low, high, low)
    unit = extreme.masked_fill(extreme == 0, 1)  # so that no square overflows or vanishes
    relative = groups / unit
    importance = relative.abs()
    best, least = torch.zeros_like(extreme), torch.full_like(extreme, torch.inf)

    def consider(scales: Tensor) -> None:
        nonlocal best, least
        scales = scales.bfloat16().float()
        steps = scales / unit
        error = (
            _nearest(relative, steps, bits).mul_(steps).sub_(relative).square_().mul_(importance).sum(-1, keepdim=True)
        )
        best, least = torch.where(error < least, scales, best), torch.fmin(error, least)

    for stretch in _STRETCHES[bits]:
        consider(extreme / -(2 ** (bits - 1) + stretch))  # the sign gives the extreme the side with one more code
    codes = _nearest(groups, best, bits)
    along, length = ((codes * importance).mul_(other).sum(-1, keepdim=True) for other in (relative, codes))
    consider(along / length.clamp_(min=1) * unit)
    return best


def pack(weight: Tensor, bits: int) -> tuple[Tensor, Tensor]:
    """The codes and the scales of a finite matrix."""
    codes_shape, scales_shape = shapes(weight.shape[0], weight.shape[1], bits)
    codes = weight.new_empty(codes_shape, dtype=torch.int32)
    scales = weight.new_empty(scales_shape, dtype=torch.bfloat16)
    if weight.is_meta or not weight.numel():
        return codes, scales
    width, shifts = codes_shape[1] * GROUP, _shifts(bits, weight.device)
    step = ceil_div(_SLICE if weight.is_cpu else 64 * _SLICE, PANEL * width)
    for first in range(0, len(codes), step):
        rows = weight[first * PANEL : (first + step) * PANEL].float()
        if not rows.isfinite().all():
            raise ValueError("weight must be finite in float32, got NaN or infinity")
        padded = torch.nn.functional.pad(rows, (0, width - rows.shape[1], 0, -len(rows) % PANEL))
        groups = padded.reshape(-1, PANEL, width // GROUP, GROUP)
        chosen = _best_scales(groups, bits)
        unsigned = _nearest(groups, chosen, bits).int() + 2 ** (bits - 1)
        words = (unsigned.unflatten(-1, (bits, -1)) << shifts).sum(-1, dtype=torch.int32)
        codes[first : first + step] = words.permute(0, 2, 3, 1)
        scales[first : first + step] = chosen[..., 0].mT
    return codes, scales


def unpack(codes: Tensor, scales: Tensor, rows: Tensor, in_features: int) -> Tensor:
    """The chosen rows in float32, which holds them exactly."""
    bits, panels, lanes = codes.shape[2], rows // PANEL, rows % PANEL
    unsigned = (codes[panels, :, :, lanes][..., None] >> _shifts(bits, codes.device) & 2**bits - 1).flatten(-2)
    weights = (unsigned - 2 ** (bits - 1)) * scales[panels, :, lanes][..., None].float()
    return weights.flatten(-2)[..., :in_features]
