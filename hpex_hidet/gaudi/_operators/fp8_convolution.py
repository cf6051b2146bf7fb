"""A convolution as one batched FP8 product, of each group's filters with the patches of each image."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.scales import Scale, unlisted
from hpex_hidet._ops.fp8_gemm import fp8_gemm
from hpex_hidet.gaudi._operators.fp8_results import rounded, wide

Pair = Sequence[int]


def _pair(name: str, values: int | Pair, least: int) -> Pair:
    pair = list(values) if isinstance(values, Sequence) else [values]
    if len(pair) not in (1, 2) or not all(least <= value <= checks.MAX_EXTENT for value in pair):
        raise ValueError(f"{name} must be one or two integers from {least} to 2**30, got {values}")
    return pair[0], pair[-1]


def _check_operands(input: Tensor, weight: Tensor, groups: int) -> None:
    for name, tensor in (("input", input), ("weight", weight)):
        checks.is_tensor(name, tensor)
        checks.has_dtype(name, tensor, checks.FP8)
        if tensor.dim() != 4:
            raise ValueError(f"{name} must have 4 axes, got shape {list(tensor.shape)}")
    checks.is_beside("weight", weight, input)
    if groups < 1 or weight.shape[0] % groups:
        raise ValueError(f"groups must be a positive divisor of weight's {weight.shape[0]} filters, got {groups}")
    if input.shape[1] != (channels := weight.shape[1] * groups):
        raise ValueError(f"input must have {channels} channels, as weight and groups say, got {list(input.shape)}")
    if 0 in weight.shape[2:]:
        raise ValueError(f"weight must have a window of at least 1 x 1, got shape {list(weight.shape)}")


def _term(name: str, tensor: Tensor | None, count: int, shape: Sequence[int], input: Tensor) -> Tensor | None:
    if tensor is None:
        return None
    checks.is_tensor(name, tensor)
    checks.has_dtype(name, tensor, tuple(checks.DTYPE_NAMES))
    checks.is_beside(name, tensor, input)
    if tensor.numel() != count:
        raise ValueError(f"{name} must have {count} element{'s' * (count != 1)}, got shape {list(tensor.shape)}")
    return tensor.reshape(shape)


def _scale(name: str, given: Scale | Sequence[float], input: Tensor) -> tuple[Tensor | None, float]:
    """A tensor, or else a number."""
    if (scale := unlisted(name, given, input)) is None or isinstance(scale, Tensor):
        return _term(name, scale, 1, (), input), 1.0
    return None, checks.real_number(name, scale)


def _windows(input: Tensor, window: Pair, stride: Pair, padding: Pair, dilation: Pair) -> Tensor:
    """A view of the padded codes, `[batch, channels, *window, *output]`. The code 0 is zero in both formats."""
    codes = input.view(torch.uint8)
    if any(padding):
        codes = torch.nn.functional.pad(codes, (padding[1], padding[1], padding[0], padding[0]))
    reach = [(size - 1) * step + 1 for size, step in zip(window, dilation, strict=True)]
    if reach[0] > codes.shape[2] or reach[1] > codes.shape[3]:
        raise ValueError(f"input must cover weight's window of {reach} once padded, got {list(codes.shape[2:])}")
    windows = codes.unfold(2, reach[0], stride[0]).unfold(3, reach[1], stride[1])
    return windows[..., :: dilation[0], :: dilation[1]].permute(0, 1, 4, 5, 2, 3)


def conv2d_fp8(
    input: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    stride: int | Pair = 1,
    padding: int | Pair = 0,
    dilation: int | Pair = 1,
    groups: int = 1,
    out_dtype: torch.dtype | None = None,
    scale_input: Scale | Sequence[float] = None,
    scale_weight: Scale | Sequence[float] = None,
) -> Tensor:
    _check_operands(input, weight, groups)
    steps = _pair("stride", stride, 1), _pair("padding", padding, 0), _pair("dilation", dilation, 1)
    (filters, channels, *window), batch = weight.shape, input.shape[0]
    of_input, input_factor = _scale("scale_input", scale_input, input)
    of_weight, weight_factor = _scale("scale_weight", scale_weight, input)
    factor = checks.real_number("scale_input times scale_weight", input_factor * weight_factor)
    bias = _term("bias", bias, filters, (groups, filters // groups, 1), input)

    windows, depth = _windows(input, window, *steps), channels * window[0] * window[1]
    height, width = windows.shape[4:]
    patches = windows.reshape(batch, groups, depth, height * width).view(input.dtype)
    rows = weight.reshape(groups, filters // groups, depth)
    dtype = out_dtype or torch.bfloat16
    product = fp8_gemm(rows, patches, of_input, of_weight, bias, out_dtype=wide(dtype), scale=factor)
    return rounded(product, dtype).view(batch, filters, height, width)
