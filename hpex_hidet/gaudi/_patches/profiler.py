"""`ProfilerActivity.HPU` profiles the card."""

from collections.abc import Iterable
from typing import Any

import torch
from torch.autograd.profiler_util import EventList
from torch.profiler import ProfilerActivity

from hpex_hidet._runtime import card
from hpex_hidet.gaudi import _alias
from hpex_hidet.gaudi._patches.replacing import translate


def _activities(activities: Iterable[Any] | None) -> list[Any] | None:
    if activities is None:
        return None
    aliases = [getattr(ProfilerActivity, name.upper()) for name in _alias.names]
    cards = ProfilerActivity.CUDA if card.is_gpu() else ProfilerActivity.CPU
    activities = list(activities)
    if not any(activity in aliases for activity in activities):
        return activities
    return [*(activity for activity in activities if activity not in (*aliases, cards)), cards]


def _device(kind: str | None) -> str | None:
    return ("cuda" if card.is_gpu() else None) if kind in _alias.names else kind


def _column(name: str | None) -> str | None:
    return name and name.replace("hpu", "device" if card.is_gpu() else "cpu")


def install() -> None:
    translate(torch.profiler.profile, "__init__", "activities", _activities)
    translate(torch.autograd.profiler.profile, "__init__", "use_device", _device)
    translate(EventList, "table", "sort_by", _column)
