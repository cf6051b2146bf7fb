"""A safety net for what passes by the wrapped factories: `torch.ops.aten`, TorchScript, and names imported early."""

from typing import Any

import torch

from hpex_hidet import hpu
from hpex_hidet.gaudi._alias import real
from hpex_hidet.gaudi._patches.replacing import Function
from hpex_hidet.gaudi._sides.transfers import for_factory
from hpex_hidet.hpu._untraced import never_compiled

_FACTORIES = (
    "_to_copy arange bartlett_window blackman_window empty empty_permuted empty_strided eye fft_fftfreq fft_rfftfreq "
    "full hamming_window hann_window kaiser_window linspace logspace normal ones rand randint randn randperm range "
    "scalar_tensor tril_indices triu_indices zeros"
)
_library = torch.library.Library("aten", "IMPL")


def _on_the_card(operator: Function) -> Function:
    @never_compiled
    def kernel(*arguments: Any, device: torch.device, **keywords: Any) -> Any:
        return operator(*arguments, device=for_factory(real(device)), **keywords)

    return kernel


def install() -> None:
    hpu._lazy_init = hpu.init  # torch calls this before it dispatches
    for name in _FACTORIES.split():
        overloads = getattr(torch.ops.aten, name)
        for operator in (getattr(overloads, overload) for overload in overloads.overloads()):
            if any(argument.name == "device" for argument in operator._schema.arguments):
                _library.impl(operator, _on_the_card(operator), "HPU")
