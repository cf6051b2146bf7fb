"""`Tensor.to`, the factories, `*_like` and `Tensor.new_*` take "hpu"."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._device import _device_constructors

from hpex_hidet._runtime import sides
from hpex_hidet.gaudi._alias import real, side_named
from hpex_hidet.gaudi._patches.replacing import Function, check, wrap
from hpex_hidet.gaudi._sides import marks, transfers

_FACTORIES = {
    torch: (
        "arange bartlett_window blackman_window empty empty_permuted empty_strided eye full hamming_window hann_window "
        "kaiser_window linspace logspace normal ones rand randint randn randperm range scalar_tensor tensor "
        "tril_indices triu_indices zeros "
        "empty_like full_like ones_like rand_like randint_like randn_like zeros_like"
    ),
    torch.fft: "fftfreq rfftfreq",
    Tensor: "new_empty new_empty_strided new_full new_ones new_zeros",
}
_CONVERTERS = {
    torch: (
        "as_tensor asarray from_dlpack sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor "
        "sparse_csc_tensor sparse_csr_tensor"
    ),
    torch.nested: "as_nested_tensor nested_tensor",
    Tensor: "new new_tensor",
}


def _first(arguments: tuple[Any, ...], keywords: dict[str, Any]) -> Any:
    return arguments[0] if arguments else keywords.get("input", keywords.get("data"))


def _factory(original: Function) -> Function:
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if "device" in keywords:
            keywords["device"] = transfers.for_factory(real(keywords["device"]), _first(arguments, keywords))
        if keywords.get("pin_memory") is True and sides.are_apart:
            return original(*arguments, **keywords | {"pin_memory": False}).pin_memory()
        return original(*arguments, **keywords)

    return wrapper


def _converter(original: Function) -> Function:
    """Its result may share memory with its arguments, so where the card is the CPU it is made first and then moved."""
    is_method, is_dlpack = original.__name__.startswith("new"), original.__name__ == "from_dlpack"

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if (device := keywords.get("device")) is not None:
            device = keywords["device"] = real(device)
        if not sides.are_apart:
            return original(*arguments, **keywords)
        is_pinned = keywords.pop("pin_memory", False)
        result = original(*arguments, **keywords)
        if is_dlpack and marks.is_on_card(_first(arguments, keywords)):
            marks.put(result, sides.CARD)
        if isinstance(result, Tensor) and (
            side := side_named(arguments[0].device if is_method and not device else device)
        ):
            is_leaf = result.requires_grad and result.is_leaf and keywords.get("requires_grad", False)
            result = result.detach().to(side).requires_grad_() if is_leaf else result.to(side)
        return result.pin_memory() if is_pinned else result

    return wrapper


def _to(original: Function) -> Function:
    def wrapper(self: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if arguments:
            target, arguments = arguments[0], arguments[1:]
        elif keywords.get("device") is not None:
            target = keywords.pop("device")
        else:
            return original(self, **keywords)
        target = real(target)  # first, as taking the card may be what parts the sides
        if not sides.are_apart or type(target) is torch.dtype:
            return original(self, target, *arguments, **keywords)
        if type(target) is not torch.device and isinstance(target, Tensor) and not transfers.sees_one_cpu():
            return transfers.moved(original, self, target.device, (target.dtype, *arguments), keywords)
        return transfers.moved(original, self, target, arguments, keywords)

    return wrapper


def _parse_to(original: Function) -> Function:
    """For `Module.to`. Torch would take 0 for the first GPU, and forget the side."""

    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if "device" in keywords:
            target = keywords["device"] = real(keywords["device"])
        else:
            arguments = (*map(real, arguments[:1]), *arguments[1:])
            target = arguments[0] if arguments else keywords.get("tensor")
        device, *rest = original(*arguments, **keywords)
        return side_named(target.device if isinstance(target, Tensor) else target) or device, *rest

    return wrapper


def install() -> None:
    for functions, make_wrapper in ((_FACTORIES, _factory), (_CONVERTERS, _converter)):
        for owner, names in functions.items():
            for name in names.split():
                wrap(owner, name, make_wrapper)
    wrap(Tensor, "to", _to)
    wrap(torch._C._nn, "_parse_to", _parse_to)
    check(torch.zeros in _device_constructors(), "`with torch.device(...)` knows the factories")
