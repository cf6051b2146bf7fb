"""Delayed scaling for one module: each step takes its scales from here, and leaves its amaxes."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from _hpex_kernels.delayed_scaling import schedule
from _hpex_kernels.delayed_scaling.schedule import AT_ONCE, AT_THE_INTERVAL, DUE
from hpex_hidet._ops._core import capture, checks
from hpex_hidet._ops.delayed_scaling import record_op, update_op
from hpex_hidet._runtime import sides
from hpex_hidet.experimental.transformer_engine import _context
from hpex_hidet.experimental.transformer_engine._context import Region
from hpex_hidet.experimental.transformer_engine._reduction import Direction, buffer
from hpex_hidet.experimental.transformer_engine._state import Slots, State, entries_of, lasting
from hpex_hidet.experimental.transformer_engine.recipe import DelayedScaling, Format
from hpex_hidet.hpu.graphs._state import Unwatched


def scales_for(amaxes: Tensor, old: Tensor, limit: float, margin: int) -> Tensor:
    """One update of a state that is made for the purpose."""
    scales, progress, history, newest = State.initial(len(amaxes), 1, amaxes.device)
    scales[0], progress[DUE], history[:, 0] = old, AT_ONCE, amaxes
    return update_op(scales, progress, history, newest, 0, limit, limit, margin, 1, schedule.FROM_NEWEST)[0]


class Measuring(NamedTuple):
    is_manual: bool = False
    is_on: bool = False

    @staticmethod
    def of(region: Region, is_training: bool) -> "Measuring":
        mode = region.manual_mode
        return Measuring(mode is not None, is_training if mode is None else mode)

    def as_dict(self) -> dict[str, bool]:
        return {"manual": self.is_manual, "fwd_enabled": self.is_on, "bwd_enabled": self.is_on}


class Snapshot(NamedTuple):
    state: State
    slots: Slots
    format: Format | None
    """None if the module has never run in FP8."""
    measuring: Measuring
    share: tuple[int, int] | None = None
    """In a saved state of a layer that ranks share: whose part it is, and of how many."""


@dataclass
class Step:
    """All that backward and a recomputation need in order to do as the forward pass did."""

    scales: Tensor
    """The recipe's, for each slot. A cast replaces one that does not fit its tensor."""
    recipe: DelayedScaling
    measuring: Measuring
    group: dist.ProcessGroup | None
    weight_scales: Tensor | None = None
    """Those of an earlier step, if this one took its weight from the cache."""
    is_repeat: bool = False

    @property
    def margin(self) -> int:
        return int(self.recipe.margin)

    @property
    def measures_forward(self) -> bool:
        return self.measuring.is_on and not self.is_repeat


class _LastStep(Unwatched):
    """No step reads it, so a change here does not spoil a graph."""

    region = Region()
    """That of the latest pass, in FP8 or not."""

    def __init__(self) -> None:
        self.recipe, self.measuring = DelayedScaling(), Measuring()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"recipe": DelayedScaling(), "region": Region()}  # functions and groups may not pickle


