"""Pickles of plain data and small tensors. `weights_only` cannot see into one, so reading has its own allow-list."""

import io
import pickle
import pickletools
from collections import OrderedDict
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor


class _Writer(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """Torch's own pickle of a tensor has its address in it, and so would differ between equal states."""
        if isinstance(value, Tensor):
            return torch.FloatTensor if value.is_floating_point() else torch.IntTensor, (value.tolist(),)
        return NotImplemented


def dumps(value: object) -> bytes:
    writer = _Writer(file := io.BytesIO(), protocol=4)
    writer.fast = True  # with no memo, the bytes do not depend on which objects are shared
    writer.dump(value)
    return file.getvalue()


def padded(data: bytes, size: int) -> bytes:
    """A pickle of the same value and of that size: after naming its protocol, it pushes zeros and drops them."""
    zeros = bytes(size - len(data) - 6)
    return data[:2] + pickle.BINBYTES + len(zeros).to_bytes(4, "little") + zeros + pickle.POP + data[2:]


def safe_load(data: bytes) -> Any:
    """For what `torch.save` wrote."""
    return torch.load(io.BytesIO(data), map_location="cpu", weights_only=True)


def _tensor(dtype: torch.dtype, most_numbers: int, values: Any) -> Tensor:
    """A pickle can name one long row many times over."""
    rows = values if isinstance(values, list) and values and isinstance(values[0], list) else [values]
    if sum(map(len, rows)) > most_numbers or not all(type(number) in (int, float) for row in rows for number in row):
        raise pickle.UnpicklingError("a tensor must be a list of numbers, or of rows of them")
    return torch.tensor(values, dtype=dtype, device="cpu")


def _view(storage: Any, offset: int, size: Any, stride: Any, *unused: object) -> Tensor:
    """`as_strided` checks the bounds, where torch's own function would enlarge the storage."""
    return (
        torch.empty(0, dtype=storage.dtype, device="cpu")
        .set_(storage._untyped_storage)
        .as_strided(size, stride, offset)
    )


class _Reader(pickle.Unpickler):
    def __init__(self, data: bytes) -> None:
        super().__init__(io.BytesIO(data))
        self._allowed: dict[str, Callable[..., Any]] = {
            "torch.FloatTensor": partial(_tensor, torch.float32, len(data)),
            "torch.IntTensor": partial(_tensor, torch.int32, len(data)),
            # Plain `pickle` writes a tensor with these three. The first of torch's would unpickle anything.
            "torch.storage._load_from_bytes": safe_load,
            "torch._utils._rebuild_tensor_v2": _view,
            "collections.OrderedDict": lambda: OrderedDict(),
        }

    def find_class(self, module: str, name: str) -> Any:
        if (function := self._allowed.get(f"{module}.{name}")) is None:
            raise pickle.UnpicklingError(f"it would call {module}.{name}")
        return function


def loads(data: bytes) -> Any:
    end = 0
    for opcode, argument, position in pickletools.genops(data):
        # The first could change an allowed function, the next calls a registered one, and a memo's index is allocated.
        if opcode.name.startswith(("BUILD", "EXT")) or (opcode.name.endswith("PUT") and argument > len(data)):  # type: ignore[operator]
            raise pickle.UnpicklingError(f"it has the instruction {opcode.name}, which no saved state needs")
        end = (position or 0) + 1
    if end != len(data):
        raise pickle.UnpicklingError(f"{len(data) - end} bytes follow its end")
    return _Reader(data).load()
