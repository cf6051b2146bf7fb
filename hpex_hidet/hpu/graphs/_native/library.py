"""Builds and loads `library.cpp`. Without a compiler, Python does the same work."""

import ctypes
import threading
import warnings
from functools import cache
from pathlib import Path
from typing import Any

import torch

from hpex_hidet._runtime import native
from hpex_hidet._runtime.program import CompileError

_FLAGS = "-O2", "-DNDEBUG", "-fopenmp-simd", "-fvisibility-inlines-hidden"
_lock = threading.Lock()


def _built() -> Any:
    built: Any = native.torch_library("graphs", Path(__file__).with_suffix(".cpp"), _FLAGS, needs=["torch_python"])
    for function in (built.bind_replay, built.bind_watch):
        function.restype, function.argtypes = ctypes.py_object, [ctypes.py_object]
    built.tensor_address.restype, built.tensor_address.argtypes = ctypes.c_void_p, [ctypes.py_object]
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if built.tensor_address(probe := torch.Tensor()) != probe._cdata:
            raise CompileError(f"A tensor cannot be found in its Python object, in torch {torch.__version__}.")
    built.bind_take_apart.restype = ctypes.py_object
    built.take_apart = built.bind_take_apart()  # a built-in function, since ctypes takes longer than a small op
    return built


@cache
def _built_or_reason() -> Any:
    try:
        return _built()
    except (CompileError, OSError) as error:
        return str(error).partition("\n")[0]


@cache
def library() -> Any:
    """Or None."""
    with _lock:
        return None if isinstance(built := _built_or_reason(), str) else built


@cache
def warn_of_absence() -> None:
    warnings.warn(f"HPU graphs are replayed from Python, which is slower. {_built_or_reason()}", stacklevel=1)
