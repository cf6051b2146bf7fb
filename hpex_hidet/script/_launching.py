"""Launches one call of a user's kernel, and reports its faults at their lines."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._ops._core import capture, dispatch
from hpex_hidet._runtime import plans, recording
from hpex_hidet._runtime.device import Aliased, Device, Fault, Memory
from hpex_hidet._runtime.emulator.launcher import KernelFault
from hpex_hidet._runtime.events import Build
from hpex_hidet._runtime.program import CompileError, Program
from hpex_hidet.script._arguments import Call, Problem, check_writable
from hpex_hidet.script._body import Variant
from hpex_hidet.script._errors import KernelError
from hpex_hidet.script._lowering import Lowered
from hpex_hidet.script._safety import faults, overlaps, races
from hpex_hidet.tuning._users import FAULT_WORDS, Expected, UserSubject, scratch_copies

Answers = Callable[["Launcher"], list[Expected]]
"""Runs a reference on a call's arguments, for the tuner."""
_PLAIN = contextlib.nullcontext(list[Tensor]())


@dataclasses.dataclass
class Launcher:
    variant: Variant
    call: Call
    device: Device
    arguments: Mapping[str, Any]
    scratch: tuple[str, ...] = ()
    """Tensors that are written, and whose contents nobody wants."""

    def ignoring(self, names: str | Sequence[str]) -> "Launcher":
        scratch = tuple(names) if isinstance(names, tuple | list | set | frozenset) else (names,)
        if not all(isinstance(name, str) and name in self.outputs for name in scratch):
            found = ", ".join(repr(name) if isinstance(name, str) else type(name).__name__ for name in scratch)
            raise ValueError(f"ignore must name tensors that are written, ({', '.join(self.outputs)}), got {found}")
        if scratch and set(scratch) == set(self.outputs):
            raise ValueError("ignore must leave an output to compare, got them all")
        return dataclasses.replace(self, scratch=scratch)

    @property
    def default(self) -> Lowered:
        return self.variant.lowered(self.call.problem, self.variant.body.schedules[0])

    @property
    def outputs(self) -> list[str]:
        return [name for name in self.call.tensors if name in self.default.written and name not in self.scratch]

    @property
    def blank_outputs(self) -> list[str]:
        """Those whose memory the kernel never reads."""
        storages = {name: tensor.untyped_storage()._cdata for name, tensor in self.call.tensors.items()}
        read = {storages[name] for name in self.default.read}
        return [name for name in self.outputs if storages[name] not in read]

    def on_copies(self) -> "Launcher":
        copies = dict(zip(self.call.tensors, scratch_copies(list(self.call.tensors.values())), strict=True))
        return dataclasses.replace(
            self, call=self.call._replace(tensors=copies), arguments={**self.arguments, **copies}
        )

    def _safe(self, problem: Problem, schedule: Any) -> tuple[Problem, Lowered]:
        """With a test at each site whose proof fails for this call."""
        lowered = self.verified(self.variant.lowered(problem, schedule))
        while lowered.proofs and (failing := lowered.proofs.failing(self.call.scalars)):
            lowered = self.variant.lowered(problem := problem._replace(tested=problem.tested | failing), schedule)
        return problem, lowered

    def _source(self, schedule: Any) -> Program | str:
        try:
            program = self._safe(self.call.problem, schedule)[1].program
        except KernelError as error:
            return str(error)
        return program if program.parameters == self.default.program.parameters else "it or the default alone prints"

    def _subject(self, answers: Answers | None) -> UserSubject:
        self.verified(self.default)
        names, programs = list(self.call.tensors), [self._source(point) for point in self.variant.body.schedules]
        expected = answers(self) if answers else None
        logs = self.default.effects.silent_arguments(self.call.place) if self.default.effects else []
        return UserSubject(
            self.variant.kernel.name,
            self.device.target,
            programs,
            [*self.on_copies().call.tensors.values(), *logs],
            self.call.scalars,
            outputs=[names.index(name) for name in ([e.name for e in expected] if expected else self.outputs)],
            blank=[names.index(name) for name in self.blank_outputs],
            expected=expected,
        )

    def verified(self, lowered: Lowered) -> Lowered:
        for holds, location, message in lowered.assertions:
            if not holds(self.call.scalars):
                shapes = ", ".join(f"{name} is {list(tensor.shape)}" for name, tensor in self.call.tensors.items())
                raise location.error(f"{message} ({shapes})")
        return lowered

    def _compiled(self, make_plan: Callable[..., plans.Plan[Any]], *arguments: Any) -> plans.Plan[Any]:
        try:
            return make_plan(*arguments)
        except CompileError as error:
            if "error" not in str(error):  # the compiler is missing, which is no fault of the kernel
                raise
            raise self.variant.body.location.error(f"the generated code does not compile: {error}") from None

    def _chosen_plan(self, answers: Answers | None = None) -> plans.Plan[Any]:
        site = self.variant.kernel, self.call.problem, self.device, self.call.sizes
        if not recording.listeners:
            return self._compiled(plans.plan, *site)
        with recording.coming_from(functools.partial(self._subject, answers)):
            return self._compiled(plans.plan, *site)

    def plan(self, answers: Answers | None = None) -> plans.Plan[Any]:
        """A stored result covers a whole bucket of sizes, and its schedule's assertions may hold for only some."""
        plan, default = self._chosen_plan(answers), self.variant.body.schedules[0]
        if plan.schedule is default or plans.is_schedule_forced():
            return plan
        assertions = self.variant.lowered(self.call.problem, plan.schedule).assertions
        if all(holds(self.call.scalars) for holds, _, _ in assertions):
            return plan
        return self._plan_for(self.call.problem, default)

    def _plan_for(self, problem: Problem, schedule: Any, kind: type[plans.Plan[Any]] = plans.Plan) -> plans.Plan[Any]:
        build = Build(self.variant.kernel, problem, schedule, self.device.target)
        return self._compiled(kind, build, self.device, plans.loader())

    def checked(self, plan: plans.Plan[Any]) -> plans.Plan[Any]:
        """The same schedule, with every index tested, and looking for races."""
        return self._plan_for(self.call.problem._replace(is_checked=True), plan.schedule, plans.QuietPlan)

    def _try_overlap(self, plan: plans.Plan[Any], names: Sequence[str]) -> None:
        """Looks for a race in the memory that these arguments share, on copies."""
        why = f"{' and '.join(names)} share memory, so the first such call looks for races; make one before the capture"
        with capture.only_once(self.variant.kernel.name, why):
            checked, tensors = self.checked(plan), overlaps.copies(self.call.tensors, self.default.written)
            effects = self.variant.lowered(checked.build.problem, plan.schedule).effects
            logs = effects.silent_arguments(self.call.place) if effects else []
            _start_watched(self.variant, checked, self.call._replace(tensors=tensors), logs, names)

    def launch(self, plan: plans.Plan[Any]) -> None:
        faults.raise_late()
        (problem, lowered), tensors = self._safe(plan.build.problem, plan.schedule), self.call.tensors
        if problem.tested:
            plan = self._plan_for(problem, plan.schedule)
        for name in lowered.written:
            check_writable(name, tensors[name])
            overlaps.refuse_own(name, tensors[name], lowered, self.variant.body.location)
        if problem.is_aliased and not problem.is_checked:
            with torch._C.DisableTorchFunction():  # a graph's recorder would warn of each `data_ptr`
                overlaps.clear(self.call, lowered, functools.partial(self._try_overlap, plan))
        with lowered.effects.around_launch(self.call.place, self.call.scalars) if lowered.effects else _PLAIN as logs:
            if problem.is_checked:
                _start_watched(self.variant, plan, self.call, logs, list(tensors))
            elif capture.current_tape() is None:
                _start(self.variant, plan, [*tensors.values(), *logs], self.call.scalars)
            else:
                _start_on_tape(self.variant, plan, self.call, lowered)
        torch.autograd.graph.increment_version([tensors[name] for name in lowered.written])


