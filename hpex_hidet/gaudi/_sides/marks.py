"""Which side a tensor is on. `ops.cpp` keeps track, and is built when the first tensor goes to the card."""

import ctypes
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeGuard

import torch
from torch import Tensor, UntypedStorage
from torch._C import _functorch
from torch.utils._python_dispatch import is_traceable_wrapper_subclass

from hpex_hidet._runtime import native, sides
from hpex_hidet._runtime.program import CompileError
from hpex_hidet._runtime.sides import CARD, HOST
from hpex_hidet.gaudi import _cpython
from hpex_hidet.hpu._untraced import untraced

# These numbers are also in marks.h and ops.cpp.
_UNMARKABLE, _HOST, _CARD, _PINNED = range(4)
_AUTOCAST = {None: 1, torch.bfloat16: 2, torch.float16: 3}
_ONTO_HOST, _ONTO_CARD = torch.device("cpu", 125), torch.device("cpu", 126)

_FLAGS = "-O2", "-DNDEBUG"
_SIGNATURES: dict[str, tuple[Any, ...]] = {
    "start": (None, ctypes.c_void_p),
    "tensor_address": (ctypes.c_void_p, ctypes.py_object),
    "set_tensor_mark": (None, ctypes.py_object, ctypes.c_int),
    "storage_mark": (ctypes.c_int, ctypes.c_void_p),
    "set_storage_mark": (None, ctypes.c_void_p, ctypes.c_int),
    "set_autocast": (None, ctypes.c_int, ctypes.c_int),
    "set_in_card_graph": (None, ctypes.c_bool),
}
_library: Any = None
_lock = threading.Lock()


class _Thread(threading.local):
    is_in_card_graph = False


thread = _Thread()


def _started() -> Any:
    library = native.torch_library("sides", Path(__file__).with_name("ops.cpp"), _FLAGS)
    for name, (result, *parameters) in _SIGNATURES.items():
        function = getattr(library, name)
        function.restype, function.argtypes = result, parameters
    library.tensor_mark = _cpython.builtin_of_one_argument(library.tensor_mark)  # type: ignore[attr-defined]
    with torch._C.DisableTorchFunction(), torch._C._DisableTorchDispatch():
        if library.tensor_address(probe := Tensor()) != probe._cdata:
            raise CompileError(f"Gaudi mode cannot find a tensor in its Python object, in torch {torch.__version__}")
    library.start(sides.generator._cdata)  # type: ignore[attr-defined]
    return library


@untraced
def _loaded() -> Any:
    global _library
    if _library is None:
        with _lock:
            _library = _library or _started()
    return _library


def _is_tensor(value: object) -> TypeGuard[Tensor]:
    """`isinstance` would believe a proxy's `__class__`, and the library reads the object's memory."""
    return issubclass(type(value), Tensor)


def _inner(tensor: Tensor) -> list[Tensor]:
    """What a wrapper, such as a DTensor or one of `vmap`'s, is made of."""
    if _functorch.is_functorch_wrapped_tensor(tensor):
        return [_functorch.get_unwrapped(tensor)]
    if beside := getattr(type(tensor), "hpex_hidet_beside", None):  # our own, which has no values yet
        return [beside(tensor)]
    if is_traceable_wrapper_subclass(tensor):
        parts = (getattr(tensor, name) for name in tensor.__tensor_flatten__()[0])
        return [part for part in parts if isinstance(part, Tensor)]
    return []


@untraced
def is_on_card(tensor: object) -> bool:
    if _library is None or not (type(tensor) is Tensor or _is_tensor(tensor)):
        return False
    if (mark := _library.tensor_mark(tensor)) == _CARD:
        return True
    return (mark == _UNMARKABLE or type(tensor) is not Tensor) and any(map(is_on_card, _inner(tensor)))


def side_of(tensor: Tensor) -> torch.device:
    return CARD if is_on_card(tensor) else HOST


def onto(side: torch.device) -> torch.device:
    """A device for torch's ops, whose result is then new and on that side. So it is in a graph's replay too."""
    if _library is None:
        _loaded()
    return _ONTO_CARD if side is CARD else _ONTO_HOST


def side_onto(device: object) -> torch.device | None:
    """The side for which `onto` gives this device, if there is one."""
    return {_ONTO_CARD: CARD, _ONTO_HOST: HOST}.get(device) if type(device) is torch.device else None


def name_of(side: torch.device) -> str:
    """Of the device that `onto` gives."""
    return str(onto(side))


def put(tensor: Tensor, side: torch.device) -> None:
    """Declares where the tensor is, with all that shares its memory."""
    for part in _inner(tensor):
        put(part, side)
    if is_on_card(tensor) != (side is CARD):
        _loaded().set_tensor_mark(tensor, _CARD if side is CARD else _HOST)


def put_storage_on_card(storage: UntypedStorage) -> None:
    _loaded().set_storage_mark(storage._cdata, _CARD)


def is_storage_on_card(storage: UntypedStorage) -> bool:
    return _library is not None and _library.storage_mark(storage._cdata) == _CARD


def pin(tensor: Tensor) -> None:
    _loaded().set_tensor_mark(tensor, _PINNED)


def is_pinned(tensor: Tensor) -> bool:
    return _library is not None and _is_tensor(tensor) and _library.tensor_mark(tensor) == _PINNED


def set_autocast(dtypes: tuple[torch.dtype | None, torch.dtype | None] | None) -> None:
    """Sets `sides.autocast.dtypes`, for torch's ops too."""
    if dtypes != sides.autocast.dtypes:
        _loaded().set_autocast(*((_AUTOCAST[dtype] for dtype in dtypes) if dtypes else (0, 0)))
        sides.autocast.dtypes = dtypes


@contextmanager
def in_card_graph() -> Iterator[None]:
    """For compiled code, whose tensors have no marks. It gets the card's generator and autocast."""
    _loaded().set_in_card_graph(True)
    was_in, thread.is_in_card_graph = thread.is_in_card_graph, True
    try:
        yield
    finally:
        thread.is_in_card_graph = was_in
        _library.set_in_card_graph(was_in)
