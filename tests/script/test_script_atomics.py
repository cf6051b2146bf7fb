"""Atomics give what torch's scatters give, however many workers meet."""

import math

import pytest
import torch
from torch import Tensor

import hpex_hidet
from hpex_hidet import hpu, script, tuning
from hpex_hidet.script import blocks, parallel, register_tensor, shared_tensor, syncthreads
from tuning_helpers import own_results  # noqa: F401

slow = pytest.mark.slow
DTYPES = [torch.float32, torch.bfloat16]
RARER_DTYPES = [torch.int64, torch.int32, torch.int16, torch.float16]
EACH_DTYPE = pytest.mark.parametrize("dtype", [*DTYPES, *(pytest.param(d, marks=slow) for d in RARER_DTYPES)], ids=str)
ON_HOST = pytest.mark.parametrize("backend", ["cpu", "emulator"], indirect=True)  # a GPU reports its faults later


@pytest.fixture
def two_threads():
    before = torch.get_num_threads()
    torch.set_num_threads(2)
    yield
    torch.set_num_threads(before)


@script.kernel
def scatter(x, bins, out):
    for i in parallel(len(x)):
        script.atomic_add(out, (bins[i], 0), x[i])
        script.atomic_max(out, (bins[i], 1), x[i])
        script.atomic_min(out[bins[i]], 2, x[i])
        script.atomic_cas(out, (bins[i], -1), expected=1, value=bins[i] + 2)


def scattered(x, bins, out):
    columns = [out[:, i].scatter_reduce(0, bins, x, how) for i, how in enumerate(["sum", "amax", "amin"])]
    return torch.stack([*columns, out[:, 3].where(out[:, 3] != 1, out[:, 3].scatter(0, bins, (bins + 2).to(x)))], 1)


@script.kernel(space={"threads": [256, 64]})
def histogram(x, counts, *, threads):
    for i in parallel(len(x), threads=threads):
        script.atomic_add(counts, x[i], 1)


@script.kernel
def tickets(counter, taken):
    for i in parallel(len(taken)):
        taken[i] = script.atomic_add(counter, (), 1)


@EACH_DTYPE
def test_they_agree_with_scatter_reduce(make, dtype):
    x = (3 * make.normal(300, dtype=torch.float32)).round().to(dtype)
    bins, out = (make.normal(300, dtype=torch.float32) * 4).long() % 9, x.new_ones(4, 11).T
    if dtype.is_floating_point:
        x[:3], bins[:3], out[3] = x.new_tensor([math.nan, math.inf, -math.inf]), bins.new_tensor([0, 1, 2]), math.nan
    expected = scattered(x, bins, out)
    scatter(x, bins, out)
    torch.testing.assert_close(out, expected, rtol=0, atol=0, equal_nan=True)


@EACH_DTYPE
def test_nvrtc_compiles_them(dtype):
    x = torch.ones(4, 4, dtype=dtype)
    (info,) = tuning.inspect(scatter, x[0].clone(), torch.arange(4), x, arch="sm_80")
    assert info.registers and not info.spilled_bytes


@pytest.mark.usefixtures("two_threads")
@pytest.mark.parametrize("dtype", [torch.int64, torch.float32], ids=str)
def test_two_threads_lose_no_count(dtype):
    x, counts = torch.randint(4, (1_000_000,)), torch.zeros(4, dtype=dtype)
    histogram(x, counts)
    assert counts.tolist() == x.bincount().tolist()


@pytest.mark.usefixtures("two_threads")
def test_each_worker_gets_an_old_value_of_its_own(make, backend):
    count = 100_000 if backend == "cpu" else 1000
    taken = make.normal(count, dtype=torch.float32).int()
    tickets(counter := taken.new_tensor(5), taken)
    assert counter == count + 5 and sorted(taken.tolist()) == list(range(5, count + 5))


def test_a_block_acts_once_and_its_own_array_takes_atomics(make):
    @script.kernel
    def by_rows(x, cursor, out):
        for i in parallel(len(x), threads=64):
            row, own = script.atomic_add(cursor, 0, 1), register_tensor(int, [4], fill=0)
            for j in parallel(x.shape[1]):
                script.atomic_add(own, x[i, j], 1)
            for j in parallel(4):
                out[row, j] = own[j]

    x = (make.normal(5, 333, dtype=torch.float32) * 9).long() % 4
    by_rows(x, cursor := x.new_zeros(1), out := x.new_zeros(5, 4))
    assert cursor == 5 and sorted(out.tolist()) == sorted(row.bincount().tolist() for row in x)


