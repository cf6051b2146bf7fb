"""Prints lowered Hidet IR as C++ that needs none of Hidet's headers or libraries."""

import math
from collections.abc import Mapping, Sequence

from hidet.backend.codegen import Codegen
from hidet.ir.dtypes import f32
from hidet.ir.expr import Call, Var
from hidet.ir.func import Function
from hidet.ir.module import IRModule
from hidet.ir.stmt import ForStmt, ForStmtAttr
from hidet.ir.type import DataType, TensorType
from hidet.utils.doc import Doc, NewLine, Text
from hidet.utils.namer import Namer

from _hpex_kernels.kernel import Target
from _hpex_kernels.lib.script import PRIMITIVES
from hpex_hidet._runtime.program import Stage

# Names that are fine in Python and taken in C++ or in our headers.
_RESERVED = (
    "auto bool case char const default delete do double float friend halves inline int integers long new octets "
    "operator private public register short signed static switch template this threads union unsigned vec void words"
)


class Printer(Codegen):
    """What the targets share. Each subclass adds its prelude, its entry points and its pragmas."""

    inline: str
    alignment: int
    infinity: str
    nan: str

    def __init__(self, module: IRModule, target: Target) -> None:
        super().__init__()
        self.ir_module, self.target = module, target
        self.function_names: dict[str, str] = {}
        self.function_namer = Namer()
        self.used_primitives: set[str] = set()

    def prelude(self) -> str:
        raise NotImplementedError

    def stage_prefix(self, function: Function, stage: Stage) -> str:
        raise NotImplementedError

    def entry_points(self, stages: Mapping[str, Stage]) -> str:
        return ""

    def pragma(self, attribute: ForStmtAttr, extent: str) -> str:
        return ""

    def print_program(self, order: Sequence[str], stages: Mapping[str, Stage]) -> str:
        self.first_stage = next(iter(stages.values()))
        functions = [self.print_function(self.ir_module.functions[name], stages.get(name)) for name in order]
        primitives = "\n".join(self.print_primitive(name) for name in sorted(self.used_primitives))
        return "\n\n".join([self.prelude(), primitives, *functions, self.entry_points(stages)])

    def print_primitive(self, name: str) -> str:
        primitive = PRIMITIVES[name]
        parameters = ", ".join(f"{self(kind)} {name}" for kind, name in zip(primitive.parameters, "abcd", strict=False))
        expression = primitive.expression_for(self.target.arch)
        return f"{self.inline} {self(primitive.result)} {name}({parameters}) {{ return {expression}; }}"

    def print_function(self, function: Function, stage: Stage | None) -> str:
        self.namer.clear()
        self.namer.name_id_clock.update(dict.fromkeys(_RESERVED.split(), 0))
        linkage = "static __attribute__((noipa))" if "cpu.out_of_line" in function.attrs else self.inline
        prefix = self.stage_prefix(function, stage) if stage else f"{linkage} {self(function.ret_type)}"
        parameters = ", ".join(self.print_parameters(function, stage))
        return f"{prefix} {self.canonize_funcname(function.name)}({parameters}) {{{self(function.body).indent()}\n}}"

    def print_parameters(self, function: Function, stage: Stage | None) -> list[str]:
        # Hidet would mark every pointer `__restrict__`, which is untrue of a helper's: two may share a tile.
        return [str(self.local_var_declare(parameter)) for parameter in function.params]

    def canonize_funcname(self, name: str) -> str:
        """Drops the serial number that `script` added, so that the source does not depend on earlier requests."""
        if name not in self.function_names:
            self.function_names[name] = self.function_namer.get_name(name, hint=f"hidet_{name.rpartition('_')[0]}")
        return self.function_names[name]

    def local_var_declare(self, variable: Var) -> Doc:
        declaration = super().local_var_declare(variable)
        if isinstance(variable.type, TensorType):
            declaration += f" __attribute__((aligned({self.alignment})))"
        return declaration

    def scalar_literal(self, value: float, dtype: DataType) -> Doc:
        if dtype == f32 and not math.isfinite(value):
            return Text(self.nan if math.isnan(value) else self.infinity if value > 0 else f"(-{self.infinity})")
        return super().scalar_literal(value, dtype)

    def visit_DataType(self, dtype: DataType) -> Doc:
        return Text(dtype.name) if dtype.name in ("vec", "words") else super().visit_DataType(dtype)

    def visit_Call(self, call: Call) -> Doc:
        if call.func_var.name in PRIMITIVES:
            self.used_primitives.add(call.func_var.name)
        return super().visit_Call(call)

    def visit_ForStmt(self, loop: ForStmt) -> Doc:
        counter, extent = self(loop.loop_var), self(loop.extent)
        pragma = self.pragma(loop.attr, str(extent))
        head = NewLine() + f"for (int32_t {counter} = 0; {counter} < {extent}; ++{counter}) {{"
        return (NewLine() + pragma if pragma else Doc()) + head + self(loop.body).indent() + NewLine() + "}"
