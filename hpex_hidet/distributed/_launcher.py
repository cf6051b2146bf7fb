"""A process's place in a job, as torchrun or Open MPI's mpirun describes it."""

import operator
import os
import warnings
from collections.abc import Sequence

Place = tuple[int, int, int]
"""World size, rank and local rank."""

ALONE: Place = (1, -1, -1)

_ARGUMENTS = ("world_size", "rank", "local_rank")
_TORCH = ("WORLD_SIZE", "RANK", "LOCAL_RANK")
_OPEN_MPI = ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")

# Tells our value of HLS_MODULE_ID from the user's. Under `mpirun torchrun`, every worker inherits that of torchrun.
_DERIVED_MODULE = "_HPEX_HIDET_DERIVED_MODULE_ID"


def _integer(name: str, value: int | str) -> int:
    try:
        return int(value) if isinstance(value, str) else operator.index(value)
    except (TypeError, ValueError) as error:
        raise type(error)(f"{name} must be an integer, got {value!r}") from None


def _checked(names: Sequence[str], values: Sequence[int | str]) -> Place:
    world_size, rank, local_rank = map(_integer, names, values)
    if world_size < 1:
        raise ValueError(f"{names[0]} must be at least 1, got {world_size}")
    # -1 is how scripts say "not distributed".
    if not -1 <= rank < world_size:
        raise ValueError(f"{names[1]} must be from 0 to {world_size - 1}, or -1, got {rank}")
    if local_rank < -1:
        raise ValueError(f"{names[2]} must be at least 0, or -1, got {local_rank}")
    return world_size, rank, local_rank


def _from_launcher() -> Place:
    for names in (_TORCH, _OPEN_MPI):
        if all(os.environ.get(name) for name in names):
            return _checked(names, [os.environ[name] for name in names])
    return ALONE


def _module_variables(local_rank: int) -> dict[str, str]:
    """Gives the rank its card, unless the user has."""
    if (module := os.environ.get("HLS_MODULE_ID")) and module != os.environ.get(_DERIVED_MODULE):
        return {}
    module = str(local_rank)
    if visible := os.environ.get("HABANA_VISIBLE_MODULES"):
        modules = visible.split(",")
        if local_rank >= len(modules):
            raise ValueError(f"HABANA_VISIBLE_MODULES must have an entry for local rank {local_rank}, got {visible!r}")
        module = modules[local_rank].strip()
    return {"HLS_MODULE_ID": module, _DERIVED_MODULE: module}


def _publish(place: Place) -> None:
    world_size, rank, local_rank = place
    module = _module_variables(local_rank) if world_size > 1 and local_rank >= 0 else {}
    os.environ.update(zip(_TORCH, map(str, place), strict=True), ID=str(rank), **module)
    os.environ.setdefault("MASTER_ADDR", "localhost")
    os.environ.setdefault("MASTER_PORT", "12345")


def initialize_distributed_hpu(
    world_size: int | None = None, rank: int | None = None, local_rank: int | None = None
) -> Place:
    """Returns `(world_size, rank, local_rank)`, and sets the variables that `init_process_group` reads.

    They come from the arguments if all three are given, else from torchrun, else from Open MPI. With no launcher the
    result is `(1, -1, -1)` and no variable is set. No process group is created.
    """
    given = [value for value in (world_size, rank, local_rank) if value is not None]
    if len(given) == len(_ARGUMENTS):
        place = _checked(_ARGUMENTS, given)
    else:
        if given:
            warnings.warn("world_size, rank and local_rank are ignored unless all three are given", stacklevel=2)
        place = _from_launcher()
    if place != ALONE:
        _publish(place)
    return place
