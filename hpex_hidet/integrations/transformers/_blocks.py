"""Small weights as checkpoints hold them: one uint8 tensor of `[out_features, groups, bytes]` under the weight's name.

A group's bytes are its bfloat16 scale and then its words of codes. One tensor with a row for each output survives
transformers' renaming, splitting and tying. Its three axes fit no float weight, so a stock model refuses to load it.
"""

import torch
from torch import Tensor, nn

from _hpex_kernels.quantized_linear.problem import PANEL
from hpex_hidet._ops.quantized_linear import packing
from hpex_hidet.functional import QuantizedWeight

VERSION = 1
_SCALE_BYTES, _WORD_BYTES = 2, 4


def check_version(version: object) -> None:
    if version != VERSION:
        raise ValueError(
            f"these small weights were saved in version {version!r} of their format, and this hpex_hidet reads "
            f"version {VERSION}. A later release may read them"
        )


def are_blocks(value: object) -> bool:
    return isinstance(value, Tensor) and value.dtype is torch.uint8 and value.dim() == 3


def to_blocks(weight: QuantizedWeight) -> Tensor:
    parts = weight.scales.mT[..., None], weight.codes.permute(0, 3, 1, 2)
    rows = [part.new_empty(part.shape).copy_(part).flatten(0, 1)[: weight.out_features] for part in parts]
    return torch.cat([part.view(torch.uint8) for part in rows], -1)


def from_blocks(name: str, blocks: Tensor, out_features: int, in_features: int) -> QuantizedWeight:
    panels, groups, _ = packing.shapes(out_features, in_features, packing.BITS[0])[1]
    shapes = [[out_features, groups, _SCALE_BYTES + _WORD_BYTES * bits] for bits in packing.BITS]
    if list(blocks.shape) not in shapes:
        raise ValueError(f"{name} must have shape {' or '.join(map(str, shapes))}, got {list(blocks.shape)}")
    padded = nn.functional.pad(blocks, (0, 0, 0, 0, 0, -out_features % PANEL)).unflatten(0, (panels, PANEL))
    scales, codes = (part.new_empty(part.shape).copy_(part) for part in padded.tensor_split([_SCALE_BYTES], -1))
    codes, scales = codes.view(torch.int32).permute(0, 2, 3, 1), scales.view(torch.bfloat16)[..., 0].mT
    return QuantizedWeight(codes.contiguous(), scales.contiguous(), out_features, in_features)
