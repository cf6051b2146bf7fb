"""`place`: decide everything, then move everything, then let the hooks in."""

import copy
from collections.abc import Mapping
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.rnn import PackedSequence

from hpex_hidet._placement import crossings, nests, optimizer_state
from hpex_hidet._placement.accelerator import move
from hpex_hidet._placement.layout import Layout, Setting, Site
from hpex_hidet._placement.moves import Moves
from hpex_hidet._placement.optimizer_state import AnyOptimizer

_MovedInPlace = nn.Module | nn.Parameter | AnyOptimizer


def _can_move_itself(value: Any) -> bool:
    return not isinstance(value, type) and callable(getattr(value, "to", None))


def _check_objects(objects: tuple[Any, ...]) -> None:
    if not objects:
        raise TypeError("place needs at least one model, optimizer or batch")
    for number, value in enumerate(objects):
        if isinstance(value, Setting):
            raise TypeError(f"place takes the device by keyword, as accelerator={value!r}")
        if not (
            value is None or isinstance(value, AnyOptimizer) or nests.is_container(value) or _can_move_itself(value)
        ):
            advice = "; for its batches, pass list(...) of it" if hasattr(value, "__iter__") else ""
            raise TypeError(
                f"object {number} must be a model, an optimizer, a tensor or a container of them, "
                f"got {type(value).__name__}{advice}"
            )


def _with_data_moved(objects: tuple[Any, ...], site: Site) -> tuple[Any, ...]:
    copies: dict[Tensor, Tensor] = {}

    def moved(leaf: Any) -> Any:
        if isinstance(leaf, _MovedInPlace):
            return leaf
        if isinstance(leaf, Tensor):
            if leaf not in copies:
                copies[leaf] = move(leaf, site.device, site.pin_memory)
            return copies[leaf]
        if isinstance(leaf, PackedSequence):
            return leaf.to(site.device)  # type: ignore[arg-type]
        if not _can_move_itself(leaf):
            return leaf
        twin = copy.copy(leaf)  # as `to` may work in place, and then may return nothing
        return twin if (result := twin.to(site.device)) is None else result

    return nests.map_leaves(moved, objects)


def place(
    *objects: Any,
    accelerator: Setting | None = None,
    submodules: Mapping[Any, Setting] | None = None,
    hooks: bool = True,
) -> Any:
    """Puts models, their optimizers' state and nested batches on their devices, and returns them in the order given.

    A submodule's own setting (its entry in `submodules`, by name or as a module, else its attribute `accelerator`) wins
    over its parent's, which wins over `accelerator`, which wins over the CPU. Batches go to `accelerator`. With
    `hooks`, tensors cross by themselves where a module is called from another device. Models and optimizers change in
    place; batches are copied. After an error nothing has moved.
    """
    _check_objects(objects)
    if not isinstance(submodules, Mapping | None):
        raise TypeError(f"submodules must be a dict or None, got {type(submodules).__name__}")
    default = Site.of("accelerator", "cpu" if accelerator is None else accelerator)
    leaves = nests.leaves(objects)
    layout = Layout([leaf for leaf in leaves if isinstance(leaf, nn.Module)], default, submodules or {})
    borders = crossings.needed(layout) if hooks else {}

    placed = _with_data_moved(objects, default)
    with Moves() as moves:
        for model in layout.models:
            moves.module(model, layout)
        for leaf in leaves:
            if isinstance(leaf, nn.Parameter) and leaf not in layout.owners:
                moves.parameter(leaf, default.device)
        for leaf in leaves:
            if isinstance(leaf, AnyOptimizer):
                optimizer_state.move(leaf, moves)
        moves.pop_all()
    for model in layout.models:
        crossings.replace(model, borders)
    return placed[0] if len(placed) == 1 else placed
