"""What older Gaudi programs call before they use the device."""

from hpex_hidet import hpu

__all__ = ["is_habana_available", "load_habana_module"]


def load_habana_module() -> None:
    """Importing the package has already done all that there is to do."""


def is_habana_available() -> bool:
    return hpu.is_available()
