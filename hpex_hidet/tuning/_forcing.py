"""Choosing by hand what the runtime would choose by itself."""

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

from _hpex_kernels.kernel import Kernel
from hpex_hidet._runtime import plans
from hpex_hidet._runtime.emulator.launcher import SHARED_BYTES
from hpex_hidet.tuning._tables import fields_text


def checked_arch(name: str, arch: object) -> str:
    if not isinstance(arch, str) or arch not in SHARED_BYTES:
        raise ValueError(f"{name} must be one of {', '.join(SHARED_BYTES)}, got {arch!r}")
    return arch


class _Chooser:
    """Takes the first schedule with the wanted values. A kernel that lacks one of the fields keeps its default."""

    def __init__(self, wanted: Mapping[str, Any]) -> None:
        self.wanted, self.has_applied = wanted, False
        self.passed_over: dict[str, Any] = {}

    def __call__(self, kernel: Kernel[Any, Any], space: Sequence[Any]) -> Any:
        if not self.wanted.keys() <= set(getattr(space[0], "_fields", ())):
            self.passed_over[kernel.name] = space[0]
            return plans.DEFAULT
        self.has_applied = True
        if not self.wanted:
            return plans.DEFAULT
        for schedule in space:
            if all(getattr(schedule, name) == value for name, value in self.wanted.items()):
                return schedule
        choices = "; ".join(map(fields_text, space))
        raise ValueError(f"the schedule must be one of {kernel.name}'s, which are: {choices}; got {dict(self.wanted)}")

    def check_applied(self) -> None:
        if self.passed_over and not self.has_applied:
            seen = "; ".join(f"{name} has {fields_text(default)}" for name, default in self.passed_over.items())
            raise ValueError(f"no kernel in the block has the schedule fields {', '.join(self.wanted)}: {seen}")


def _fields_of(schedule: Any) -> Mapping[str, Any]:
    if schedule is None or isinstance(schedule, Mapping):
        return schedule or {}
    if not hasattr(schedule, "_asdict"):
        raise TypeError(f"schedule must be a dict or a member of a kernel's space, got {type(schedule).__name__}")
    return schedule._asdict()


@contextmanager
def force(schedule: Any = None, *, emulator: bool | str = False, **fields: Any) -> Iterator[None]:
    """For the length of a `with` block, and in every thread, forces a schedule or the emulator.

    `schedule` and `fields` give the values that the schedule must have. With neither, and no `emulator`, each kernel
    takes its default, whatever has been tuned. `emulator` is True or an architecture, and takes the CPU's tensors.
    """
    host = plans.emulator(checked_arch("emulator", "sm_90" if emulator is True else emulator)) if emulator else None
    chooser = _Chooser({**_fields_of(schedule), **fields})
    with plans.override(host=host, chooser=chooser if chooser.wanted or not host else None):
        yield
    chooser.check_applied()
