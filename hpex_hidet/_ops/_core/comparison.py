"""The rule of accuracy, which holds a result to its reference in float64.

A kernel may err twice as much as plain PyTorch does in the same dtype, plus a rounding floor scaled to the data.
"""

from dataclasses import dataclass

import torch
from torch import Tensor

# In units of the dtype's epsilon times the largest value. Sums are in float32, so only there does their order show.
_FLOOR = {torch.float32: 4.0, torch.float16: 1.0, torch.bfloat16: 1.0}

PEER_TOLERANCE = {torch.float64: 1e-6, torch.float32: 2e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}
"""As a share of the largest value. It is loose enough for a peer that rounds at every step, or uses TF32."""
SCHEDULE_TOLERANCE = {torch.float32: 1e-4, torch.float16: 4e-3, torch.bfloat16: 3e-2}
"""The same between two schedules of one kernel. Integers and FP8 must be equal."""


@dataclass(frozen=True)
class Comparison:
    name: str
    error: float
    allowed: float

    @property
    def passed(self) -> bool:
        return self.error <= self.allowed

    def __str__(self) -> str:
        return f"{self.name}: error {self.error:.2e}, allowed {self.allowed:.2e}"


def _largest(values: Tensor) -> float:
    return values.abs().max().item() if values.numel() else 0.0


def _check_kind(name: str, ours: Tensor, plain: Tensor) -> None:
    if (ours.shape, ours.dtype) != (plain.shape, plain.dtype):
        raise AssertionError(f"{name} is {ours.dtype} {list(ours.shape)}, not {plain.dtype} {list(plain.shape)}")


def compare_exactly(name: str, ours: Tensor, plain: Tensor) -> Comparison:
    """The error is the number of elements that differ."""
    _check_kind(name, ours, plain)
    if ours.is_floating_point() and ours.itemsize == 1:
        ours, plain = ours.float(), plain.float()
    return Comparison(name, int(((ours != plain) & ~(ours.isnan() & plain.isnan())).sum()), 0)


def compare_codes(name: str, ours: Tensor, plain: Tensor) -> Comparison:
    """For 8-bit floats. The error is the most steps between two elements, as a value near a tie may go either way."""
    _check_kind(name, ours, plain)
    ranks = [(codes & 0x7F) * codes.sign() for codes in (tensor.view(torch.int8).int() for tensor in (ours, plain))]
    nans_agree = torch.equal(ours.float().isnan(), nans := plain.float().isnan())
    return Comparison(name, _largest((ranks[0] - ranks[1])[~nans]) if nans_agree else torch.inf, 1)


def compare(
    name: str, ours: Tensor, plain: Tensor, exact: Tensor, slack: float = 0.0, margin: float = 1.0
) -> Comparison:
    """NaN and infinity must be exactly where plain PyTorch has them, or the error is infinite."""
    if not plain.is_floating_point():
        return compare_exactly(name, ours, plain)
    if plain.itemsize == 1:
        return compare_codes(name, ours, plain)
    _check_kind(name, ours, plain)
    limits, floor = torch.finfo(ours.dtype), _FLOOR[ours.dtype]
    ours, plain, finite = ours.double(), plain.double(), plain.isfinite()
    special_values_agree = bool(((ours == plain) | (ours.isnan() & plain.isnan()) | finite).all())
    error = _largest((ours - exact)[finite].nan_to_num(torch.inf, torch.inf)) if special_values_agree else torch.inf
    scale = max(_largest(exact[finite]), limits.smallest_normal)
    allowed = 2 * _largest((plain - exact)[finite]) + (floor * limits.eps + slack) * scale
    return Comparison(name, error, margin * allowed)


def agree(result: Tensor, other: Tensor, tolerance: float) -> bool:
    """For results that are too large to check in float64, or that have no reference."""
    if result.shape != other.shape:
        return False
    result = result.to(other.device)
    if not (other.is_floating_point() and other.numel()):
        return bool((result == other).all())
    wide = torch.float64 if torch.float64 in (result.dtype, other.dtype) else torch.float32
    result, other = result.to(wide), other.to(wide)
    return torch.allclose(result, other, 0, tolerance * _largest(other.nan_to_num(0, 0, 0)), equal_nan=True)