class Scaler:
    def __init__(self, slots: Slots) -> None:
        self.slots, self.last = slots, _LastStep()
        self.format: Format | None = None
        with lasting():
            self.state = State.initial(slots.total, 1)

    def begin(self, device: torch.device, is_training: bool) -> Step | None:
        """None with FP8 off."""
        region = self.last.region = _context.current()
        if not region.enabled:
            return None
        recipe, measuring = _context.checked(region.recipe), Measuring.of(region, is_training)
        group = region.group if recipe.reduce_amax else None
        if group is not None and measuring.is_on:
            capture.refuse("Reducing amaxes over ranks", "it is a collective; use a recipe with reduce_amax=False")
        buffer.enter_module(id(self))
        self._adapt(recipe, device)
        step = Step(self._update(recipe)[0], recipe, measuring, group)
        self.last.recipe, self.last.measuring = region.recipe, measuring
        return step

    def guess_step(self, is_training: bool) -> Step | None:
        """For a recomputation whose first pass is unknown: the scales are those of the latest step.

        So is the region, unless one is open. On a GPU, autograd's threads do not see the caller's.
        """
        region = _context.current() if _context.is_in_a_region() else self.last.region
        recipe = _context.checked(region.recipe)
        if not region.enabled or recipe.fp8_format is not self.format:
            return None
        group = region.group if recipe.reduce_amax else None
        return Step(self.state.scales[0].clone(), recipe, Measuring.of(region, is_training), group, is_repeat=True)

    def _adapt(self, recipe: DelayedScaling, device: torch.device) -> None:
        state, length = self.state, int(recipe.amax_history_len)
        is_there = sides.is_same(state.scales.device, device)
        if is_there and state.length == length and self.format is recipe.fp8_format:
            return
        with lasting():
            if not is_there:
                state = state.copied_to(device)
            if state.length != length:
                state = state.resized(length)
                if self.format is None:
                    state.newest.fill_(length - 1)  # so that the first amax takes the first place
            if self.format not in (None, recipe.fp8_format):
                state.progress[DUE] = AT_ONCE
        self.state, self.format = state, recipe.fp8_format

    def _update(self, recipe: DelayedScaling) -> Tensor:
        scales, progress, history, newest = self.state
        source = schedule.FROM_LARGEST if recipe.amax_compute_algo == "max" else schedule.FROM_NEWEST
        if recipe.scaling_factor_compute_algo or callable(recipe.amax_compute_algo):
            history = self._by_users_functions(recipe)[:, None]
            source = schedule.AS_GIVEN if recipe.scaling_factor_compute_algo else schedule.FROM_NEWEST
        limits, margin, interval = recipe.fp8_format.value, int(recipe.margin), int(recipe.interval)
        return update_op(scales, progress, history, newest, self.slots.forward, *limits, margin, interval, source)

    @torch.no_grad()
    def _by_users_functions(self, recipe: DelayedScaling) -> Tensor:
        """Each slot's amax, or else its scale. Only the device knows whether this step will use them."""
        histories, scales = self.state.newest_first(), self.state.scales[0]
        results, limits = torch.zeros_like(scales), recipe.fp8_format.value
        for entry in entries_of(recipe.fp8_format):
            slots, choose = self.slots.of(entry), recipe.amax_compute_algo
            history = histories[slots].T.contiguous()
            if callable(choose):
                result = _vector("amax_compute_algo's result", choose(history), history.shape[1])
            else:
                result = history.amax(0) if choose == "max" else history[0]
            if compute := recipe.scaling_factor_compute_algo:
                limit = limits.max_fwd if entry == "fwd" else limits.max_bwd
                result = compute(result, scales[slots].clone(), limit, _context.current().recipe)
                result = _vector("scaling_factor_compute_algo's result", result, history.shape[1])
            results[slots] = result
        return results

    def record(self, step: Step, direction: Direction, amaxes: Sequence[Tensor]) -> None:
        vector = torch.stack([amax.view(()) if amax.dim() else amax for amax in amaxes])
        record = partial(self._append, direction, AT_ONCE if step.measuring.is_manual else AT_THE_INTERVAL)
        if step.recipe.reduce_amax:
            buffer.show(direction, id(self), vector)
        if step.group is None:
            record(vector)
        else:
            buffer.record_later(step.group, vector, record)

    def _append(self, direction: Direction, due: int, amaxes: Tensor) -> None:
        state, twins = self.state, 2 * self.slots.forward
        first, count = (0, twins) if direction == "FWD" else (twins, self.slots.backward)
        record_op(state.history, state.newest, state.progress, amaxes, first, count, due)

    def snapshot(self) -> Snapshot:
        return Snapshot(self.state.copied_to(self.state.scales.device), self.slots, self.format, self.last.measuring)

    def restore(self, snapshot: Snapshot) -> None:
        """In place if it can be, so that graphs stay good."""
        saved = snapshot.state
        if snapshot.format is None and saved.length != self.state.length:
            saved = saved.resized(self.state.length)
            saved.newest.fill_(saved.length - 1)
        if saved.length == self.state.length:
            for own, tensor in zip(self.state, saved, strict=True):
                own.copy_(tensor)
        else:
            with lasting():
                self.state = saved.copied_to(self.state.scales.device)
        self.format, self.last.measuring = snapshot.format or self.format, snapshot.measuring


def _vector(name: str, value: Tensor, size: int) -> Tensor:
    checks.is_tensor(name, value)
    if value.numel() != size:
        raise ValueError(f"{name} must have {size} elements, one for each slot, got shape {list(value.shape)}")
    return value.flatten()
