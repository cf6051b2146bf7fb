"""Gives a model's linear layers small weights, and wide ones again."""

import copy
import warnings
from collections import defaultdict
from collections.abc import Iterable, Mapping
from typing import Any, Literal, get_args

import torch
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.pytorch_utils import Conv1D

from hpex_hidet.integrations.transformers import _blocks, _generation, _state_dicts
from hpex_hidet.integrations.transformers._attention import NAME, STOCK_CONFIG
from hpex_hidet.integrations.transformers._config import stock_of
from hpex_hidet.integrations.transformers._examining import examine
from hpex_hidet.integrations.transformers._experts import is_experts
from hpex_hidet.integrations.transformers._modules import Replacement, is_plain, replacement_of
from hpex_hidet.integrations.transformers._report import Entry
from hpex_hidet.integrations.transformers._small_weight import SmallWeight, quantized

Width = Literal["int8", "int4"]
Changes = Mapping[nn.Module, nn.Parameter]
"""The new weight of each module. Tied modules have the same one."""

_ADAPTER = "it is an adapter"


def width_of(module: nn.Module) -> str:
    """Empty if its weight is not small."""
    weight = module._parameters.get("weight")
    return weight.width() if isinstance(weight, SmallWeight) else ""


def _quantizer_of(module: nn.Module) -> str:
    """The method that its config names, or nothing."""
    note = getattr(vars(module).get("config"), "quantization_config", None)
    method = note.get("quant_method") if isinstance(note, dict) else getattr(note, "quant_method", None)
    return getattr(method, "value", method) or ""


def holders_of(modules: Iterable[nn.Module]) -> dict[int, list[tuple[nn.Module, str]]]:
    """By a parameter's id, the modules that have it and their names for it."""
    holders = defaultdict(list)
    for module in modules:
        for name, parameter in module._parameters.items():
            holders[id(parameter)].append((module, name))
    return holders


def _adapters(modules: list[nn.Module]) -> set[nn.Module]:
    """PEFT's layers list the children that they train."""
    children = (module._modules.get(name) for module in modules for name in getattr(module, "adapter_layer_names", ()))
    return {part for child in children if child is not None for part in child.modules()}


def _obstacle(layer: nn.Module, holders: Mapping[int, list[tuple[nn.Module, str]]]) -> str:
    if not isinstance(finding := replacement_of(layer) or examine(layer), Replacement):
        return finding or "it is not a linear layer"
    weight: Any = layer._parameters.get("weight")
    if not is_plain(weight) or weight.dim() != 2:
        return "its weight is not a plain matrix of float32, bfloat16 or float16"
    if weight.is_meta:
        return "its weight is offloaded or not yet loaded"
    for other, name in holders[id(weight)]:
        is_lookup = isinstance(other, nn.Embedding) and other.max_norm is None
        is_alike = isinstance(other, Conv1D) if isinstance(layer, Conv1D) else is_lookup or isinstance(other, nn.Linear)
        if name != "weight" or not is_alike:
            return f"it shares its weight with a {type(other).__name__}"
    return ""


def _obstacles(modules: list[nn.Module]) -> dict[nn.Module, str]:
    """For each linear layer or stack of experts that has wide weights, why they cannot be small, or nothing."""
    holders, adapters = holders_of(modules), _adapters(modules)
    found: dict[nn.Module, str] = {}
    for module in modules:
        if isinstance(module, nn.Linear | Conv1D) and not width_of(module):
            found[module] = _ADAPTER if module in adapters else _obstacle(module, holders)
        elif is_experts(module) and any(one.dim() == 3 for one in module.parameters(recurse=False)):
            found[module] = "experts have no kernel for small weights"
    return found


def entries(model: nn.Module) -> list[Entry]:
    """For the report. There are none if no weight is small."""
    modules, found = list(model.modules()), []
    if width := max(map(width_of, modules)):
        obstacles = _obstacles(modules)
        for name, module in model.named_modules():
            if own := width_of(module):
                found.append(Entry(name, type(module).__name__, f"{own} weights", ""))
            elif module in obstacles:
                why = obstacles[module] or "it came after the others were rounded"
                found.append(Entry(name, type(module).__name__, f"{width} weights", f"its weights are wide: {why}"))
    return found


def _rounded(name: str, weight: Tensor, is_transposed: bool, width: str) -> nn.Parameter:
    with torch.inference_mode(False), torch.no_grad():
        packed = quantized(f"{name}.weight", weight, is_transposed, width)
        return nn.Parameter(SmallWeight(packed, is_transposed, weight.dtype), weight.requires_grad)


