"""The arguments are stacks, whose matrices Gaudi's operator gets as lists."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.moe.problem import Sizes
from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Inputs, Sample
from hpex_hidet._ops.moe import op, reference
from hpex_hidet._ops.moe.arguments import Mixture
from hpex_hidet.gaudi._operators.moe import mixture_of_experts

fp32, bf16, fp16 = DTYPES


def sample(
    sizes: Sizes,
    dtype: torch.dtype,
    activation: str = "silu",
    *,
    permuted: bool = True,
    fused: bool = False,
    measured: bool = False,
    first: int = 0,
    trained: bool = False,
) -> Sample:
    """Ids repeat within a token, and some lie on each side of the range."""
    tokens, top_k, experts, hidden, inner = sizes
    options = permuted, activation, first

    def arguments(make: Inputs) -> tuple[Tensor, ...]:
        def stack(outputs: int, terms: int) -> Tensor:
            shape = (outputs, terms) if permuted else (terms, outputs)
            return make.normal(experts, *shape, dtype=dtype, scale=max(terms, 1) ** -0.5)

        gating = [stack(2 * inner, hidden)] if fused else [stack(inner, hidden), stack(inner, hidden)]
        ids = make.integers(tokens, top_k, below=experts + 2) + (first - 1)
        x, router_weights = make.normal(tokens, hidden, dtype=dtype, scale=2), make.normal(tokens, top_k, dtype=dtype)
        return x, ids, router_weights, *gating, stack(hidden, inner)

    def ours(x: Tensor, ids: Tensor, router_weights: Tensor, *stacks: Tensor) -> Any:
        mode = [True] if measured else []
        return mixture_of_experts(x, ids, router_weights, *map(list, stacks), *options, first + experts - 1, *mode)

    def plain(x: Tensor, ids: Tensor, router_weights: Tensor, *stacks: Tensor) -> Any:
        gate, up, down = list(stacks[0]), [] if fused else list(stacks[1]), list(stacks[-1])
        y = reference.mixture(x, ids, router_weights, gate, up, down, *options)
        return (y, reference.peaks(x, gate, up, permuted, activation)) if measured else y

    flags = {
        "permuted": permuted,
        "fused": fused,
        "measured": measured,
        "trained": trained,
        f"from expert {first}": first,
    }
    words = [f"{tokens} tokens to {top_k} of {experts} experts of {hidden} x {inner}", SHORT_NAMES[dtype], activation]
    # The peaks are float32 but have the rounding of `dtype`, of which a few values are too few to show the usual size.
    slack = torch.finfo(dtype).eps if measured else 0.0
    gradients = (0, *range(2, 5 if fused else 6)) if trained else ()
    return Sample(", ".join([*words, *filter(flags.get, flags)]), ours, plain, arguments, gradients, slack)


def biased(sizes: Sizes, dtype: torch.dtype, activation: str = "silu") -> Sample:
    """Through `functional`, with every gradient."""
    experts, hidden, inner = sizes[2:]
    case = sample(sizes, dtype, activation)

    def arguments(make: Inputs) -> tuple[Tensor, ...]:
        return *case.arguments(make), *(make.normal(experts, width, dtype=dtype) for width in (inner, inner, hidden))

    def ours(x: Tensor, ids: Tensor, weights: Tensor, gate: Tensor, up: Tensor, down: Tensor, *rest: Tensor) -> Tensor:
        biases: dict[str, Any] = dict(zip(("gate_bias", "up_bias", "down_bias"), rest, strict=True))
        return functional.mixture_of_experts(x, ids, weights, gate, up, down, activation=activation, **biases)

    def plain(*given: Tensor) -> Tensor:
        lists, biases = ([stack] for stack in given[3:6]), (torch.cat(given[6:8], 1), given[8])
        return reference.mixture(*given[:3], *lists, True, activation, 0, *biases)

    return Sample(f"{case.label}, biased", ours, plain, arguments, (0, *range(2, 9)))


def as_in_gpt_oss(sizes: Sizes, dtype: torch.dtype, permuted: bool = False) -> Sample:
    """The gate's and the up projection's outputs alternate. The limit is low enough to clamp many of them."""
    case = sample(sizes, dtype, "clamped_swiglu", permuted=permuted, fused=True)

    def arguments(make: Inputs) -> tuple[Tensor, ...]:
        widths = 2 * sizes.inner, sizes.hidden
        return *case.arguments(make), *(make.normal(sizes.experts, width, dtype=dtype) for width in widths)

    def call(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, *biases: Tensor) -> Mixture:
        gate = permuted, "clamped_swiglu", 0, *biases, True, 1.702, 2.0
        return Mixture(x, ids, weights, [gate_up], [], [down], *gate)  # type: ignore[arg-type]

    def ours(*given: Tensor) -> Tensor:
        return op.mixture(call(*given))

    def plain(*given: Tensor) -> Tensor:
        return reference.mixture(*call(*given))

    return Sample(f"{case.label}, interleaved, biased", ours, plain, arguments, (0, *range(2, 7)))


SAMPLES = [
    sample(Sizes(3, 2, 4, 40, 24), bf16),
    sample(Sizes(150, 2, 3, 136, 200), bf16),
    sample(Sizes(5, 8, 64, 72, 40), bf16, fused=True, first=16),
    sample(Sizes(70, 3, 2, 48, 88), fp16, "relu", permuted=False, fused=True, measured=True),
    biased(Sizes(150, 2, 3, 136, 200), bf16),
    sample(Sizes(9, 2, 5, 37, 50), fp32, "gelu"),
]

_TINY = SAMPLES[0].arguments


def _changed(position: int, change: Callable[[Any], Any], *more: Any) -> Callable[[Inputs], list[Any]]:
    return lambda make: [change(x) if i == position else x for i, x in enumerate([*_TINY(make), *more])]


def _by_operator(x: Tensor, ids: Tensor, weights: Tensor, gate: Tensor, up: Tensor, down: Tensor, *options: Any) -> Any:
    return mixture_of_experts(x, ids, weights, list(gate), list(up), list(down), *options)


def _one_changed(change: Callable[[Tensor], Any]) -> Callable[[Tensor], list[Any]]:
    return lambda stack: [*stack[:2], change(stack[2]), stack[3]]


def _with_keywords(*arguments: Any) -> Tensor:
    """The last argument makes them from the stack of gates."""
    return functional.mixture_of_experts(*arguments[:-1], **arguments[-1](arguments[3]))


def _with_last(last: Any) -> Callable[[Inputs], list[Any]]:
    return lambda make: [*_TINY(make), last]


_BAD_KEYWORDS: list[tuple[str, Callable[[Tensor], dict[str, Any]], type[Exception], str]] = [
    ("one bias for all", lambda x: {"gate_bias": x[0, :, 0]}, ValueError, r"gate_bias must have shape \[4, 24\]"),
    (
        "too few biases",
        lambda x: {"up_bias": [*x[1:, :, 0]]},
        ValueError,
        "up_bias must have a vector for each of the 4",
    ),
    ("short biases", lambda x: {"down_bias": [*x[..., 0]]}, ValueError, r"vector 0 of down_bias .* \[40\], got \[24"),
    ("a wider bias", lambda x: {"up_bias": x[..., 0].float()}, TypeError, "up_bias must have dtype torch.bfloat16"),
    ("a number for a bias", lambda _: {"down_bias": 1.0}, TypeError, "down_bias must be a tensor, got float"),
    ("a limit for silu", lambda _: {"limit": 7}, ValueError, "alpha and limit need activation='clamped_swiglu'"),
    ("a limit of 0", lambda _: {"activation": "clamped_swiglu", "limit": 0}, ValueError, "limit must be positive"),
]

BAD_CALLS = (
    [
        BadCall(label, functional.mixture_of_experts, _changed(position, change), error, message)
        for label, position, change, error, message in (
            (
                "a batch",
                0,
                lambda x: x[None],
                ValueError,
                r"hidden_states must have shape \[tokens, hidden\], got \[1, 3",
            ),
            ("integers", 0, Tensor.int, TypeError, "hidden_states must have dtype"),
            ("a list of ids", 1, Tensor.tolist, TypeError, "expert_routing_table must be a tensor, got list"),
            ("float ids", 1, Tensor.float, TypeError, "expert_routing_table must have dtype"),
            (
                "too few ids",
                1,
                lambda x: x[1:],
                ValueError,
                r"expert_routing_table must have shape \[3, top_k\], got \[2",
            ),
            ("too few weights", 2, lambda x: x[:, 1:], ValueError, r"router_weights must have shape \[3, 2\]"),
            ("one matrix", 3, lambda x: x[0], ValueError, "gate must have a matrix for each expert"),
            ("vectors", 3, lambda x: list(x[:, 0]), ValueError, "gate must hold matrices"),
            ("a missing expert", 3, _one_changed(lambda _: None), TypeError, "gate must hold tensors, got NoneType"),
            ("no up", 4, lambda _: [], ValueError, "up must have a matrix for each of the 4 experts, got 0"),
            (
                "a narrow expert",
                4,
                _one_changed(lambda x: x[1:]),
                ValueError,
                r"matrix 2 of up .* \[24, 40\], got \[23",
            ),
            ("too few downs", 5, lambda x: x[1:], ValueError, r"down \(w3\) must have a matrix for each of the 4"),
            ("transposed downs", 5, lambda x: x.mT, ValueError, r"down .* \[4, 40, 24\], got \[4, 24, 40\]"),
            ("mixed dtypes", 5, _one_changed(Tensor.float), TypeError, "matrix 2 of down .* dtype torch.bfloat16"),
        )
    ]
    + [
        BadCall(label, _with_keywords, _with_last(keywords), error, message)
        for label, keywords, error, message in _BAD_KEYWORDS
    ]
    + [
        BadCall(label, _by_operator, _changed(position, change, True, "silu", 0, 3), error, message)
        for label, position, change, error, message in (
            ("the other layout", 6, lambda _: False, ValueError, r"matrix 0 of gate \(w1\) must have shape \[40, 40\]"),
            (
                "activation",
                7,
                lambda _: "tanh",
                RuntimeError,
                "activation must be 'gelu' or 'relu' or 'silu', got 'tanh'",
            ),
            ("an exclusive end", 9, lambda _: 4, ValueError, "experts_min and experts_max must .* got 0 and 4"),
        )
    ]
)
