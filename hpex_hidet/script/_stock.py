"""CUDA kernels that Hidet's own `@hidet.script` has read. They keep Hidet's meaning, and take our arguments."""

import ast
import math
from collections.abc import Callable, Mapping
from typing import Any

from hidet import transforms
from hidet.ir import expr, stmt
from hidet.ir.dtypes import i32, u8
from hidet.ir.func import Function
from hidet.ir.functors import IRRewriter
from hidet.ir.module import IRModule
from hidet.ir.primitives import is_primitive_function, lookup_primitive_function
from hidet.ir.tools import collect, infer_type, rewrite
from hidet.ir.type import DataType, TensorPointerType
from hidet.lang.cuda import blockDim, blockIdx, gridDim, threadIdx

from _hpex_kernels.kernel import Target
from hpex_hidet._runtime import program
from hpex_hidet._runtime.lowering import lower as runtime
from hpex_hidet.script import _values as values
from hpex_hidet.script._arguments import Problem
from hpex_hidet.script._builder import Builder, Stage
from hpex_hidet.script._errors import Location, Mistake
from hpex_hidet.script._foreign import GUIDE
from hpex_hidet.script._formats import FORMATS
from hpex_hidet.script._intrinsics import MATHS_OF_ONE, MATHS_OF_TWO
from hpex_hidet.script._loops import MOST_THREADS, product
from hpex_hidet.script._lowering import Lowered, arguments_of
from hpex_hidet.script._on_host import as_python, as_test
from hpex_hidet.script._printing import USER_PRINTERS, c_name
from hpex_hidet.script._safety.proofs import Proofs, prove
from hpex_hidet.script._safety.stock import Region, guarded, item_type
from hpex_hidet.script._views import View

_PASSES = (
    transforms.flatten_tensor_slice_pass,
    transforms.lower_protect_access_pass,
    transforms.task_mapping_bound_check,
    *runtime._PASSES,
    transforms.expand_let_expr_pass,
)
_SAME_NAME = (*MATHS_OF_ONE, *MATHS_OF_TWO, "floor", "ceil", "trunc")
_MATHS: dict[str, Callable[..., Any]] = {
    **{name: lambda *operands, name=name: values.maths(name, *operands) for name in _SAME_NAME},
    **{name: lambda a, b, name=name: values.extreme(name, a, b) for name in ("min", "max")},
    "abs": lambda x: values.extreme("max", x, -x) if values.kind(x) is int else values.maths("fabs", x),
    "round": lambda x: values.maths("rint", x),
    "rsqrt": lambda x: values.binary(ast.Pow, x, -0.5),
    "fma": lambda a, b, c: a * b + c,
    "isnan": lambda x: expr.NotEqual(x, x),
    "isinf": lambda x: values.binary(ast.Eq, values.maths("fabs", x), math.inf),
    "isfinite": lambda x: values.less(values.maths("fabs", x), math.inf),
}
_USABLE_DTYPES = {
    "uint16",
    "uint32",
    "uint64",
    *(name for name, form in FORMATS.items() if not (form.is_half or form.is_fp8)),
}


class _WithoutHidetsLibrary(IRRewriter):
    """Its maths and its types need headers that we do not compile."""

    def _check(self, kind: Any) -> None:
        if isinstance(item := item_type(kind), DataType) and item.name not in _USABLE_DTYPES:
            raise Mistake(f"a @hidet.script function cannot use {item.name} here; @script.kernel has the narrow floats")

    def visit_Var(self, variable: expr.Var) -> expr.Expr:
        if isinstance(variable, expr.SymbolVar):
            raise Mistake(f"the symbol {variable} has no value here; pass it as a parameter")
        self._check(variable.type)
        return variable

    def visit_Cast(self, cast: expr.Cast) -> expr.Expr:
        self._check(cast.target_type)
        return super().visit_Cast(cast)

    def visit_Call(self, call: expr.Call) -> expr.Expr:
        name, operands = call.func_var.name, [self(operand) for operand in call.args]
        if meaning := name.startswith("generic_") and _MATHS.get(name.removeprefix("generic_")):
            return expr.Cast(meaning(*operands), infer_type(call))
        if name.startswith("cuda_dynamic_shared_memory"):
            self._check(pointer := infer_type(call))
            return expr.Cast(expr.Address(expr.Var(None, ~u8, name="dynamic_shared")[operands[0]]), pointer)
        if is_primitive_function(name) and ((entry := lookup_primitive_function(name)).function or entry.generic):
            raise Mistake(f"Hidet's primitive {name} is not available here; @script.kernel has more ({GUIDE})")
        return super().visit_Call(call)


