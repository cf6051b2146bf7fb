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

A `split` problem adds `partials` to `FORWARD`'s pointers, and `splits` to its scalars. There are at least two.

A `packed` problem has its sequences one after another along the axis of tokens, so the batch's strides are 0. It is for
`DECODE`, and for `FORWARD` on the CPU. `queries` is the most that a sequence may have, of `tokens` in all. It adds the
int32 `cu_seq_q`, `cu_seq_k`, `seqused_k` and `block_table` of torch's `varlen_attn`, and a window's `left` and `right`.
With pages, k and v are `[pages, kv_heads, page_size, channels]`, the table's rows are `table_stride` apart, and `keys`
is what one row can hold. Statistics are `[heads, tokens, 2]`, and the rows of no sequence are left as they are.

A `capped` problem adds `softcap` to the scalars, and its scaled scores s become `softcap * tanh(s / softcap)` before
any mask. One with `sinks` adds that pointer, to a float32 for each head, and `BACKWARD` then fills `dsinks` too.

A problem with `scaled_to` has six scales: those of q, k and v, the two of the weights, and that of `out` going forward
or of `grad` going back. Each is a number, times a float32 in memory unless its pointer is null. Their pointers and then
`amaxes` follow the other pointers, and their numbers follow the other scalars. `amaxes` starts as zeros. Forward raises
it, unless it is null, to the largest weight and the largest output before the last scale; backward, to the largest dS.
"""

from typing import Literal, NamedTuple

from _hpex_kernels.kernel import Dtype

MAX_HEAD = 512
SCALES = 6
MANY_ROWS = 64

AnyDtype = Dtype | Literal["float8_e4m3fn", "float8_e5m2"]


class Sizes(NamedTuple):
    batch: int
    kv_heads: int
    group: int
    queries: int
    keys: int


class Problem(NamedTuple):
    dtype: AnyDtype
    """Of q, k and v. FP8 needs `scaled_to`, and is not for `BACKWARD`."""
    head: int
    value_head: int
    mask: Dtype | Literal["bool"] | None
    """Its rows may start at any address."""
    causal: bool
    """Query i sees key j only if j <= i. Never set with `spans`, or for `DECODE`."""
    aligned: bool
    """Whether every row of each tensor of `dtype` starts on a 16-byte boundary and is a multiple of 16 bytes long."""
    rows: int = 0
    """For `DECODE`: how many of the rows that share a head of keys one task takes. On the CPU it is at most 16. On CUDA
    it is 0 for the usual 16, or `MANY_ROWS`."""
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
    scaled_to: AnyDtype | None = None
    """The dtype of `out`, if the program takes scales and measures amaxes."""
    split: bool = False
    """For `FORWARD` on CUDA: several blocks share the keys of each tile of queries, and a second stage merges them."""
    capped: bool = False
    sinks: bool = False
    """Each row's softmax starts with its head's logit, which has no value. The statistics include it."""
    packed: Literal["tokens", "pages"] | None = None
    """How the keys are held, if the sequences have lengths of their own. Never set with a mask, spans or dropout."""

    @property
    def is_scaled(self) -> bool:
        return self.scaled_to is not None

    @property
    def is_fp8(self) -> bool:
        return self.dtype.startswith("float8")

    @property
    def out_dtype(self) -> AnyDtype:
        return self.scaled_to or self.dtype

    @property
    def partial_floats(self) -> int:
        """The room in `partials` for one split of one row: its output, then its maximum and its sum, padded."""
        return (self.value_head + 3) // 4 * 4 + 4
