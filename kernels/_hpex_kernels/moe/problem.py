"""What a mixture of experts fixes at compile time, and what its programs take.

    projections[t, k] = x[t] Gate[e] beside x[t] Up[e], plus gating_bias[e]
    y[t] = sum over k of router_weights[t, k] * (gated(projections[t, k]) Down[e] + down_bias[e])

where e = ids[t, k] - first_expert. Each (t, k) is a pair. One whose e is not in [0, experts) adds nothing, whatever its
weight. The others are sorted by expert, into slots. `moe` takes these parameters, and `moe_peaks` some of them:

    table           the addresses of each expert's Gate, then of each Up, then of each Down
    x               [tokens, hidden], with rows `x_stride` apart
    ids             int64 [tokens, top_k], dense
    router_weights  [tokens, top_k], dense
    gating_bias, down_bias      [experts, 2 * inner] and [experts, hidden], dense. Either may be null
    y               [tokens, hidden], dense. For `moe_peaks`, float32 [experts]
    projections     [tokens, top_k, 2 * inner], dense, or null. Pairs without a slot are not written
    routes, gated, products     scratch, of the sizes that the schedule asks for
    tokens, top_k, experts, first_expert, hidden, inner       all but first_expert are at least 1
    x_stride, gate_stride, up_stride, down_stride       from row to row as stored, in elements. Gate's is Up's
    up_offset       elements from Up's address to its first value, which is how it can share a tensor with Gate
    alpha, limit    the constants of the clamped gate
    workers         threads on the CPU

`moe_peaks` gives each expert's largest gated value over every token, routed to it or not, or NaN if there is one.

`moe_backward` reads `projections`, and `grad` with rows `grad_stride` apart. All that it writes is dense:

    dx, d_router, d_gating_bias, d_down_bias        gradients. Each may be null, and `wants_*` then tells CUDA's grids
    d_projections   [slots, 2 * inner], or null if the gradient need not pass the down projection
    gated           [slots, inner]: each slot's gated values, times its router weight
    sorted_x, sorted_grad       [slots, hidden]: each slot's row of x and of `grad`. Either may be null
    ends            int32 [experts]: where each expert's slots end. Their order depends on `ids` alone

Its `parts` is 1 if Gate and Up are one matrix, and 2 if not.

From those, `moe_matrix_gradient` sums `left[slot]` transposed times `right[slot]` over an expert's slots. Its table has
the numbers of `count` experts, and then the address of each one's dense [height, width] result.
"""

from typing import Literal, NamedTuple

from _hpex_kernels.kernel import Dtype

Activation = Literal["gelu", "relu", "silu", "gelu_tanh", "clamped_swiglu"]

MOST_EXPERTS = 1024
"""Their addresses fit the 32,764 bytes of a CUDA kernel's parameters."""


class Problem(NamedTuple):
    dtype: Dtype
    router: Dtype
    """Of the router's weights."""
    activation: Activation
    permuted: bool
    """Whether a matrix has a row for each output, as in `nn.Linear`. If not, it has one for each term of the sum."""
    most_experts: int = MOST_EXPERTS
    """This and the next four concern CUDA only. A launch copies the whole table, so few experts get a short one."""
    aligned: bool = True
    """Whether every row of x and of the matrices is whole chunks of 16 bytes, at a multiple of 16."""
    few_rows: bool = False
    """Whether an expert has so few tokens, on average, that reading its matrices is all the work."""
    biased: bool = False
    keeps_projections: bool = False
    interleaved: bool = False
    """Whether Gate and Up are one matrix, whose outputs alternate. If not, a row of projections has Gate's first."""

    @property
    def table_words(self) -> int:
        return 3 * self.most_experts


class MatrixProblem(NamedTuple):
    dtype: Dtype
    most_experts: int = MOST_EXPERTS
    aligned: bool = True

    @property
    def table_words(self) -> int:
        return 2 * self.most_experts


class Sizes(NamedTuple):
    tokens: int
    top_k: int
    experts: int
    hidden: int
    inner: int


class Scratch(NamedTuple):
    """In bytes. Nothing is cleared."""

    routes: int
    gated: int
    products: int
