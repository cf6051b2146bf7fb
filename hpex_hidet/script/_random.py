"""Random numbers, which are pure functions of a seed and an index. So no target or schedule can change them."""

import ast
import functools
import math
from collections.abc import Callable
from typing import Any

import torch
from hidet.ir.expr import Expr
from hidet.ir.func import Function
from hidet.lang import cast, i64, register_tensor, u32
from torch import Tensor

from hpex_hidet._ops._core import seeds
from hpex_hidet.script import _values as values
from hpex_hidet.script._builder import Builder
from hpex_hidet.script._errors import Mistake
from hpex_hidet.script._formats import call_library
from hpex_hidet.script._hidet import scripted
from hpex_hidet.script._intrinsics import INTRINSICS
from hpex_hidet.script._kernel import Kernel
from hpex_hidet.script._loops import product
from hpex_hidet.script._views import View, _flat
from hpex_hidet.script._vocabulary import OutsideKernel, parallel

_FLOAT_BITS = 24


def new_seed(device: torch.device | str) -> Tensor:
    """A seed from torch's generator for `device`, to pass to a kernel. A graph draws another at each replay."""
    return seeds.draw(torch.device(device))


def rand(seed: Any, index: Any) -> Any:
    """A float in [0, 1) that depends only on `seed` and `index`, which is an int or a tuple of ints.

    Outside a kernel the ints may be tensors, which gives a reference the same numbers.
    """
    return _for_tensors("rand", seed, index)


def randn(seed: Any, index: Any) -> Any:
    """As `rand`, from the standard normal distribution."""
    return _for_tensors("randn", seed, index)


def randint(seed: Any, index: Any) -> Any:
    """As `rand`, an int in [0, 2**63). Take it `% n` for one below n."""
    return _for_tensors("randint", seed, index)


@scripted
def _philox() -> Function:
    from _hpex_kernels.lib.philox import philox
    from _hpex_kernels.lib.script import script

    @script
    def random_bits(seed: i64, high: i64, low: i64) -> i64:
        words = register_tensor(u32, [4])
        words[0], words[1] = cast(low, u32), cast(low >> 32, u32)
        words[2], words[3] = cast(high, u32), cast(high >> 32, u32)
        philox(words, seed)
        return cast(words[1], i64) << 32 | cast(words[0], i64)

    return random_bits


def _key(builder: Builder, seed: Any) -> Any:
    if not isinstance(seed, View):
        return values.integer("a seed", seed)
    if seed.format.name != "int64":
        raise Mistake(f"a seed must be an int, or the int64 tensor that script.new_seed gives, got {seed.format.name}")
    builder.assume(values.binary(ast.Eq, product(shape := seed.attribute("shape")), 1), "a seed must have one element")
    return seed.load(builder, (0,) * len(shape))


def _bits(builder: Builder, seed: Any, index: Any) -> Expr:
    """64 of them. A counter holds two indices, and the bits for each pair are the key for the next."""
    builder.require_worker("a random number")
    indices = [values.integer("the index of a random number", part) for part in _flat(index)] or [-1]
    bits, indices = _key(builder, seed), [-1] * (len(indices) % 2) + indices
    for pair in zip(indices[::2], indices[1::2], strict=True):
        bits = builder.declare("bits", call_library(_philox(), *(values.convert(int, n) for n in (bits, *pair))))
    return bits


def _fraction(bits: Expr, first: int) -> Expr:
    """Through 32 bits, as AVX2 cannot convert a vector of 64-bit ints."""
    field = values.binary(ast.BitAnd, values.binary(ast.RShift, bits, first), 2**_FLOAT_BITS - 1)
    return values.multiply(values.convert(float, cast(field, "int32")), 2.0**-_FLOAT_BITS)


def _normal(bits: Expr) -> Expr:
    """Box and Muller's transform."""
    radius = values.maths("sqrt", values.multiply(-2.0, values.maths("log", values.subtract(1.0, _fraction(bits, 0)))))
    return values.multiply(radius, values.maths("cos", values.multiply(math.tau, _fraction(bits, 32))))


def _draws(shape: Callable[[Expr], Expr]) -> Callable[..., Expr]:
    return lambda builder, seed, index: shape(_bits(builder, seed, index))


def _refuse_seed(builder: Builder, *_: Any, **__: Any) -> None:
    raise Mistake("call new_seed before the kernel, and pass its result as an argument")


INTRINSICS[rand] = _draws(lambda bits: _fraction(bits, 0))
INTRINSICS[randn] = _draws(_normal)
INTRINSICS[randint] = _draws(lambda bits: values.binary(ast.BitAnd, bits, 2**63 - 1))
INTRINSICS[new_seed] = _refuse_seed


def _fill(seed: Any, indices: Any, out: Any, *, name: str, count: int) -> None:
    draw = rand if name == "rand" else randn if name == "randn" else randint
    for i in parallel(len(out)):
        out[i] = draw(seed, [indices[axis, i] for axis in range(count)])


_filler = functools.cache(lambda: Kernel(_fill))


def _for_tensors(name: str, seed: Any, index: Any) -> Tensor:
    parts = _flat(values.plain(index)) or (-1,)
    device = next((value.device for value in (seed, *parts) if isinstance(value, Tensor)), None)
    if device is None:  # which also makes a kernel write out a helper that has only constants
        raise OutsideKernel(f"outside a kernel, {name}() needs a tensor for its seed or in its index")
    indices = torch.stack(torch.broadcast_tensors(*(torch.as_tensor(part, device=device) for part in parts)))
    out = indices.new_empty(indices.shape[1:], dtype=torch.int64 if name == "randint" else torch.float32)
    _filler()(seed, indices.view(len(parts), out.numel()), out.view(-1), name=name, count=len(parts))
    return out
