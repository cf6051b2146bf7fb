"""A tile means what the same matrix means in torch, padded with zeros."""

import functools
import math
import runpy

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from hpex_hidet import script, tuning
from hpex_hidet.script import arange, ceil_div, full, parallel, where, zeros
from places import ROOT

fp32, bf16, fp16 = torch.float32, torch.bfloat16, torch.float16
FIXTURE_IS_SHARED = hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@functools.cache
def example(name):
    names = runpy.run_path(str(ROOT / "examples" / "kernels" / f"{name}.py"))
    return names[name], names["reference"]


def laid_out(make, layout, rows, columns, dtype):
    if layout == "transposed":
        return make.normal(columns, rows, dtype=dtype).T
    if layout == "stepped":
        return make.normal(2 * rows, 3 * columns, dtype=dtype)[::2, ::3]
    if layout == "shifted":
        return make.normal(rows, columns + 3, dtype=dtype)[:, 3:]
    return make.normal(rows, columns, dtype=dtype)


@script.kernel
def matmul(a, b, c):
    (m, k), n = a.shape, b.shape[1]
    for i, j in script.parallel(script.ceil_div(m, 64), script.ceil_div(n, 64)):
        total = script.zeros(64, 64)
        for p in range(0, k, 32):
            total += a[i * 64 : i * 64 + 64, p : p + 32] @ b[p : p + 32, j * 64 : j * 64 + 64]
        c[i * 64 : i * 64 + 64, j * 64 : j * 64 + 64] = total


SIZES = st.integers(2, 140) | st.sampled_from([64, 72, 128])


@pytest.mark.parametrize(
    ("dtype", "layout"),
    [
        (fp32, "dense"),
        (bf16, "transposed"),
        slow(fp16, "shifted"),
        slow(fp32, "transposed"),
        slow(bf16, "dense"),
        slow(bf16, "stepped"),
    ],
)
@FIXTURE_IS_SHARED
@hypothesis.given(m=SIZES, k=SIZES, n=SIZES)
def test_matmul(make, dtype, layout, m, k, n):
    a, b, c = (laid_out(make, layout, *shape, dtype) for shape in [(m, k), (k, n), (m, n)])
    matmul.check(torch.matmul, a, b, c, tolerance=1e-6)  # TF32 would err 300 times as much


@pytest.mark.parametrize(("m", "k", "n"), [(0, 3, 2), (3, 0, 2), (1, 1, 1)])
def test_matmul_of_next_to_nothing(make, m, k, n):
    a, b, c = (make.normal(*shape, dtype=fp32) for shape in [(m, k), (k, n), (m, n)])
    matmul(a, b, c)
    torch.testing.assert_close(c, a @ b)


@script.kernel
def move(x, y, top, left, to_top, to_left):
    for _ in parallel(1):
        y[to_top : to_top + 20, to_left : to_left + 24] = x[top : top + 20, left : left + 24]


CORNERS = st.integers(0, 35) | st.sampled_from([0, 8, 2**62, 2**63 - 1])


@FIXTURE_IS_SHARED
@hypothesis.given(corners=st.tuples(*[st.integers(0, 31)] * 4) | st.tuples(*[CORNERS] * 4))
def test_a_tile_reads_zeros_and_writes_nothing_past_the_edges(make, corners):
    x, around = make.normal(30, 32, dtype=fp32), make.normal(50, 52, dtype=fp32)
    expected, (top, left, to_top, to_left) = around.clone(), corners
    for i, j in ((i, j) for i in range(20) for j in range(24) if to_top + i < 30 and to_left + j < 32):
        is_inside = top + i < 30 and left + j < 32
        expected[10 + to_top + i, 10 + to_left + j] = x[top + i, left + j] if is_inside else 0
    move(x, around[10:40, 10:42], *corners)
    assert torch.equal(around, expected)


