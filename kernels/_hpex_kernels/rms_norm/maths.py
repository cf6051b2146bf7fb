"""y = x * r * weight, where r = 1 / sqrt(mean(x^2) + eps).

With u = grad * weight: dx = r * (u - x * r^2 * mean(u * x)), and dweight is the sum over rows of grad * x * r.
Backward reads x anyway, so it computes r again and forward saves nothing, unless the caller wants r as `statistics`.
"""

from hidet.ir.expr import Expr

from _hpex_kernels.lib.script import sqrt


def inverse_rms(sum_of_squares: Expr, width: int, eps: Expr) -> Expr:
    return 1.0 / sqrt(sum_of_squares / float(width) + eps)


def projection(sum_of_products: Expr, r: Expr, width: int) -> Expr:
    """How much of x the gradient loses, from the sum of u * x."""
    return sum_of_products / float(width) * r * r


def input_gradient(u: Expr, x: Expr, r: Expr, projected: Expr) -> Expr:
    return (u - x * projected) * r
