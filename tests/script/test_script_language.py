"""A kernel means what the same function means in Python."""

import math
from types import SimpleNamespace

import hypothesis
import pytest
import torch
from hypothesis import strategies as st

from hpex_hidet import script, tuning
from hpex_hidet.script import ceil_div, lanes, parallel, register_tensor, repeat, spatial, unrolled


def gcd(a, b):
    while True:
        if b == 0:
            return a
        a, b = b, a % b


def first_factor(number):
    for factor in range(2, number):
        if number % factor == 0:
            return factor, True
    return number, False


def sign(x):
    if x > 0:
        result = 1
    elif x == 0:
        return 0
    else:
        result = -1
    return result


def last_counters(a, b):
    j = k = seen = 0
    if a > 0:
        for j in range(a):
            if j == b:
                break
        for k in (1, 2):
            seen += k
    for turn in reversed(range(b, a, 7)):
        seen = (3 * seen + k + turn) % 1009
        for k in range(turn % 3):
            seen -= k
    return j, k, seen


def integer_results(a, b):
    total = 0
    for step in range(a, b, 3):
        if step % 5 == 0:
            continue
        if step > 20:
            break
        total += step
    divisor = b or 7
    return (
        *divmod(a, divisor),
        a // 4,
        a % 8,
        a // -3,
        a * 2**40 + b,
        1 << (a & 63) >> 1 & 0xFFFF,
        a >> 2 * abs(b),
        a << 2 * abs(b) & 0xFF,
        abs(a) * 6364136223846793005 >> 63 & 1,
        *last_counters(a, b),
        int(min(v for v in (a, b / 2)) * 2),
        ~a ^ b | 3,
        -a,
        a**2,
        2 ** (abs(b) % 9),
        total,
        sum(i for i in range(a, b, -2) if i != 4),
        sum(i * j for i in range(a % 5) for j in (1, 2)),
        len(range(3)) + sum(1 for _ in range(a, b, divisor)),
        gcd(a, b),
        *first_factor(a),
        sign(a),
        min(a, b, 3),
        max(a, b),
        a < b <= 10,
        a and b,
        not a,
        a in (1, 2, b),
        any(i == b for i in range(a)),
        all(i != b for i in range(a)),
        (lambda x, scale=b: x * scale)(a),
        ceil_div(a, 5),
        int(a / 4),
        round(a / 2),
        math.floor(a / 4),
    )


@script.kernel
def integers(a, b, out):
    for i in parallel(len(a)):
        for column, result in enumerate(integer_results(a[i], b[i])):
            out[i, column] = result


@pytest.fixture(params=["cpu", "emulator"])
def target(request):
    with tuning.force(emulator=request.param == "emulator"):
        yield request.param


FIXTURE_IS_SHARED = hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])


@FIXTURE_IS_SHARED
@hypothesis.given(st.lists(st.tuples(st.integers(-40, 40), st.integers(-40, 40)), min_size=20, max_size=40))
def test_integers_and_control_flow_are_pythons(target, pairs):
    expected = [[int(result) for result in integer_results(*pair)] for pair in pairs]
    a, b = torch.tensor(pairs).T.contiguous().to(torch.int8)
    integers(a, b, out := torch.empty(len(pairs), len(expected[0]), dtype=torch.int64))
    assert out.tolist() == expected


FUNCTIONS = "sqrt exp exp2 expm1 log log2 log10 log1p sin cos tan asin acos atan sinh cosh tanh erf erfc".split()  # noqa: SIM905
SPECIAL = [0.0, -0.0, 1.0, -1.0, 0.3, -2.5, 7.0, 1e-40, 100.0, -200.0, math.inf, -math.inf, math.nan]


@script.kernel
def floats(x, y, out):
    for i in parallel(len(x)):
        a, b = x[i], y[i]
        results = [getattr(math, name)(a) for name in FUNCTIONS]
        others = (a * 0.0, a - a, min(a, b), max(a, b), a // b, a % b, a**b, a**3, abs(a), math.atan2(a, b))
        for row, result in enumerate([*results, *others, math.isnan(a), math.isinf(a), math.isfinite(a)]):
            out[row, i] = result


def test_floats_keep_torchs_nans_and_infinities(target):
    x, y = torch.cartesian_prod(torch.tensor(SPECIAL), torch.tensor(SPECIAL)).T.contiguous()
    others = x * 0, x - x, x.minimum(y), x.maximum(y), x // y, x % y, x**y, x**3, x.abs(), x.atan2(y)
    rows = [*(getattr(torch, name)(x) for name in FUNCTIONS), *others, x.isnan(), x.isinf(), x.isfinite()]
    expected = torch.stack([row.float() for row in rows])
    floats(x, y, out := torch.empty_like(expected))
    is_defined = torch.ones_like(out, dtype=torch.bool)
    is_defined[[len(FUNCTIONS) + 4, len(FUNCTIONS) + 5]] = y != 1e-40  # torch's vector code overflows there
    torch.testing.assert_close(out[is_defined], expected[is_defined], equal_nan=True, atol=1e-37, rtol=1e-6)


@script.kernel
def round_trip(halves, floats, widened, rounded):
    for i in parallel(len(halves)):
        widened[i] = halves[i]
    for i in parallel(len(floats)):
        rounded[i] = floats[i]


@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16])
def test_every_16_bit_value_and_every_tie_converts_as_in_torch(target, dtype):
    halves = torch.arange(-(2**15), 2**15, 1 if target == "cpu" else 37).to(torch.int16).view(dtype)
    ties = (halves.double() / 2 + halves.roll(1).double() / 2).float()
    edges = torch.tensor([65519.9, 65520, 1e10, 3.4e38, 2**-25, 1e-30])
    floats = torch.cat([ties, ties.nextafter(ties * 2), ties.nextafter(ties / 2), edges, -edges])
    round_trip(halves, floats, widened := torch.empty(len(halves)), rounded := torch.empty_like(floats, dtype=dtype))
    torch.testing.assert_close(widened, halves.float(), rtol=0, atol=0, equal_nan=True)
    torch.testing.assert_close(rounded, floats.to(dtype), rtol=0, atol=0, equal_nan=True)


