"""For each op: sample calls, bad calls, and benchmarks with their peers."""

from hpex_hidet._cases import (
    attention,
    attention_training,
    ctc,
    delayed_scaling,
    embedding,
    fast_math,
    fp8_attention,
    fp8_cast,
    fp8_gemm,
    int4,
    kv_cache,
    masked_softmax,
    moe,
    optimizers,
    rms_norm,
    rope,
    softmax,
    sparse,
)

_MODULES = (
    rms_norm,
    rope,
    softmax,
    masked_softmax,
    attention,
    attention_training,
    ctc,
    sparse,
    embedding,
    kv_cache,
    fast_math,
    int4,
    moe,
    fp8_cast,
    fp8_gemm,
    fp8_attention,
    delayed_scaling,
    optimizers,
)

ALL_CASES = {module.CASES.name: module.CASES for module in _MODULES}
