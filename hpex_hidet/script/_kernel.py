"""The `kernel` decorator."""

import functools
import inspect
import math
import numbers
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NoReturn, overload

import torch

from hpex_hidet import tuning
from hpex_hidet._ops._core import capture
from hpex_hidet._runtime import plans
from hpex_hidet.script import _checking
from hpex_hidet.script._arguments import sort_out
from hpex_hidet.script._body import Space, body_of
from hpex_hidet.script._foreign import GUIDE
from hpex_hidet.script._launching import Launcher
from hpex_hidet.tuning._users import TOLERANCE


class Kernel:
    """What `@kernel` makes. Call it with the function's arguments, less the fields of its schedule."""

    def __init__(self, function: Callable[..., Any], space: Space | None = None) -> None:
        self._cpu = self._cuda = body_of(function, space)
        self.__name__, self.__doc__ = self._cpu.location.function, function.__doc__
        self.__signature__ = self._cpu.signature
        parameters = self._cpu.signature.parameters
        self._names = tuple(parameters)
        self._constants = frozenset(
            name for name in parameters if parameters[name].kind is inspect.Parameter.KEYWORD_ONLY
        )

    def __repr__(self) -> str:
        return f"<kernel {self.__name__}{self.__signature__}>"

    def __getitem__(self, grid: object) -> NoReturn:
        raise TypeError(f"call {self.__name__}(...) with no grid, as its loop over parallel(...) sets one ({GUIDE})")

    def cuda(self, function: Callable[..., Any] | None = None, /, *, space: Space | None = None) -> Any:
        """A decorator that gives this kernel another body, with its own schedules, for a GPU and the emulator."""
        if function is None:
            return functools.partial(self.cuda, space=space)
        body = body_of(function, space)
        if _outline(body.signature) != _outline(self.__signature__):
            raise body.location.error(
                f"a GPU body must take the kernel's arguments, {self.__signature__}, got {body.signature}"
            )
        self._cuda = body
        return self

    def _with_space(self, space: Space) -> "Kernel":
        other = Kernel(self._cpu.function, space)
        if self._cuda is not self._cpu:
            other._cuda = self._cuda
        return other

    def _bind(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        if not kwargs and not self._constants and len(args) == len(self._names):
            return dict(zip(self._names, args, strict=True))
        if fields := kwargs.keys() & {*self._cpu.schedules[0]._fields, *self._cuda.schedules[0]._fields}:
            raise TypeError(
                f"{min(fields)} belongs to the schedule; set it with `with tuning.force({min(fields)}=...)`"
            )
        try:
            bound = self.__signature__.bind(*args, **kwargs)
        except TypeError as error:
            raise TypeError(f"{self.__name__}{self.__signature__}: {error}") from None
        bound.apply_defaults()
        return bound.arguments

    def _launcher(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> Launcher:
        with capture.unrecorded():
            call = sort_out(arguments := self._bind(args, kwargs), self._constants)
        if isinstance(device := plans.device_for(call.place), str):
            raise RuntimeError(f"{self.__name__} cannot run, as {device}")
        if device.target.is_cpu and self._cpu.needs_cuda:
            device = plans.emulator("sm_90")
        body = self._cpu if device.target.is_cpu else self._cuda
        return Launcher(body.variant(call.problem, device.target), call, device, arguments)

    def _run(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> None:
        launcher = self._launcher(args, kwargs)
        launcher.launch(launcher.plan())

    def __call__(self, /, *args: Any, **kwargs: Any) -> None:
        (_run_untraced if torch.compiler.is_compiling() else Kernel._run)(self, args, kwargs)

    def check(
        self,
        reference: Callable[..., Any],
        /,
        *args: Any,
        tolerance: float = TOLERANCE,
        ignore: str | Sequence[str] = (),
        **kwargs: Any,
    ) -> _checking.Agreement:
        """Runs the kernel on copies of its tensors, looks for races, and compares it with `reference`.

        `reference` takes the arguments that the kernel does not write, and returns what it should write. An output may
        err twice as much as the reference does in that dtype, plus `tolerance` times its largest value.
        `ignore` names scratch tensors, which `reference` neither takes nor returns.
        """
        _check_reference(reference)
        if not isinstance(tolerance, numbers.Real) or not 0 <= tolerance < math.inf:
            raise ValueError(f"tolerance must be a number that is at least 0, got {tolerance!r}")
        capture.refuse(f"{self.__name__}.check", "it reads its results on the host")
        return _checking.check(self._launcher(args, kwargs).ignoring(ignore), reference, tolerance)

    def tune(
        self,
        /,
        *args: Any,
        reference: Callable[..., Any] | None = None,
        budget: float | None = None,
        retune: bool = False,
        ignore: str | Sequence[str] = (),
        **kwargs: Any,
    ) -> Any:
        """Finds the fastest schedule for arguments like these, which later calls then use, and returns the report.

        Each candidate must agree with `reference`, which is as for `check`, or else with the default schedule.
        `ignore` names scratch tensors, in which they may differ.
        """
        if reference is not None:
            _check_reference(reference)
        with tuning.autotune(budget, retune=retune) as report:
            launcher = self._launcher(args, kwargs).ignoring(ignore)
            launcher.verified(launcher.default)
            launcher.plan(reference and functools.partial(_checking.answers, reference))
        return report


_run_untraced = capture.never_traced(Kernel._run)


def _outline(signature: inspect.Signature) -> list[tuple[str, Any]]:
    return [(parameter.name, parameter.kind) for parameter in signature.parameters.values()]


def _check_reference(reference: object) -> None:
    if not callable(reference):
        raise TypeError(f"reference must be a function, got {type(reference).__name__}")


@overload
def kernel(
    function: Callable[..., Any], /, *, space: Space | None = None, cuda_space: Space | None = None
) -> Kernel: ...
@overload
def kernel(
    *, space: Space | None = None, cuda_space: Space | None = None
) -> Callable[[Callable[..., Any]], Kernel]: ...
def kernel(
    function: Callable[..., Any] | None = None, /, *, space: Space | None = None, cuda_space: Space | None = None
) -> Any:
    """Makes a function into a kernel that runs on torch tensors, on the CPU or a GPU.

    Its keyword-only parameters are fixed at compile time. `space` names those that are its schedule, and their values:
    a dict of lists, whose every combination counts, or a list of dicts. A GPU takes `cuda_space`, if there is one.
    """
    if function is None:
        return functools.partial(kernel, space=space, cuda_space=cuda_space)
    made = Kernel(function, space)
    return made if cuda_space is None else made.cuda(function, space=cuda_space)
