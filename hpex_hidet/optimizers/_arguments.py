"""Checks of hyperparameters, and what the kernels need to know of betas."""

import math
from collections.abc import Mapping
from typing import Any

from torch import Tensor

from hpex_hidet._ops._core import checks

_WITHOUT_OPTION = {"maximize": False, "amsgrad": False, "bias_correction": True, "grad_averaging": True}
"""How an optimizer that lacks each option behaves."""


def check_options(kind: str, group: Mapping[str, Any], known: Mapping[str, Any]) -> None:
    for option, value in _WITHOUT_OPTION.items():
        if option not in known and group.get(option, value) != value:
            raise ValueError(f"a group has {option}={group[option]}, and {kind} has no such option")


def number(name: str, value: object) -> float:
    """Torch's optimizers take a tensor of one element too."""
    return float(value) if isinstance(value, Tensor) and value.numel() == 1 else checks.real_number(name, value)


def numbers(group: Mapping[str, Any], *names: str) -> dict[str, float]:
    return {name: number(name, group[name]) for name in names}


def not_negative(group: Mapping[str, Any], *names: str) -> None:
    for name in names:
        if not number(name, group[name]) >= 0:
            raise ValueError(f"{name} must be at least 0, got {group[name]}")


def betas(pair: Any) -> tuple[float, float]:
    if not hasattr(pair, "__len__") or len(pair) != 2:
        raise ValueError(f"betas must be a pair of numbers, got {pair!r}")
    first, second = number("betas[0]", pair[0]), number("betas[1]", pair[1])
    if not (0 <= first < 1 and 0 <= second < 1):
        raise ValueError(f"betas must each be at least 0 and less than 1, got {pair}")
    return first, second


def adam_settings(group: Mapping[str, Any], bias_correction: bool = True) -> dict[str, float]:
    settings = numbers(group, "eps", "weight_decay")
    for which, beta in enumerate(betas(group["betas"]), 1):
        settings[f"beta{which}"], settings[f"rest{which}"] = beta, 1 - beta
        settings[f"log_beta{which}"] = math.log(beta) if beta and bias_correction else -math.inf
    return settings
