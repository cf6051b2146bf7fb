"""`Tensor.to`, the factories, `*_like` and `Tensor.new_*` take "hpu"."""

from typing import Any

import torch
from torch import Tensor
from torch.utils._device import _device_constructors

from hpex_hidet._runtime import card
from hpex_hidet.gaudi._alias import real
from hpex_hidet.gaudi._patches.replacing import Function, check, translate, wrap

_FACTORIES = {
    torch: (
        "arange as_tensor asarray bartlett_window blackman_window empty empty_permuted empty_strided eye full "
        "hamming_window hann_window kaiser_window linspace logspace normal ones rand randint randn randperm range "
        "scalar_tensor sparse_bsc_tensor sparse_bsr_tensor sparse_compressed_tensor sparse_coo_tensor "
        "sparse_csc_tensor sparse_csr_tensor tensor tril_indices triu_indices zeros from_dlpack "
        "empty_like full_like ones_like rand_like randint_like randn_like zeros_like"
    ),
    torch.fft: "fftfreq rfftfreq",
    torch.nested: "as_nested_tensor nested_tensor",
    Tensor: "new new_empty new_empty_strided new_full new_ones new_tensor new_zeros",
}


def _factory(original: Function) -> Function:
    def wrapper(*arguments: Any, **keywords: Any) -> Any:
        if keywords:
            if "device" in keywords:
                keywords["device"] = real(keywords["device"])
            if keywords.get("pin_memory") is True:
                keywords["pin_memory"] = card.is_gpu()
        return original(*arguments, **keywords)

    return wrapper


def _to(original: Function) -> Function:
    def wrapper(self: Tensor, *arguments: Any, **keywords: Any) -> Any:
        if "device" in keywords:
            keywords["device"] = real(keywords["device"])
        elif arguments:
            return original(self, real(arguments[0]), *arguments[1:], **keywords)
        return original(self, *arguments, **keywords)

    return wrapper


def install() -> None:
    for owner, names in _FACTORIES.items():
        for name in names.split():
            wrap(owner, name, _factory)
    wrap(Tensor, "to", _to)
    translate(torch._C._nn, "_parse_to", "device", real, position=0)  # for `Module.to`, or 0 would be the first GPU
    check(torch.zeros in _device_constructors(), "`with torch.device(...)` knows the factories")
