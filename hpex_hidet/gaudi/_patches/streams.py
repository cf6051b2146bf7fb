"""`Tensor.record_stream` takes the streams of `torch.hpu`."""

from typing import Any

from torch import Tensor

from hpex_hidet import hpu
from hpex_hidet.gaudi._patches.replacing import Function, wrap


def _record_stream(original: Function) -> Function:
    def wrapper(self: Tensor, stream: Any) -> None:
        (hpu.record_stream if isinstance(stream, hpu.Stream) else original)(self, stream)

    return wrapper


def install() -> None:
    wrap(Tensor, "record_stream", _record_stream)
