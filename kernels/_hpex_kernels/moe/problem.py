"""What a mixture of experts fixes at compile time, and what its programs take.

    y[t] = sum over k of router_weights[t, k] * (activation(x[t] Gate[e]) * (x[t] Up[e])) Down[e]

where e = ids[t, k] - first_expert. Each (t, k) is a pair. One whose e is not in [0, experts) adds nothing, whatever its
weight. Both kernels take these parameters, and `moe_peaks` leaves alone those that it does not need:

    table           the addresses of each expert's Gate, then of each Up, then of each Down
    x               [tokens, hidden], with rows `x_stride` apart
    ids             int64 [tokens, top_k], dense
    router_weights  [tokens, top_k], dense
    y               [tokens, hidden], dense. For `moe_peaks`, float32 [experts]
    routes, gated, products     scratch, of the sizes that the schedule asks for
    tokens, top_k, experts, first_expert, hidden, inner       all but first_expert are at least 1
    x_stride, gate_stride, up_stride, down_stride       from row to row as stored, in elements. Gate's is Up's
    up_offset       elements from Up's address to its first value, which is how it can share a tensor with Gate
    workers         threads on the CPU

`moe_peaks` gives each expert's largest gated value over every token, routed to it or not, or NaN if there is one.
"""

from typing import Literal, NamedTuple

from _hpex_kernels.kernel import Dtype

Activation = Literal["gelu", "relu", "silu"]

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
    """This and the rest concern CUDA only. A launch copies the whole table, so few experts get a short one."""
    aligned: bool = True
    """Whether every row of x and of the matrices is whole chunks of 16 bytes, at a multiple of 16."""
    few_rows: bool = False
    """Whether an expert has so few tokens, on average, that reading its matrices is all the work."""

    @property
    def table_words(self) -> int:
        return 3 * self.most_experts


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
