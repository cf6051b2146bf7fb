"""Gaudi's Transformer Engine: layers that train in FP8 under `fp8_autocast`, with scales from earlier steps."""

from hpex_hidet.experimental.transformer_engine import cpp_extensions, distributed, fp8, recipe, utils
from hpex_hidet.experimental.transformer_engine._attention import FusedAttention
from hpex_hidet.experimental.transformer_engine._linear import Linear
from hpex_hidet.experimental.transformer_engine.fp8 import fp8_autocast

__all__ = ["FusedAttention", "Linear", "cpp_extensions", "distributed", "fp8", "fp8_autocast", "recipe", "utils"]
