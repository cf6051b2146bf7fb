"""Switches one model's modules to our kernels, and back."""

import warnings
from collections.abc import Iterable
from types import MethodType
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from hpex_hidet.integrations.transformers._attention import NAME, STOCK_CONFIG
from hpex_hidet.integrations.transformers._config import stock_of, view_of
from hpex_hidet.integrations.transformers._modules import FAMILIES, FUSED, STOCK

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model) -> Model:
    """Puts our RMSNorm, RoPE and attention into a Llama, Mistral, Qwen2 or Qwen3 model, in place, and returns it.

    Only those families' own classes are replaced, and a warning names the norms and attention modules that were
    skipped. No other model changes, even one with the same config. Patching twice is patching once.

    On a GPU, each kind of call is timed once against what the model had, and keeps the faster.
    """
    modules = _modules_of(model)
    chosen = [module for module in modules if type(module) in FUSED and _can_change_class(module)]
    skipped = [module for module in modules if _is_norm_or_attention(module) and not _ends_up_fused(module)]
    configs = _views_of_configs(chosen, skipped)
    if skipped or not any(map(_ends_up_fused, modules)):
        warnings.warn(
            f"hpex_hidet's patch skipped {_describe(skipped or [model])}. "
            f"It replaces only the norm and attention classes of {', '.join(FAMILIES)}.",
            stacklevel=2,
        )

    # All that can raise is above, a warning that was made an error included.
    for module in chosen:
        _change_class(module, FUSED[type(module)])
    for module in modules:
        if view := configs.get(id(_config_of(module))):
            vars(module).update({STOCK_CONFIG: stock_of(view), "config": view})
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, in place, and returns the model. A model that is not patched is left as it is."""
    modules = _modules_of(model)
    fused = [module for module in modules if type(module) in STOCK]
    if wrapped := [module for module in fused if not _can_change_class(module)]:
        warnings.warn(
            f"{_describe(wrapped)} may go on calling hpex_hidet's kernels until that forward is removed", stacklevel=2
        )
    for module in fused:
        _change_class(module, STOCK[type(module)])
    for module in modules:
        if stock := vars(module).pop(STOCK_CONFIG, None):
            vars(module)["config"] = _restored_config(module.config, stock)
    return model


def _modules_of(model: nn.Module) -> list[nn.Module]:
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if not any(isinstance(module, PreTrainedModel) for module in modules):
        raise TypeError(f"model must be a transformers model or a module that holds one, got {type(model).__name__}")
    return modules


def _is_norm_or_attention(module: nn.Module) -> bool:
    return _is_attention(module) or _descends_from(module, "Norm")


def _is_attention(module: nn.Module) -> bool:
    return _descends_from(module, "Attention")


def _descends_from(module: nn.Module, suffix: str) -> bool:
    return any(base.__name__.endswith(suffix) for base in type(module).__mro__)


def _ends_up_fused(module: nn.Module) -> bool:
    return type(module) in STOCK or (type(module) in FUSED and _can_change_class(module))


def _describe(modules: Iterable[nn.Module]) -> str:
    names = {type(module).__name__ + " with a replaced forward" * ("forward" in vars(module)) for module in modules}
    return ", ".join(sorted(names))


def _bound_forwards(module: nn.Module) -> list[str]:
    """The attributes in which a wrapper, such as accelerate's, keeps the class's forward bound to this module."""
    forward = MethodType(type(module).forward, module)
    return [name for name, value in vars(module).items() if isinstance(value, MethodType) and value == forward]


def _can_change_class(module: nn.Module) -> bool:
    """Whether another class's forward would really run."""
    return "forward" not in vars(module) or bool(_bound_forwards(module))


def _change_class(module: nn.Module, new_class: type[nn.Module]) -> None:
    vars(module).update(dict.fromkeys(_bound_forwards(module), MethodType(new_class.forward, module)))
    module.__class__ = new_class


def _config_of(module: nn.Module) -> Any:
    return vars(module).get("config")


def _views_of_configs(chosen: list[nn.Module], skipped: list[nn.Module]) -> dict[int, Any]:
    """Views that ask for our attention, by the id of the config that each replaces."""
    configs = {id(module.config): _config_of(module) for module in filter(_is_attention, chosen)}
    # All layers share one mask, and a skipped one may not understand ours.
    for module in filter(_is_attention, skipped):
        configs.pop(id(_config_of(module)), None)
    return {key: _with_our_attention(config) for key, config in configs.items() if config._attn_implementation != NAME}


def _with_our_attention(config: Any) -> Any:
    if config.output_attentions:
        raise NotImplementedError(
            "hpex_hidet's attention does not compute attention weights; set model.config.output_attentions = False"
        )
    return view_of(stock_of(config), (config._attn_implementation,))


def _restored_config(current: Any, stock: Any) -> Any:
    """The config from before `patch`, unless the module has since been given another."""
    if (config := stock_of(current))._attn_implementation == NAME:
        config._attn_implementation = stock._attn_implementation
    return config
