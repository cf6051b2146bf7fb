"""The typed constructors: `FloatTensor(2, 3)` takes sizes and `FloatTensor([2, 3])` data, as torch's do."""

from typing import Any

import torch
from torch import Tensor

from hpex_hidet._runtime import card, sides
from hpex_hidet.hpu._untraced import untraced


@untraced
class _TensorType(type):
    dtype: torch.dtype

    def __call__(cls, *arguments: Any) -> Tensor:
        if len(arguments) == 1 and isinstance(arguments[0], Tensor):
            return arguments[0].to(card.device(), cls.dtype)
        return torch.empty(0, dtype=cls.dtype, device=card.device()).new(*arguments)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, Tensor) and value.dtype is cls.dtype and sides.is_same(value.device, card.device())


def _tensor_type(name: str, dtype: torch.dtype) -> _TensorType:
    return _TensorType(name, (), {"dtype": dtype, "__module__": __name__})


BFloat16Tensor = _tensor_type("BFloat16Tensor", torch.bfloat16)
BoolTensor = _tensor_type("BoolTensor", torch.bool)
ByteTensor = _tensor_type("ByteTensor", torch.uint8)
CharTensor = _tensor_type("CharTensor", torch.int8)
DoubleTensor = _tensor_type("DoubleTensor", torch.float64)
FloatTensor = _tensor_type("FloatTensor", torch.float32)
HalfTensor = _tensor_type("HalfTensor", torch.float16)
IntTensor = _tensor_type("IntTensor", torch.int32)
LongTensor = _tensor_type("LongTensor", torch.int64)
ShortTensor = _tensor_type("ShortTensor", torch.int16)
