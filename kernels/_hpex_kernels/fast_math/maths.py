"""The gradients, from the forward result `y`. Each is torch's formula, so special values come out as they do there."""

from hidet.ir.expr import Expr

from _hpex_kernels.fast_math.schedule import Name


def gradient(function: Name, y: Expr, grad: Expr) -> Expr:
    if function == "exp":
        return grad * y
    if function == "sqrt":
        return grad / (y + y)
    return grad * -0.5 * (y * y * y)
