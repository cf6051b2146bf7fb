"""Hooks that give a state dict plain tensors in place of small weights, and take them back."""

import weakref
from typing import Any

from torch import Tensor, nn

from hpex_hidet.integrations.transformers import _blocks
from hpex_hidet.integrations.transformers._modules import is_plain
from hpex_hidet.integrations.transformers._small_weight import SmallWeight, quantized

_VERSION_KEY = "small_weights_version"
_latest: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
"""By the id of a weight. Tied weights must share their tensor, or a checkpoint would hold it twice."""


def saving(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any]) -> None:
    """Pickles of models with small weights name this function, and the next."""
    if isinstance(weight := module._parameters.get("weight"), SmallWeight):
        blocks = _latest.get(id(weight))
        if blocks is None or not any(blocks is other for other in state.values()):
            blocks = _latest[id(weight)] = _blocks.to_blocks(weight.packed())
        state[prefix + "weight"], metadata[_VERSION_KEY] = blocks, _blocks.VERSION


def loading(module: nn.Module, state: dict[str, Any], prefix: str, metadata: dict[str, Any], *others: Any) -> None:
    """A float weight is rounded as `patch` would have. Torch reports whatever else does not fit."""
    name, weight = prefix + "weight", module._parameters.get("weight")
    if not isinstance(weight, SmallWeight) or (saved := state.get(name)) is None:
        return
    if _blocks.are_blocks(saved):
        _blocks.check_version(metadata.get(_VERSION_KEY, 1))  # a copy into a plain dict has lost it
        packed = _blocks.from_blocks(name, saved, *weight.features)
    elif is_plain(saved) and saved.shape == weight.shape:
        packed = quantized(name, saved, weight.is_transposed, weight.width())
    else:
        return
    state[name] = SmallWeight(packed, weight.is_transposed, weight.dtype)
    if state[name].width() != weight.width():
        raise ValueError(f"{name} must be {weight.width()}, as the model's is, got {state[name].width()}")


def add_hooks(module: nn.Module) -> None:
    remove_hooks(module)
    module.register_state_dict_post_hook(saving)
    module.register_load_state_dict_pre_hook(loading)


def remove_hooks(module: nn.Module) -> None:
    for hooks in (module._state_dict_hooks, module._load_state_dict_pre_hooks):
        for key in [key for key, hook in hooks.items() if getattr(hook, "hook", hook) in (saving, loading)]:
            del hooks[key]
