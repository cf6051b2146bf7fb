"""Lets `from_pretrained` open a checkpoint with small weights, as a patched model.

Transformers builds the model without storage, and puts each saved tensor in its place. Those that turn out to be blocks
then become small weights one by one, so no wide weight is ever made.
"""

import re
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D
from transformers.quantizers.auto import register_quantization_config, register_quantizer
from transformers.quantizers.base import HfQuantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from hpex_hidet.integrations.transformers import _blocks, _shrinking
from hpex_hidet.integrations.transformers._attention import NAME
from hpex_hidet.integrations.transformers._patch import patch
from hpex_hidet.integrations.transformers._small_weight import SmallWeight


class _Note(QuantizationConfigMixin):
    """The `quantization_config` of `config.json`."""

    def __init__(self, version: object = None, **others: Any) -> None:
        _blocks.check_version(version)
        vars(self).update(others, version=version)


class _Loader(HfQuantizer):
    requires_calibration = True  # so that transformers asks it only for weights that are small already
    is_trainable = False

    def is_serializable(self, *arguments: Any, **keywords: Any) -> bool:
        return True

    def validate_environment(self, *arguments: Any, device_map: Any = None, **keywords: Any) -> None:
        places = set(map(str, device_map.values())) if isinstance(device_map, dict) else set()
        if "disk" in places or ("cpu" in places and len(places) > 1):
            raise ValueError(f"device_map may not offload a model with small weights, got {sorted(places)}")

    def _process_model_before_weight_loading(self, model: Any, **keywords: Any) -> None:
        layers = model.named_modules(remove_duplicate=False)
        kinds = nn.Linear | nn.Embedding | Conv1D
        self._forms = {
            f"{name}.weight": (layer.weight.shape, layer.weight.dtype)
            for name, layer in layers
            if isinstance(layer, kinds) and layer._parameters.get("weight") is not None
        }

    def param_needs_quantization(self, model: Any, param_name: str, **keywords: Any) -> bool:
        """Transformers then leaves the shape for us to check."""
        return param_name in self._forms

    def postprocess_model(self, model: Any, **keywords: Any) -> Any:
        modules = list(model.modules())
        holders, changes = _shrinking.holders_of(modules), {}
        for name, (shape, _) in self._forms.items():
            layer = model.get_submodule(name.removesuffix(".weight"))
            if layer.weight.dim() == 3:  # some conversions cast the bytes to floats, which hold them exactly
                weight = self._small(model, name, layer.weight.byte(), isinstance(layer, Conv1D))
                for holder, _ in holders[id(layer.weight)]:
                    holder._parameters["weight"] = changes[holder] = weight  # at once, which frees the blocks
            elif layer.weight.shape != shape:
                raise ValueError(f"{name} must have shape {list(shape)}, got {list(layer.weight.shape)}")
        # From here on it is like any model that `patch` was given, and may be cast.
        for mark in ("hf_quantizer", "is_quantized", "quantization_method"):
            vars(model).pop(mark, None)
        vars(model.config).pop("quantization_config", None)
        self._forms = {}
        _shrinking.shrink(modules, changes)
        return patch(model)

    def _small(self, model: Any, name: str, blocks: Tensor, is_transposed: bool) -> nn.Parameter:
        shape, dtype = self._forms[name]
        for pattern, kept in model._get_dtype_plan(dtype).items():  # T5 keeps some layers out of float16
            dtype = kept if re.search(pattern.replace("*", ".*"), name) else dtype
        with torch.inference_mode(False):
            packed = _blocks.from_blocks(name, blocks, *(shape[::-1] if is_transposed else shape))
            return nn.Parameter(SmallWeight(packed, is_transposed, dtype))


def register() -> None:
    register_quantization_config(NAME)(_Note)
    register_quantizer(NAME)(_Loader)
