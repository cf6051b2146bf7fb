"""Answers for the first tries of people who come from Triton or stock Hidet."""

from types import ModuleType
from typing import Any

from hidet.ir.primitives.cuda.vars import dim3

from hpex_hidet.script._errors import Mistake

GUIDE = "see docs/from-triton.md"

_ADVICE = {
    "jit": "decorate the function with @script.kernel",
    "autotune Config": "give @script.kernel a `space`, and call the kernel's `tune`",
    "constexpr": "a keyword-only parameter is a compile-time constant",
    "program_id num_programs": "loop over parallel(...), which sets the grid and gives each worker its index",
    "threadIdx blockIdx blockDim gridDim": "write `for block, thread in blocks(count, threads)`, or use parallel(...)",
    "load store make_block_ptr advance": "index or slice the tensor, as in `y[i] = x[i]`",
    "arange zeros full where": "script.{name} makes a tile",
    "static_range": "loop over unrolled(n)",
    "cdiv": "use script.ceil_div",
    "dot mma_sync ldmatrix wgmma_async": "multiply tiles with `@`, which uses the tensor cores",
    "trans": "write tile.T",
    "sum max min maximum minimum abs": "use Python's sum, max, min and abs",
    "exp exp2 log log2 sqrt rsqrt sin cos tanh erf sigmoid floor ceil": "use the functions of `math`",
    "argmax argmin": "write script.{name}(x[j] for j in parallel(n))",
    "cumsum cumprod associative_scan": "write `for j, total in script.scan(x[j] for j in parallel(n))`",
    "atomic_add atomic_max atomic_min": "write script.{name}(tensor, index, value)",
    "atomic_cas": "write script.atomic_cas(tensor, index, expected, value)",
    "rand randn randint": "write script.{name}(seed, index)",
    "device_print static_print printf": "use print",
    "device_assert static_assert": "use assert",
    "debug_barrier": "use script.syncthreads() inside blocks(...)",
    "float32 float16 bfloat16 int64 int32": "use torch.{name}",
}
_ADVICE_FOR = {name: advice.format(name=name) for names, advice in _ADVICE.items() for name in names.split()}


def advice(name: str) -> str:
    """To add to a message about a name that means nothing here. It is empty unless Triton or Hidet has the name."""
    if name in ("tl", "triton"):
        return f"; a kernel has none of Triton's names ({GUIDE})"
    return f"; {_ADVICE_FOR[name]} ({GUIDE})" if name in _ADVICE_FOR else ""


def _refusal(owner: str, name: str) -> Mistake:
    return Mistake(f"a kernel cannot use {owner}'s {name}{advice(name) or f' ({GUIDE})'}")


def refuse_attribute(owner: Any, name: str) -> None:
    if isinstance(owner, ModuleType) and owner.__name__.partition(".")[0] == "triton":
        raise _refusal("Triton", name)
    if isinstance(owner, dim3):
        raise _refusal("CUDA", owner.x.name.removesuffix(".x"))


def refuse_function(function: Any) -> None:
    """Before its arguments are read, for Hidet's `~x[i]` would be reported first."""
    module = str(getattr(function, "__module__", ""))
    if module.startswith(("triton.", "hidet.ir.primitives.")) and not isinstance(function, type):
        raise _refusal(module.partition(".")[0].title(), getattr(function, "__name__", "function"))
