"""Gaudi's `habana_frameworks.torch.utils.experimental`."""

from hpex_hidet import hpu
from hpex_hidet.utils.experimental import detect_recompilation
from hpex_hidet.utils.experimental._address import _data_ptr as _data_ptr
from hpex_hidet.utils.experimental._generation import _get_device_type as _get_device_type
from hpex_hidet.utils.experimental._generation import _is_fp16_supported as _is_fp16_supported
from hpex_hidet.utils.experimental._generation import synDeviceType
from hpex_hidet.utils.experimental._recompilation import detect_recompilation_auto_model
from hpex_hidet.utils.experimental._shapes import const_shape_dataloader, data_dynamicity

__all__ = [
    "const_shape_dataloader",
    "data_dynamicity",
    "detect_recompilation",
    "detect_recompilation_auto_model",
    "hpu",
    "synDeviceType",
]
