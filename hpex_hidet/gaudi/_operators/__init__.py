"""`torch.ops.hpu`. Callers use keywords and probe with `hasattr`, so the names are Gaudi's and each operator works.

An operator is a function over our own ops, from which it has its gradient, its fake and its devices.
"""

import functools
import importlib
import itertools
from collections.abc import Callable
from typing import Any

import torch

_NORM = "(Tensor data_in, Tensor gamma, float epsilon) -> (Tensor, Tensor)"
_NORM_BACKWARD = (
    "(Tensor grad_in, Tensor data_in, Tensor gamma, Tensor inverse_rms, bool use_stages, int bwd_mode)"
    " -> (Tensor, Tensor)"
)
_ROTATION = "Tensor sin, Tensor cos, Tensor? position_ids, int offset, int mode"

_ATTENTION = "Tensor q, Tensor k, Tensor v, Tensor? attention_mask, float p, float scale, bool is_causal"
_ATTENTION_MODES = "str softmax_mode, Tensor? valid_seq_len, str seq_padding_type"
_LAMB_PHASE1 = (
    "(Tensor[] gradients, Tensor[] weights, Tensor(a!)[] exp_avg, Tensor(b!)[] exp_avg_sq,"
    " Tensor(c!)[] out_weight_norms, Tensor(d!)[] out_adam_norms, Tensor(e!)[] out_adam_steps,"
    " Tensor clip_global_grad_norm, int grad_averaging, float beta1, float beta2, float epsilon,"
    " {0} bias_correction1, {0} bias_correction2, float weight_decay) -> ()"
)

_BEAM_CHOICE = "Tensor start, Tensor end, Tensor beam_idx"
_FROM_4_BITS = "(Tensor input, Tensor scale, Tensor? zero_point, ScalarType out_dtype) -> Tensor"
_EXPERTS = (
    "(Tensor hidden_states, Tensor expert_routing_table, Tensor router_weights, {}, Tensor[] w3, bool permuted_weights,"
    " str activation, int experts_min, int experts_max"
)
_APART, _FUSED = _EXPERTS.format("Tensor[] w1, Tensor[] w2"), _EXPERTS.format("Tensor[] w12")
_PRODUCT = "Tensor A, bool trans_A, Tensor B, bool trans_B, Tensor? D, ScalarType out_dtype"
_FP8_GEMM_V2 = (
    f"({_PRODUCT}, {{0}}? A_scale_inv=None, {{1}}? B_scale_inv=None, Tensor? bias=None, bool accumulate=False,"
    " int[]? B_scale_shape=None) -> Tensor"
)
_TO_FP8 = (
    "(Tensor input, {}, bool stochastic_rounding=False, bool is_amax=False, ScalarType? dtype=None,"
    " int[]? scale_shape=None) -> (Tensor, Tensor)"
)
_FROM_FP8 = "(Tensor input, {} scale, ScalarType out_dtype, int[]? scale_shape=None) -> Tensor"
_SOFTMAX_FP8 = (
    "(Tensor input, int dim, {0}? input_scale=None, {1}? output_scale=None, {2}? inv_attn_heads=None,"
    " Tensor? fused_add=None) -> Tensor"
)
_FP8_GEMM = (
    f"({_PRODUCT}, {{0}}? A_scale_inv, {{1}}? B_scale_inv, Tensor? bias, bool accumulate, Tensor(a!) out) -> Tensor(a!)"
)
_CONV2D_FP8 = (
    "(Tensor input, Tensor weight, Tensor? bias=None, int[2] stride=1, int[2] padding=0, int[2] dilation=1,"
    " int groups=1, ScalarType? out_dtype=None, {0}? scale_input=None, {1}? scale_weight=None) -> Tensor"
)
_INTO_FP8 = (
    "(Tensor input, {0}? scale, bool stochastic_rounding, Tensor(a!) out, Tensor(b!) amax) -> (Tensor(a!), Tensor(b!))"
)
_TO_BOTH_FP8 = (
    "(Tensor input, {0}? scale_152=None, {1}? scale_143=None, bool stochastic_rounding=False, bool is_amax=False)"
    " -> (Tensor, Tensor, Tensor)"
)
_FP8_ATTENTION_BACKWARD = (
    "(Tensor grad, Tensor q, Tensor k, Tensor v, Tensor P, Tensor? dm, bool is_causal, float p, float scale,"
    " {0}? d_scale_q, {0}? d_scale_k, {0}? d_scale_v, {0}? d_scale_s, {0}? d_scale_do, {0}? d_scale_ds,"
    " {0}? q_scale_s, {0}? q_scale_ds, bool is_amax_ds, Tensor fwd_out) -> (Tensor, Tensor, Tensor, Tensor)"
)
_SCALE_TYPES = {"t": "Tensor", "f": "float", "l": "float[]"}


def _overloads(name: str, schema: str, forms: str, **gaudi_suffixes: str) -> dict[str, str]:
    """One for each mix of the scales' forms, which are keys of `_SCALE_TYPES`. Gaudi has only some of them.

    A call gets the first overload that takes it, and `float` takes a tensor by reading it on the host. So for each
    scale, the tensor comes first.
    """
    scales = len(next(iter(gaudi_suffixes)))
    mixes = map("".join, itertools.product(forms, repeat=scales))
    return {name + gaudi_suffixes.get(mix, f"._{mix}"): schema.format(*map(_SCALE_TYPES.get, mix)) for mix in mixes}


