"""The registered ops, and the mixture's gradient."""

from itertools import islice
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._ops._core.autograd import first_derivative
from hpex_hidet._ops._core.checks import DTYPE_NAMES
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops.moe import gradients, launch, reference, validation
from hpex_hidet._ops.moe.arguments import NOT_MATRICES, Backward, Mixture, Peaks
from hpex_hidet._ops.moe.small_calls import MOE

_TENSORS = "x", "ids", "router_weights", "gating_bias", "down_bias"
_LISTS = "gate", "up", "down"


def _allocate(call: Mixture) -> Tensor:
    validation.check_mixture(call)
    return call.x.new_empty(call.x.shape)


def _allocate_with_projections(call: Mixture) -> tuple[Tensor, Tensor]:
    y = _allocate(call)
    return y, y.new_empty(*call.ids.shape, 2 * validation.inner_size(call.gate, call.up, call.permuted))


def _allocate_peaks(call: Peaks) -> Tensor:
    validation.check_activation(call.activation, validation.GAUDIS_ACTIVATIONS)
    return call.x.new_empty(validation.check_gating(*call), dtype=torch.promote_types(call.x.dtype, torch.float32))


mixture_op = Op("moe", Mixture, _allocate, launch.mix, reference.mixture, MOE)
training_op = Op(
    "moe_with_projections", Mixture, _allocate_with_projections, launch.mix, reference.mixture_with_projections, MOE
)
backward_op = Op("moe_backward", Backward, gradients.allocate, gradients.run, reference.backward, MOE)
peaks_op = Op("moe_peaks", Peaks, _allocate_peaks, launch.measure, reference.peaks, MOE)


class _Mixing(torch.autograd.Function):
    """Autograd does not look into lists, so the call's tensors follow it one by one.

    Of what it computes, it keeps only the first two projections. The gated values are made again from those.
    """

    @staticmethod
    def forward(ctx: Any, call: Mixture, x: Tensor, router_weights: Tensor, *rest: Tensor | None) -> Tensor:
        y, projections = training_op(*call)
        ctx.settings = {name: value for name, value in vars(call).items() if name not in _TENSORS + _LISTS}
        ctx.counts = {name: len(getattr(call, name)) for name in _LISTS}
        needs_x = any(ctx.needs_input_grad[1 + NOT_MATRICES : -len(call.down)])
        ctx.save_for_backward(x if needs_x else None, call.ids, router_weights, projections, *rest[1:])
        return y

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        saved, wanted = iter(ctx.saved_tensors), [*ctx.needs_input_grad[1:]]
        tensors = dict(zip(("x", "ids", "router_weights", "projections", "down_bias"), saved, strict=False))
        lists: dict[str, Any] = {name: [*islice(saved, count)] for name, count in ctx.counts.items()}
        call = Backward(grad=grad, **tensors, **lists, **ctx.settings, wanted=wanted)
        results = iter(first_derivative(_gradients_of, *call, *call.gate, *call.up, *call.down))
        return None, *(next(results) if is_wanted else None for is_wanted in wanted)


def _gradients_of(*arguments: Any) -> tuple[Tensor, ...]:
    """The matrices come again at the end, so that autograd knows that a second derivative would need them."""
    return tuple(backward_op(*arguments[: len(Backward.types())]))


def _with_gradient(*arguments: Any) -> Tensor:
    call = Mixture(*arguments)
    tensors = call.x, call.router_weights, call.gating_bias, call.down_bias
    return _Mixing.apply(call, *tensors, *call.gate, *call.up, *call.down)


mixture_op.differentiate_with(_with_gradient)
training_op.refuse_gradient("moe_with_projections has no gradient of its own: call moe")
peaks_op.refuse_gradient("the experts' largest gated values have no gradient")


def with_autocast(call: Mixture) -> Mixture:
    """Casts as for `linear`."""
    if (dtype := autocast_dtype(call.x)) is None:
        return call

    def cast(tensor: Tensor | None) -> Tensor | None:
        return tensor.to(dtype) if tensor is not None and tensor.dtype in DTYPE_NAMES else tensor

    return call.replace(
        **{name: cast(getattr(call, name)) for name in ("x", "gating_bias", "down_bias")},
        **{name: [cast(matrix) for matrix in getattr(call, name)] for name in _LISTS},
    )


def mixture(call: Mixture) -> Tensor:
    return mixture_op(*with_autocast(call))
