"""What the fused optimizers share: a step that is refused changes nothing, and neither does a refused checkpoint."""

import copy
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.optim import Optimizer

from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops._core import capture
from hpex_hidet._ops.multi_tensor import shards
from hpex_hidet.optimizers import _arguments, _callers, _checkpoint, _counts
from hpex_hidet.optimizers._counts import Counter
from hpex_hidet.optimizers._step import Group, State, Step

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
    _has_counters: ClassVar[bool] = False
    """Whether `Step.counts` keeps each parameter's `step`."""
    _saved_options: ClassVar[Group] = {}
    """What torch's optimizers need in a saved group to carry on as this one would."""
    _was_captured = False

    def _check_group(self, group: Group) -> None:
        raise NotImplementedError

    def _update(self, step: Step) -> None:
        raise NotImplementedError

    def _loaded_state(self, param: Tensor, saved: State) -> State:
        raise NotImplementedError

    def _adapt_loaded_group(self, group: Group, saved: Group, states: Sequence[State]) -> None:
        """Fills in what another optimizer's layout keeps elsewhere, and refuses what it means otherwise."""

    def _saved_count(self, count: float, group: Group, state: State) -> object:
        return count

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
        for group in self.param_groups:  # ZeroRedundancyOptimizer loads them without asking
            _arguments.check_options(type(self).__name__, group, self.defaults)
        with torch.inference_mode(False), torch.no_grad():  # state made in inference mode could not change outside it
            step = Step(self.state, self._counters, self._loaded_state)
            self._update(step)
            step.commit()
        self._was_captured |= capture.is_under_way()
        return loss

    def _rehearse(self) -> None:
        """Raises whatever a step would, and changes nothing."""
        with torch.inference_mode(False), torch.no_grad(), multi_tensor.rehearsal():
            self._update(Step(self.state, self._counters, self._loaded_state))

    def _read_counters(self) -> None:
        for index, group in enumerate(self.param_groups):
            if counter := self._counters.get(index):
                counter.catch_up(group)

    def _take_counts_set_by_user(self) -> None:
        """A replay calls this, as it runs none of the step's Python."""
        for index, group in enumerate(self.param_groups):
            if (counter := self._counters.get(index)) and counter.is_overruled(group):
                counter.restart(group)

    def __getstate__(self) -> dict[str, Any]:
        self._read_counters()
        return super().__getstate__() | {name: getattr(self, name) for name in self._attributes}

    def state_dict(self) -> dict[str, Any]:
        def with_plain_counts(_: Optimizer, saved: dict[str, Any]) -> None:
            """Floats, as torch's optimizers cannot count in our integers."""
            for group in saved["param_groups"] if self._has_counters else ():
                group |= self._saved_options
                for key in group["params"]:
                    if state := saved["state"].get(key):
                        count = float(_counts.of_parameter(state, group))
                        saved["state"][key] = state | {"step": self._saved_count(count, group, state)}

        def with_sendable_remainders(_: Optimizer, saved: dict[str, Any]) -> None:
            """Gloo and NCCL take no int16, and the older FSDP gathers all of a state in one dtype."""
            may_be_sent = _callers.wants_distributed_state()
            for own, group in zip(self.param_groups, saved["param_groups"], strict=True):
                for param, key in zip(own["params"], group["params"], strict=True):
                    state = saved["state"].get(key) or {}
                    if "remainder" in state and (may_be_sent or shards.is_spread(param)):
                        saved["state"][key] = state | {"remainder": state["remainder"].float()}

        self._read_counters()
        with (
            self.register_state_dict_post_hook(with_plain_counts, prepend=True),
            self.register_state_dict_post_hook(with_sendable_remainders, prepend=True),
        ):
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
                        state[param] |= _checkpoint.remainder(param, saved_state)
                        if self._has_counters:
                            state[param]["step"] = float(_counts.of_parameter(saved_state, saved_group))
                except (TypeError, ValueError) as error:
                    raise ValueError(f"the saved state of parameter {key} does not fit: {error}") from None
            group = {key: own[key] for key in self.defaults if key in own} | copy.deepcopy(dict(saved_group))
            if isinstance(group["lr"], Tensor) and isinstance(own["lr"], Tensor):
                group["lr"] = group["lr"].to(own["lr"].device)
            # A scheduler may leave the rate just below zero.
            self._check_group(group | {"lr": abs(_arguments.number("lr", group["lr"]))})
            _arguments.check_options(type(self).__name__, group, self.defaults)
            self._adapt_loaded_group(group, saved_group | {"params": own["params"]}, states)
            groups.append(group)
        state.update(left)  # what belongs to no parameter, which torch keeps too
        return groups

    def _install_counts(self, index: int, group: Group) -> None:
        counter, params = self._counters.pop(index, None), [p for p in group["params"] if self.state.get(p)]
        if not params:
            return
        if not (self._was_captured and counter and counter.fits(group, params[0].device)):
            counter = Counter(group, params[0].device)
        counter.restart(group)
        for param, cell in zip(params, counter.cells(params), strict=True):
            self.state[param]["step"] = cell.fill_(_counts.of_parameter(self.state[param], group))
        self._counters[index], counter.has_counted = counter, False

    def _finish_loading(self) -> None:
        for index, group in enumerate(self.param_groups if self._has_counters else ()):
            self._install_counts(index, group)

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        """Takes ours, Gaudi's or that of torch's namesake. The state is copied."""
        if not isinstance(state_dict, Mapping):
            raise TypeError(f"state_dict must be a dict, got {type(state_dict).__name__}")
        state: dict[Any, Any] = {}
        old_state, old_groups = self.state, self.param_groups

        # These two run between the user's hooks, and keep the state from torch, which would cast it.
        def withhold_state(_: Optimizer, saved: dict[str, Any]) -> dict[str, Any]:
            return {"state": {}, "param_groups": self._fit(saved, state)}

        def install_state(_: Optimizer) -> None:
            if self._was_captured:  # a graph goes on using the old tensors
                olds = [*old_groups, *(old_state[param] for param in old_state if param in state)]
                news = [*self.param_groups, *(state[param] for param in old_state if param in state)]
                with torch.no_grad():
                    for old, new in zip(olds, news, strict=True):
                        _checkpoint.copy_in_place(old, new)
            self.state.update(state)
            self._finish_loading()

        with (
            torch.inference_mode(False),
            self.register_load_state_dict_pre_hook(withhold_state),
            self.register_load_state_dict_post_hook(install_state, prepend=True),
        ):
            super().load_state_dict(dict(state_dict))
