"""Switches one model's modules to our kernels, and back."""

import warnings
from collections.abc import Iterable
from typing import Any, TypeVar

from torch import nn
from transformers import PreTrainedModel

from hpex_hidet.integrations.transformers import _generation, _shrinking
from hpex_hidet.integrations.transformers._attention import NAME, STOCK_CONFIG
from hpex_hidet.integrations.transformers._config import stock_of, view_of
from hpex_hidet.integrations.transformers._examining import examine
from hpex_hidet.integrations.transformers._modules import (
    Replacement,
    can_change_class,
    replace,
    replacement_of,
    restore,
)
from hpex_hidet.integrations.transformers._rebind import globals_of
from hpex_hidet.integrations.transformers._report import Entry, Report

Model = TypeVar("Model", bound=nn.Module)


def patch(model: Model, *, weights: _shrinking.Width | None = None) -> Model:
    """Puts our kernels into a transformers model, in place, and returns it.

    A module is replaced if its own `forward` is found to compute a linear layer, a norm, an activation, a gate, RoPE,
    attention, a mixture of experts or a language model's loss. A warning names the norms and attention modules that
    were left, and `report` says more. No other model changes, even one with the same config. Patching twice is
    patching once.

    On a GPU, each kind of call is timed once against what the model had, and keeps the faster.

    `weights="int8"` or `"int4"` also rounds the linear layers' weights, for inference, and frees the wide ones.
    """
    modules = _modules_of(model)
    findings = {module: examine(module) for module in modules if not replacement_of(module)}
    obstacles = _obstacles_to_attention(modules)
    configs = {id(c): _with_our_attention(c) for c in _configs_to_change(obstacles)}
    norms = [module for module, finding in findings.items() if isinstance(finding, str) and _is_a(module, "Norm")]
    if left := [*norms, *(module for module, obstacle in obstacles.items() if obstacle)]:
        warnings.warn(f"hpex_hidet's patch skipped {_describe(left)}. `print(report(model))` says why.", stacklevel=2)
    small_weights = _shrinking.planned(model, weights)

    # All that can raise is above, a warning that was made an error included.
    for module, finding in findings.items():
        if isinstance(finding, Replacement):
            replace(module, finding)
    for module in modules:
        if view := configs.get(id(_config_of(module))):
            vars(module).update({STOCK_CONFIG: stock_of(view), "config": view})
    _shrinking.shrink(modules, small_weights)
    return model


def unpatch(model: Model) -> Model:
    """Undoes `patch`, in place, and returns the model. A model that is not patched is left as it is.

    Small weights become wide again, and keep their rounded values.
    """
    modules = _modules_of(model)
    fused = list(filter(replacement_of, modules))
    if wrapped := [module for module in fused if not can_change_class(module)]:
        warnings.warn(
            f"{_describe(wrapped)} may go on calling hpex_hidet's kernels until you remove it and unpatch", stacklevel=2
        )
    _shrinking.widen(modules)
    for module in filter(can_change_class, fused):  # the others' wrappers hold our forward, which needs our class
        restore(module)
        _generation.forget(module)
    for module in modules:
        if stock := vars(module).pop(STOCK_CONFIG, None):
            vars(module)["config"] = _restored_config(module.config, stock)
    return model


def report(model: nn.Module) -> Report:
    """What `patch` has replaced in the model, and what it has left and why. Print it."""
    modules, entries = _modules_of(model), []
    obstacles = _obstacles_to_attention(modules)
    for name, module in model.named_modules():
        kind, finding = type(module).__name__, replacement_of(module) or examine(module)
        if isinstance(finding, Replacement):
            entries.append(Entry(name, kind, finding.what, "" if replacement_of(module) else "it is not patched"))
        elif finding:
            entries.append(Entry(name, kind, "", finding))
        if module in obstacles:
            is_ours = getattr(_config_of(module), "_attn_implementation", None) == NAME and not obstacles[module]
            entries.append(Entry(name, kind, "attention", "" if is_ours else obstacles[module] or "it is not patched"))
    return Report(entries + _shrinking.entries(model))


def _modules_of(model: nn.Module) -> list[nn.Module]:
    modules = list(model.modules()) if isinstance(model, nn.Module) else []
    if not any(isinstance(module, PreTrainedModel) for module in modules):
        raise TypeError(f"model must be a transformers model or a module that holds one, got {type(model).__name__}")
    return modules


def _is_a(module: nn.Module, suffix: str) -> bool:
    return any(base.__name__.endswith(suffix) for base in type(module).__mro__)


def _describe(modules: Iterable[nn.Module]) -> str:
    names = {type(module).__name__ + " with a replaced forward" * ("forward" in vars(module)) for module in modules}
    return ", ".join(sorted(names))


def _asks_for_attention(module: nn.Module) -> bool:
    return "ALL_ATTENTION_FUNCTIONS" in globals_of(type(module).forward)


def _obstacles_to_attention(modules: list[nn.Module]) -> dict[nn.Module, str]:
    """For each module that attends, why it cannot have ours, or nothing."""
    obstacles = {}
    for module in modules:
        if _asks_for_attention(module):
            obstacles[module] = "" if can_change_class(module) else "its forward was replaced"
        elif _is_a(module, "Attention") and not any(
            _is_a(m, "Attention") or _asks_for_attention(m) for m in [*module.modules()][1:]
        ):
            obstacles[module] = "it does not use transformers' attention interface"
    # All layers share one mask, and one that is left may not understand ours.
    blocked = {id(_config_of(module)) for module, obstacle in obstacles.items() if obstacle}
    for module, obstacle in obstacles.items():
        if not obstacle and (id(_config_of(module)) in blocked or _config_of(module) is None):
            obstacles[module] = "it shares its mask with a module that was left"
    return obstacles


def _configs_to_change(obstacles: dict[nn.Module, str]) -> list[Any]:
    configs = [_config_of(module) for module, obstacle in obstacles.items() if not obstacle]
    return [config for config in configs if config._attn_implementation != NAME]


def _config_of(module: nn.Module) -> Any:
    return vars(module).get("config")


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
