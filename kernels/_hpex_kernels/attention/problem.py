"""What the attention programs compute, and the arguments that they take on every target.

out = softmax(scale * q k^T + mask) v, for q `[batch, kv_heads * group, queries, head]`,
k `[batch, kv_heads, keys, head]` and v `[batch, kv_heads, keys, value_head]`. A row that sees no key gives zeros.

Both kernels take the pointers `q, k, v, mask, out`, and then `batch, kv_heads, group, queries, keys`, the
`Strides` (batch, head, token) of those five tensors, and `scale`. The last axis of each tensor is dense, and
there is at least one of everything. `DECODE` also takes the pointer `partials` after `out`, and `splits` last.
"""

from typing import Literal, NamedTuple

from _hpex_kernels.kernel import Dtype

MAX_HEAD = 512


class Problem(NamedTuple):
    dtype: Dtype
    head: int
    value_head: int
    mask: Dtype | Literal["bool"] | None
    """Its rows may start at any address."""
    causal: bool
    """Query i sees key j only if j <= i. Never set for `DECODE`."""
    aligned: bool
    """Whether every row of q, k, v and out starts on a 16-byte boundary and is a multiple of 16 bytes long."""
    rows: int = 0
    """For `DECODE` on the CPU: `group * queries`, the rows that share one head of keys, or 16 if there are more."""

    @property
    def partial_floats(self) -> int:
        """The room in `partials` for one split of one row: its output, then its maximum and its sum, padded."""
        return (self.value_head + 3) // 4 * 4 + 4
