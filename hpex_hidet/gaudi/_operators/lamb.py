"""`FusedLamb`'s step in three parts, between which the caller holds the norms and the directions."""

from collections.abc import Sequence

import torch
from torch import Tensor

from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops._core import checks
from hpex_hidet._ops.multi_tensor import Batch

Tensors = Sequence[Tensor]


def _check_lengths(weights: Tensors, **lists: Tensors) -> None:
    for name, tensors in lists.items():
        if len(tensors) != len(weights):
            raise ValueError(f"{name} must have a tensor for each of the {len(weights)} weights, got {len(tensors)}")


def _check_single(name: str, tensor: Tensor) -> None:
    checks.has_dtype(name, tensor)
    if tensor.numel() != 1:
        raise ValueError(f"{name} must have one element, got shape {list(tensor.shape)}")


def _check_norms(weights: Tensors, **lists: Tensors) -> None:
    _check_lengths(weights, **lists)
    for name, norms in lists.items():
        for norm in norms:
            _check_single(f"each of {name}", norm)
            checks.is_beside(name, norm, weights[0])


def _beside(weight: Tensor, name: str, number: Tensor | float) -> Tensor:
    dtype = torch.promote_types(weight.dtype, torch.float32)
    if not isinstance(number, Tensor):
        return torch.full((1, 1), checks.real_number(name, number), dtype=dtype, device=weight.device)
    _check_single(name, number)
    return number.to(weight.device, dtype).reshape(1, 1)


@torch.no_grad()
def optimizer_lamb_fused_norm(grad: Tensors, max_norm: float) -> Tensor:
    if not grad:
        raise ValueError("grad must hold at least one tensor, got none")
    if not checks.real_number("max_norm", max_norm) > 0:
        raise ValueError(f"max_norm must be positive, got {max_norm}")
    squares = multi_tensor.sum_of_squares(grad)
    divisor = squares.new_empty(1)
    multi_tensor.apply([Batch("lamb_divisor", [[divisor]], {"max_grad_norm": max_norm}, given=squares)])
    return divisor


@torch.no_grad()
def optimizer_lamb_phase1(
    gradients: Tensors,
    weights: Tensors,
    exp_avg: Tensors,
    exp_avg_sq: Tensors,
    out_weight_norms: Tensors,
    out_adam_norms: Tensors,
    out_adam_steps: Tensors,
    clip_global_grad_norm: Tensor,
    grad_averaging: int,
    beta1: float,
    beta2: float,
    epsilon: float,
    bias_correction1: Tensor | float,
    bias_correction2: Tensor | float,
    weight_decay: float,
) -> None:
    norms = {"out_weight_norms": out_weight_norms, "out_adam_norms": out_adam_norms}
    written = {"exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq, "out_adam_steps": out_adam_steps}
    _check_lengths(weights, gradients=gradients, **written)
    _check_norms(weights, **norms)
    if not weights:
        return
    corrections = {"bias_correction1": bias_correction1, "bias_correction2": bias_correction2}
    divisors = {"clip_global_grad_norm": clip_global_grad_norm, **corrections}
    given = torch.cat([_beside(weights[0], name, number) for name, number in divisors.items()], 1)
    settings = {"beta1": beta1, "beta2": beta2, "rest1": 1 - beta1 if grad_averaging else 1.0, "rest2": 1 - beta2}
    settings |= {"eps": epsilon, "weight_decay": weight_decay}

    directions = Batch("lamb_phase1", [*written.values(), weights, gradients], settings, given=given)
    roots = Batch("lamb_norms", list(norms.values()), given=given.new_empty(1, 2))
    if not torch._guards.detect_fake_mode(given):  # the second pass must not fail once the moments have changed
        with multi_tensor.rehearsal():
            multi_tensor.measure([directions])
            multi_tensor.apply([roots])
    multi_tensor.apply([roots._replace(given=multi_tensor.measure([directions])[0])])


@torch.no_grad()
def optimizer_lamb_phase2(
    weights: Tensors,
    adam_norms: Tensors,
    weight_norms: Tensors,
    adam_steps: Tensors,
    neg_step: Tensor,
    wd: float,
    use_lamb: bool,
) -> None:
    norms = {"weight_norms": weight_norms, "adam_norms": adam_norms}
    _check_lengths(weights, adam_steps=adam_steps)
    _check_norms(weights, **norms)
    _check_single("neg_step", neg_step)
    cells = [[norm.float() if norm.dtype is torch.float16 else norm for norm in column] for column in norms.values()]
    settings = {"adapts": float(bool(wd or use_lamb))}
    multi_tensor.apply([Batch("lamb_phase2", [weights, adam_steps, *cells], settings, lr=neg_step)])
