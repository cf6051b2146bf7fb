"""What `check`, `bench` and the generic tests know of an op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import torch
from torch import Tensor

DTYPES = (torch.float32, torch.bfloat16, torch.float16)
SHORT_NAMES = {torch.float32: "fp32", torch.bfloat16: "bf16", torch.float16: "fp16"}


class Inputs:
    """Makes seeded tensors on one device. The values do not depend on the device."""

    def __init__(self, device: torch.device | str, seed: int = 0) -> None:
        self.device, self._generator = torch.device(device), torch.Generator().manual_seed(seed)

    def normal(self, *shape: int, dtype: torch.dtype = torch.float32, scale: float = 1.0) -> Tensor:
        return (torch.randn(shape, generator=self._generator) * scale).to(self.device, dtype)

    def integers(self, *shape: int, below: int) -> Tensor:
        return torch.randint(below, shape, generator=self._generator).to(self.device)

    def booleans(self, *shape: int, share_true: float = 0.7) -> Tensor:
        return (torch.rand(shape, generator=self._generator) < share_true).to(self.device)

    def misaligned(self, *shape: int, dtype: torch.dtype = torch.float32) -> Tensor:
        """Contiguous, but one element past a 16-byte boundary."""
        return self.normal(torch.Size(shape).numel() + 1, dtype=dtype)[1:].view(shape)


MakeArguments = Callable[[Inputs], Sequence[Any]]


def tensors_of(result: Any) -> list[Tensor]:
    """A call may give a tensor, or a tuple of which some parts are None."""
    return [result] if isinstance(result, Tensor) else [part for part in result or () if part is not None]


def differentiable_part(result: Any) -> Tensor:
    """Of several results, gradients flow from the first that is not an integer."""
    return next(part for part in tensors_of(result) if part.is_floating_point())


class Stepper(NamedTuple):
    """What a benchmark's contender returns in place of a result, if it works in place on copies of its own."""

    step: Callable[[], object]
    """What is timed."""
    changed: Sequence[Tensor]
    """What is checked, after one step."""


@dataclass(frozen=True)
class Sample:
    """A call of the public API, and the same call in plain PyTorch."""

    label: str
    function: Callable[..., Any]
    reference: Callable[..., Any]
    arguments: MakeArguments
    gradients: Sequence[int] = ()
    """The positions of the arguments whose gradients are compared too."""
    slack: float = 0.0
    """A further relative error that the op's definition allows."""
    is_exact: bool = False
    """Whether the results must equal the reference's, as a copy's must. Integers always must."""


@dataclass(frozen=True)
class BadCall:
    label: str
    function: Callable[..., Any]
    arguments: MakeArguments
    error: type[Exception]
    message: str
    """A regular expression."""


@dataclass(frozen=True)
class Benchmark:
    """A sample at a real model's shape. If it names gradients, what is timed is the backward pass."""

    group: str
    """The cases of one group share a table and a geometric mean."""
    sample: Sample
    peers: Callable[[torch.device], Mapping[str, Callable[..., Any]]]
    """What a user would call instead. Each takes the sample's arguments; one that raises is left out."""
    bytes_moved: int = 0
    flops: int = 0
    """Given for compute-bound cases, whose limit is a large matmul. For the others it is a copy."""
    in_place: bool = False
    """Whether the sample's functions and the peers return a `Stepper`."""


@dataclass(frozen=True)
class Cases:
    name: str
    samples: Sequence[Sample]
    bad_calls: Sequence[BadCall]
    benchmarks: Callable[[torch.device], Sequence[Benchmark]] = field(repr=False)
    reads_back: bool = False
    """Whether the host reads what a kernel found, so that its launches can be neither captured nor left out."""
