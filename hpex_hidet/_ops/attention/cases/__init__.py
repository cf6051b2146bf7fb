"""The commands know attention as three ops: the forward pass alone, training, and `varlen_attn`."""

from functools import partial

from torch import Tensor

from hpex_hidet import functional
from hpex_hidet._cases.case import Cases, Flag, both_passes
from hpex_hidet._ops.attention.cases import forward, hopper, training, varlen

_FLAGS = (
    Flag("kv_heads", "default: the query's"),
    Flag("keys", "default: the query's tokens"),
    Flag("causal", "default: every query sees every key", is_switch=True),
)


def _with_shape(gradients: tuple[int, ...], q: Tensor, kv_heads: int | None, keys: int | None, causal: bool) -> None:
    if q.dim() != 4:
        raise ValueError("it takes batch, heads, tokens and channels")
    batch, heads, queries, channels = q.shape
    k, v = (q.new_empty(batch, kv_heads or heads, keys or queries, channels) for _ in "kv")
    both_passes(
        partial(functional.scaled_dot_product_attention, is_causal=causal, enable_gqa=True), (q, k, v), gradients
    )


FORWARD = Cases(
    "attention",
    forward.SAMPLES,
    forward.BAD_CALLS,
    forward.benchmarks,
    with_shape=partial(_with_shape, ()),
    flags=_FLAGS,
    hopper=hopper.FORWARD,
)
TRAINING = Cases(
    "attention_training",
    training.SAMPLES,
    training.BAD_CALLS,
    training.benchmarks,
    with_shape=partial(_with_shape, (0, 1, 2)),
    flags=_FLAGS,
    hopper=hopper.BACKWARD,
)
VARLEN = Cases("varlen_attention", varlen.SAMPLES, varlen.BAD_CALLS, varlen.benchmarks)
