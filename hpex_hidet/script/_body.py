"""One body of a kernel, its schedules, and the programs that have been made of it."""

import ast
import collections
import hashlib
import inspect
import itertools
import math
import traceback
from collections.abc import Iterable, Mapping, Sequence
from types import FunctionType
from typing import Any

from hidet.ir.func import Function
from hidet.ir.module import IRModule
from hidet.lang.script import ScriptModuleContext

from _hpex_kernels.kernel import Target
from hpex_hidet._runtime.compiler import UserKernel
from hpex_hidet.script import _hidet, _stock
from hpex_hidet.script._arguments import Problem, known
from hpex_hidet.script._errors import KernelError, Location, Mistake, without_our_frames
from hpex_hidet.script._expressions import Helper
from hpex_hidet.script._lowering import Lowered, lower
from hpex_hidet.script._printing import c_name
from hpex_hidet.script._reads import Reads

Space = Mapping[str, Iterable[Any]] | Iterable[Mapping[str, Any]]
MOST_SCHEDULES = 1024

_Parameter = inspect.Parameter


def _points(space: Space | None) -> list[Mapping[str, Any]]:
    if isinstance(space, Mapping):
        for name, choices in space.items():
            if not isinstance(choices, Sequence) or isinstance(choices, str) or not choices:
                raise TypeError(f"space[{name!r}] must be a list of one or more values, got {choices!r}")
        if (count := math.prod(len(list(choices)) for choices in space.values())) > MOST_SCHEDULES:
            raise ValueError(f"space may have {MOST_SCHEDULES} schedules at most, got {count}")
        return [dict(zip(space, point, strict=True)) for point in itertools.product(*space.values())]
    if space is not None and not isinstance(space, Iterable):
        raise TypeError(f"space must be a dict of lists or a list of dicts, got {type(space).__name__}")
    points = [{}] if space is None else list(itertools.islice(space, MOST_SCHEDULES + 1))
    if not 0 < len(points) <= MOST_SCHEDULES:
        raise ValueError(f"space must have 1 to {MOST_SCHEDULES} schedules, got {'more' if points else 'none'}")
    if not all(isinstance(point, Mapping) and point.keys() == points[0].keys() for point in points):
        raise TypeError("space must be a dict of lists or a list of dicts that all have the same keys")
    return points


def _schedules(space: Space | None, parameters: Mapping[str, _Parameter]) -> list[Any]:
    """The default comes first: the first point, with the function's own default for each field that has one."""
    points = _points(space)
    for name in points[0]:
        if name not in parameters or parameters[name].kind is not _Parameter.KEYWORD_ONLY or name.startswith("_"):
            raise ValueError(f"each field of space must be a public parameter after the kernel's `*`, got {name!r}")
    given = {name: parameters[name].default for name in points[0] if parameters[name].default is not _Parameter.empty}
    schedule_type: Any = collections.namedtuple("Schedule", points[0])  # type: ignore[misc]
    schedules = [
        schedule_type(**{name: known(name, value).value for name, value in point.items()})
        for point in [{**points[0], **given}, *points]
    ]
    return list({repr(schedule): schedule for schedule in schedules}.values())


class Body:
    location: Location
    signature: inspect.Signature
    """What a caller passes, which leaves out the schedule."""
    schedules: list[Any]
    function: Any
    """What the user gave."""
    text = ""
    """Other schedules may take branches that the default's source does not show, so the version covers this too."""
    needs_cuda = False

    def __init__(self) -> None:
        self._variants: dict[tuple[Problem, Target], Variant] = {}

    def lower(self, problem: Problem, schedule: Any, target: Target, reads: Reads) -> Lowered:
        raise NotImplementedError

    def variant(self, problem: Problem, target: Target) -> "Variant":
        found = self._variants.get((problem, target))
        if found is None or found.reads.has_changed():
            found = self._variants[problem, target] = Variant(self, problem, target)
        return found


class _PythonBody(Body):
    def __init__(self, function: FunctionType, space: Space | None) -> None:
        super().__init__()
        try:
            self._helper = helper = Helper.of(function)
        except Mistake as mistake:
            raise OSError(str(mistake)) from None
        self.function, self.location, self.text = function, helper.location, ast.dump(helper.definition)
        parameters = helper.signature.parameters
        for parameter in parameters.values():
            if parameter.kind not in (_Parameter.POSITIONAL_OR_KEYWORD, _Parameter.KEYWORD_ONLY):
                raise self.location.error(f"a kernel's parameters must be plain names, got {parameter}")
        self.schedules = _schedules(space, parameters)
        own = [parameter for name, parameter in parameters.items() if name not in self.schedules[0]._fields]
        self.signature = inspect.Signature(own)

    def lower(self, problem: Problem, schedule: Any, target: Target, reads: Reads) -> Lowered:
        return lower(self._helper, problem, schedule._asdict(), target, reads)


class _StockBody(Body):
    needs_cuda = True

    def __init__(self, given: Function | ScriptModuleContext | IRModule, space: Space | None) -> None:
        super().__init__()
        if space is not None:
            raise TypeError("space must be None for a @hidet.script function, whose schedule is fixed when it is made")
        module = IRModule(functions={given.name: given}) if isinstance(given, Function) else given
        self._module = module.ir_module() if isinstance(module, ScriptModuleContext) else module
        frames = (frame for frame, _ in traceback.walk_stack(None))
        user = next(frame for frame in frames if not frame.f_globals.get("__name__", "").startswith("hpex_hidet."))
        self.location = Location(user.f_code.co_filename, user.f_code.co_name, user.f_lineno)
        with self.location.blamed():
            entry = _stock.entry_of(self._module)
        self.function, self.location = given, self.location._replace(function=entry.name)
        self.schedules = _schedules(None, {})
        self.signature = inspect.Signature([_Parameter(p.hint, _Parameter.POSITIONAL_OR_KEYWORD) for p in entry.params])

    def lower(self, problem: Problem, schedule: Any, target: Target, reads: Reads) -> Lowered:
        return _stock.lower(self._module, self.location, problem, target)


def body_of(given: object, space: Space | None) -> Body:
    if isinstance(given, Function | ScriptModuleContext | IRModule):
        return _StockBody(given, space)
    if not isinstance(given, FunctionType):
        raise TypeError(
            f"kernel must be a function, a @hidet.script function or a script module, got {type(given).__name__}"
        )
    return _PythonBody(given, space)


class Variant:
    """A body for one problem and target, for as long as all that it read from Python stays the same."""

    def __init__(self, body: Body, problem: Problem, target: Target) -> None:
        self.body, self.target, self.reads = body, target, Reads()
        self._lowered: dict[tuple[bool, frozenset[int], int], Lowered] = {}
        source = self.lowered(problem, body.schedules[0]).program.source
        ingredients = repr((source, body.schedules, body.text))
        self.kernel = UserKernel(
            name=c_name(body.location.function)[:100],
            space=lambda problem, target: body.schedules,
            cpu="",
            cuda="",
            lower=lambda problem, schedule: self.lowered(problem, schedule).program,
            version=hashlib.sha256(ingredients.encode()).hexdigest()[:16],
        )

    def lowered(self, problem: Problem, schedule: Any) -> Lowered:
        if (found := self._lowered.get(key := (problem.is_checked, problem.tested, id(schedule)))) is None:
            try:
                with _hidet.lock:
                    found = self._lowered[key] = self.body.lower(problem, schedule, self.target, self.reads)
            except KernelError as error:
                raise without_our_frames(error) from error.__cause__
        return found
