"""y = x * cos + R(x) * sin, where R turns each pair (a, b) into (-b, a). Backward is dx = g * cos - R(g * sin).

The two members of a pair each have a cosine and a sine of their own, and cos^2 + sin^2 = 1 is not assumed.
"""

from collections.abc import Sequence

from hidet.ir.expr import Expr

Pair = Sequence[Expr]


def turned(x: Pair, cos: Pair, sin: Pair, backward: bool) -> list[Expr]:
    if backward:
        return [x[0] * cos[0] + x[1] * sin[1], x[1] * cos[1] - x[0] * sin[0]]
    return [x[0] * cos[0] - x[1] * sin[0], x[1] * cos[1] + x[0] * sin[1]]


def table_terms(grad: Pair, x: Pair, has_sin: bool) -> list[Expr]:
    """What a pair adds to the gradients of its two cosines and two sines, or of the one of each that a cache has."""
    cos, sin = [grad[0] * x[0], grad[1] * x[1]], [-(grad[0] * x[1]), grad[1] * x[0]]
    return [*cos, *sin] if has_sin else [cos[0] + cos[1], sin[0] + sin[1]]
