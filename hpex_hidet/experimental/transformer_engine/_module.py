"""What `Linear` and `FusedAttention` share."""

from collections.abc import Iterator
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from _hpex_kernels.delayed_scaling.schedule import STEPS
from hpex_hidet._ops._core import checks
from hpex_hidet.experimental.transformer_engine import _context, _saved_state
from hpex_hidet.experimental.transformer_engine._recomputation import FirstPasses, is_in_backward
from hpex_hidet.experimental.transformer_engine._scaler import Measuring, Scaler, Snapshot, Step
from hpex_hidet.experimental.transformer_engine._state import Entry, Slots, entries_of
from hpex_hidet.experimental.transformer_engine.recipe import Format


class Fp8Module(nn.Module):
    def __init__(self, slots: Slots) -> None:
        super().__init__()
        self._settings, self._scaler, self._first_passes = _context.settings, Scaler(slots), FirstPasses()

    @property
    def run_cnt(self) -> int:
        """How many forward passes have run in FP8. The device keeps the count, so reading it waits for that."""
        return int(self._scaler.state.progress[STEPS])

    @property
    def fp8_meta(self) -> dict[str, Any]:
        """The latest recipe, and views of the scaling state."""
        scaler = self._scaler
        entries = entries_of(scaler.format or Format.HYBRID)
        views = {f"scaling_{entry}": Entry(scaler, scaler.slots.of(entry)) for entry in entries}
        return {"recipe": scaler.last.recipe, **views}

    def get_amax_measure_state(self) -> dict[str, bool]:
        """Whether a step that ran now would measure its amaxes, and whether the manual mode decides that."""
        return Measuring.of(_context.current(), self.training).as_dict()

    def save_fp8_meta(self) -> object:
        """A copy of the scaling state, for `load_fp8_meta`."""
        return self._scaler.snapshot()

    def load_fp8_meta(self, fp8_meta: object) -> None:
        """Puts the state back in place, so graphs that were captured meanwhile see it."""
        if not isinstance(fp8_meta, Snapshot) or fp8_meta.slots != self._scaler.slots:
            raise TypeError(f"fp8_meta must come from the save_fp8_meta() of a {type(self).__name__}")
        self._scaler.restore(fp8_meta)

    def _share(self) -> tuple[int, int] | None:
        """Which part of the parameters this rank has, and of how many."""
        return None

    def get_extra_state(self) -> Tensor:
        return _saved_state.encode(self._scaler.snapshot()._replace(share=self._share()), type(self).__name__)

    def set_extra_state(self, state: object) -> None:
        self.load_fp8_meta(state if isinstance(state, Snapshot) else _saved_state.decode(state, self._scaler.slots))

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *arguments: Any, **keywords: Any) -> None:
        # Torch copies the parameters first, so a damaged state must be found before it starts.
        if (key := f"{prefix}_extra_state") in state_dict:
            saved, own = _saved_state.decode(state_dict[key], self._scaler.slots, key), self._share()
            if saved.share and own and saved.share[1] == own[1] and saved.share[0] != own[0]:
                raise ValueError(
                    f"{key} must come with the weight of tp_group's rank {own[0]}, got rank {saved.share[0]}'s. "
                    "torch.distributed.checkpoint keeps one tensor a key, so each rank's share needs its own key"
                )
            state_dict = {**state_dict, key: saved}
        super()._load_from_state_dict(state_dict, prefix, *arguments, **keywords)

    def _replicate_for_data_parallel(self) -> Any:
        if self._settings.enabled:
            raise RuntimeError("nn.DataParallel's threads are outside fp8_autocast: use DistributedDataParallel")
        return super()._replicate_for_data_parallel()

    def _is_plain_to_compile(self) -> bool:
        """With FP8 off, a module that has run in it may still be repeating such a pass."""
        return torch.compiler.is_compiling() and not self._settings.enabled and self._scaler.format is None

    def _as_floats(self, input: Tensor, dtype: torch.dtype) -> Tensor:
        """A pass in FP8 converts an input of integers, booleans or FP8. So does its recomputation."""
        if not isinstance(input, Tensor) or input.dtype in checks.FLOATS or input.is_complex():
            return input
        is_in_fp8 = self._settings.enabled or (self._scaler.format is not None and is_in_backward())
        return input.to(dtype) if is_in_fp8 else input

    @contextmanager
    def _step(self, device: torch.device) -> Iterator[Step | None]:
        """Gives None if this pass is not in FP8. A pass that raises is not counted."""
        if device.type == "meta":  # only shapes are wanted, and the state must not follow to where it has no values
            step = None
        elif found := self._first_passes.find():
            step = found[0]
        elif is_in_backward():
            step = self._scaler.guess_step(self.training)
        else:
            step = self._scaler.begin(device, self.training)
        self._first_passes.remember(step)
        try:
            yield step
        except Exception:
            if step and not step.is_repeat:
                self._scaler.state.progress[STEPS] -= 1
            raise
        if step and self.training:
            self._first_passes.remember_by_hand(step)
