"""Changes to an integer that any number of workers may make at once, on every target. They order no other access."""

from hidet.lang import boolean, i32, i64, u32, void

from _hpex_kernels.lib.script import primitive, script

_ADD = "__atomic_fetch_add(a, b, __ATOMIC_RELAXED)"

fetch_add = primitive("fetch_add", [~i32, i32], i32, _ADD, sm_="atomicAdd(a, b)")
"""Returns what the place held."""
add_to_long = primitive(
    "add_to_long", [~i64, i64], void, f"(void){_ADD}", sm_="(void)atomicAdd((uint64_t *)a, (uint64_t)b)"
)
exchange = primitive(
    "exchange", [~i32, i32], i32, "__atomic_exchange_n(a, b, __ATOMIC_RELAXED)", sm_="atomicExch(a, b)"
)

_peek = primitive("peek", [~u32], u32, "__atomic_load_n(a, __ATOMIC_RELAXED)", sm_="*a")
# A CPU has no atomic maximum. Where its exchange fails, `b` learns what the place holds.
_try_raising = primitive(
    "try_raising",
    [~u32, ~u32, u32],
    boolean,
    "__atomic_compare_exchange_n(a, b, c, true, __ATOMIC_RELAXED, __ATOMIC_RELAXED)",
    sm_="(atomicMax(a, c), true)",
)


@script
def raise_to(place: ~u32, least: u32):
    """The place only grows, so most callers see at a glance that they need no atomic operation."""
    seen = _peek(place)
    while seen < least and not _try_raising(place, ~seen, least):
        pass
