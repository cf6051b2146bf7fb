"""The card's random number generator. Outside Gaudi mode, a CPU has only torch's default one."""

from collections.abc import Iterable

import torch
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._runtime import card, sides
from hpex_hidet.hpu import _backends
from hpex_hidet.hpu._arguments import DeviceLike, device_index

__all__ = [
    "get_rng_state",
    "get_rng_state_all",
    "initial_seed",
    "manual_seed",
    "manual_seed_all",
    "seed",
    "seed_all",
    "set_rng_state",
    "set_rng_state_all",
]


def __getattr__(name: str) -> list[torch.Generator]:
    if name == "default_generators":  # made on demand, since it takes the card
        return [_generator()]
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")


def _generator(device: DeviceLike = None) -> torch.Generator:
    device_index(device, error=RuntimeError)
    return _backends.current().generator


def get_rng_state(device: DeviceLike = "hpu") -> Tensor:
    """The state as a byte tensor on the host."""
    return _generator(device).get_state()


def set_rng_state(new_state: Tensor, device: DeviceLike = "hpu") -> None:
    """Takes a state from the same kind of card: a GPU's generator is not the host's, nor a Gaudi's."""
    checks.is_tensor("new_state", new_state)
    checks.has_dtype("new_state", new_state, (torch.uint8,))
    generator = _generator(device)
    try:
        # A checkpoint's `map_location` may have moved it, and torch reads a view from the start of its storage.
        generator.set_state(new_state.cpu().clone(memory_format=torch.contiguous_format))
    except RuntimeError as error:
        raise RuntimeError(
            f"new_state must be a state of the generator of {card.device()}, which has "
            f"{generator.get_state().numel()} bytes, got {new_state.numel()} bytes that are not ({error})"
        ) from None


def get_rng_state_all() -> list[Tensor]:
    """One state, as a process owns one card."""
    return [get_rng_state()]


def set_rng_state_all(new_states: Iterable[Tensor]) -> None:
    states = list(new_states)
    if len(states) != 1:
        raise RuntimeError(f"new_states must hold one state, as a process owns one card, got {len(states)}")
    set_rng_state(states[0])


def _checked_seed(seed: int) -> int:
    try:
        number = int(seed)
    except (TypeError, ValueError, OverflowError):
        raise TypeError(f"seed must be an integer, got {seed!r}") from None
    if not -(2**63) <= number < 2**64:
        raise ValueError(f"seed must fit in 64 bits, got {seed}")
    return number


def manual_seed(seed: int) -> torch.Generator:
    return _generator().manual_seed(_checked_seed(seed))


def manual_seed_all(seed: int) -> None:
    """`manual_seed` without taking the card, so that a program may still fork or call `set_device`."""
    if card.is_gpu():
        torch.cuda.manual_seed_all(_checked_seed(seed))
    else:
        sides.generator.manual_seed(_checked_seed(seed))


def seed() -> int:
    """Seeds the generator from the system's entropy, and returns the seed."""
    return _generator().seed()


def seed_all() -> None:
    seed()


def initial_seed() -> int:
    return _generator().initial_seed()