def test_tiles_add_up_a_product_that_is_split_along_its_depth(make):
    @script.kernel
    def split(a, b, c):
        (m, k), n = a.shape, b.shape[1]
        for i, j, p in parallel(script.ceil_div(m, 32), script.ceil_div(n, 32), script.ceil_div(k, 16)):
            top, left, depth = i * 32, j * 32, p * 16
            part = a[top : top + 32, depth : depth + 16] @ b[depth : depth + 16, left : left + 32]
            script.atomic_add(c, (top, left), part)

    a, b = (make.normal(*shape, dtype=torch.float32).round() for shape in [(37, 50), (50, 45)])
    split.check(lambda a, b, c: c + a @ b, a, b, a.new_ones(37, 45))


@slow
def test_shared_memory_and_a_threads_own_array():
    @script.kernel
    def largest(x, out):
        for block, thread in blocks(len(x), 64):
            top, own = shared_tensor(float, [1]), register_tensor(float, [1], fill=1.0)
            if thread == 0:
                top[0] = -math.inf
            syncthreads()
            script.atomic_add(own, 0, x[block, thread])
            script.atomic_max(top, 0, own[0])
            syncthreads()
            if thread == 0:
                out[block] = top[0]

    with tuning.force(emulator=True):
        largest.check(lambda x: x.amax(1) + 1, torch.randn(3, 64), torch.empty(3))


@pytest.mark.usefixtures("own_results")
def test_checking_and_tuning_leave_the_counts_alone(make):
    x = (make.normal(500, dtype=torch.float32) * 9).long() % 7
    counts = x.new_ones(7)
    histogram.check(lambda x, counts: counts + x.bincount(), x, counts)
    histogram.tune(x, counts, reference=lambda x, counts: counts + x.bincount(), budget=1)
    assert counts.eq(1).all()


def test_an_operator_starts_from_its_zeros_at_each_replay():
    def outputs(x: Tensor) -> Tensor:
        return x.new_zeros(3)

    count, x = hpex_hidet.custom_op("tests::count", histogram, outputs), torch.tensor([0, 2, 2])
    with hpu.graph(graph := hpu.HPUGraph()):
        counts = count(x)
    graph.replay()
    graph.replay()
    assert counts.tolist() == [1, 0, 2]


@ON_HOST
def test_a_bad_index_is_reported_and_skipped(backend):
    memory = torch.zeros(12, dtype=torch.int64)
    with pytest.raises(script.KernelError, match="index 4 is out of bounds for axis 0 of counts"):
        histogram(torch.tensor([0, 4]), memory[4:8])
    assert not memory[5:].any()


@ON_HOST
@pytest.mark.parametrize("dtype", [torch.int64, pytest.param(torch.int16, marks=slow)], ids=str)
def test_an_old_value_is_tested_as_an_index(backend, dtype):
    @script.kernel
    def append(x, cursor, out):
        for i in parallel(len(x)):
            out[script.atomic_add(cursor, 0, 1)] = x[i]

    memory = torch.zeros(12)
    with pytest.raises(script.KernelError, match="index 4 is out of bounds for axis 0 of out"):
        append(torch.ones(8), torch.zeros(1, dtype=dtype), memory[:4])
    assert not memory[4:].any()


def test_deterministic_mode_refuses_what_depends_on_the_order():
    x, counts = torch.tensor([0, 1, 1]), torch.zeros(2, dtype=torch.int64)
    histogram(x, floats := counts.float())
    try:
        torch.use_deterministic_algorithms(True)
        histogram(x, counts)
        with pytest.raises(script.KernelError, match=r"sum of floats.*use_deterministic_algorithms"):
            histogram(x, floats)
        with pytest.raises(script.KernelError, match="the old value"):
            tickets(x.new_tensor(0, dtype=torch.int32), x.int())
        torch.use_deterministic_algorithms(True, warn_only=True)
        with pytest.warns(UserWarning, match="sum of floats"):
            histogram(x, floats)
    finally:
        torch.use_deterministic_algorithms(False)
    assert counts.tolist() == [1, 2] and floats.tolist() == [2, 4]


@pytest.mark.parametrize("dtype", [torch.int8, torch.bool, torch.float8_e5m2], ids=str)
def test_single_bytes_are_refused(dtype):
    with pytest.raises(script.KernelError, match="atomic_add needs one of the dtypes float32, "):
        histogram(torch.tensor([0]), torch.zeros(1, dtype=dtype))
