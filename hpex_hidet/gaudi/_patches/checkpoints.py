"""`map_location="hpu"`, and files whose tensors are tagged "hpu"."""

import torch
from torch.serialization import default_restore_location, register_package

from hpex_hidet._runtime import card
from hpex_hidet.gaudi import _alias
from hpex_hidet.gaudi._patches.replacing import translate

_BEFORE_TORCHS_OWN = 5


def _restore(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    """Whichever card saved a tensor, this process's card gets it."""
    if location.partition(":")[0] not in _alias.names:
        return None
    return default_restore_location(storage, str(card.device()))


def install() -> None:
    translate(torch.jit, "load", "map_location", _alias.real)
    register_package(_BEFORE_TORCHS_OWN, lambda storage: None, _restore)  # type: ignore[arg-type]
