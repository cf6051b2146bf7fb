"""`map_location="hpu"`, and files whose tensors are tagged "hpu"."""

from typing import Any

import torch
from torch.serialization import default_restore_location, register_package

from hpex_hidet._runtime import card, sides
from hpex_hidet.gaudi import _alias
from hpex_hidet.gaudi._patches.replacing import Function, wrap
from hpex_hidet.gaudi._sides import marks

_BEFORE_TORCHS_OWN = 5


def _restore(storage: torch.UntypedStorage, location: str) -> torch.UntypedStorage | None:
    """Whichever card saved a tensor, this process's card gets it."""
    if location is not sides.CARD_NAME and location.partition(":")[0] not in _alias.names:
        return None
    if not sides.are_apart:
        return default_restore_location(storage, str(card.device()))
    marks.put_storage_on_card(storage)
    return storage


def _loading_a_script(original: Function) -> Function:
    def wrapper(f: Any, map_location: Any = None, *arguments: Any, **keywords: Any) -> Any:
        module = original(f, device := _alias.real(map_location), *arguments, **keywords)
        return module.to(device) if device is sides.CARD else module

    return wrapper


def install() -> None:
    wrap(torch.jit, "load", _loading_a_script)
    register_package(_BEFORE_TORCHS_OWN, lambda storage: None, _restore)  # type: ignore[arg-type]
