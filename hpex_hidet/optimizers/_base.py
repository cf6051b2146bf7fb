"""What the fused optimizers share: a step that is refused changes nothing, and neither does a refused checkpoint."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from hpex_hidet._ops._core import capture
from hpex_hidet.optimizers import _arguments, _checkpoint
from hpex_hidet.optimizers._step import Counter, Group, State, Step

Closure = Callable[[], Any] | None


def check_rates_for_capture(groups: Sequence[Group]) -> None:
    if not capture.is_under_way():
        return
    for group in groups:
        is_on_device = isinstance(group["lr"], Tensor) and all(p.device == group["lr"].device for p in group["params"])
        if "initial_lr" in group and not is_on_device:  # a scheduler leaves that key
            capture.refuse("A step with a scheduler", "its lr would be frozen: give lr as a tensor on the device")


class FusedOptimizer(Optimizer):
    _attributes: ClassVar[tuple[str, ...]] = ()
    """Those that a pickle must keep, besides torch's."""

    def _check_group(self, group: Group) -> None:
        raise NotImplementedError

    def _update(self, step: Step) -> None:
        raise NotImplementedError

    def _loaded_state(self, param: Tensor, saved: State) -> State:
        raise NotImplementedError

    def _adapt_loaded_group(self, group: Group, saved: Group, states: Sequence[State]) -> None:
        """Fills in what another optimizer's layout keeps elsewhere."""

    @property
    def _counters(self) -> dict[int, Counter]:
        return vars(self).setdefault("_counters_by_group", {})

    def add_param_group(self, param_group: Group) -> None:
        if isinstance(param_group, dict):
            self._check_group(self.defaults | param_group)
        super().add_param_group(param_group)

    @capture.never_traced
    def _step(self, closure: Closure) -> Any:
        with torch.enable_grad():
            loss = None if closure is None else closure()
        check_rates_for_capture(self.param_groups)
        with torch.inference_mode(False), torch.no_grad():  # state made in inference mode could not change outside it
            step = Step(self.state, self._counters)
            self._update(step)
            step.commit()
        return loss

    def _read_counters(self) -> None:
        """Catches up with the replays of a captured step."""
        for index, group in enumerate(self.param_groups):
            if (counter := self._counters.get(index)) and counter.mirrored == group.get("step"):
                group["step"] = counter.mirrored = int(counter.tensor)

    def __getstate__(self) -> dict[str, Any]:
        self._read_counters()
        return super().__getstate__() | {name: getattr(self, name) for name in self._attributes}

    def state_dict(self) -> dict[str, Any]:
        self._read_counters()
        return super().state_dict() | {_checkpoint.FORMAT_KEY: _checkpoint.FORMAT}

    def _fit(self, saved: dict[str, Any], state: dict[Any, Any]) -> list[Group]:
        """The saved groups, completed and checked. `state` receives each parameter's."""
        _checkpoint.check_layout(saved, self.param_groups)
        left, groups = dict(saved["state"]), []
        for own, saved_group in zip(self.param_groups, saved["param_groups"], strict=True):
            states = [left.pop(key, {}) for key in saved_group["params"]]
            for key, param, saved_state in zip(saved_group["params"], own["params"], states, strict=True):
                try:
                    if saved_state:
                        state[param] = self._loaded_state(param, saved_state)
                except (TypeError, ValueError) as error:
                    raise ValueError(f"the saved state of parameter {key} does not fit: {error}") from None
            group = {key: own[key] for key in self.defaults if key in own} | copy.deepcopy(dict(saved_group))
            if isinstance(group["lr"], Tensor) and isinstance(own["lr"], Tensor):
                group["lr"] = group["lr"].to(own["lr"].device)
            # A scheduler may leave the rate just below zero.
            self._check_group(group | {"lr": abs(_arguments.number("lr", group["lr"]))})
            if group.get("maximize") and "maximize" not in self.defaults:
                raise ValueError(f"the state dict has maximize=True, and {type(self).__name__} only minimizes")
            self._adapt_loaded_group(group, saved_group | {"params": own["params"]}, states)
            groups.append(group)
        state.update(left)  # what belongs to no parameter, which torch keeps too
        return groups

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes ours, Gaudi's or that of torch's namesake. The state is copied, and keeps its dtypes."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, got {type(state_dict).__name__}")
        state: dict[Any, Any] = {}

        # These two run between the user's hooks, and keep the state from torch, which would cast it.
        def withhold_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            return {"state": {}, "param_groups": self._fit(saved, state)}

        def install_state(_: Optimizer) -> None:
            self.state.update(state)
            self._counters.clear()

        with (
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(install_state, prepend=True),
        ):
            super().load_state_dict(dict(state_dict))
