"""A kernel that `torch.library` registers for "hpu" serves the card, in place of any for the real device."""

import functools
import sys
import weakref
from types import FrameType
from typing import Any

import torch
from torch._C import DispatchKey
from torch._library.custom_ops import CustomOpDef
from torch._library.utils import lookup_op
from torch.library import Library

from hpex_hidet._runtime import card
from hpex_hidet.gaudi._alias import real_type
from hpex_hidet.gaudi._in_flight import tensors_in
from hpex_hidet.gaudi._patches.replacing import Function, translate, wrap
from hpex_hidet.hpu._untraced import never_compiled

_FOR_ANY_DEVICE = DispatchKey.CompositeExplicitAutograd, DispatchKey.CompositeImplicitAutograd


def _has_kernel(name: str, key: DispatchKey) -> bool:
    return torch._C._dispatch_has_kernel(name) and torch._C._dispatch_has_kernel_for_dispatch_key(name, key)


def _taking_a_keyset(kernel: Function, with_keyset: bool) -> Function:
    return kernel if with_keyset else lambda keyset, *arguments, **keywords: kernel(*arguments, **keywords)


class _Choice:
    """An operator's kernel for the real device. Where that is the CPU, it has the host's tensors to serve too."""

    def __init__(self, library: Library, name: str, for_card: Function) -> None:
        self.library, self.name, self.for_card = weakref.ref(library), name, for_card
        has_own = _has_kernel(name, DispatchKey.CPU)
        self.for_host: Function | None = torch.library.get_kernel(name, "CPU").call_boxed if has_own else None

    def _host_kernel(self) -> Function | None:
        if self.for_host or not (keys := [key for key in _FOR_ANY_DEVICE if _has_kernel(self.name, key)]):
            return self.for_host
        return _taking_a_keyset(functools.partial(lookup_op(self.name)._op_dk, keys[0]), with_keyset=False)

    @never_compiled
    def __call__(self, keyset: Any, *arguments: Any, **keywords: Any) -> Any:
        is_for_card = card.is_gpu() or any(x.device is card.device() for x in tensors_in((arguments, keywords)))
        kernel = self.for_card if is_for_card else self._host_kernel() or self.for_card
        return kernel(keyset, *arguments, **keywords)


_choices: dict[str, _Choice] = {}
"""By operator."""


def _live_choice(name: str) -> _Choice | None:
    """A kernel goes when its library does."""
    choice = _choices.get(name)
    return choice if choice and getattr(choice.library(), "m", None) is not None else None


def _is_torchs_own(caller: FrameType | None) -> bool:
    """Torch registers some kernels for every device, the real one among them."""
    while caller and caller.f_globals.get("__name__", "").startswith(("torch.library", "torch._library", "functools")):
        caller = caller.f_back
    return caller is not None and caller.f_globals.get("__name__", "").startswith("torch.")


def _impl(original: Function) -> Function:
    def wrapper(self: Library, op_name: Any, fn: Function, dispatch_key: str = "", **options: Any) -> None:
        key = dispatch_key or self.dispatch_key
        may_concern_the_card = key.endswith("HPU") or (_choices and key in ("CPU", "CUDA"))
        if not may_concern_the_card or _is_torchs_own(sys._getframe().f_back):
            return original(self, op_name, fn, dispatch_key, **options)
        real_key = real_type("hpu").upper()
        name = f"{self.ns}::{(op_name if isinstance(op_name, str) else op_name.name()).rpartition('::')[2]}"
        kernel, choice = _taking_a_keyset(fn, options.get("with_keyset", False)), _live_choice(name)
        if key == real_key and choice:
            choice.for_host = kernel
            return None
        original(self, op_name, fn, dispatch_key, **options)
        if key == "HPU" and choice:
            choice.for_card = kernel
        elif key == "HPU":
            choice = _choices[name] = _Choice(self, name, kernel)
            original(self, op_name, choice, real_key, with_keyset=True, allow_override=True)
        elif key.endswith("HPU"):  # such as AutogradHPU
            original(self, op_name, fn, key.removesuffix("HPU") + real_key, **options | {"allow_override": True})
        return None

    return wrapper


def install() -> None:
    wrap(Library, "impl", _impl)
    translate(torch.library, "register_autocast", "device_type", real_type)
    translate(CustomOpDef, "register_autocast", "device_type", real_type)