@script.kernel
def arithmetic(x, y, out, *, m, n, threads):
    for _ in parallel(1, threads=threads):
        a, b = x[:m, :n], y[:m, :n]
        rows, columns = arange(m).T, arange(n)
        out[0, :m, :n] = -a * 2 + b / (1 + abs(a)) - a**2 + math.tanh(b) + math.exp(a) + math.exp2(b)
        out[1, :m, :n] = where((rows >= columns) & ~(a > b), max(a, b, 0.5), (rows * 3 + columns) % 5)
        out[2, :m, :n] = a - a.max(1) + (a * b).sum(1) * b.min(-1)
        out[3, :m, :n] = a.sum(0) + (b + 1).max(0) + (a > 0).sum(0) + (a > 0).sum(1)
        out[4, :m, :n] = (a + 9).min() + (b - 9).max() + a.sum()
        out[5, :m, :n] = ((a + b).T * a.sum(1).T + (a > b).T).T
        out[6, :m, :n] = x[None, 0, :n] * y[:m, 0, None] + (a * 3).to(torch.bfloat16) + (b * 3).to(torch.int32)


def arithmetic_in_torch(x, y):
    a, b = (each if each.dtype == torch.float64 else each.float() for each in (x, y))
    rows, columns = (torch.arange(size, device=x.device) for size in x.shape)
    rows, kept = rows[:, None], {"keepdim": True}
    results = [
        -a * 2 + b / (1 + abs(a)) - a**2 + b.tanh() + a.exp() + b.exp2(),
        torch.where((rows >= columns) & ~(a > b), a.maximum(b).clamp(min=0.5), (rows * 3 + columns) % 5),
        a - a.amax(1, **kept) + (a * b).sum(1, **kept) * b.amin(1, **kept),
        a.sum(0) + (b + 1).amax(0) + (a > 0).sum(0) + (a > 0).sum(1, **kept),
        ((a + 9).min() + (b - 9).max() + a.sum()).expand(x.shape),
        (a + b) * a.sum(1, **kept) + (a > b),
        a[0] * b[:, :1] + (a.float() * 3).bfloat16() + (b.float() * 3).int(),
    ]
    return torch.stack(results)


@pytest.mark.parametrize(
    ("m", "n", "dtype", "layout", "threads"),
    [
        (37, 21, fp32, "dense", None),
        slow(64, 32, bf16, "transposed", 32),
        slow(1, 40, fp16, "stepped", 64),
        slow(70, 1, fp32, "dense", 256),
    ],
)
def test_arithmetic_masks_reductions_and_transposes(make, m, n, dtype, layout, threads):
    x, y = (laid_out(make, layout, m, n, dtype) for _ in range(2))
    arithmetic.check(arithmetic_in_torch, x, y, make.normal(7, m, n, dtype=fp32), m=m, n=n, threads=threads)


@script.kernel
def products(x, y, out, *, m, k, n, threads):
    """Each operand is loaded or computed, either way round. `+ 1` makes the padding of a computed one count."""
    for _ in parallel(1, threads=threads):
        a, b = x[:m, :k], y[:k, :n]
        out[0, :m, :n] = a @ b
        out[1, :m, :n] = (b.T @ a.T).T
        out[2, :m, :n] = (a + 1).to(x.dtype) @ y[:k, :n] + a.sum(1)
        out[3, :m, :n] = (a + 1) @ (b + 1)
        out[4, :m, :n] += ((b.T + 1).to(y.dtype) @ x[:m, :k].T).T


def products_in_torch(x, y, out):
    a, b = (each.to(out.dtype) for each in (x, y))
    return torch.stack([a @ b, a @ b, (a + 1) @ b + a.sum(1, keepdim=True), (a + 1) @ (b + 1), out[4] + a @ (b + 1)])


def check_products(make, m, k, n, dtypes, layouts, threads):
    """Small whole numbers make every sum exact."""
    x = laid_out(make, layouts[0], m, k, dtypes[0]).mul_(3).round_()
    y = laid_out(make, layouts[1], k, n, dtypes[1]).mul_(3).round_()
    out = make.normal(5, m, n, dtype=fp32).round()
    expected = products_in_torch(x, y, out)
    products(x, y, out, m=m, k=k, n=n, threads=threads)
    torch.testing.assert_close(out, expected, rtol=0, atol=0)


def test_products_of_awkward_shapes(make):
    check_products(make, 23, 18, 40, (bf16, bf16), ("dense", "dense"), None)


@pytest.mark.slow
@hypothesis.settings(FIXTURE_IS_SHARED, max_examples=6, phases=[hypothesis.Phase.generate])
@hypothesis.given(
    sizes=st.tuples(*[st.sampled_from([48, 1, 7, 16, 33, 64])] * 3),
    dtypes=st.sampled_from([(fp32, fp32), (bf16, bf16), (fp16, fp16), (bf16, fp32), (fp16, bf16)]),
    layouts=st.tuples(*[st.sampled_from(["transposed", "dense", "shifted"])] * 2),
    threads=st.sampled_from([32, 128, 256]),
)
def test_products_of_any_shapes(make, sizes, dtypes, layouts, threads):
    check_products(make, *sizes, dtypes, layouts, threads)


