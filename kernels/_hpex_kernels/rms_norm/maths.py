"""y = c * r * weight + bias, where r = 1 / sqrt(mean(c^2) + eps). RMSNorm has c = x, and LayerNorm c = x - mean(x).

With u = grad * weight: dx = r * (u - c * r^2 * mean(u * c)), from which LayerNorm also takes r * mean(u). dweight is
the sum over rows of grad * c * r, and dbias that of grad. Backward reads x anyway, so it computes r again and forward
saves nothing, unless the caller wants r as `statistics`.

A large mean does not fit float32 closely enough. So a first pass finds a `center` near it, and the sums are taken of
x - center, which is then exact. The mean of that is the `rest`, and c = (x - center) - rest.
"""

from hidet.ir.expr import Expr

from _hpex_kernels.lib.lanewise import maximum
from _hpex_kernels.lib.script import sqrt


def centered_squares(sum_of_squares: Expr, rest: Expr, width: int) -> Expr:
    """The sum of c^2, from that of (x - center)^2. Rounding could take a constant row's below 0."""
    return maximum(sum_of_squares - rest * rest * float(width), 0.0)


def offset_weight(weight: Expr, offset: float) -> Expr:
    return weight + offset if offset else weight


def inverse_rms(sum_of_squares: Expr, width: int, eps: Expr) -> Expr:
    return 1.0 / sqrt(sum_of_squares / float(width) + eps)


def projection(sum_of_products: Expr, r: Expr, width: int) -> Expr:
    """How much of c the gradient loses, from the sum of u * c."""
    return sum_of_products / float(width) * r * r


def input_gradient(u: Expr, c: Expr, r: Expr, projected: Expr) -> Expr:
    return (u - c * projected) * r
