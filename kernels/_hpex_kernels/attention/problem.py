"""What the attention programs compute, and the arguments that they take on every target.

out = dropout(softmax(scale * q k^T + mask)) v, for q `[batch, kv_heads * group, queries, head]`,
k `[batch, kv_heads, keys, head]` and v `[batch, kv_heads, keys, value_head]`. A row that sees no key gives zeros.

The last axis of each tensor is dense, and there is at least one of everything. A tensor's `Strides` are those of its
batch, head and token, and are 0 where it broadcasts. A pointer that the problem does not use is null.

    DECODE     q, k, v, mask, out, partials
               *Sizes, the Strides of the first five, scale, splits

    FORWARD    q, k, v, mask, out, spans, seed, kept
               *Sizes, the Strides of the first six, scale, threshold, boost

    BACKWARD   q, k, v, mask, out, spans, seed, statistics, grad, dq, dk, dv, dscores, scratch
               FORWARD's scalars, the Strides of grad, dq, dk and dv, splits

`spans` is int32 `[batch, heads, queries, 2]`: a query sees the keys from its first number up to, but without, its
second. They may hold any values, so the kernels clamp them. `dropout.py` explains `seed`, `threshold` and `boost`.
"""

from typing import Literal, NamedTuple

from _hpex_kernels.kernel import Dtype

MAX_HEAD = 512


class Sizes(NamedTuple):
    batch: int
    kv_heads: int
    group: int
    queries: int
    keys: int


class Problem(NamedTuple):
    dtype: Dtype
    head: int
    value_head: int
    mask: Dtype | Literal["bool"] | None
    """Its rows may start at any address."""
    causal: bool
    """Query i sees key j only if j <= i. Never set with `spans`, or for `DECODE`."""
    aligned: bool
    """Whether every row of each tensor of `dtype` starts on a 16-byte boundary and is a multiple of 16 bytes long."""
    rows: int = 0
    """For `DECODE` on the CPU: how many of the rows that share a head of keys one task takes. At most 16."""
    spans: bool = False
    dropout: bool = False
    keeps: Literal["statistics", "scores"] | None = None
    """What goes into `kept` or `dscores`, which are dense and float32.

    Statistics are `[batch, heads, queries, 2]`: a row's largest logit, in the target's own unit, and the reciprocal
    of its sum of weights, or 0 if it saw nothing. As one logarithm, the sum would vanish beside a huge mask.

    Scores are `[batch, heads, queries, keys]`. Forward writes `scale * q k^T + mask`, with -inf for a hidden key, over
    a fill of -inf. Backward writes their gradient over a fill of zeros. So both may leave out the tiles that they skip.
    """
    deterministic: bool = False
    """For `BACKWARD` on CUDA: the gradients must repeat bit for bit."""

    @property
    def partial_floats(self) -> int:
        """The room in `partials` for one split of one row: its output, then its maximum and its sum, padded."""
        return (self.value_head + 3) // 4 * 4 + 4
