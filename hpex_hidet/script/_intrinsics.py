"""What our vocabulary, Python's built-ins and `math` do inside a kernel."""

import ast
import dataclasses
import functools
import itertools
import math
from collections.abc import Callable
from typing import Any

from hidet import lang
from hidet.ir.expr import Expr
from hidet.ir.mapping import TaskMapping
from hidet.lang import cuda

from hpex_hidet.script import _loops as loops
from hpex_hidet.script import _reductions as reductions
from hpex_hidet.script import _values as values
from hpex_hidet.script import _vocabulary as vocabulary
from hpex_hidet.script._builder import Builder, Place
from hpex_hidet.script._errors import Mistake
from hpex_hidet.script._formats import format_of
from hpex_hidet.script._views import View, new_array

MOST_UNROLLED = 4096

INTRINSICS: dict[Any, Callable[..., Any]] = {}
"""Each takes the builder, and then the call's arguments."""
SPECIAL_FORMS: dict[Any, Callable[[Any, ast.Call], Any]] = {}
"""Each takes the reader and the call's syntax, as it decides where and how often its arguments are read."""


def _means(*functions: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    def register(meaning: Callable[..., Any]) -> Callable[..., Any]:
        INTRINSICS.update(dict.fromkeys(functions, meaning))
        return meaning

    return register


def operate(builder: Builder, op: type, a: Any, b: Any) -> Any:
    builder.check_operands(op, a, b)
    return values.binary(op, a, b)


def _sizes(shape: tuple[Any, ...]) -> tuple[tuple[Any, ...], bool]:
    """From sizes or one tuple of them. Also whether the loop's index is a tuple."""
    is_packed = len(shape) == 1 and isinstance(shape[0], tuple)
    sizes = tuple(values.integer("a size", size) for size in (shape[0] if is_packed else shape))
    return sizes, is_packed or len(sizes) != 1


def _thread_count(threads: Any, multiple: int) -> int:
    count = values.constant_integer("threads", threads)
    if count > loops.MOST_THREADS or count % multiple:
        wanted = f" and a multiple of {multiple}" if multiple > 1 else ""
        raise Mistake(f"threads must be at most {loops.MOST_THREADS}{wanted}, got {count}")
    return count


def _require_block(builder: Builder, name: str) -> None:
    if builder.place is not Place.THREAD:
        raise Mistake(f"{name}() must be inside a loop over blocks(...), and is {builder.place.value}")


@_means(vocabulary.parallel)
def parallel(builder: Builder, *shape: Any, threads: Any = None) -> loops.Loop:
    threads = None if threads is None else _thread_count(threads, loops.WARP)
    if len(shape) == 1 and isinstance(shape[0], TaskMapping):
        return loops.Parallel((values.plain(shape[0].num_workers),), threads, False, shape[0])
    sizes, is_tuple = _sizes(shape)
    return loops.Parallel(builder.settled("size", sizes), threads, is_tuple)


@_means(vocabulary.blocks)
def blocks(builder: Builder, count: Any, threads: Any) -> loops.Loop:
    return loops.Blocks(values.integer("the count of blocks", count), _thread_count(threads, 1))


@_means(range, lang.range)
def _range(builder: Builder, *bounds: Any) -> Any:
    if not 1 <= len(bounds) <= 3:
        raise Mistake(f"range takes one to three arguments, got {len(bounds)}")
    bounds = tuple(values.integer("a bound of a range", bound) for bound in bounds)
    if not values.varies(bounds):
        return range(*bounds)
    start, stop, step = (0, *bounds, 1) if len(bounds) == 1 else (*bounds, 1)[:3]
    if isinstance(step, int) and step == 0:
        raise Mistake("the step of a range must not be zero")
    return loops.Range(*builder.settled("bound", (start, stop, step)))


@_means(reversed)
def _reversed(builder: Builder, items: Any) -> Any:
    if isinstance(items, loops.Range):
        return dataclasses.replace(items, is_reversed=not items.is_reversed)
    if isinstance(items, Expr | View | loops.Loop):
        raise Mistake(f"reversed takes a range or a sequence, got {values.describe(items)}")
    return items[::-1] if isinstance(items, range) else tuple(reversed(items))


@_means(vocabulary.unrolled, lang.meta.range)
def unrolled(builder: Builder, *shape: Any) -> tuple[Any, ...]:
    sizes, is_tuple = _sizes(shape)
    if (count := math.prod(values.constant_integer("an unrolled size", size, 0) for size in sizes)) > MOST_UNROLLED:
        raise Mistake(f"a loop can be unrolled {MOST_UNROLLED} times at most, got {count}")
    return tuple(itertools.product(*map(range, sizes)) if is_tuple else range(*sizes))


def _mapping(make: Callable[..., TaskMapping], builder: Builder, *shape: Any) -> TaskMapping:
    sizes = builder.settled("size", _sizes(shape)[0])
    return make(*(values.extreme("max", size, 0) if isinstance(size, Expr) else size for size in sizes))


INTRINSICS |= dict.fromkeys([vocabulary.spatial, lang.spatial], functools.partial(_mapping, lang.spatial))
INTRINSICS |= dict.fromkeys([vocabulary.repeat, lang.repeat], functools.partial(_mapping, lang.repeat))


@_means(lang.grid)
def grid(builder: Builder, *shape: Any) -> loops.Loop:
    return loops.Tasks(_mapping(lang.repeat, builder, *shape), 0, _sizes(shape)[1])


@_means(vocabulary.ceil_div)
def ceil_div(builder: Builder, count: Any, unit: Any) -> Any:
    count, unit = values.integer("count", count), values.integer("unit", unit)
    builder.check_operands(ast.Mod, count, unit)
    return loops.ceil_div(count, unit)


@_means(vocabulary.lanes)
def lanes(builder: Builder) -> int:
    return builder.lanes


@_means(vocabulary.register_tensor, lang.register_tensor)
def register_tensor(builder: Builder, dtype: Any, shape: Any, fill: Any = None) -> View:
    return new_array(builder, "array", dtype, shape, fill)


@_means(vocabulary.shared_tensor, lang.shared_tensor)
def shared_tensor(builder: Builder, dtype: Any, shape: Any) -> View:
    _require_block(builder, "shared_tensor")
    return new_array(builder, "array", dtype, shape, is_shared=True)


@_means(vocabulary.syncthreads, cuda.syncthreads)
def syncthreads(builder: Builder) -> None:
    _require_block(builder, "syncthreads")
    builder.barrier()


@_means(vocabulary.shuffle_xor)
def shuffle_xor(builder: Builder, value: Any, distance: Any) -> Expr:
    _require_block(builder, "shuffle_xor")
    kind, distance = values.widest(values.kind(value), int), values.convert(int, values.integer("distance", distance))
    builder.barriers += 1
    return builder.declare("other", values.from_header("shuffle_xor", kind, values.convert(kind, value), distance))


def _conversion(kind: type, builder: Builder, value: Any) -> Any:
    if isinstance(value, View):
        raise Mistake(f"expected a number, got {value.description}")
    return values.convert(kind, value) if isinstance(value, Expr) else kind(value)


INTRINSICS |= {kind: functools.partial(_conversion, kind) for kind in (bool, int, float)}


@_means(lang.cast)
def cast(builder: Builder, value: Any, dtype: Any) -> Expr:
    form = format_of(dtype)
    return form.decode(form.encode(value, builder.target), builder.target)


def _reduction(name: str, builder: Builder, *terms: Any) -> Any:
    """The translator itself reduces a generator."""
    if len(terms) == 1 and values.is_number(terms[0]):
        return reductions.of_lanes(name, terms[0])
    if len(terms) == 1 or name == "sum":
        if not isinstance(terms[0], tuple | range):
            raise Mistake(f"{name} takes numbers, a vector or a generator, got {values.describe(terms[0])}")
        terms = (*(terms[1:] or (0,) * (name == "sum")), *terms[0])
    if not terms:
        raise Mistake(f"{name} needs at least one value")
    return reductions.of_values(name, terms)


INTRINSICS |= {function: functools.partial(_reduction, function.__name__) for function in (sum, max, min)}


@_means(all)
def _all(builder: Builder, items: Any) -> Any:
    return values.both(*map(values.truth, items))


@_means(any)
def _any(builder: Builder, items: Any) -> Any:
    return values.negation(values.both(*map(values.negation, items)))


@_means(abs)
def _abs(builder: Builder, value: Any) -> Any:
    if values.kind(value) in (bool, int):
        return values.extreme("max", value, values.unary(ast.USub, value))
    return values.maths("fabs", value) if isinstance(value, Expr) else abs(value)


@_means(len)
def _len(builder: Builder, value: Any) -> Any:
    return value.attribute("shape")[0] if isinstance(value, View) else len(value)


@_means(pow)
def _pow(builder: Builder, base: Any, exponent: Any) -> Any:
    return operate(builder, ast.Pow, base, exponent)


@_means(divmod)
def _divmod(builder: Builder, a: Any, b: Any) -> tuple[Any, Any]:
    return operate(builder, ast.FloorDiv, a, b), values.binary(ast.Mod, a, b)


@_means(math.prod)
def _prod(builder: Builder, items: Any) -> Any:
    return loops.product(tuple(items))


def _of_floats(function: Callable[..., Any], meaning: Callable[..., Any], builder: Builder, *numbers: Any) -> Any:
    if not values.varies(numbers) and all(map(values.is_number, numbers)):
        return function(*numbers)
    if len(numbers) != (count := 2 if function.__name__ in MATHS_OF_TWO else 1):
        raise Mistake(f"{function.__name__} takes {count} run-time argument{'s' * (count - 1)}, got {len(numbers)}")
    return meaning(*numbers)


MATHS_OF_ONE = [
    *("sqrt", "exp", "exp2", "expm1", "log", "log2", "log10", "log1p", "erf", "erfc", "fabs"),
    *("sin", "cos", "tan", "asin", "acos", "atan", "sinh", "cosh", "tanh"),
]
MATHS_OF_TWO = ["pow", "atan2", "copysign", "fmod"]
_FLOAT_FUNCTIONS: dict[Any, Callable[..., Any]] = {
    **{getattr(math, name): functools.partial(values.maths, name) for name in MATHS_OF_ONE + MATHS_OF_TWO},
    **{getattr(math, name): functools.partial(values.rounded, name) for name in ("floor", "ceil", "trunc")},
    round: functools.partial(values.rounded, "rint"),
    math.isnan: lambda x: values.binary(ast.NotEq, x, x),
    math.isinf: lambda x: values.binary(ast.Eq, values.maths("fabs", x), math.inf),
    math.isfinite: lambda x: values.less(values.maths("fabs", x), math.inf),
}
INTRINSICS |= {function: functools.partial(_of_floats, function, how) for function, how in _FLOAT_FUNCTIONS.items()}
