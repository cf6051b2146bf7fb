"""From a user's function and the types of its arguments to a program's source."""

from collections.abc import Callable, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

from hidet import transforms
from hidet.ir.dtypes import i64
from hidet.ir.expr import Call, Var
from hidet.ir.func import Function
from hidet.ir.module import IRModule
from hidet.ir.stmt import BlackBoxStmt
from hidet.ir.tools import collect
from hidet.ir.type import FuncType, void

from _hpex_kernels.kernel import Target
from hpex_hidet._runtime import program
from hpex_hidet._runtime.lowering import lower as runtime
from hpex_hidet.script import _values as values
from hpex_hidet.script._arguments import Known, Problem, TensorSpec
from hpex_hidet.script._builder import Builder, Stage
from hpex_hidet.script._effects import Effects
from hpex_hidet.script._errors import Location
from hpex_hidet.script._expressions import Helper
from hpex_hidet.script._formats import FORMATS, library
from hpex_hidet.script._on_host import as_python, as_test
from hpex_hidet.script._printing import USER_PRINTERS, c_name
from hpex_hidet.script._reads import Reads
from hpex_hidet.script._safety.proofs import Proofs, prove
from hpex_hidet.script._safety.races import Access, drop_needless
from hpex_hidet.script._statements import inline
from hpex_hidet.script._views import View


@dataclass(frozen=True, eq=False)
class Lowered:
    """The program takes each tensor, then a buffer for a fault, then the call's scalars."""

    program: program.Program
    read: set[str]
    written: set[str]
    assertions: list[tuple[Callable[[Sequence[Any]], bool], Location, str]]
    """Each test takes the scalars."""
    sites: list[tuple[Location, str]]
    """Empty if the program has no test left, and so needs no buffer."""
    effects: Effects | None = None
    proofs: Proofs | None = None
    accesses: Sequence[Access] = ()
    scalars: Sequence[Var] = ()
    harmless_overlaps: dict[Hashable, bool] = field(default_factory=dict)


def _view(name: str, spec: TensorSpec, scalars: list[Var]) -> View:
    sizes = [Var(f"{name}_size{axis}", i64) for axis in range(spec.ndim)]
    strides: list[Any] = [Var(f"{name}_stride{axis}", i64) for axis in range(spec.ndim)]
    scalars += *sizes, *strides
    if strides and spec.last_stride is not None:
        strides[-1] = spec.last_stride
    form = FORMATS[spec.dtype]
    return View(name, Var(name, ~form.item), form, tuple(sizes), tuple(strides), is_argument=True)


def arguments_of(problem: Problem, scalars: list[Var]) -> dict[str, Any]:
    found: dict[str, Any] = {}
    for name, spec in problem.arguments:
        if isinstance(spec, TensorSpec):
            found[name] = _view(name, spec, scalars)
        elif isinstance(spec, Known):
            found[name] = spec.value
        else:
            found[name] = Var(name, values.TYPES[spec])
            scalars.append(found[name])
    return found


def _cpu_functions(name: str, parameters: list[Var], stage: Stage, builder: Builder) -> list[Function]:
    """One thread's share of the workers, and the entry point that hands the shares out."""
    first, last = builder.first, builder.last
    share = Function(f"share_of_{name}", [*parameters, first, last], stage.body, void, kind="cpu_kernel")
    call = Call(Var(None, FuncType.from_func(share), name=share.name), tuple(share.params))
    # Races are looked for on one thread, so that the same one is found each time.
    sizes = values.convert(int, stage.count), values.convert(float, 0.0 if builder.is_checked else stage.accesses)
    template = "script::share_out(threads, {}, {}, {}, [=](int64_t *{}, int64_t {}, int64_t {}) {{ {}; }});"
    body = BlackBoxStmt(template, builder.fault, *sizes, builder.fault, first, last, call)
    return [share, Function(name, parameters, body, void, kind="cpu_internal")]


def _library_functions(functions: Sequence[Function]) -> dict[str, Function]:
    names = [call.func_var.name for function in functions for call in collect(function.body, Call)]
    found = runtime._with_callees([library[name] for name in names if name in library], {})
    module = transforms.lower_with(IRModule(functions=dict(found)), [make() for make in runtime._PASSES])
    return {name: module.functions[name] for name in found}


def _program(name: str, parameters: list[Var], builder: Builder, is_aliased: bool) -> program.Program:
    target, functions, stages = builder.target, [], {}
    for number, stage in enumerate(builder.stages):
        stages[entry := f"{c_name(name)}_{number}"] = stage
        if target.is_cpu:
            functions += _cpu_functions(entry, parameters, stage, builder)
        else:
            functions.append(Function(entry, parameters, stage.body, void, kind="cuda_internal"))
    ordered = {**_library_functions(functions), **{function.name: function for function in functions}}
    printer = USER_PRINTERS[target.kind](IRModule(functions=ordered), target)
    printer.is_aliased = is_aliased
    positions = {parameter: position for position, parameter in enumerate(parameters)}
    described = {}
    for entry, stage in stages.items():
        with stage.location.blamed():
            blocks = as_python(stage.count, positions)
        geometry = blocks, stage.threads, stage.shared_bytes
        described[entry] = program.Stage(printer.canonize_funcname(entry), list(positions.values()), *geometry)
    source = printer.print_program(list(ordered), described)
    return program.Program(source, list(map(runtime._parameter_kind, parameters)), list(described.values()))


def _test(builder: Builder, condition: Any, location: Location) -> Callable[[Sequence[Any]], bool]:
    with location.blamed():
        return as_test(condition, builder.scalars)


def lower(body: Helper, problem: Problem, schedule: Mapping[str, Any], target: Target, reads: Reads) -> Lowered:
    where = body.location
    builder = Builder(target, where, problem.is_checked)
    arguments = arguments_of(problem, builder.scalars)
    views = [view for view in arguments.values() if isinstance(view, View)]
    builder.sizes = {size for view in views for size in view.sizes}
    if inline(builder, reads, body, (), {**arguments, **schedule}) is not None:
        raise where.error("a kernel returns nothing; it writes its results to tensors that it is given")
    if not (builder.written or builder.effects.lines):
        raise where.error("this kernel writes to none of its tensors")
    pointers = [view.memory for view in views] + builder.effects.parameters
    unchanging = {view.memory for view in views if view.name not in builder.written and not problem.is_aliased}
    drop_needless(builder.accesses, unchanging)
    try:
        proofs = prove(builder, unchanging, problem.tested)
        source = _program(where.function, [*pointers, builder.fault, *builder.scalars], builder, problem.is_aliased)
    except RecursionError:
        raise where.error("an expression is nested too deeply; give some of its parts names") from None
    assertions = [(_test(builder, test, location), location, text) for test, location, text in builder.assertions]
    effects = builder.effects.found_in(source.source)
    return Lowered(
        source,
        builder.read,
        builder.written,
        assertions,
        builder.sites,
        effects,
        proofs,
        builder.accesses,
        builder.scalars,
    )
