"""Sorts a call's arguments into what a program is compiled for, and what it is launched with."""

import itertools
import numbers
from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks, memory
from hpex_hidet.script._formats import NAMES

_PLAIN = Tensor, torch.nn.Parameter
_CONSTANTS = bool, str, type(None)


class TensorSpec(NamedTuple):
    dtype: str
    ndim: int
    last_stride: int | None
    """1 or 0 where it is, as only such a loop can be vectorised. Any other is passed at run time."""

    def __repr__(self) -> str:
        return f"{self.dtype}[{self.ndim}]{ {0: ' broadcast', 1: '', None: ' strided'}[self.last_stride] }"


class Known(NamedTuple):
    """A compile-time argument. Its text is compared too, for Python holds 1, 1.0 and True to be equal."""

    value: Any
    text: str

    def __repr__(self) -> str:
        return f"={self.text}"


class Problem(NamedTuple):
    arguments: tuple[tuple[str, TensorSpec | Known | type], ...]
    is_aliased: bool
    is_checked: bool = False
    """For `check`: it proves nothing, and looks for races."""
    tested: frozenset[int] = frozenset()
    """The sites whose proofs do not hold for the call's sizes, so that the program must test them."""

    def __str__(self) -> str:
        parts = [f"{name} {getattr(spec, '__name__', spec)}" for name, spec in self.arguments]
        marks = {"aliased": self.is_aliased, "checked": self.is_checked, "with more tests": self.tested}
        return ", ".join([*parts, *(mark for mark, applies in marks.items() if applies)])


class Call(NamedTuple):
    problem: Problem
    tensors: dict[str, Tensor]
    scalars: list[float]
    """In the order of the arguments: a number, or a tensor's sizes and then its strides."""
    sizes: tuple[int, ...]
    place: torch.device


def known(name: str, value: Any) -> Known:
    if isinstance(value, tuple | list):
        value = tuple(known(name, item).value for item in value)
    elif isinstance(value, numbers.Real) and not isinstance(value, bool):
        value = int(value) if isinstance(value, numbers.Integral) else float(value)
    elif not isinstance(value, (*_CONSTANTS, torch.dtype)):
        raise TypeError(
            f"{name} is fixed at compile time, so it must be a number, a string, a dtype, None or a tuple of those, "
            f"got {type(value).__name__}"
        )
    return Known(value, repr(value))


def _spec(name: str, tensor: Tensor) -> TensorSpec:
    checks.is_tensor(name, tensor)
    if (dtype := NAMES.get(tensor.dtype)) is None:
        raise TypeError(f"{name} must have one of the dtypes {', '.join(NAMES.values())}, got {tensor.dtype}")
    is_odd = type(tensor) not in _PLAIN and type(tensor).__torch_dispatch__ is not Tensor.__torch_dispatch__
    if is_odd or tensor.is_neg() or not torch._C._has_storage(tensor) or torch._is_functional_tensor(tensor):
        raise TypeError(
            f"{name} must be a tensor with memory of its own, got a lazy or wrapped {type(tensor).__name__}; "
            "custom_op makes an operator that torch's transforms can call"
        )
    if not (ndim := tensor.dim()) or tensor.is_contiguous() or tensor.shape[-1] == 1:
        return TensorSpec(dtype, ndim, 1)
    return TensorSpec(dtype, ndim, step if (step := tensor.stride(-1)) <= 1 else None)


def _number(name: str, value: Any) -> float:
    if isinstance(value, numbers.Integral):
        if not -(2**63) <= (whole := int(value)) < 2**63:
            raise ValueError(f"{name} must fit in 64 bits, got {value}")
        return whole
    if not isinstance(value, numbers.Real):
        raise TypeError(f"{name} must be a tensor, a number, a bool, a string or None, got {type(value).__name__}")
    return checks.real_number(name, float(value))


def _overlap(storages: list[tuple[int, int]]) -> bool:
    """From where each starts and ends. Two that NumPy or DLPack made may share memory, and yet start apart."""
    return any(start < end for (_, end), (start, _) in itertools.pairwise(sorted(storages)))


def sort_out(arguments: Mapping[str, Any], constants: frozenset[str]) -> Call:
    specs: list[tuple[str, TensorSpec | Known | type]] = []
    tensors, scalars, sizes, storages = dict[str, Tensor](), list[float](), list[int](), list[tuple[int, int]]()
    for name, value in arguments.items():
        if name in constants or isinstance(value, _CONSTANTS):
            specs.append((name, known(name, value)))
        elif isinstance(value, Tensor):
            specs.append((name, _spec(name, value)))
            tensors[name] = value
            scalars += *(shape := value.shape), *value.stride()
            sizes += shape
            if address := (storage := value.untyped_storage()).data_ptr():
                storages.append((address, address + storage.nbytes()))
            if not (value.is_meta or memory.is_whole(value)):
                memory.check({name: value})
        else:
            scalars.append(number := _number(name, value))
            specs.append((name, type(number)))
    if not tensors:
        raise TypeError("a kernel needs at least one tensor, to write its result to")
    first, *_ = tensors.values()
    for name, tensor in tensors.items():
        checks.is_beside(name, tensor, first)
    return Call(Problem(tuple(specs), _overlap(storages)), tensors, scalars, tuple(sizes), first.device)


def check_writable(name: str, tensor: Tensor) -> None:
    if tensor.requires_grad and torch.is_grad_enabled():
        raise RuntimeError(
            f"{name} requires a gradient, and autograd cannot see a kernel write to it; call the kernel in a "
            "torch.autograd.Function or under torch.no_grad(), or use custom_op"
        )
