"""Builds and loads `replay.cpp`."""

import ctypes
import threading
import warnings
from functools import cache
from pathlib import Path

import torch

from hpex_hidet._runtime import native
from hpex_hidet._runtime.program import CompileError

_FLAGS = "-O2", "-DNDEBUG", "-fopenmp-simd", "-fvisibility-inlines-hidden"
_lock = threading.Lock()


def _built() -> ctypes.PyDLL:
    built = native.torch_library("replay", Path(__file__).with_name("replay.cpp"), _FLAGS, needs=["torch_python"])
    built.bind_replay.restype, built.bind_replay.argtypes = ctypes.py_object, [ctypes.py_object]
    built.tensor_address.restype, built.tensor_address.argtypes = ctypes.c_void_p, [ctypes.py_object]
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if built.tensor_address(probe := torch.Tensor()) != probe._cdata:
            raise CompileError(f"a tensor cannot be found in its Python object, in torch {torch.__version__}")
    return built


@cache
def _loaded() -> ctypes.PyDLL | None:
    try:
        return _built()
    except (CompileError, OSError) as error:
        reason = str(error).partition("\n")[0]
        warnings.warn(f"HPU graphs are replayed from Python, which is slower. {reason}", stacklevel=1)
        return None


def loaded() -> ctypes.PyDLL | None:
    with _lock:
        return _loaded()
