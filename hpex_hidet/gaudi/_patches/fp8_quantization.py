"""The operators of `quantized_decomposed` round to the nearest FP8 value. Torch's round to an integer first.

Kernels may be registered before their operators are defined, so torch's library is imported only when it is asked for.
"""

import importlib
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import DispatchKey, Tensor

from hpex_hidet.gaudi._patches.replacing import assign
from hpex_hidet.hpu._untraced import never_compiled

_FP8 = torch.float8_e4m3fn, torch.float8_e5m2
_library = torch.library.Library("quantized_decomposed", "IMPL")

Spread = Callable[[str, Any, Tensor, dict[str, Any]], Any]
"""Makes a scale or a zero point, of the given name, broadcast against the input."""


def _reshaped(name: str, values: Tensor, shape: list[int]) -> Tensor:
    if values.numel() != (count := torch.Size(shape).numel()):
        raise ValueError(f"{name} must have {count} element{'s' * (count != 1)}, got shape {list(values.shape)}")
    return values.reshape(shape)


def _per_tensor(name: str, value: Any, input: Tensor, named: dict[str, Any]) -> Any:
    return _reshaped(name, value, []) if isinstance(value, Tensor) else value


def _per_channel(name: str, values: Tensor, input: Tensor, named: dict[str, Any]) -> Tensor:
    if not -input.dim() <= (axis := named["axis"]) < input.dim():
        raise IndexError(f"axis must be from {-input.dim()} to {input.dim() - 1}, got {axis}")
    shape = [1] * input.dim()
    shape[axis] = input.shape[axis] if values.numel() != 1 else 1
    return _reshaped(name, values, shape)


def _per_token(name: str, values: Tensor, input: Tensor, named: dict[str, Any]) -> Tensor:
    return _reshaped(name, values, [*input.shape[:-1], 1])


def _per_channel_group(name: str, values: Tensor, input: Tensor, named: dict[str, Any]) -> Tensor:
    size = min(named.get("group_size", 128), width := input.shape[-1])
    if size < 1 or width % size:
        raise ValueError(f"group_size must divide the input's {width} columns, got {size}")
    return _reshaped(name, values, [*input.shape[:-1], width // size]).repeat_interleave(size, -1)


_SPREADS: dict[str, Spread] = {
    **{f"per_tensor{overload}": _per_tensor for overload in ("", ".tensor", ".tensor2")},
    "per_channel": _per_channel,
    "per_token": _per_token,
    "per_channel_group": _per_channel_group,
}


def _on_the_inputs_device(value: Any, input: Tensor) -> Any:
    return value.to(input.device, torch.float32) if isinstance(value, Tensor) else value


def _quantize(input: Tensor, scale: Any, zero_point: Any, named: dict[str, Any]) -> Tensor:
    largest = torch.finfo(named["dtype"]).max
    bounds = (_per_tensor(name, named[name], input, named) for name in ("quant_min", "quant_max"))
    values = (input.float() / scale + zero_point).clamp(*(_on_the_inputs_device(bound, input) for bound in bounds))
    return values.clamp(-largest, largest).to(named["dtype"])


def _dequantize(input: Tensor, scale: Any, zero_point: Any, named: dict[str, Any]) -> Tensor:
    if input.dtype is not named["dtype"]:
        raise TypeError(f"input must have the dtype {named['dtype']}, got {input.dtype}")
    values: Tensor = (input.float() - zero_point) * scale
    return values.to(named.get("out_dtype") or named.get("output_dtype") or torch.float32)


@never_compiled
def _kernel(
    name: str, convert: Callable[..., Tensor], spread: Spread, keys: torch.DispatchKeySet, *args: Any, **kwargs: Any
) -> Any:
    packet, _, overload = name.partition(".")
    operator = getattr(getattr(torch.ops.quantized_decomposed, packet), overload or "default")
    names = [argument.name for argument in operator._schema.arguments]
    named = dict(zip(names, args, strict=False)) | kwargs
    if named["dtype"] in _FP8:
        input = args[0]
        scale, zero_point = (
            0 if value is None else spread(name, _on_the_inputs_device(value, input), input, named)
            for name, value in zip(names[1:3], args[1:3], strict=True)
        )
        return convert(input, scale, zero_point, named)
    if keys.highestPriorityTypeId() in (DispatchKey.CPU, DispatchKey.CUDA):
        return operator._op_dk(DispatchKey.CompositeExplicitAutograd, *args, **kwargs)
    return operator.redispatch(keys & torch._C._after_autograd_keyset, *args, **kwargs)


class _ImportedOnFirstUse(torch._ops._OpNamespace):
    def __getattr__(self, name: str) -> Any:
        if not name.startswith("__"):
            importlib.import_module("torch.ao.quantization.fx._decomposed")
        return super().__getattr__(name)


def install() -> None:
    for suffix, spread in _SPREADS.items():
        for name, convert in ((f"quantize_{suffix}", _quantize), (f"dequantize_{suffix}", _dequantize)):
            # A compiler traces through the kernel for autograd, and so does not put its own rounding in its place.
            for key in ("Autograd", "CPU", "CUDA"):
                _library.impl(name, partial(_kernel, name, convert, spread), key, with_keyset=True)
    assign(torch.ops.quantized_decomposed, "__class__", _ImportedOnFirstUse)
