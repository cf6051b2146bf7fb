"""From the stages that a builder returns to a `Program`."""

from collections import Counter
from collections.abc import Sequence

from hidet import transforms
from hidet.ir import expr
from hidet.ir.dtypes import f32, i64
from hidet.ir.func import Function
from hidet.ir.module import IRModule
from hidet.ir.tools import collect

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.launch import PROCESSORS, TensorMap
from _hpex_kernels.lib.table import Table
from hpex_hidet._runtime.lowering.printers import PRINTERS
from hpex_hidet._runtime.program import Parameter, Program, Stage

# Hidet's other passes are left out. Two of them rewrite float arithmetic (`a - a` to 0, sums in another order),
# and the C++ compilers inline and simplify better than the rest.
_PASSES = (
    transforms.flatten_tensor_index_pass,
    transforms.lower_task_mapping_pass,
    transforms.explicit_unroll_pass,
    transforms.simplify_stmt_pass,
)
_OPERATORS = {expr.Add: "+", expr.Sub: "-", expr.Multiply: "*", expr.Div: "//", expr.Mod: "%", expr.LessThan: "<"}


def _with_callees(functions: Sequence[Function], found: dict[str, Function]) -> dict[str, Function]:
    """Each function after those that it calls."""
    for function in functions:
        if function.name not in found:
            _with_callees(function.callees, found)[function.name] = function
    return found


def _parameter_kind(parameter: expr.Var) -> Parameter:
    if isinstance(parameter.type, Table):
        return "table"
    if parameter.type.is_pointer():
        return "pointer"
    if parameter.type not in (i64, f32):
        raise TypeError(f"parameter {parameter.hint} must be a pointer, i64 or f32, got {parameter.type}")
    return "int64" if parameter.type == i64 else "float32"


def _parameter_names(function: Function) -> list[tuple[str, int]]:
    """The parameters of one `meta.types` share a name, so each is numbered too."""
    seen: Counter[str] = Counter()
    names = []
    for parameter in function.params:
        names.append((parameter.hint, seen[parameter.hint]))
        seen[parameter.hint] += 1
    return names


def _as_python(size: expr.Expr | int, positions: dict[expr.Var, int]) -> str:
    if isinstance(size, int | expr.Constant):
        return str(int(size))
    if size is PROCESSORS:
        return "processors"
    if isinstance(size, expr.Var):
        return f"a[{positions[size]}]"
    if isinstance(size, expr.Cast):
        return _as_python(size.expr, positions)
    if isinstance(size, expr.IfThenElse):
        then, condition, otherwise = (_as_python(e, positions) for e in (size.then_expr, size.cond, size.else_expr))
        return f"({then} if {condition} else {otherwise})"
    return f"({_as_python(size.a, positions)} {_OPERATORS[type(size)]} {_as_python(size.b, positions)})"


def _map_as_python(tensor_map: TensorMap, positions: dict[expr.Var, int]) -> str:
    axes = ("".join(f"{_as_python(size, positions)}, " for size in part) for part in tensor_map.axes)
    return "({}, ({}), ({}), ({}))".format(_as_python(tensor_map.start, positions), *axes)


def _describe(function: Function, name: str, signature: list[tuple[str, int]], maps: Sequence[TensorMap]) -> Stage:
    arguments = [signature.index(parameter) for parameter in _parameter_names(function)]
    positions = dict(zip(function.params, arguments, strict=True))
    blocks = _as_python(function.attrs.get("cuda.grid_dim", 1), positions)
    threads, shared_bytes = function.attrs.get("cuda.block_dim", 1), function.attrs.get("cuda.dynamic_smem_bytes", 0)
    return Stage(name, arguments, blocks, int(threads), int(shared_bytes), [_map_as_python(m, positions) for m in maps])


def lower(stages: Sequence[Function], target: Target) -> Program:
    functions = _with_callees(stages, {})
    module = transforms.lower_with(IRModule(functions=functions), [make_pass() for make_pass in _PASSES])
    printer = PRINTERS[target.kind](module, target)
    signature, kinds = _parameter_names(stages[0]), [_parameter_kind(parameter) for parameter in stages[0].params]
    described = {}
    for stage in stages:
        maps = [variable for variable in collect(stage.body, expr.Var) if isinstance(variable, TensorMap)]
        described[stage.name] = _describe(stage, printer.canonize_funcname(stage.name), signature, maps)
        module.functions[stage.name].params = [*stage.params, *maps]
    source = printer.print_program(list(functions), described)
    table_words = stages[0].params[0].type.words if kinds[0] == "table" else 0
    return Program(source, kinds, list(described.values()), table_words=table_words, names=stages[0].parameter_names)
