"""How each target's C++ differs."""

from collections.abc import Mapping
from importlib import resources

from hidet.ir.expr import Var
from hidet.ir.func import Function
from hidet.ir.stmt import AsmStmt, DeclareScope, DeclareStmt, ForStmt, ForStmtAttr
from hidet.ir.type import TensorType
from hidet.utils.doc import Doc, NewLine

from _hpex_kernels.lib.launch import TensorMap
from _hpex_kernels.lib.table import Table
from _hpex_kernels.lib.tiling import has_short_fp8_sums
from hpex_hidet._runtime.lowering.codegen import Printer
from hpex_hidet._runtime.lowering.ptx import ptx_to_cpp
from hpex_hidet._runtime.program import Stage

_TABLE = """template <int N> struct Table {
  int64_t items[N];
  __device__ operator int64_t *() const { return (int64_t *)items; }
};"""
_TENSOR_MAP = """struct __align__(128) TensorMap {
  uint64_t words[16];
  __device__ operator uint8_t *() const { return (uint8_t *)words; }
};"""


class HostPrinter(Printer):
    """Code for the C++ compiler. Its entry points take their arguments as an array of 8-byte slots."""

    infinity, nan = "__builtin_inff()", '__builtin_nanf("")'

    def unpacked_arguments(self, name: str, stage: Stage) -> list[str]:
        """A stage's tensor maps follow the arguments of the first stage, which are the program's."""
        first_map = len(self.first_stage.arguments)
        positions = [*stage.arguments, *range(first_map, first_map + len(stage.tensor_maps))]
        parameters = zip(self.ir_module.functions[name].params, positions, strict=True)
        return [f"*({self(parameter.type)} *)&slots[{position}]" for parameter, position in parameters]


class CpuPrinter(HostPrinter):
    inline, alignment = "INLINE", 64

    def prelude(self) -> str:
        folder = resources.files("_hpex_kernels") / "lib" / "cpu"
        return (
            f"#define LANES {self.target.lanes}\n{(folder / 'x86.h').read_text()}{(folder / 'threads.h').read_text()}"
        )

    def stage_prefix(self, function: Function, stage: Stage) -> str:
        return "static void"

    def print_parameters(self, function: Function, stage: Stage | None) -> list[str]:
        return (["int threads"] if stage else []) + super().print_parameters(function, stage)

    def entry_points(self, stages: Mapping[str, Stage]) -> str:
        calls = (f"  {s.name}(threads, {', '.join(self.unpacked_arguments(name, s))});\n" for name, s in stages.items())
        body = f"run_worker([=](int32_t) {{\n{''.join(calls)}}}, 0);"
        return f'extern "C" void launch(int threads, const uint64_t *slots) {{ {body} }}\n'

    def pragma(self, attribute: ForStmtAttr, extent: str) -> str:
        return f"#pragma GCC unroll {attribute.unroll_factor or 64}" if attribute.unroll else ""

    def visit_ForStmt(self, loop: ForStmt) -> Doc:
        if not loop.attr.parallel:
            return super().visit_ForStmt(loop)
        arguments = f"threads, {self(loop.extent)}, {str(loop.attr.schedule == 'dynamic').lower()}"
        head = NewLine() + f"parallel_for({arguments}, [=](int32_t {self(loop.loop_var)}) {{"
        return head + self(loop.body).indent() + NewLine() + "});"


class CudaPrinter(Printer):
    inline, alignment = "static __device__ __forceinline__", 16
    infinity, nan = "__uint_as_float(0x7f800000u)", "__uint_as_float(0x7fffffffu)"

    def prelude(self) -> str:
        sizes = {8: "char", 16: "short", 32: "int", 64: "long long"}
        types = [f"typedef signed {c} int{bits}_t; typedef unsigned {c} uint{bits}_t;" for bits, c in sizes.items()]
        # A swizzle repeats every eight lines of 128 bytes, and Hopper's hardware takes them from the address.
        structs, alignment = ([_TABLE, _TENSOR_MAP], 1024) if self.target.is_hopper else ([_TABLE], 128)
        return "\n".join([*types, *structs, f"extern __shared__ __align__({alignment}) uint8_t dynamic_shared[];"])

    def stage_prefix(self, function: Function, stage: Stage) -> str:
        blocks = f", {function.attrs['cuda.min_blocks']}" if "cuda.min_blocks" in function.attrs else ""
        return f'extern "C" __global__ void __launch_bounds__({stage.threads}{blocks})'

    def print_parameters(self, function: Function, stage: Stage | None) -> list[str]:
        if stage:
            return [self.print_kernel_parameter(parameter) for parameter in function.params]
        return super().print_parameters(function, stage)

    def print_kernel_parameter(self, parameter: Var) -> str:
        if isinstance(parameter.type, Table):  # without the attribute, each thread would copy it to its stack
            return f"const __grid_constant__ Table<{parameter.type.words}> {self(parameter)}"
        if isinstance(parameter, TensorMap):
            return f"const __grid_constant__ TensorMap {self(parameter)}"
        # `__restrict__` lets inputs load through the read-only cache, so no output may alias an argument.
        return str(self.param_declare(parameter))

    def pragma(self, attribute: ForStmtAttr, extent: str) -> str:
        return f"#pragma unroll {attribute.unroll_factor or ''}" if attribute.unroll else ""


class EmulatorPrinter(HostPrinter):
    """The CUDA program, with its PTX and its shared memory turned into calls to the emulator."""

    inline, alignment = "static", 16
    static_shared_bytes = 0

    def prelude(self) -> str:
        folder = resources.files("hpex_hidet._runtime.emulator")
        headers = (folder / "simt.h").read_text() + (folder / "cuda_names.h").read_text()
        return f"#define SHORT_FP8_SUMS {int(has_short_fp8_sums(self.target))}\n{headers}"

    def stage_prefix(self, function: Function, stage: Stage) -> str:
        return "static void"

    def entry_points(self, stages: Mapping[str, Stage]) -> str:
        return "".join(
            f'extern "C" void launch_{stage.name}(const uint64_t *slots) {{\n'
            f"  {stage.name}({', '.join(self.unpacked_arguments(name, stage))});\n}}\n"
            for name, stage in stages.items()
        )

    def visit_AsmStmt(self, statement: AsmStmt) -> Doc:
        operands = [str(self(operand)) for operand in (*statement.output_exprs, *statement.input_exprs)]
        return NewLine() + ptx_to_cpp(statement.template_string, operands)

    def visit_DeclareStmt(self, statement: DeclareStmt) -> Doc:
        kind, name = statement.var.type, self(statement.var)
        if statement.scope == DeclareScope.Shared:
            offset, size = self.static_shared_bytes, int(kind.storage_bytes())
            self.static_shared_bytes += -(-size // self.alignment) * self.alignment
            array = f"{self(kind.dtype)} (*)[{self(kind.shape[0])}]"
            return NewLine() + f"auto &{name} = *({array})simt::static_shared({offset}, {size});"
        declaration = super().visit_DeclareStmt(statement)
        if isinstance(kind, TensorType) and statement.init is None:
            declaration += f" __builtin_memset({name}, simt::POISON, sizeof {name});"
        return declaration


PRINTERS = {"cpu": CpuPrinter, "cuda": CudaPrinter, "emulator": EmulatorPrinter}
