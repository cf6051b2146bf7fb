"""Turning FP8 on, and the state that a thread's modules share."""

from collections.abc import Iterator
from contextlib import contextmanager

import torch
import torch.distributed as dist
from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops.delayed_scaling import MOST_MARGIN
from hpex_hidet.experimental.transformer_engine import _context, _scaler
from hpex_hidet.experimental.transformer_engine._arguments import check_flag
from hpex_hidet.experimental.transformer_engine._reduction import buffer
from hpex_hidet.experimental.transformer_engine.recipe import DelayedScaling
from hpex_hidet.hpu._arguments import check_int

__all__ = ["FP8GlobalStateManager", "fp8_autocast", "get_fp8_te_sr", "set_measurement_mode"]


def _check_recipe(name: str, recipe: object) -> None:
    if not isinstance(recipe, DelayedScaling):
        raise TypeError(f"{name} must be a DelayedScaling, got {type(recipe).__name__}")


def _sharing_ranks(group: object) -> dist.ProcessGroup | None:
    if not dist.is_available() or not dist.is_initialized():
        return None
    if group is not None and not isinstance(group, dist.ProcessGroup):
        raise TypeError(f"fp8_group must be a process group that has this rank, or None, got {group!r}")
    ranks = dist.group.WORLD if group is None else group
    return ranks if dist.get_world_size(ranks) > 1 else None


@contextmanager
def fp8_autocast(
    enabled: bool = True,
    fp8_recipe: DelayedScaling | None = None,
    fp8_group: dist.ProcessGroup | None = None,
    force_measurement: bool | None = None,
) -> Iterator[None]:
    """Runs `Linear` and `FusedAttention` in FP8 on this thread. It nests and decorates, and backward may follow it.

    Amaxes are reduced over `fp8_group`, by default all ranks. `force_measurement` sets the manual measurement mode.
    """
    check_flag("enabled", enabled)
    check_flag("force_measurement", force_measurement, optional=True)
    _check_recipe("fp8_recipe", recipe := DelayedScaling() if fp8_recipe is None else fp8_recipe)
    mode = _context.current().manual_mode if force_measurement is None else bool(force_measurement)
    try:
        with _context.inside(_context.Region(bool(enabled), recipe, mode, _sharing_ranks(fp8_group))):
            try:
                yield
            except Exception:
                # Checkpointing ends a recomputation early with an exception, which is no error.
                if torch._C._current_graph_task_id() < 0:
                    buffer.discard()
                raise
    finally:
        if is_outermost := not _context.is_in_a_region():
            buffer.end_step()
    if is_outermost:
        buffer.reduce()


def set_measurement_mode(manual: bool | None, manual_value: bool | None = True) -> None:
    """With `manual`, steps measure their amaxes only if `manual_value`, and the step after one that did updates."""
    check_flag("manual", manual, optional=True)
    check_flag("manual_value", manual_value, optional=not manual)
    _context.set_manual_mode(bool(manual_value) if manual else None)


def get_fp8_te_sr(fp8_recipe: DelayedScaling, fprop_tensor: bool = True) -> bool:
    """Whether the casts of the forward pass, or else those of gradients, round stochastically."""
    _check_recipe("fp8_recipe", fp8_recipe)
    return not fprop_tensor and _context.rounds_gradients_stochastically(fp8_recipe.fp8_format)


def _default_sf_compute(amax: Tensor, scale: Tensor, fp8_max: float, margin: int) -> Tensor:
    """`2 ** (floor(log2(fp8_max / amax)) - margin)`, or `scale` where `amax` is not positive and finite."""
    for name, tensor in (("amax", amax), ("scale", scale)):
        checks.is_tensor(name, tensor)
        checks.has_dtype(name, tensor)
    limit, float32 = checks.real_number("fp8_max", fp8_max), torch.finfo(torch.float32)
    if not float32.tiny <= limit <= float32.max:
        raise ValueError(f"fp8_max must be positive and finite, got {fp8_max}")
    check_int("margin", margin, -MOST_MARGIN, MOST_MARGIN)
    amax, scale = torch.broadcast_tensors(amax.detach(), scale.detach().to(amax.device))
    return _scaler.scales_for(amax.flatten(), scale.flatten(), float(limit), int(margin)).view(amax.shape)


class FP8GlobalStateManager:
    set_measurement_mode = staticmethod(set_measurement_mode)

    @classmethod
    def get_manual_measurement_mode(cls) -> bool | None:
        return _context.current().manual_mode

    @classmethod
    def is_fp8_enabled(cls) -> bool:
        return _context.current().enabled

    @classmethod
    def get_fp8_recipe(cls) -> DelayedScaling:
        return _context.current().recipe

    @classmethod
    def get_global_fp8_buffer_checkpoint(cls) -> dict[str, list[Tensor]]:
        """This rank's amaxes of step n, under `FWD_AMAX_<n>` and `BWD_AMAX_<n>`, if the recipe has `reduce_amax`."""
        return buffer.contents()

    @classmethod
    def reset_global_state(cls) -> None:
        """Empties the buffer of amaxes, numbers the next step 1, and ends the manual measurement mode."""
        buffer.reset()
        _context.set_manual_mode(None)
