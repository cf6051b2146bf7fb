"""Gaudi's `habana_frameworks.torch.core`."""

from hpex_hidet import hpu
from hpex_hidet.core import quantization
from hpex_hidet.core._inference import hpu_reset_env, hpu_set_env, hpu_set_inference_env, hpu_teardown_inference_env
from hpex_hidet.core._steps import add_step_closure, iter_mark_step, mark_step
from hpex_hidet.core.quantization import hpu_inference_initialize, hpu_initialize

__all__ = [
    "add_step_closure",
    "hpu",
    "hpu_inference_initialize",
    "hpu_initialize",
    "hpu_reset_env",
    "hpu_set_env",
    "hpu_set_inference_env",
    "hpu_teardown_inference_env",
    "iter_mark_step",
    "mark_step",
    "quantization",
]
