"""Builds `hooks.cpp`, and puts it in front of torch's built-in functions and methods, which keep their identity."""

import ctypes
import sys
from collections.abc import Callable
from pathlib import Path
from types import BuiltinFunctionType, MethodDescriptorType
from typing import Any

import torch

from hpex_hidet._runtime import native
from hpex_hidet.gaudi._patches.fp8_arithmetic.widening import FP8
from hpex_hidet.gaudi._patches.replacing import check

_WORD = ctypes.sizeof(ctypes.c_void_p)
_CODES = {torch.int64: 4, torch.float32: 6, torch.float8_e5m2: 23, torch.float8_e4m3fn: 24}
"""Of `c10::ScalarType`."""
_FLAGS = "-O1", "-fno-plt"


class _Torch(ctypes.Structure):
    _fields_ = (
        ("base_type", ctypes.py_object),  # of all tensors
        ("usual_types", ctypes.py_object * 2),
        ("tensor_offset", ctypes.c_size_t),  # in a Python tensor, of the pointer to the C++ one
        ("dtype_offset", ctypes.c_size_t),  # in that, of its dtype's code
        ("codes", ctypes.c_uint16 * 2),
        ("dtypes", ctypes.py_object * 2),
        ("is_arithmetic", ctypes.py_object),
        ("compute", ctypes.py_object),
    )


def _word(address: int) -> int | None:
    return ctypes.c_void_p.from_address(address).value


def _name_in(builtin: object, word: int) -> bytes | None:
    """From the definition that this word of the object points to."""
    return ctypes.c_char_p.from_address(_word(id(builtin) + word * _WORD) or 0).value


def _check_python() -> None:
    sizes = [kind.__basicsize__ // _WORD for kind in (object, tuple, BuiltinFunctionType, MethodDescriptorType)]
    is_known = sys.implementation.name == "cpython" and sizes == [2, 3, 7, 7]
    check(is_known and (_name_in(len, 2), _name_in(str.join, 5)) == (b"len", b"join"), "objects lie as in CPython 3.11")


def _offsets() -> tuple[int, int]:
    """They are found in samples, since they differ between releases."""
    samples = {code: torch.empty(0, dtype=dtype, device="cpu") for dtype, code in _CODES.items()}

    def holds_the_tensor(offset: int) -> bool:
        return all(_word(id(sample) + offset) == sample._cdata for sample in samples.values())

    def holds_the_dtype(offset: int) -> bool:
        return all(ctypes.c_uint16.from_address(x._cdata + offset).value == code for code, x in samples.items())

    in_python, in_cpp = range(0, torch._C.TensorBase.__basicsize__, _WORD), range(0, 256, 2)
    return next(filter(holds_the_tensor, in_python)), next(filter(holds_the_dtype, in_cpp))


def _members(kind: type, *owners: Any) -> list[Any]:
    members = (getattr(member, "__func__", member) for owner in owners for member in vars(owner).values())
    return list({id(member): member for member in members if type(member) is kind}.values())


def install(is_arithmetic: Callable[[str], bool], compute: Callable[..., Any]) -> Callable[..., bool]:
    """Returns a function that says whether a tuple and a dict of arguments have an FP8 tensor or dtype.

    A call that has one goes to `compute(callable, self, args, kwargs, error)` if its name `is_arithmetic`, or once
    torch has raised a RuntimeError. What is absent is None, and a result of `...` leaves the call to torch.
    """
    _check_python()
    library = native.library("fp8_hooks", Path(__file__).with_suffix(".cpp").read_text(), _FLAGS)
    codes = tuple(_CODES[dtype] for dtype in FP8)
    types = torch._C.TensorBase, (torch.Tensor, torch.nn.Parameter)
    given = _Torch(*types, *_offsets(), codes, FP8, is_arithmetic, compute)
    library.start.restype = ctypes.py_object
    concerns_fp8: Callable[..., bool] = library.start(ctypes.byref(given))

    C: Any = torch._C
    methods = _members(MethodDescriptorType, C.TensorBase)
    functions = _members(BuiltinFunctionType, type(C._VariableFunctions), C._nn, C._linalg, C._special, C._fft)
    ctypes.pythonapi.Py_IncRef(ctypes.py_object((given, methods, functions)))  # the library points to them for good
    for hook, callables in ((library.hook_methods, methods), (library.hook_functions, functions)):
        hook.restype = ctypes.c_bool
        check(hook(ctypes.py_object(callables)), f"there is room for {len(callables)} hooks")
    return concerns_fp8