def cleared(x):
    x[:8, :8] = zeros(8, 8) @ zeros(8, 8)
    return 1


@script.kernel
def in_order(x, out, turns):
    for _ in parallel(1):
        loaded = x[:8, :8]
        a, b = loaded * 1, full(8, 8, 1.0)
        for turn in range(turns):
            before = a
            a = a + a.T
            a += a @ b
            if turn % 2:
                a, b = b, a - before
        out[0, :8, :8], out[1, :8, :8] = a, b
        x[1:9, :8] = x[:8, :8].T
        out[2, :8, :8] = x[:8, :8] + cleared(x)
        out[3, :8, :8] = sum([loaded, x[:8, :8]])


def test_a_tile_keeps_its_value_whatever_changes_later(make):
    x, out = make.normal(9, 8, dtype=fp32).round(), make.normal(4, 8, 8, dtype=fp32)
    a, b, shifted = x[:8], torch.ones_like(x[:8]), torch.cat([x[:1], x[:8].T])
    for turn in range(3):
        before = a
        a = a + a.T
        a = a + a @ b
        if turn % 2:
            a, b = b, a - before
    expected = torch.stack([a, b, shifted[:8] + 1, x[:8]])
    in_order(x, out, 3)
    assert torch.equal(out, expected)


def bumped(corner):
    corner[0] += 8
    return 1


def test_a_tile_keeps_its_seed_its_corner_and_what_an_atomic_changes(make):
    @script.kernel
    def changing(seed, corner, x, out):
        for _ in parallel(1):
            kept = script.rand(seed, (arange(8).T, arange(8))) < 0.5
            seed[0] += 1
            out[0, :8, :8] = kept
            out[1, :8, :8] = x[:8, :8] + script.atomic_add(x, (0, 0), 1.0)
            x[corner[0] : corner[0] + 8, :8] += bumped(corner)

    x, out = make.normal(16, 8, dtype=fp32).round(), make.normal(2, 8, 8, dtype=fp32)
    numbers, expected = torch.arange(8, device=x.device), x.clone()
    kept, added = script.rand(5, (numbers[:, None], numbers)) < 0.5, x[:8] + x[0, 0]
    expected[0, 0] += 1
    expected[:8] += 1
    changing(numbers.new_tensor([5]), numbers.new_tensor([0]), x, out)
    assert torch.equal(out, torch.stack([kept, added])) and torch.equal(x, expected)


def test_what_is_added_to_a_product_broadcasts(make):
    @script.kernel
    def biased(a, b, out):
        for _ in parallel(1):
            out[0, :20, :20] = a[:20, :20] @ b[:20, :20] + b[None, 0, :20]
            out[1, :20, :20] = a[:20, 0, None] + a[:20, :20] @ b[:20, :20]
            out[2, :20, :20] = a[:20, :20] @ b[:20, :20] + a[:1, :20] @ b[:20, :20]

    def reference(a, b):
        return torch.stack([a @ b + addend for addend in (b[0], a[:, :1], a[:1] @ b)])

    biased.check(reference, *(make.normal(*shape, dtype=fp32) for shape in [(20, 20), (20, 20), (3, 20, 20)]))


