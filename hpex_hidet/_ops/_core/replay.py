"""A call as plain data, and the same call made again on scratch tensors."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, Protocol

import torch
from torch import Tensor

from hpex_hidet._ops._core.family import Named
from hpex_hidet._ops._core.geometry import Geometry, Noise, dtype_name
from hpex_hidet._ops._core.trial import Checkable, poison
from hpex_hidet._runtime import plans
from hpex_hidet._runtime.recording import Site

_FLOPS_A_BYTE = 16  # about what a CPU or a GPU computes in the time that it moves one


class Scratch(Protocol):
    """A call with tensors of its own."""

    op: Checkable
    call: Named

    def start(self) -> None: ...

    def results(self) -> list[Tensor]:
        """Starts it from the same state each time. Gives what two schedules must agree on."""

    def in_torch(self) -> Callable[[], object]: ...


class Replay(Protocol):
    """An op's `replay(op, described)`, where `described` came from its `describe(op, call)`."""

    label: str
    nbytes: int
    work: float
    """Roughly the time of one call, in bytes moved."""
    parts: int
    """The scratch call does only one of so many equal parts."""

    def sites(self, place: torch.device) -> list[Site]:
        """Checks the call, and finds its kernels. It compiles and launches nothing that it need not."""

    def scratch(self, place: torch.device) -> Scratch: ...


def _in_lists(function: Callable[[Any], Any], value: Any) -> Any:
    return [*map(function, value)] if type(value) in (list, tuple) else function(value)


class OpReplay:
    """It is described by its arguments in order, with a `Geometry` for each tensor and a tuple for each list."""

    parts = 1

    @staticmethod
    def describe(op: Any, call: Named) -> tuple[Any, ...]:
        def describe(name: str, value: Any) -> Any:
            if isinstance(value, Tensor):
                return Geometry.of(value, op.family.keeps_values(name, value.dtype))
            return tuple(describe(name, one) for one in value) if isinstance(value, list) else value

        return tuple(describe(name, value) for name, value in call.items())

    def __init__(self, op: Any, described: Sequence[Any]) -> None:
        self._op, self._call = op, vars(op.arguments(*described))
        values = (one for value in described for one in (value if type(value) is tuple else [value]))
        self._geometries = [value for value in values if isinstance(value, Geometry)]
        self.nbytes = sum(geometry.nbytes for geometry in self._geometries)

    @property
    def label(self) -> str:
        family, shown = self._op.family, self._geometries[0]
        if not shown.dtype.is_floating_point:  # a permutation, say, which tells little of the call's size
            shown = max(self._geometries, key=lambda geometry: geometry.nbytes)
        words = filter(None, (str(list(shown.shape)), family.label(self._call), dtype_name(shown.dtype)))
        return ", ".join([" ".join(words), *(flag for flag in family.flags if self._call.get(flag))])

    @property
    def work(self) -> float:
        """The output is taken to be as large as the first tensor."""
        return self.nbytes + self._geometries[0].nbytes + self._op.family.flops(self._call) / _FLOPS_A_BYTE

    def _with_tensors(self, place: torch.device, noise: Noise | None) -> Named:
        def made(value: Any) -> Any:
            return value.tensor(place, noise) if isinstance(value, Geometry) else value

        return {name: _in_lists(made, value) for name, value in self._call.items()}

    def sites(self, place: torch.device) -> list[Site]:
        family, sites = self._op.family, list[Site]()
        for name, value in self._call.items():
            is_unset = isinstance(value, Geometry) and all(value.shape) and not value.values
            if is_unset and not value.dtype.is_floating_point and family.keeps_values(name, value.dtype):
                raise ValueError(f"a tensor of {value.dtype} needs its values")
        loader = None if family.reads_back else plans.load_nothing
        with plans.override(loader=loader), plans.record(lambda site, origin: sites.append(site)):
            self._op.registered(*self._with_tensors(place, noise=None).values())
        return sites

    def scratch(self, place: torch.device) -> Scratch:
        return _OpScratch(self._op, self._with_tensors(place, Noise(place)), place)


class _OpScratch:
    def __init__(self, op: Any, call: Named, place: torch.device) -> None:
        with plans.override(chooser=lambda kernel, space: space[0]):
            self.op, self.call, self._place = op, call | op.family.made_valid(call), place
        self._record = op.arguments(**self.call)
        # Every schedule gets the same outputs, since where they lie in memory can change a time.
        self._outputs = op.allocate(self._record)
        self._originals = {name: self.call[name].clone() for name in op.written}

    def start(self) -> None:
        self.op.run(plans.device_for(self._place), self._outputs, self._record)

    def results(self) -> list[Tensor]:
        results = [poison(result) for result in self.op.results_among(self._outputs, self.call)]
        for name, original in self._originals.items():
            self.call[name].copy_(original)
        self.start()
        return self.op.family.comparable(self.call, results, plans.device_for(self._place))

    def in_torch(self) -> Callable[[], object]:
        return self.op.family.rival(self.call) or functools.partial(self.op.stock, self._record)