@script.kernel
def row_statistics(x, centred, counts):
    rows, width = x.shape
    for i in parallel(rows, threads=64):
        row, two = x[i], register_tensor(float, [2], fill=0.0)
        two[0] += sum(row[j] for j in parallel(width)) / width
        two[1] = max(row[j] for j in parallel(width)) - min(row[j] for j in parallel(width))
        counts[i] = sum(2**33 for j in parallel(width) if row[j] > 0) + any(row[j] > 2 for j in parallel(width))
        for j in parallel(width):
            centred[i, j] = (row[j] - two[0]) * two[-1]


def row_statistics_reference(x):
    spread = x.amax(1, True) - x.amin(1, True)
    return (x - x.mean(1, True)) * spread, (x > 0).sum(1) * 2**33 + (x > 2).any(1)


@FIXTURE_IS_SHARED
@hypothesis.given(rows=st.integers(0, 5), width=st.integers(1, 300), has_nan=st.booleans())
def test_inner_parallel_loops_and_reductions(target, rows, width, has_nan):
    x = torch.randn(rows, width, generator=torch.Generator().manual_seed(width))
    x[:1, width // 2] = math.nan if has_nan else 1
    row_statistics(x, centred := torch.empty_like(x), counts := torch.empty(rows, dtype=torch.int64))
    torch.testing.assert_close((centred, counts), row_statistics_reference(x), equal_nan=True)


@script.kernel
def mark_workers(by_mapping, by_worker, visits):
    m, n = visits.shape
    mapping = spatial(ceil_div(m, 4), ceil_div(n, 6)) * repeat(2, 1) * spatial(2, 3) * repeat(1, 2)
    for i, j in parallel(mapping):
        if i >= m or j >= n:
            continue
        by_mapping[i, j] += 1
    for worker in parallel(mapping.num_workers + 5):
        for i, j in mapping.on(worker):
            if i < m and j < n:
                by_worker[i, j] = worker
                visits[i, j] += by_mapping[i, j]


@FIXTURE_IS_SHARED
@hypothesis.given(m=st.integers(0, 13), n=st.integers(0, 20))
def test_a_task_mapping_gives_each_task_to_the_worker_that_hidet_does(target, m, n):
    by_mapping, by_worker, visits = (torch.zeros(m, n, dtype=torch.int32) for _ in range(3))
    mark_workers(by_mapping, by_worker, visits)
    assert visits.eq(1).all()
    if m and n:
        mapping = spatial(ceil_div(m, 4), ceil_div(n, 6)) * repeat(2, 1) * spatial(2, 3) * repeat(1, 2)
        assert by_worker.tolist() == [[worker for worker, _ in row[:n]] for row in script.draw(mapping).grid[:m]]


@script.kernel
def by_vectors(x, y, sums):
    for i in parallel(len(x)):
        total = register_tensor(float, [lanes()], fill=0.0)
        for j in range(0, x.shape[1], lanes()):
            vector = x[i, j : j + lanes()]
            y[i, j : j + lanes()] = max(math.exp(-abs(vector)), 0.5) / 2
            total[: lanes()] += vector**2
        sums[i] = sum(total[: lanes()])


@pytest.mark.parametrize(("dtype", "step"), [(torch.bfloat16, 1), (torch.float32, 2)])
def test_a_vector_stops_at_the_end_of_its_row(target, dtype, step):
    x, y = torch.randn(3, 21 * step).to(dtype)[:, ::step], torch.zeros(3, 30 * step, dtype=dtype)
    by_vectors(x, y[:, : 21 * step : step], sums := torch.empty(3))
    torch.testing.assert_close(y[:, : 21 * step : step], (-x.float().abs()).exp().clamp(min=0.5).div(2).to(dtype))
    torch.testing.assert_close(sums, x.float().square().sum(1))
    assert y.count_nonzero() == 3 * 21


@script.kernel
def shift_and_add(out, x):
    for i in parallel(len(x)):
        out[i] = x[i] + 1
        out[i] += x[i]


def test_tensors_that_share_memory_see_each_others_stores(target):
    shift_and_add((x := torch.arange(100.0))[3:], x[3:])
    assert x.tolist() == [0, 1, 2, *range(8, 202, 2)]


def test_memory_may_be_shared_through_numpy():
    array = torch.arange(100.0).numpy()
    shift_and_add(torch.from_numpy(array)[3:], torch.from_numpy(array[3:]))
    assert array.tolist() == [0, 1, 2, *range(8, 202, 2)]


def take_next(cursor, i):
    cursor[i] += 1
    return cursor[i]


@script.kernel
def side_effects(cursor, out):
    for i in parallel(len(cursor)):
        out[i, 0] = cursor[i] + 10 * take_next(cursor, i)
        out[i, 1] = take_next(cursor, i) if i == 1 else -1
        out[i, 2] = i == 0 and take_next(cursor, i)
        while take_next(cursor, i) < 7:
            pass
        out[i, 0], out[i, 1] = out[i, 1], out[i, 0]
        cursor[i] += take_next(cursor, i)
        out[i, take_next(cursor, i) - 13] = cursor[i]


def test_helpers_run_when_and_as_often_as_in_python(target):
    side_effects(cursor := torch.tensor([1, 2]), out := torch.empty(2, 4, dtype=torch.int64))
    assert (cursor.tolist(), out.tolist()) == ([16, 16], [[-1, 21, 3, 15], [4, 32, 0, 15]])


@script.kernel
def größe(new, threads, expf, LANES):
    for linux in parallel(len(new)):
        int64_t, σ, __x, first, fault = new[linux], threads, expf, LANES, 1
        for _, asm in unrolled(1, 2):
            new[linux] = int64_t + σ + math.exp(__x) + first + fault + asm


def test_any_python_name_will_do(target):
    größe(x := torch.zeros(2), 10, 0.0, 100)
    assert x.tolist() == [113, 113]


def test_hidets_own_constructs_work():
    from hidet.lang import cast, f32, grid, i8, meta, register_tensor, spatial

    @script.kernel
    def kernel(x: f32[2, 3], out) -> None:
        for (i,) in parallel([2]):
            row = register_tensor(f32, [3])
            for j in grid(3):
                row[j] = x[spatial(2, 3).map(3 * i + j)]
            for j in meta.range(3):
                out[i, j] = cast(row[j] * 2, f32) + cast(i * 257, i8)

    kernel(x := torch.rand(2, 3), out := torch.empty(2, 3))
    assert torch.equal(out, x * 2 + torch.arange(2)[:, None])


@script.kernel
def warp_sums(x, out):
    for block, thread in script.blocks(len(x), threads=32):
        total = x[block, thread]
        for distance in (16, 8, 4, 2, 1):
            total += script.shuffle_xor(total, distance)
        if thread == 0:
            out[block] = total


def test_shuffles_carry_64_bits():
    with tuning.force(emulator=True):
        warp_sums.check(lambda x: x.sum(1), torch.randint(-(2**50), 2**50, (3, 32)), torch.empty(3, dtype=torch.int64))


def test_nvrtc_compiles_all_of_the_language():
    x, whole = torch.empty(4, 4), torch.empty(4, 4, dtype=torch.int64)
    calls = [
        (integers, whole[0], whole[1], whole.clone()),
        (floats, x[0], x[0], x.clone()),
        (row_statistics, x.half(), x.bfloat16(), whole[0]),
        (by_vectors, x, x.clone(), x[0]),
        (warp_sums, whole, whole[0].clone()),
        (größe, x[0], 1, 1.0, 1),
    ]
    for kernel, *arguments in calls:
        (info,) = tuning.inspect(kernel, *arguments, arch="sm_80")
        assert info.registers and not info.spilled_bytes


def test_a_kernel_follows_whatever_it_reads_from_python():
    scale, settings, table = 2, SimpleNamespace(shift=0), [0]
    cycle = {"zero": 0}
    cycle["itself"] = cycle
    weights = torch.zeros(2).numpy()

    def helper(x):
        return x * scale

    def constant():
        return table[0]

    @script.kernel
    def kernel(out):
        for i in parallel(1):
            out[i] = helper(i + 1) + settings.shift + constant() + sum(w for w in weights) + cycle["zero"]

    def result():
        kernel(out := torch.empty(1))
        return out.item()

    results = [result()]
    scale = 3
    results.append(result())
    settings.shift = 10
    results.append(result())
    table[0] = 100
    results.append(result())
    weights[1] = 1000
    results.append(result())

    def helper(x):  # noqa: F811
        return -x

    assert [*results, result()] == [2, 3, 13, 113, 1113, 1109]