def _accesses(function: Function, module: IRModule) -> tuple[set[expr.Var], set[expr.Var]]:
    """The parameters that it may read through, and those that it may write through."""
    origins = {parameter: {parameter} for parameter in function.params if parameter.type.is_pointer()}

    def roots(pointer: Any) -> set[expr.Var]:
        if pointer is None or not infer_type(pointer).is_pointer():
            return set()
        indices = [index for element in collect(pointer, expr.TensorElement) for index in element.indices]
        named = set(collect(pointer, expr.Var)) - set(collect(indices, expr.Var))
        return {root for variable in named for root in origins.get(variable, ())}

    assignments = collect(function.body, (stmt.DeclareStmt, stmt.AssignStmt))
    for assignment in assignments * 2:  # a loop may carry a pointer backwards
        given = assignment.init if isinstance(assignment, stmt.DeclareStmt) else assignment.value
        origins[assignment.var] = origins.get(assignment.var, set()) | roots(given)
    addressed = {address.expr for address in collect(function.body, expr.Address)}
    loads = [element.base for element in collect(function.body, expr.TensorElement) if element not in addressed]
    loads += [load.expr for load in collect(function.body, expr.Dereference)]
    stores = [store.buf for store in collect(function.body, stmt.BufferStoreStmt)]
    for call in collect(function.body, expr.Call):
        callee = module.functions.get(call.func_var.name)
        for found, used in zip((loads, stores), _accesses(callee, module) if callee else (None, None), strict=True):
            found += [given for i, given in enumerate(call.args) if used is None or callee.params[i] in used]
    for instruction in collect(function.body, stmt.AsmStmt):
        loads += instruction.input_exprs
        stores += instruction.input_exprs
    return set().union(*map(roots, loads)), set().union(*map(roots, stores))


def _dimensions(given: Any) -> tuple[Any, ...]:
    return (*values.plain(given if isinstance(given, tuple | list) else [given]), 1, 1)[:3]


def _in_one_dimension(grid: tuple[Any, ...], block: tuple[Any, ...]) -> dict[expr.Var, expr.Expr]:
    """Our launches have only x. Threads keep their order, and so their warps."""
    names = {}
    for indices, extents, sizes, level in [(blockIdx, gridDim, grid, "block"), (threadIdx, blockDim, block, "thread")]:
        position = expr.Cast(values.from_header(level, int), i32)
        for index, extent, size in zip(indices, extents, sizes, strict=True):
            names[extent] = size = expr.cast(size, i32)
            names[index], position = position % size, position // size
    return names


def entry_of(module: IRModule) -> Function:
    kernels = [function for function in module.functions.values() if function.kind != "cuda_internal"]
    if [function.kind for function in kernels] != ["cuda_kernel"]:
        found = ", ".join(f"{function.name} ({function.kind})" for function in kernels) or "none"
        raise Mistake(f"expected one function with attrs.cuda.grid_dim and attrs.cuda.block_dim, got {found}")
    if len({parameter.hint for parameter in kernels[0].params}) < len(kernels[0].params):
        raise Mistake("each parameter needs a name of its own, so meta.types cannot be used")
    return kernels[0]


def _tensor_tests(parameter: expr.Var, given: Any) -> list[tuple[Any, str]]:
    name, item = parameter.hint, item_type(parameter.type)
    if not isinstance(given, View) or (isinstance(item, DataType) and item.name != given.format.name):
        found = given.format.name if isinstance(given, View) else values.describe(given)
        raise TypeError(f"{name} must be a tensor of {getattr(item, 'name', 'any dtype')}, got {found}")
    tests, has_elements = [], values.less(0, product(given.sizes))
    for axis, (size, step) in enumerate(zip(given.sizes, given.strides, strict=True)):
        is_apart = values.binary(ast.NotEq, step, product(given.sizes[axis + 1 :]))
        has_gaps = values.both(has_elements, values.less(1, size), is_apart)
        tests.append((values.negation(has_gaps), f"{name} must be contiguous"))
    if isinstance(parameter.type, TensorPointerType):
        shape = values.plain(parameter.type.tensor_type.shape)
        tests.append((values.binary(ast.Eq, given.sizes, shape), f"{name} must have shape {list(shape)}"))
    return tests


def _number_tests(parameter: expr.Var, given: Any) -> list[tuple[Any, str]]:
    name, wanted = parameter.hint, values.kind(parameter)
    if not values.is_number(given) or values.widest(values.kind(given), wanted) is not wanted:
        raise TypeError(f"{name} must be of type {wanted.__name__}, got {values.describe(given)}")
    if wanted is not int:
        return []
    least, most = int(parameter.type.min_value), min(int(parameter.type.max_value), 2**63 - 1)
    fits = values.both(values.binary(ast.LtE, least, given), values.binary(ast.LtE, given, most))
    return [(fits, f"{name} must fit in {parameter.type.name}")]


