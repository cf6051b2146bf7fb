"""`with torch.device("hpu")` and `torch.set_default_device("hpu")`."""

from torch.utils._device import DeviceContext

from hpex_hidet.gaudi._alias import real
from hpex_hidet.gaudi._patches.replacing import translate


def install() -> None:
    translate(DeviceContext, "__init__", "device", real)
