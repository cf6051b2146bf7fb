"""Settings that a graph keeps from its first recording in Gaudi mode, as programs rely on a Gaudi's doing so."""

from collections.abc import Callable, Hashable
from typing import Any, NamedTuple

from hpex_hidet._runtime import card


class Setting(NamedTuple):
    read: Callable[[], Any]
    write: Callable[[Any], None]
    scope: Callable[[], Hashable]
    """A value is kept for each answer of this."""


SETTINGS: list[Setting] = []


class Frozen:
    """For one kind of call."""

    def __init__(self) -> None:
        self._values: dict[tuple[Setting, Hashable], Any] = {}

    def keep(self) -> None:
        for setting in SETTINGS:
            self._values.setdefault((setting, setting.scope()), setting.read())

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """With the values that were kept."""
        replaced = []
        for (setting, scope), kept in self._values.items():
            if scope == setting.scope() and (present := setting.read()) != kept:
                replaced.append((setting, present))
                setting.write(kept)
        try:
            return function(*arguments)
        finally:
            for setting, present in replaced:
                setting.write(present)


def is_needed() -> bool:
    return bool(SETTINGS) and card.poses_as_gaudi
