"""Prints a user's kernel with the runtime's printers, adding 64-bit counters, `script.h` and safe names."""

import re
from importlib import resources
from typing import Any

from hidet.ir.dtypes import i64
from hidet.ir.expr import Call, Var
from hidet.ir.func import Function
from hidet.ir.stmt import ForStmt
from hidet.ir.type import DataType
from hidet.utils.doc import Doc, NewLine, Text, doc_join
from hidet.utils.namer import Namer

from hpex_hidet._runtime.lowering.codegen import Printer
from hpex_hidet._runtime.lowering.printers import PRINTERS
from hpex_hidet._runtime.program import Stage

_HEADERS = "script.h", "_safety/safety.h", "vocabulary.h"

# Lower-case names that are fine in Python, and are C++'s or our headers'. The base class knows some more.
_TAKEN = re.compile(
    r"alignas|alignof|and_eq|asm|bitand|bitor|catch|co_\w+|compl|concept|const\w+|decltype|dynamic_\w+|enum|explicit|"
    r"expf|expm1f|export|extern|false|fmaf|fmaxf|goto|hidet_\w*|linux|mutable|namespace|noexcept|not_eq|nullptr|"
    r"offsetof|op_\w*|or_eq|protected|reinterpret_cast|requires|sizeof|sqrtf|static_\w+|struct|thread_local|throw|"
    r"true|typedef|typeid|typename|typeof|unix|using|virtual|volatile|xor|xor_eq|\w+_t"
)


def c_name(name: str) -> str:
    if re.fullmatch(r"[a-z][a-z0-9_]*", name) and not _TAKEN.fullmatch(name):
        return name
    return "v_" + re.sub(r"\W", "", name.encode("unicode_escape").decode(), flags=re.ASCII) + "_"


class _SafeNamer(Namer):
    def get_name(self, variable: Var, hint: str | None = None) -> str:
        return super().get_name(variable, None if variable.name else c_name(variable.hint))


class _ForUsers(Printer):
    counter_type = "int64_t"
    is_aliased = False
    """Whether two tensors share memory, so that no pointer can be `__restrict__`."""

    def prelude(self) -> str:
        inline = "" if self.target.is_cpu else f"#define INLINE {self.inline}\n"
        header = "".join((resources.files(__package__) / name).read_text() for name in _HEADERS)
        return f"{super().prelude()}\n#define ON_{self.target.kind.upper()}\n{inline}{header}"

    def print_function(self, function: Function, stage: Stage | None) -> str:
        self.namer = _SafeNamer()
        text = super().print_function(function, stage)
        # Inlined into the loop over threads, it would lose its `__restrict__`.
        return (
            text.replace(self.inline, "static __attribute__((noinline))", 1) if function.kind == "cpu_kernel" else text
        )

    def print_parameters(self, function: Function, stage: Stage | None) -> list[str]:
        if function.kind == "cpu_kernel":
            parameters = [str(self.param_declare(parameter)) for parameter in function.params]
        else:
            parameters = super().print_parameters(function, stage)
        return [text.replace(" __restrict__ ", "") for text in parameters] if self.is_aliased else parameters

    def scalar_literal(self, value: Any, dtype: DataType) -> Doc:
        if dtype != i64:
            return Text(f"({text})") if (text := str(super().scalar_literal(value, dtype)))[0] == "-" else Text(text)
        suffix = "LL" if self.target.kind == "cuda" else "L"
        if value == -(2**63):  # its magnitude has no literal
            return Text(f"(~{~value}{suffix})")
        return Text(f"{value}{suffix}" if value >= 0 else f"({value}{suffix})")

    def visit_Call(self, call: Call) -> Doc:
        if not call.func_var.name.startswith("script::"):
            return super().visit_Call(call)
        return Text(f"{call.func_var.name}(") + doc_join([self(argument) for argument in call.args], ", ") + ")"

    def visit_ForStmt(self, loop: ForStmt) -> Doc:
        counter, extent = self(loop.loop_var), self(loop.extent)
        pragma = self.pragma(loop.attr, str(extent))
        head = NewLine() + f"for ({self.counter_type} {counter} = 0; {counter} < {extent}; ++{counter}) {{"
        return (NewLine() + pragma if pragma else Doc()) + head + self(loop.body).indent() + NewLine() + "}"


USER_PRINTERS = {kind: type(base.__name__, (_ForUsers, base), {}) for kind, base in PRINTERS.items()}
