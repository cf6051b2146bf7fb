import torch
from torch import Tensor

from hpex_hidet._ops.linear.reference import product
from hpex_hidet._ops.quantized_linear.packing import unpack


def quantized_linear(input: Tensor, codes: Tensor, scales: Tensor, bias: Tensor | None, out_features: int) -> Tensor:
    weight = unpack(codes, scales, torch.arange(out_features, device=codes.device), input.shape[-1])
    return product(input, weight.mT, bias, input.dtype)
