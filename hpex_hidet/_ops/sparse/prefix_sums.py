"""Where each segment of a jagged tensor lies, before and after a permutation."""

from collections import deque
from dataclasses import dataclass

from torch import Tensor

from _hpex_kernels.sparse.schedule import OFFSETS, Offsets
from hpex_hidet._ops._core import checks
from hpex_hidet._ops.sparse import reference
from hpex_hidet._ops.sparse.common import INDEX_NAMES, scan_workers, scratches
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan

_MOST_SPARE_WORDS = 1 << 16  # beside more, the time to allocate them is not felt


@dataclass
class Sums:
    starts: Tensor
    """Of the input's segments, and then their end."""
    offsets: Tensor
    """The same for the result."""
    shifts: Tensor
    """How much further on each segment of the result lies in the input."""
    partials: Tensor
    """The kernel's scratch, one for each worker."""
    totals: Tensor
    """The two ends. Bad data makes one of them too large for any tensor."""


class Scan:
    """For any contiguous `permute` and `lengths` of these shapes and dtypes."""

    def __init__(self, device: Device, permute: Tensor, lengths: Tensor) -> None:
        rows, picks, self._is_empty = lengths.shape[0], permute.numel(), not lengths.numel()
        width = 1 if self._is_empty else lengths.numel() // rows
        problem = Offsets(INDEX_NAMES[permute.dtype], INDEX_NAMES[lengths.dtype])
        self._plan = plan(OFFSETS, problem, device, (rows * width, picks))
        workers = scan_workers(self._plan, rows * width), scan_workers(self._plan, picks)
        sizes = dict(rows=rows, width=width, picks=picks, input_workers=workers[0], output_workers=workers[1])
        self._launches = [self._plan.with_scalars(**sizes, keeps_lengths=keeps) for keeps in (False, True)]
        self._counts = rows + 1, picks + 1, picks, max(workers), 2
        is_worth_keeping = device.target.is_cpu and sum(self._counts) <= _MOST_SPARE_WORDS
        self.spares = deque[Sums](maxlen=is_worth_keeping)
        """A caller may put its sums here once it is done with them. The next takes them out, so no two share them."""

    def run(self, permute: Tensor, lengths: Tensor, picked_lengths: Tensor | None) -> Sums:
        """`picked_lengths` can be filled on the way, if each segment has one length."""
        try:
            sums = self.spares.pop()
        except IndexError:
            sums = Sums(*scratches(lengths, *self._counts))
        if self._is_empty:
            lengths = lengths.new_zeros(lengths.shape[0])
        launch = self._launches[picked_lengths is not None]
        launch({**vars(sums), "permute": permute, "lengths": lengths, "picked_lengths": picked_lengths})
        return sums


def checked_size(sums: Sums, permute: Tensor, lengths: Tensor, count: int, output_size: int | None) -> int:
    """Waits for the device."""
    input_size, size = sums.totals.tolist()
    if input_size != count or output_size not in (None, size) or size > checks.MAX_EXTENT:
        reference.check_segments(permute, lengths, count, output_size)
        raise ValueError("permute may pick at most 2**30 indices in all")
    return size
