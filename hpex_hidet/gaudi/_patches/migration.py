"""`gpu_migration`: a program written for CUDA runs on the card. On an NVIDIA GPU it only needs the truth back."""

from typing import Any

import torch
from torch import Tensor
from torch._subclasses.functional_tensor import FunctionalTensor

from hpex_hidet import hpu
from hpex_hidet._runtime import card
from hpex_hidet.gaudi import _alias, _callers
from hpex_hidet.gaudi._patches.cuda_module import show_to_program
from hpex_hidet.gaudi._patches.replacing import Function, translate, wrap

_SHARED_NAMES = (
    "BFloat16Tensor BoolTensor ByteTensor CharTensor DoubleTensor Event FloatTensor HalfTensor IntTensor LongTensor "
    "ShortTensor Stream current_device current_stream default_stream device device_count empty_cache get_device_name "
    "get_device_properties get_rng_state get_rng_state_all graph init initial_seed is_bf16_supported "
    "is_current_stream_capturing make_graphed_callables manual_seed manual_seed_all max_memory_allocated "
    "max_memory_reserved mem_get_info memory_allocated memory_reserved memory_stats memory_summary "
    "reset_accumulated_memory_stats reset_peak_memory_stats seed seed_all set_device set_rng_state set_rng_state_all "
    "set_stream stream"
)


def _cuda(original: Function) -> Function:
    def wrapper(self: Tensor, device: Any = None, non_blocking: bool = False, **keywords: Any) -> Tensor:
        return self.to("cuda" if device is None else device, non_blocking=non_blocking, **keywords)

    return wrapper


def _backend(name: Any) -> Any:
    return "hccl" if name == "nccl" else name


def _stand_in_for_cuda() -> None:
    wrap(Tensor, "cuda", _cuda)
    wrap(FunctionalTensor, "cuda", _cuda)  # which `torch.compile` traces with
    for name in ("init_process_group", "new_group"):
        translate(torch.distributed, name, "backend", _backend)
    views = {name: getattr(hpu, name) for name in _SHARED_NAMES.split()}
    views |= {"CUDAGraph": hpu.HPUGraph, "synchronize": lambda device=None: hpu.synchronize()}
    for name, value in views.items():
        show_to_program(name, value)
    _alias.names.add("cuda")


def install() -> None:
    if not card.is_gpu():
        _stand_in_for_cuda()
    _callers.card_names.add("cuda")
