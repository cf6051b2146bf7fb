"""Gates, and GELU alone. Inductor does better with a lone SiLU or ReLU, which it fuses with its neighbours."""

import math
from collections.abc import Iterator

import torch
from torch import Tensor
from torch._inductor.pattern_matcher import PatternExpr
from torch.fx import Node

from _hpex_kernels.activation.schedule import Kind
from hpex_hidet._ops.activation import activate, activate_halves
from hpex_hidet.compiler import _nodes as nodes
from hpex_hidet.compiler._patterns import AnyOf, Op, Operand, Product, Sum, half_of, match
from hpex_hidet.compiler._replacement import Replacement, Step, stand_in


@stand_in
def activation(x: Tensor, up: Tensor | None, kind: Kind, halves: bool, dtype: torch.dtype) -> Tensor:
    x = x.to(torch.promote_types(x.dtype, dtype))
    return (activate_halves(x, kind) if halves else activate(x, up, kind)).to(dtype)


X, UP = Operand("x"), Operand("up")
_SLOPE, _CUBIC = math.sqrt(2 / math.pi), 0.044715
_TANHS_INPUT = AnyOf(
    Product(Sum(Product((X, 3), coefficient=_CUBIC), X), coefficient=_SLOPE),
    Product(Sum(Product((X, 2), coefficient=_CUBIC), constant=1), X, coefficient=_SLOPE),
    Sum(Product((X, 3), coefficient=_SLOPE * _CUBIC), Product(X, coefficient=_SLOPE)),
)


def _half_of_one_plus(curve: PatternExpr) -> list[Product]:
    return [
        Product(Sum(curve, constant=1), X, coefficient=0.5),
        Product(Sum(Product(curve, coefficient=0.5), constant=0.5), X),
    ]


# By the op at their heart.
_FORMS: list[tuple[str, Kind, list[Product]]] = [
    ("silu", "silu", [Product(Op("silu", input=X))]),
    ("sigmoid", "silu", [Product(Op("sigmoid", input=X), X)]),
    ("exp", "silu", [Product((Sum(Op("exp", input=Product(X, coefficient=-1)), constant=1), -1), X)]),
    ("sigmoid", "quick_gelu", [Product(Op("sigmoid", input=Product(X, coefficient=1.702)), X)]),
    ("gelu", "gelu", [Product(Op("gelu", input=X, approximate="none"))]),
    ("erf", "gelu", _half_of_one_plus(Op("erf", input=Product(X, coefficient=math.sqrt(0.5))))),
    ("gelu", "gelu_tanh", [Product(Op("gelu", input=X, approximate="tanh"))]),
    ("tanh", "gelu_tanh", _half_of_one_plus(Op("tanh", input=_TANHS_INPUT))),
    ("relu", "relu", [Product(Op("relu", input=X))]),
]


def _gate(root: Node, kind: Kind, passed: list[Node], x: Node, up: Node) -> Iterator[Replacement]:
    shapes, dtype = [nodes.value(one).shape for one in (x, up)], nodes.value(root).dtype
    if nodes.hints(shapes[0]) != nodes.hints(shapes[1]) or shapes[0] != shapes[1]:
        return
    if (half := half_of(x)) and half[1] == "first" and half_of(up) == (half[0], "second"):
        yield Replacement("gate", Step(activation, half[0], None, kind, True, dtype), passed)
    yield Replacement("gate", Step(activation, x, up, kind, False, dtype), passed)


def gates(root: Node) -> Iterator[Replacement]:
    nearby = nodes.names_before(root)
    for kind, form in ((kind, form) for heart, kind, forms in _FORMS if heart in nearby for form in forms):
        if found := match(Product(*form.factors, UP, coefficient=form.coefficient), root):
            yield from _gate(root, kind, found.nodes, **found.kwargs)
        if "gelu" in kind and (found := match(form, root)):
            step = Step(activation, found.kwargs["x"], None, kind, False, nodes.value(root).dtype)
            yield Replacement("activation", step, found.nodes)