def test_whole_numbers_and_what_is_not_finite(make):
    @script.kernel
    def mixed(x, whole, floats, ints, divisor):
        for _ in parallel(1):
            t, n = x[:5, :19], whole[:5, :19]
            floats[0, :5, :19], floats[1, :5, :19] = t.max(1) + t.min(0), math.floor(t) * 2.0
            ints[:5, :19] = n // divisor + n % -3 + (n.T * 2**33).T + n.sum() + n.to(torch.int8) + 7 // (n - n)

    x = make.normal(5, 19, dtype=fp32)
    whole, floats, ints = (x * 200).short(), make.normal(2, 5, 19, dtype=fp32), x.long()
    x[1, 2], x[2, 18], x[3, 0], n = math.nan, -math.inf, 1e30, whole.long()
    mixed(x, whole, floats, ints, 7)
    torch.testing.assert_close(floats, torch.stack([x.amax(1, True) + x.amin(0), x.floor() * 2]), equal_nan=True)
    assert torch.equal(ints, n // 7 + n % -3 + n * 2**33 + n.sum() + n.to(torch.int8))


def test_a_long_hash_of_indices_stays_short():
    def mixed(bits, rounds):
        return mixed((bits ^ bits >> 7) * 31 & 0xFFFF, rounds - 1) if rounds else bits

    @script.kernel
    def hashed(out):
        for _ in parallel(1):
            out[:1, :8] = mixed(mixed(arange(8), 12), 12)

    hashed(out := torch.zeros(1, 8, dtype=torch.int64))
    assert torch.equal(out[0], mixed(torch.arange(8), 24))


def test_an_array_joins_tiles_to_loops_over_elements(make):
    @script.kernel
    def reversed_rows(x, keep, y):
        for head, i in parallel(x.shape[1], ceil_div(len(x), 16)):
            array, other = script.register_tensor(float, [16, 8]), script.register_tensor(float, [16, 8])
            array[:, :] = where(keep[16 * i : 16 * (i + 1), :8], x[16 * i : 16 * (i + 1), head, :8], 0)
            for row, column in parallel(16, 8):
                other[row, column] = array[row, 7 - column]
            y[16 * i : 16 * i + 16, head, :8] = other[:, :] @ (arange(8) == arange(8).T).to(float)

    x = make.normal(37, 3, 8, dtype=fp32)
    reversed_rows.check(lambda x, keep: (x * keep[:, None]).flip(-1), x, x[:, 0] > 0, torch.empty_like(x))


@pytest.mark.slow
def test_fp8_tiles_and_random_ones(make):
    @script.kernel
    def dropped_product(a, b, c):
        for _ in parallel(1):
            c[:32, :32] = (a[:32, :32] @ b[:32, :32]) * (script.rand(5, (arange(32).T, arange(32))) < 0.5)

    a, b, c = (make.normal(20, 20, dtype=dtype) for dtype in (bf16, fp32, fp32))
    a, b, numbers = a.to(torch.float8_e4m3fn), b.to(torch.float8_e5m2), torch.arange(20, device=c.device)
    dropped_product(a, b, c)
    torch.testing.assert_close(c, a.float() @ b.float() * (script.rand(5, (numbers[:, None], numbers)) < 0.5))


@pytest.mark.parametrize("base", ["exp", slow("exp2")])
def test_the_exponential_over_its_whole_range(make, base):
    function = getattr(math, base)

    @script.kernel
    def exponential(x, y):
        for _ in parallel(1):
            y[:64, :64] = function(x[:64, :64])

    x = make.normal(64, 64, dtype=fp32)
    x.view(-1).copy_(torch.linspace(-150, 150, 4096))
    x[0, :5] = torch.tensor([math.inf, -math.inf, math.nan, 0, 88.72])
    exponential(x, y := torch.empty_like(x))
    torch.testing.assert_close(y, getattr(x.double(), base)().float(), rtol=4e-7, atol=2.0**-125, equal_nan=True)


@pytest.mark.parametrize("dtype", [bf16, slow(fp32), slow(fp16)])
def test_the_fused_linear_example(make, dtype):
    kernel, reference = example("fused_linear")
    kernel.check(reference, *(make.normal(*shape, dtype=dtype) for shape in [(270, 264), (70, 264), (70,), (270, 70)]))


@pytest.mark.parametrize(("dtype", "width"), [(bf16, 64), slow(fp32, 64), slow(fp16, 80)])
def test_the_flash_attention_example(make, dtype, width):
    kernel, reference = example("flash_attention")
    for tokens in 1, 150:
        q, k, v, out = (make.normal(1, tokens, 2, width, dtype=dtype).transpose(1, 2) for _ in range(4))
        kernel.check(reference, q * 3, k, v, out, width=width)


def test_the_attention_example_is_short():
    assert len((ROOT / "examples" / "kernels" / "flash_attention.py").read_text().splitlines()) < 50


HEAD = """\
import math, torch
from hpex_hidet.script import *
@kernel
def mine(x, whole, out):
    for i in parallel(len(x)):
"""
MISTAKES = [
    ("out[:8, :8] = x[:8, :4] @ x[:8, :8]", "as many columns on its left as rows on its right, got 8 x 4 and 8 x 8"),
    ("out[:8, :8] = x[:8, :8] + x[:8, :4]", "same size or 1 on each axis, got 8 x 8 and 8 x 4"),
    ("out[:8, :4] = x[:8, :8]", "this part of out is 8 x 4, got a tile of 8 x 8"),
    ("out[:8, :] = 0", "extent must be known at compile time"),
    ("out[:i, :8] = 0", "extent must be known at compile time"),
    ("out[8:4, :8] = 0", "extent must be at least 1, got -4"),
    ("out[-8:-4, :8] = 0", "does not count from the end"),
    ("out[:8:2, :8] = 0", "cannot have a step"),
    ("out[0, :8, :8] = 0", "out has 2 axes, got 3 indices"),
    ("out[:8, :8] = x[0, :7]", r"x\[None, j : j \+ 64\]"),
    ("out[:8, :8] = x @ x", "`@` takes tiles of floats"),
    ("out[:8, :8] = whole[:8, :8] @ x[:8, :8]", "`@` takes tiles of floats"),
    ("whole[:8, :8] = x[:8, :8]", "would cut these floats short"),
    ("out[0, 0] = x[:8, :8]", "expected a number, got a tile of 8 x 8"),
    ("out[0, 0] = zeros(8, 8)[0, 0]", "a tile cannot be indexed"),
    ("out[0, 0] = x[arange(8), 0]", "a tile cannot be an index"),
    ("out[:8, :8] = 1 if x[:8, :8] > 0 else 0", "use script.where"),
    ("out[:8, :8] = x[:8, :8] if i else 0", "a run-time choice cannot give a tile"),
    ("out[:8, :8] = zeros(8, 8).mean(1)", "but no mean"),
    ("out[:8, :8] = zeros(8, 8).sum(2)", "axis must be 0, 1 or left out, got the int 2"),
    ("out[:8, :8] = zeros(8, 8).sum(dim=1)", "takes only an axis, which it keeps with size 1, got dim"),
    ("later = x[:8, :8].sum", "a tile's method, which needs its brackets"),
    ("out[:8, :8] = any(x[:8, :8] > 0)", "any does not take a tile"),
    ("out[None, i, :8] = whole[:1, :8] // i", "division by zero"),
    ("out[:8, :8] = zeros(8, i)", "columns must be known at compile time"),
    ("t = 0.0\nfor p in range(4):\n  t += x[:8, :8]", "cannot become a tile of 8 x 8"),
    ("t = zeros(8, 8)\nfor p in range(4):\n  t = t.sum(1)", "cannot become a tile of 8 x 1"),
    ("for j in parallel(4):\n  out[:8, :8] = 0", "a tile belongs to a whole worker"),
    ("t = zeros(1024, 1024)", "smaller tile"),
    ("t = x[:1024, :1024]", "smaller tiles"),
    ("out[i, 0] = x[i - 1 : i + 7, :8].sum()", "a slice cannot start below 0"),
    ("out[None, i, :8] = x[i + 1, None, :8]", "index 9 is out of bounds for axis 0 of x"),
]


@pytest.mark.parametrize(("body", "message"), MISTAKES)
def test_a_mistake_is_reported_at_its_line(make, tmp_path, body, message):
    text = HEAD + "".join(f"        {line}\n" for line in body.splitlines())
    (file := tmp_path / "mine.py").write_text(text)
    x = make.normal(9, 9, dtype=fp32)
    with pytest.raises(script.KernelError, match=message) as caught:
        runpy.run_path(str(file))["mine"].check(lambda *tensors: x, x, x.int(), x.clone())
    assert (caught.value.filename, caught.value.lineno) == (str(file), len(text.splitlines()))


def test_check_finds_tiles_that_overlap(make):
    @script.kernel
    def doubled(x, step):
        for i in parallel(ceil_div(len(x), step)):
            x[i * step : i * step + 8, :8] *= 2

    x = make.normal(20, 8, dtype=fp32)
    doubled.check(lambda x, step: 2 * x, x, 8)
    with pytest.raises(script.KernelError, match="race"):
        doubled.check(lambda x, step: 2 * x, x, 7)


def test_tiles_need_a_power_of_two_of_threads():
    @script.kernel
    def clear(x):
        for _ in parallel(1, threads=96):
            x[:8, :8] = zeros(8, 8)

    with tuning.force(emulator=True), pytest.raises(script.KernelError, match="power of two of threads, got 96"):
        clear(torch.ones(8, 8))
