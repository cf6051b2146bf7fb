"""Users' kernels as subjects: generated sources, copies of the arguments and the right answers, with no Python code."""

import functools
import math
from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor

from _hpex_kernels.kernel import Target
from hpex_hidet._bench import clocks
from hpex_hidet._bench.clocks import copies_past_l2
from hpex_hidet._ops._core import comparison
from hpex_hidet._ops._core.geometry import dtype_name
from hpex_hidet._runtime import compiler, plans
from hpex_hidet._runtime.device import Runner
from hpex_hidet._runtime.program import CompileError, Program

TOLERANCE = 1e-5
"""As a share of the largest value. It leaves room for a sum that is taken in order, where torch's is in pairs."""
_MARGIN_BYTES = 1 << 20
FAULT_WORDS = 8
"""The size of the record in which a user's program describes its first fault. The first word is then not zero."""


def scratch_copies(tensors: Sequence[Tensor]) -> list[Tensor]:
    """With the same strides and alignment. Tensors that shared memory still do."""
    storages = {tensor.untyped_storage()._cdata: tensor.untyped_storage() for tensor in tensors}
    copies = {key: storage.clone() for key, storage in storages.items()}
    return [
        tensor.detach()
        .new_empty(0)
        .set_(copies[tensor.untyped_storage()._cdata], tensor.storage_offset(), tensor.shape, tensor.stride())
        for tensor in tensors
    ]


class _Fenced:
    """Copies as `scratch_copies` makes them, with a margin at each end of their memory that shows a stray store."""

    def __init__(self, tensors: Sequence[Tensor]) -> None:
        self._buffers: dict[int, tuple[Tensor, int]] = {}
        self.tensors = list(map(self._copy, tensors))

    def _copy(self, tensor: Tensor) -> Tensor:
        if (key := (storage := tensor.untyped_storage())._cdata) not in self._buffers:
            mark = 0x30 + len(self._buffers) % 16  # a modest float, and its own, so that a stray copy shows too
            buffer = torch.full([storage.nbytes() + 2 * _MARGIN_BYTES], mark, dtype=torch.uint8, device=tensor.device)
            buffer[_MARGIN_BYTES:-_MARGIN_BYTES] = buffer.new_empty(0).set_(storage)
            self._buffers[key] = buffer, mark
        offset = int(tensor.storage_offset()) + _MARGIN_BYTES // tensor.itemsize
        memory = self._buffers[key][0].untyped_storage()
        return tensor.detach().new_empty(0).set_(memory, offset, tensor.shape, tensor.stride())

    def is_intact(self) -> bool:
        ends = slice(_MARGIN_BYTES), slice(-_MARGIN_BYTES, None)
        return all(bool((buffer[end] == mark).all()) for buffer, mark in self._buffers.values() for end in ends)


def spoil(tensors: Iterable[Tensor]) -> None:
    """So that an element that the kernel never writes cannot pass."""
    for tensor in tensors:
        tensor.fill_(math.nan if tensor.is_floating_point() else 0x5A)


class Expected(NamedTuple):
    """One output: what plain PyTorch gives in its dtype, and in float64."""

    name: str
    plain: Tensor
    exact: Tensor

    def compare(self, ours: Tensor, tolerance: float = TOLERANCE) -> comparison.Comparison:
        if ours.is_floating_point():
            return comparison.compare(self.name, ours, self.plain, self.exact, tolerance)
        error = (ours.double() - self.plain.double()).abs().max().item() if ours.numel() else 0.0
        return comparison.Comparison(self.name, max(error, float(not torch.equal(ours, self.plain))), 0.0)


@dataclass
class UserSubject:
    name: str
    target: Target
    programs: list[Program | str]
    """For each schedule its source, or why it has none."""
    tensors: list[Tensor]
    scalars: Sequence[float]
    outputs: list[int]
    """The positions of the tensors that are written."""
    blank: list[int]
    """Those of them whose old contents do not matter."""
    expected: list[Expected] | None
    """None if there is no reference, so that the default schedule's results stand for it."""

    parts, unfair = 1, ()

    @property
    def label(self) -> str:
        inputs = [tensor for position, tensor in enumerate(self.tensors) if position not in self.outputs]
        dtypes = dict.fromkeys(dtype_name(tensor.dtype) for tensor in inputs or self.tensors)
        return f"{', '.join(str(list(tensor.shape)) for tensor in inputs or self.tensors)} {', '.join(dtypes)}"

    @property
    def work(self) -> float:
        return sum(tensor.nbytes for tensor in self.tensors)

    def compile(self, number: int) -> None:
        if isinstance(program := self.programs[number], str):
            raise CompileError(program)
        if not program.binary:
            self.programs[number] = compiler.from_source(self.name, program, self.target)[0]

    def workbench(self) -> "_Workbench":
        return _Workbench(self)


class _Workbench:
    def __init__(self, subject: UserSubject) -> None:
        self._subject, self._place = subject, subject.tensors[0].device
        self._copies = [scratch_copies(subject.tensors) for _ in range(copies_past_l2(subject.work, self._place))]
        self._launch = functools.cache(self._load)
        self._fault = torch.zeros(FAULT_WORDS, dtype=torch.int64, device=self._place)

    def _load(self, number: int) -> Runner:
        self._subject.compile(number)
        device: Any = plans.device_for(self._place)
        return device.load(self._subject.programs[number])

    def _results(self, number: int, tensors: list[Tensor]) -> list[Tensor]:
        subject = self._subject
        spoil(tensors[position] for position in subject.blank)
        self._launch(number)([*tensors, self._fault.zero_()], subject.scalars)
        return [tensors[position] for position in subject.outputs]

    @functools.cached_property
    def _expected(self) -> list[Expected]:
        if self._subject.expected is not None:
            return self._subject.expected
        defaults = enumerate(self._results(0, _Fenced(self._subject.tensors).tensors))
        return [Expected(f"output {i}, against the default's", result, result.double()) for i, result in defaults]

    def check(self, number: int) -> str | None:
        results = self._results(number, (fenced := _Fenced(self._subject.tensors)).tensors)
        if self._fault[0] or not fenced.is_intact():
            return "it reads or writes outside its tensors, or fails a test; a call under `tuning.force` shows the line"
        for expected, ours in zip(self._expected, results, strict=True):
            if not (found := expected.compare(ours)).passed:
                return str(found)
        return None

    def calls_in_torch(self) -> list[clocks.Call]:
        """None, as the user's reference stays in their own process."""
        return []

    def calls(self, number: int) -> list[clocks.Call]:
        launch, fault = self._launch(number), torch.zeros_like(self._fault)
        return [functools.partial(launch, [*tensors, fault], self._subject.scalars) for tensors in self._copies]
