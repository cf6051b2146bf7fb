"""The dtypes that autocast gives to torch's ops, and so to ours."""

import torch
from torch import Tensor

from hpex_hidet._runtime import sides

_WIDENS_RMS_NORM = torch._C._dispatch_has_kernel_for_dispatch_key("aten::rms_norm", "AutocastCUDA")  # not in torch 2.11


def autocast_dtype(tensor: Tensor) -> torch.dtype | None:
    """The dtype of the autocast region that covers the tensor's device, if one is open."""
    if not torch._C._is_any_autocast_enabled():
        return None
    kind = tensor.device.type
    if kind == "cpu" and not torch.compiler.is_dynamo_compiling():
        return sides.autocast_dtype(tensor.device)
    enabled = torch.amp.is_autocast_available(kind) and torch.is_autocast_enabled(kind)
    return torch.get_autocast_dtype(kind) if enabled else None


def reduction_dtype(tensor: Tensor) -> torch.dtype:
    """The dtype of a softmax of the tensor. Autocast makes it float32 on CUDA, and leaves it on the CPU."""
    widened = tensor.is_cuda and tensor.dtype is not torch.float64 and autocast_dtype(tensor)
    return torch.float32 if widened else tensor.dtype


def rms_norm_dtype(tensor: Tensor) -> torch.dtype:
    return reduction_dtype(tensor) if _WIDENS_RMS_NORM else tensor.dtype