def _run(
    variant: Variant, plan: plans.Plan[Any], tensors: Sequence[Tensor], record: Memory, scalars: Sequence[float]
) -> KernelError | None:
    """Gives the emulator's own complaint, which counts only if the record has none."""
    is_aliased = plan.build.problem.is_aliased and plan.build.target.kind == "emulator"
    try:
        plan.start([*(map(Aliased, tensors) if is_aliased else tensors), record], scalars)
    except KernelFault as error:
        return variant.body.location.error(str(error))
    return None


def _start(variant: Variant, plan: plans.Plan[Any], tensors: Sequence[Tensor], scalars: Sequence[float]) -> None:
    sites = variant.lowered(plan.build.problem, plan.schedule).sites
    record = faults.record_for(sites, plan.device) if sites else None
    complaint = _run(variant, plan, tensors, record.memory if record else None, scalars)
    if error := (record and not record.is_late and record.take()) or complaint:
        raise error


def _start_watched(
    variant: Variant, plan: plans.Plan[Any], call: Call, logs: Sequence[Tensor], names: Sequence[str]
) -> None:
    """For a checked program. It waits for the launch, and reports races in the worker's arrays and in `names`."""
    lowered = variant.lowered(plan.build.problem, plan.schedule)
    groups = [
        group for group in overlaps.groups(call.tensors) if group.keys() & lowered.written and group.keys() & names
    ]
    shadows = races.shadows(lowered.accesses, groups, call, lowered.scalars, plan.build.target)
    memory = Fault.from_address(shadows.data_ptr()) if plan.build.target.kind == "emulator" else shadows
    complaint = _run(variant, plan, [*call.tensors.values(), *logs], memory, call.scalars)
    if (words := shadows[:FAULT_WORDS].tolist())[faults.SITE] < 0:
        raise races.explained(words, lowered.accesses, call, lowered.scalars)
    if error := faults.explained(words, lowered.sites) or complaint:
        raise error


# A graph records only registered ops, so there a launch becomes one. It names its plan and scalars by a number.
_taped: dict[tuple[Any, ...], int] = {}
_taped_launches: list[tuple[Variant, plans.Plan[Any], list[int], list[float]]] = []


def _replay(outputs: list[Tensor], inputs: list[Tensor], number: int) -> None:
    variant, plan, order, scalars = _taped_launches[number]
    _start(variant, plan, [[*outputs, *inputs][position] for position in order], scalars)


_launch_op = dispatch.register(
    "launch_kernel(Tensor(a!)[] outputs, Tensor[] inputs, int number) -> ()", _replay, fake=lambda *arguments: None
)


def _start_on_tape(variant: Variant, plan: plans.Plan[Any], call: Call, lowered: Lowered) -> None:
    names = sorted(call.tensors, key=lambda name: name not in lowered.written)
    if (key := (plan.build, plan.device, repr(call.scalars))) not in _taped:
        _taped[key] = len(_taped_launches)
        _taped_launches.append((variant, plan, [names.index(name) for name in call.tensors], call.scalars))
    tensors, count = [call.tensors[name].detach() for name in names], len(lowered.written)
    _launch_op(tensors[:count], tensors[count:], _taped[key])
