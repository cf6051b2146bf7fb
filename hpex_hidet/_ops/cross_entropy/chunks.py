"""A linear layer's loss and gradients, a chunk of tokens at a time. Only one chunk's logits are ever held."""

import math
from collections.abc import Iterator
from typing import NamedTuple

from torch import Tensor

from _hpex_kernels.kernel import ceil_div
from hpex_hidet._ops.cross_entropy import rows, validation
from hpex_hidet._ops.cross_entropy.arguments import Head, settings_of, wide
from hpex_hidet._ops.cross_entropy.products import products_for
from hpex_hidet._runtime import plans

_CHUNK_BYTES = 96 << 20
_CPU_TOKENS = 512  # more make a CPU's products no faster
_CPU_LEAST_BYTES = 4 << 20  # with few classes, so that a chunk outlasts the Python around it
_SHARE_OF_WEIGHT = 8

Tokens = slice | Tensor


class Wanted(NamedTuple):
    input: bool = False
    linear_weight: bool = False
    linear_bias: bool = False
    target: bool = False


class Sums(NamedTuple):
    """All but the target's gradient are in float32. A gradient that is not wanted is empty."""

    loss: Tensor
    divisor: Tensor
    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor
    target: Tensor


def _is_on_host(head: Head) -> bool:
    """If so, reading the labels waits for nothing. The emulator does as a GPU would."""
    return head.input.is_cpu and (
        isinstance(device := plans.device_for(head.input.device), str) or device.target.is_cpu
    )


def _most_tokens(head: Head) -> int:
    """Each chunk reads the weight and its gradient's sums, so a large weight is worth a large chunk."""
    token_bytes = max(math.prod(head.linear_weight.shape[:-1]), 1) * head.dtype.itemsize
    most = max(_CHUNK_BYTES, head.linear_weight.numel() * 4 // _SHARE_OF_WEIGHT) // token_bytes
    return max(min(most, max(_CPU_TOKENS, _CPU_LEAST_BYTES // token_bytes)) if _is_on_host(head) else most, 1)


def _kept_tokens(head: Head) -> Tensor | None:
    """Their positions, or None for all."""
    target = head.target
    if not _is_on_host(head) or target.is_floating_point() or not (is_ignored := target == head.ignore_index).any():
        return None
    return (~is_ignored).reshape(len(target), -1).any(1).nonzero()[:, 0]


def _chunks(head: Head, kept: Tensor | None) -> Iterator[Tokens]:
    count = len(head.input if kept is None else kept)
    size = head.chunk_size or ceil_div(count, max(ceil_div(count, _most_tokens(head)), 1))  # so that none is small
    for first in range(0, count, max(size, 1)):
        yield slice(first, first + size) if kept is None else kept[first : first + size]


def new_sums(head: Head, wanted: Wanted) -> Sums:
    input, target, dtype = head.input, head.target, wide(head.dtype)
    positions = (input.shape[0], *head.linear_weight.shape[:-2]) if head.reduction == "none" else ()
    shapes = positions, (), input.shape, head.linear_weight.shape, head.linear_weight.shape[:-1]
    flags = True, True, *wanted[:-1]
    wide_ones = (input.new_empty(shape if flag else 0, dtype=dtype) for shape, flag in zip(shapes, flags, strict=True))
    return Sums(*wide_ones, target.new_empty(target.shape if wanted.target else 0))  # type: ignore[call-arg]


class _Walk:
    def __init__(self, head: Head, grad: Tensor | None, wanted: Wanted) -> None:
        self.head, self.grad, self.wanted, self.products = head, grad, wanted, products_for(head)
        self.settings = settings_of(head)._replace(reduction="none" if head.reduction == "none" else "sum")
        self.matrix = head.linear_weight.flatten(0, -2).to(head.dtype)
        self.bias = None if head.linear_bias is None else head.linear_bias.flatten().to(head.dtype)
        self.sums, self.dtype = new_sums(head, wanted), wide(head.dtype)
        self.room: Tensor | None = None
        """The first chunk's logits, on the host. Its allocator would give each chunk new pages, which are slow."""

    def add(self, tokens: Tokens) -> None:
        head, sums, products = self.head, self.sums, self.products
        x = head.input[tokens].to(head.dtype)
        loss, divisor, slopes = self._loss(self._logits(x).view(len(x), *head.linear_weight.shape[:-1]), tokens)
        if head.reduction == "none":
            sums.loss[tokens] = loss
        else:
            sums.loss.add_(loss)
        sums.divisor.add_(divisor)

        slopes = slopes.flatten(1)
        if self.wanted.input:
            sums.input[tokens] = products.product(slopes, self.matrix, None, self.dtype)
        if self.wanted.linear_weight:
            products.add_product(sums.linear_weight.flatten(0, -2), slopes.mT, x)
        if self.wanted.linear_bias:
            products.add_product(sums.linear_bias.view(1, -1), x.new_ones((1, len(x))), slopes)

    def _logits(self, x: Tensor) -> Tensor:
        if self.room is None:
            logits = self.products.product(x, self.matrix.mT, self.bias, x.dtype)
            self.room = logits if _is_on_host(self.head) else None
            return logits
        logits = self.room[: len(x)]
        self.products.add_product(logits.zero_() if self.bias is None else logits.copy_(self.bias), x, self.matrix.mT)
        return logits

    def _loss(self, logits: Tensor, tokens: Tokens) -> tuple[Tensor, Tensor, Tensor]:
        """With its divisor, and the logits' gradient if there is a `grad`."""
        given, grad = (logits, self.head.target[tokens], self.head.weight), self.grad
        if grad is not None and grad.dim():
            grad = grad[tokens]
        if grad is not None and not self.wanted.target:
            loss, _, divisor = rows.in_place_op(*given, grad, *self.settings)
            return loss, divisor, logits
        loss, statistics, divisor = rows.forward_op(*given, *self.settings, self.dtype)
        if grad is not None:
            logits, self.sums.target[tokens] = rows.backward_op(*given, statistics, divisor, grad, *self.settings, True)
        return loss, divisor, logits


def walk(head: Head, grad: Tensor | None, wanted: Wanted) -> Sums:
    """`grad` is the gradient of each position's loss, whatever the reduction, or one for them all."""
    if _is_on_host(head):  # before any of the products
        validation.check_labels(head.target, head.linear_weight.shape[-2], head.ignore_index)
    steps = _Walk(head, grad, wanted)
    for tensor in steps.sums:
        tensor.zero_()
    for tokens in _chunks(head, _kept_tokens(head)):
        steps.add(tokens)
    if head.reduction == "mean":
        steps.sums.loss.div_(steps.sums.divisor)
    return steps.sums
