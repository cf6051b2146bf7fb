"""What a tape is made of. It knows a tensor as a layout over a storage, so views cost it no step."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, UntypedStorage
from torch.multiprocessing.reductions import StorageWeakRef

untracked = torch._C._AutoDispatchBelowADInplaceOrView
"""Ops in this context leave no history, and their views are not known as views."""


class NotCapturableError(Exception):
    """Its message completes "runs uncaptured, as ..."."""


class Layout(NamedTuple):
    dtype: torch.dtype
    size: tuple[int, ...]
    stride: tuple[int, ...]
    offset: int
    is_conj: bool = False
    is_neg: bool = False

    @classmethod
    def of(cls, t: Tensor) -> "Layout":
        return cls(t.dtype, tuple(t.shape), t.stride(), int(t.storage_offset()), t.is_conj(), t.is_neg())

    @classmethod
    def flat(cls, storage: UntypedStorage, dtype: torch.dtype) -> "Layout":
        return cls(dtype, (storage.nbytes() // dtype.itemsize,), (1,), 0)

    @property
    def first_byte(self) -> int:
        return self.offset * self.dtype.itemsize

    @property
    def end_byte(self) -> int:
        if 0 in self.size:
            return self.first_byte
        last = sum((size - 1) * stride for size, stride in zip(self.size, self.stride, strict=True))
        return (self.offset + last + 1) * self.dtype.itemsize

    def over(self, storage: UntypedStorage) -> Tensor:
        """A tensor that shares the storage, and no history or version with any other."""
        tensor = torch.empty(0, dtype=self.dtype, device=storage.device)
        tensor.set_(storage, self.offset, self.size, self.stride)
        torch._C._set_conj(tensor, self.is_conj)
        torch._C._set_neg(tensor, self.is_neg)
        return tensor

    def beside(self, base: Tensor, recorded: "Layout") -> Tensor:
        """The view that lies relative to `base` as this layout did to `recorded`."""
        moved = (int(base.storage_offset()) - recorded.offset) * recorded.dtype.itemsize
        offset = self.offset + moved // self.dtype.itemsize
        if not self.reads_like(recorded):
            return self._replace(offset=offset).over(base.untyped_storage())
        with untracked():
            return base.as_strided(self.size, self.stride, offset)

    def reads_like(self, other: "Layout") -> bool:
        return (self.dtype, self.is_conj, self.is_neg) == (other.dtype, other.is_conj, other.is_neg)


def storage_key(tensor: Tensor) -> int:
    return torch._C._storage_id(tensor)  # type: ignore[attr-defined]


def is_plain(tensor: Tensor) -> bool:
    """Whether a layout and a storage say all there is to say of it."""
    if type(tensor) not in (Tensor, torch.nn.Parameter) or tensor.layout is not torch.strided:
        return False
    return not (tensor.is_nested or tensor.is_quantized or tensor.is_meta or tensor._is_zerotensor())


class Slot:
    """One storage. A replay makes it anew, unless it came from outside the tape."""

    def __init__(self, tensor: Tensor, *, is_outside: bool, varies: bool) -> None:
        storage = tensor.untyped_storage()
        self.key, self.layout, self.device = storage_key(tensor), Layout.of(tensor), tensor.device
        self._weak = StorageWeakRef(storage)  # which also keeps a later storage from getting the same key
        self.held = storage if is_outside else None
        self.varies = varies
        """Whether a replay may find other values in it."""
        self.is_written = False
        self.is_blank = False
        """Allocated, and not yet written by any op."""

    def storage(self) -> UntypedStorage | None:
        """The recorded storage, if anything still uses it."""
        return UntypedStorage._new_with_weak_ptr(self._weak.cdata)

    def tensor(self, layout: Layout | None = None) -> Tensor:
        """Over the recorded storage, which must still be in use."""
        storage = self.storage()
        assert storage is not None
        return (layout or self.layout).over(storage)


@dataclass(frozen=True)
class Ref:
    slot: Slot
    layout: Layout
    is_resized: bool = False
    """The op changes this operand's shape, so it must get a view of its own."""


@dataclass(frozen=True)
class Step:
    op: Any
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    results: Any = None
    """Shaped like what the op returns, with a slot for each new storage and None for the rest."""
    grad_mode: bool = False
    """A few kernels, such as LSTM's, prepare for a backward pass only if it is on."""
    checks_shapes: bool = False
    written: tuple[Slot, ...] = ()
    gives_storage: bool = False
    """Its one result is the slot's whole storage, as a vector."""

    def operands(self) -> Iterator[Ref]:
        return leaves(Ref, (*self.args, *self.kwargs.values()))


def leaves(kind: Any, value: Any) -> Iterator[Any]:
    """The instances of `kind` among an op's arguments or results."""
    if isinstance(value, kind):
        yield value
    elif isinstance(value, tuple | list):
        for item in value:
            yield from leaves(kind, item)