def planned(model: nn.Module, width: Width | None) -> Changes:
    """Rounds the weights, and changes nothing yet."""
    if width is None:
        return {}
    if not isinstance(width, str) or width not in get_args(Width):
        raise ValueError(f"weights must be 'int8', 'int4' or None, got {width!r}")
    names = {module: name for name, module in model.named_modules()}
    if others := set(map(width_of, names)) - {"", width}:
        raise ValueError(
            f"weights must be {min(others)!r} or None for a model whose weights are already {min(others)}, got "
            f"{width!r}. Rounding twice loses accuracy, so start again from the wide weights"
        )
    if methods := set(map(_quantizer_of, names)) - {"", NAME}:
        raise ValueError(
            f"weights must be None for a model that is quantized with {min(methods)}, got {width!r}. Its checkpoints "
            "can name only one method"
        )
    found, holders = _obstacles(list(names)), holders_of(names)
    if left := sorted({type(module).__name__ for module, why in found.items() if why not in ("", _ADAPTER)}):
        message = f"hpex_hidet's patch left wide weights in {', '.join(left)}. `print(report(model))` says why."
        warnings.warn(message, stacklevel=3)
    changes: dict[nn.Module, nn.Parameter] = {}
    for layer in (layer for layer, why in found.items() if not why and layer not in changes):
        wide: Any = layer.weight
        small = _rounded(names[layer], wide, isinstance(layer, Conv1D), width)
        changes |= {holder: small for holder, _ in holders[id(wide)]}
    return changes


def shrink(modules: list[nn.Module], changes: Changes) -> None:
    for module, weight in changes.items():
        module._parameters["weight"] = weight
        _state_dicts.add_hooks(module)
    if changes:
        for module in modules:
            _generation.forget(module)  # its graphs hold the wide weights
        _let_go_of_files(modules)
    _note_in_configs(modules)


def _note_in_configs(modules: list[nn.Module]) -> None:
    """Of the outermost models, for `from_pretrained`. A part of one may have been given small weights earlier."""
    inner = {part for module in modules if isinstance(module, PreTrainedModel) for part in [*module.modules()][1:]}
    for model in (module for module in modules if isinstance(module, PreTrainedModel) and module not in inner):
        if (width := max(map(width_of, model.modules()))) and not _quantizer_of(model):
            _own_config(model).quantization_config = dict(quant_method=NAME, version=_blocks.VERSION, weights=width)


def _let_go_of_files(modules: list[nn.Module]) -> None:
    """A loaded tensor is a part of its mapped file, and a single norm's weight would keep all of that in memory.

    Where most of the model stays wide, as experts do, copying it would cost more than it frees.
    """
    tensors = {id(t): t for module in modules for t in (*module.parameters(False), *module.buffers(False))}.values()
    plain = [t for t in tensors if type(t) in (Tensor, nn.Parameter) and t.is_cpu and t.layout is torch.strided]
    mapped = [t for t in plain if not (t.untyped_storage().resizable() or t.is_shared())]
    if sum(t.numel() for t in mapped) <= sum(t.numel() for t in tensors if isinstance(t, SmallWeight)):
        for tensor in mapped:
            with torch.inference_mode(tensor.is_inference()):
                tensor.data = tensor.data.clone()


def _own_config(model: PreTrainedModel) -> Any:
    """Another model may have the same config, and its checkpoints must not claim small weights."""
    shared, own = model.config, copy.copy(model.config)
    for state in map(vars, model.modules()):
        for name, value in ("config", own), (STOCK_CONFIG, stock_of(own)):
            if stock_of(state.get(name)) is stock_of(shared):
                state[name] = value
    return own


def widen(modules: list[nn.Module]) -> None:
    """To the rounded values, since the others are gone."""
    small: dict[nn.Module, Any] = {module: module.weight for module in modules if width_of(module)}
    with torch.inference_mode(False):
        distinct = {id(weight): weight for weight in small.values()}
        wide = {key: nn.Parameter(weight.widened(), weight.requires_grad) for key, weight in distinct.items()}
    for module, weight in small.items():
        module._parameters["weight"] = wide[id(weight)]
    for module in modules:
        _state_dicts.remove_hooks(module)
        if _quantizer_of(module) == NAME:
            del vars(module)["config"].quantization_config
