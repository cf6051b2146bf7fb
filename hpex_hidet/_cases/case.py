"""What `check`, `bench` and the generic tests know of an op."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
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


def both_passes(function: Callable[..., Any], arguments: Sequence[Any], gradients: Sequence[int]) -> None:
    """For a call whose kernels matter, and whose results do not."""
    for position in gradients:
        arguments[position].requires_grad_()
    result = function(*arguments)
    if gradients:
        output = differentiable_part(result)
        output.backward(torch.empty_like(output))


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

    def expanded(self, words: str, axes: Mapping[int, int]) -> "Sample":
        """Gives an axis of some arguments a stride of 0, which only a real driver can accept in a TMA map."""

        def arguments(make: Inputs) -> list[Any]:
            given = self.arguments(make)
            return [x.narrow(axes[i], 0, 1).expand_as(x) if i in axes else x for i, x in enumerate(given)]

        return replace(self, label=f"{self.label}, {words}", arguments=arguments)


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


Benchmarks = Callable[[torch.device], Sequence[Benchmark]]


def compute_bound(benchmarks: Benchmarks) -> Benchmarks:
    """Those that a GPU's tensor cores serve."""
    return lambda device: [case for case in benchmarks(device) if case.flops and "fp32" not in case.sample.label]


class Hopper(NamedTuple):
    """The calls on which the GPU report checks and times a kernel's schedules for sm_90a."""

    title: str
    kernel: str
    small: Sequence[Sample]
    """The simplest first."""
    large: Sequence[Sample]
    """With more tiles than an H100 has multiprocessors, so that persistent blocks go round."""
    benchmarks: Benchmarks


class Flag(NamedTuple):
    """An option of `hpex-hidet tune --shape`. It takes a size, unless it is a switch."""

    name: str
    help: str
    is_switch: bool = False


@dataclass(frozen=True)
class Cases:
    name: str
    """As the commands take it."""
    samples: Sequence[Sample]
    bad_calls: Sequence[BadCall]
    benchmarks: Benchmarks = field(repr=False)
    reads_back: bool = False
    """Whether the host reads what a kernel found, so that its launches can be neither captured nor left out."""
    with_shape: Callable[..., None] | None = None
    """`with_shape(x, **flags)` makes the op's calls on a first tensor like x, if that describes them."""
    flags: Sequence[Flag] = ()
    host_benchmarks: Callable[[], Sequence[Benchmark]] = tuple
    """With tensors so small that the kernel's own time counts for little."""
    hopper: Hopper | None = None

    @property
    def simplest(self) -> Sample:
        """By convention, the first."""
        return self.samples[0]


def labelled(samples: Sequence[Sample], label: str) -> Sample:
    return {sample.label: sample for sample in samples}[label]
