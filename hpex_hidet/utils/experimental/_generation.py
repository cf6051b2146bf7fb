"""Which Gaudi a program should take the card for."""

import enum


class synDeviceType(enum.IntEnum):
    synDeviceGaudi = 2
    synDeviceGaudi2 = 4
    synDeviceGaudi3 = 5


def _get_device_type() -> synDeviceType:
    """Always the third generation: like NVIDIA's GPUs it has float16, and its e4m3 reaches 448."""
    return synDeviceType.synDeviceGaudi3


def _is_fp16_supported() -> bool:
    return True
