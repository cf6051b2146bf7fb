"""Seeding and saving cover the card's generator, which `ops.cpp` hands to the ops."""

import sys
from typing import Any

import torch

from hpex_hidet._runtime import sides
from hpex_hidet.gaudi import _callers
from hpex_hidet.gaudi._patches.replacing import Function, assign, wrap


def _seeding(original: Function) -> Function:
    def wrapper(seed: int) -> None:
        sides.generator.manual_seed(int(seed))
        original(seed)

    return wrapper


def _getting_state(original: Function) -> Function:
    """To a library the card is the CPU. Checkpointing saves only this state, to draw the same dropout mask again."""

    def wrapper() -> Any:
        state = original()
        if not _callers.sees_a_gaudi(sys._getframe(1).f_globals):
            state.of_card = sides.generator.get_state()
        return state

    return wrapper


def _setting_state(original: Function) -> Function:
    def wrapper(new_state: Any) -> None:
        original(new_state)
        if hasattr(new_state, "of_card"):
            sides.generator.set_state(new_state.of_card)

    return wrapper


def install() -> None:
    wrap(torch.random, "_seed_custom_device", _seeding)  # with which `manual_seed` and `seed` end
    for name, make_wrapper in (("get_rng_state", _getting_state), ("set_rng_state", _setting_state)):
        wrap(torch.random, name, make_wrapper)
        assign(torch, name, getattr(torch.random, name))
