import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops.int4 import dequantize_op
from hpex_hidet.gaudi._operators.fp8_results import rounded, wide, widened


def _convert(input: Tensor, scale: Tensor, zero_point: Tensor | None, out_dtype: torch.dtype, signed: bool) -> Tensor:
    given = {"input": input, "scale": scale} | ({} if zero_point is None else {"zero_point": zero_point})
    for name, tensor in given.items():
        checks.is_tensor(name, tensor)
        checks.needs_no_gradient(name, tensor)
    zero_point = None if zero_point is None else widened(zero_point)
    return rounded(dequantize_op(input, widened(scale), zero_point, signed, wide(out_dtype)), out_dtype)


def convert_from_int4(input: Tensor, scale: Tensor, zero_point: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    return _convert(input, scale, zero_point, out_dtype, signed=True)


def convert_from_uint4(input: Tensor, scale: Tensor, zero_point: Tensor | None, out_dtype: torch.dtype) -> Tensor:
    return _convert(input, scale, zero_point, out_dtype, signed=False)