def _callees_first(function: Function, module: IRModule) -> dict[str, Function]:
    found: dict[str, Function] = {}
    for call in collect(function.body, expr.Call):
        if call.func_var.name in module.functions:
            found |= _callees_first(module.functions[call.func_var.name], module)
        elif not is_primitive_function(call.func_var.name):
            raise Mistake(f"it calls {call.func_var.name}, so pass the script module that holds them both")
    return found | {function.name: function}


def _geometry(entry: Function, target: Target) -> tuple[tuple[Any, ...], tuple[Any, ...], int]:
    """The grid, the block and its dynamic shared bytes."""
    grid, block, cluster = (
        _dimensions(entry.attrs.get(f"cuda.{level}_dim", 1)) for level in ("grid", "block", "cluster")
    )
    shared_bytes = values.plain(entry.attrs.get("cuda.dynamic_smem_bytes", 0))
    if values.varies((block, cluster, shared_bytes)) or product(cluster) != 1:
        raise Mistake("block_dim and dynamic_smem_bytes must be constants, and there can be no cluster_dim")
    if not 0 < product(block) <= MOST_THREADS or shared_bytes > target.shared_bytes:
        limits = f"1 to {MOST_THREADS} threads and at most {target.shared_bytes} shared bytes"
        raise Mistake(f"a block has {limits}, got {product(block)} and {shared_bytes}")
    return grid, block, shared_bytes


def _made_safe(
    builder: Builder, body: stmt.Stmt, views: Mapping[expr.Var, View], shared_bytes: int, problem: Problem
) -> tuple[stmt.Stmt, Proofs]:
    regions = {p: Region(view.name, p, product(view.sizes), view.format.item.nbytes) for p, view in views.items()}
    builder.sizes = {size for view in views.values() for size in view.sizes}
    builder.stages.append(stage := Stage(builder.location, 0, 0, guarded(builder, body, regions, shared_bytes)))
    proofs = prove(builder, (), problem.tested)
    return stage.body, proofs


def _program(
    module: IRModule, arguments: Mapping[str, Any], builder: Builder, problem: Problem
) -> tuple[program.Program, Proofs]:
    target = builder.target
    grid, block, shared_bytes = _geometry(entry := entry_of(module), target)
    pointers = [parameter for parameter in entry.params if parameter.type.is_pointer()]
    numbers = {p: expr.convert(arguments[p.hint]) for p in entry.params if not p.type.is_pointer()}
    parameters = [*pointers, builder.fault, *builder.scalars]
    positions = {parameter: position for position, parameter in enumerate(parameters)}
    count = values.convert(int, product(tuple(values.extreme("max", size, 0) for size in grid)))
    blocks = as_python(rewrite(_WithoutHidetsLibrary()(count), numbers), positions)

    functions, launch_names = {}, _in_one_dimension(grid, block)
    for name, function in _callees_first(entry, module).items():
        body = _WithoutHidetsLibrary()(rewrite(function.body, launch_names))
        if function is entry:
            body = stmt.SeqStmt([*(stmt.DeclareStmt(variable, value) for variable, value in numbers.items()), body])
            body, proofs = _made_safe(builder, body, {p: arguments[p.hint] for p in pointers}, shared_bytes, problem)
        functions[name] = Function(
            name, parameters if function is entry else function.params, body, function.ret_type, "cuda_internal"
        )
    printer = USER_PRINTERS[target.kind](IRModule(functions=functions), target)
    printer.is_aliased, printer.counter_type = problem.is_aliased, "int32_t"
    printer.function_names = {name: f"hidet_{c_name(name)}" for name in functions}
    stage = program.Stage(
        printer.function_names[entry.name], list(positions.values()), blocks, product(block), shared_bytes
    )
    source = printer.print_program(list(functions), {entry.name: stage})
    return program.Program(source, list(map(runtime._parameter_kind, parameters)), [stage]), proofs


def lower(module: IRModule, where: Location, problem: Problem, target: Target) -> Lowered:
    scalars = (builder := Builder(target, where, problem.is_checked)).scalars
    arguments, entry = arguments_of(problem, scalars), entry_of(module)
    with where.blamed():
        _WithoutHidetsLibrary()(entry.params)
        _callees_first(entry, module)
    tests = [
        test
        for parameter in entry.params
        for test in (_tensor_tests if parameter.type.is_pointer() else _number_tests)(
            parameter, arguments[parameter.hint]
        )
    ]
    with where.blamed():
        read, written = ({parameter.hint for parameter in group} for group in _accesses(entry, module))
        source, proofs = _program(
            transforms.lower_with(module, [make() for make in _PASSES]), arguments, builder, problem
        )
        assertions = [(as_test(condition, scalars), where, message) for condition, message in tests]
    return Lowered(source, read, written, assertions, builder.sites, proofs=proofs)