_SCHEMAS = {
    "attention": {
        "sdpa_fwd": f"({_ATTENTION}, {_ATTENTION_MODES}) -> (Tensor, Tensor, Tensor)",
        "sdpa_recomp_fwd": (
            f"({_ATTENTION}, bool requires_backward, {_ATTENTION_MODES}) -> (Tensor, Tensor, Tensor, Tensor)"
        ),
    },
    "fast_math": {f"{name}_fast_math": "(Tensor self) -> Tensor" for name in ("exp", "sqrt", "rsqrt")},
    "fp8_attention": _overloads("fp8_sdpa_bwd", _FP8_ATTENTION_BACKWARD, "tf", t="", f=".scalar"),
    "fp8_convolution": _overloads("conv2d_fp8", _CONV2D_FP8, "tfl", tt="", ff=".scalar", ll=".scalar_list"),
    "fp8_cast": {
        "cast_from_fp8": _FROM_FP8.format("Tensor?"),
        "cast_from_fp8.scalar": _FROM_FP8.format("float"),
        "cast_from_fp8.scalar_list": _FROM_FP8.format("float[]"),
        **_overloads("cast_to_fp8", _INTO_FP8, "tf", t="", f=".scalar"),
        **_overloads("cast_to_fp8_hybrid", _TO_BOTH_FP8, "tf", tt="", ff=".scalar"),
        "cast_to_fp8_v2": _TO_FP8.format("Tensor? scale=None"),
        "cast_to_fp8_v2.scalar": _TO_FP8.format("float scale"),
        "cast_to_fp8_v2.scalar_list": _TO_FP8.format("float[] scale"),
        **_overloads("softmax_fp8", _SOFTMAX_FP8, "tf", ttt="", fft=".Scalar_scales", fff=".Scalar"),
        "sum_fp8": "(Tensor self, int[1]? dim=None, bool keepdim=False, ScalarType? out_dtype=None) -> Tensor",
    },
    "fp8_gemm": {
        **_overloads("fp8_gemm", _FP8_GEMM, "tf", tt="", ff=".scalar"),
        **_overloads("fp8_gemm_v2", _FP8_GEMM_V2, "tfl", tt="", ff=".scalar", ll=".scalar_list"),
    },
    "int4": {"convert_from_int4": _FROM_4_BITS, "convert_from_uint4": _FROM_4_BITS},
    "kv_cache": {
        "kv_reorder": f"(Tensor self, {_BEAM_CHOICE}) -> Tensor",
        "kv_reorder_": f"(Tensor(a!) self, {_BEAM_CHOICE}) -> Tensor(a!)",
        "in_place_interleave_": "(Tensor(a!) self) -> Tensor(a!)",
    },
    "lamb": {
        "optimizer_lamb_fused_norm": "(Tensor[] grad, float max_norm) -> Tensor",
        "optimizer_lamb_phase1": _LAMB_PHASE1.format("Tensor"),
        "optimizer_lamb_phase1.scalar": _LAMB_PHASE1.format("float"),
        "optimizer_lamb_phase2": (
            "(Tensor(a!)[] weights, Tensor[] adam_norms, Tensor[] weight_norms, Tensor[] adam_steps, Tensor neg_step,"
            " float wd, bool use_lamb) -> ()"
        ),
    },
    "moe": {
        "mixture_of_experts": f"{_APART}) -> Tensor",
        "mixture_of_experts.fused_weights": f"{_FUSED}) -> Tensor",
        "mixture_of_experts.fp8_measurement": f"{_APART}, bool measurement_mode) -> (Tensor, Tensor)",
        "mixture_of_experts.fp8_measurement_fused_weights": f"{_FUSED}, bool measurement_mode) -> (Tensor, Tensor)",
    },
    "rms_norm": {
        "rms_norm": _NORM,
        "rms_norm_fast": _NORM,
        "rms_norm_backward": _NORM_BACKWARD,
        "rms_norm_fast_backward": _NORM_BACKWARD,
    },
    "rope": {
        "rotary_pos_embedding": f"(Tensor input, {_ROTATION}) -> Tensor",
        "rotary_pos_embedding_backward": f"(Tensor grad_in, {_ROTATION}) -> Tensor",
    },
    "softmax": {
        "custom_softmax": "(Tensor input, int flavor) -> Tensor",
        "ragged_softmax": "(Tensor self, int dim, bool half_to_float, Tensor valid_count) -> Tensor",
        "scaled_masked_softmax": "(Tensor input, Tensor mask, float scale) -> Tensor",
        "scaled_triangular_softmax": (
            "(Tensor self, float inv_scale_attn, Tensor? exp_sum_recpr=None, Tensor? max=None) -> Tensor"
        ),
        "scaled_triangular_softmax_retain": "(Tensor self, float inv_scale_attn) -> (Tensor, Tensor, Tensor)",
        "scaled_masked_triangular_softmax": (
            "(Tensor self, Tensor start_end, float inv_scale_attn, int grouped_batch_size, bool use_max, int mode,"
            " ScalarType? out_dtype=None) -> Tensor"
        ),
    },
}
"""For each module of this package, its functions. An overload, after a dot, has the same function."""


def _imported_on_first_call(module: str, name: str) -> Callable[..., Any]:
    """Importing the ops would add tens of milliseconds to every `import torch`."""
    load = functools.cache(lambda: getattr(importlib.import_module(f"{__name__}.{module}"), name))
    return lambda *arguments: load()(*arguments)


@functools.cache  # which also keeps the library, and so its operators, alive
def install() -> torch.library.Library:
    library = torch.library.Library("hpu", "FRAGMENT")
    for module, schemas in _SCHEMAS.items():
        for name, schema in schemas.items():
            library.define(name + schema)
            library.impl(name, _imported_on_first_call(module, name.partition(".")[0]), "CompositeImplicitAutograd")
    return library
