"""Has Inductor's Python call our ops as eager code does, past torch's dispatcher, which is half of a small call."""

from collections.abc import Callable
from functools import partial
from typing import Any

from torch._inductor.codegen.custom_extern_kernel_codegen import CUSTOM_EXTERN_KERNEL_CODEGEN, CustomCodegen
from torch._inductor.codegen.wrapper import ExternKernelAllocLine
from torch._inductor.ir import FallbackKernel
from torch._inductor.virtualized import V

from hpex_hidet._ops._core import catalog
from hpex_hidet._ops._core.op import Op


def _write_call(name: str, node: FallbackKernel, writeline: Callable[[Any], None]) -> None:
    if not (V.graph.cpp_wrapper or V.graph.fx_wrapper):
        V.graph.wrapper_code.add_import_once(f"from {catalog.__name__} import definitions as hpex_hidet_ops")
        node.python_kernel_name = f"hpex_hidet_ops[{name!r}]"
    writeline(ExternKernelAllocLine(V.graph.wrapper_code, node))


def call_ops_directly() -> None:
    """It covers the ops that have been imported so far."""
    for name, op in catalog.definitions.items():
        if isinstance(op, Op):
            CUSTOM_EXTERN_KERNEL_CODEGEN[f"torch.ops.{op.registered}"] = CustomCodegen(partial(_write_call, name))
