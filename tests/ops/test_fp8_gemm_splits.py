"""Products with too few tiles for the GPU, whose depth is split among blocks."""

import math

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

from _hpex_kernels.gemm.splitting import depth_splits
from _hpex_kernels.lib.hopper_tiling import HopperTiling
from _hpex_kernels.lib.tiling import Tiling
from helpers import assert_accurate, property_test
from hpex_hidet import tuning
from hpex_hidet._cases.case import DTYPES, Inputs
from hpex_hidet._ops._core.catalog import definitions
from hpex_hidet._ops.fp8_gemm.cases import e4m3, e5m2, sample
from hpex_hidet._runtime import compiler, plans
from hpex_hidet._runtime.device import block_counter
from hpex_hidet.gaudi._operators.fp8_gemm import fp8_gemm_v2
from schedules import assert_no_spills, emulated, run_every_schedule

fp32, bf16, fp16 = DTYPES
PROCESSORS = 132


def grid_recorder(grids, load=lambda build, device: lambda tensors, scalars: None):
    """A loader, which lists the blocks of each stage at each launch."""

    def loader(build, device):
        stages, run = compiler.compiled(build).stages, load(build, device)

        def launch(tensors, scalars):
            grids.append([block_counter(stage, device.processors())([*tensors, *scalars]) for stage in stages])
            run(tensors, scalars)

        return launch

    return loader


def grids_on_an_h100(arch, rows, columns, depth):
    a, b, grids = torch.empty(rows, depth, dtype=e4m3), torch.empty(columns, depth, dtype=e4m3), []
    with plans.override(loader=grid_recorder(grids)):
        tuning.inspect(fp8_gemm_v2, a, False, b, True, None, bf16, arch=arch)
    return grids[0]


@pytest.mark.parametrize("arch", ["sm_90", "sm_90a"])
@pytest.mark.parametrize("rows", [8, pytest.param(64, marks=pytest.mark.slow)])
def test_a_deep_product_of_few_rows_fills_the_card(arch, rows):
    blocks, _ = grids_on_an_h100(arch, rows, 1024, 8192)
    assert blocks / (math.ceil(blocks / PROCESSORS) * PROCESSORS) >= 0.9


@pytest.mark.parametrize("sizes", [(8, 4096, 4096), (8, 8960, 8192), (8, 1024, 1024)], ids=str)
def test_a_wide_or_shallow_product_is_one_launch(sizes):
    assert grids_on_an_h100("sm_90", *sizes) == [sizes[1] // 32]


@given(
    tiling=st.sampled_from([Tiling(16, 32, 512, 4, 1, 1, 4), Tiling(64, 64, 128, 4, 2, 2), HopperTiling(128, 256, 4)]),
    sizes=st.tuples(st.integers(1, 3), st.integers(1, 300), st.integers(1, 1000)),
    depth=st.integers(1, 20000) | st.integers(1, 2**30),
    processors=st.integers(1, 200),
)
def test_no_split_is_idle_and_the_scratch_is_bounded(tiling, sizes, depth, processors):
    splits, steps = depth_splits(tiling, *sizes, depth, processors), math.ceil(depth / tiling.depth_bytes)
    assert (splits - 1) * math.ceil(steps / splits) < steps
    assert splits == 1 or splits * math.prod(sizes) <= 4 * processors * tiling.rows * tiling.columns


@pytest.fixture
def grids():
    """Each of the test's launches must be split."""
    found = []
    with plans.override(loader=grid_recorder(found, plans.load)):
        yield found
    assert found and all(len(stages) == 2 for stages in found)


def whole(make, *shape, dtype=e4m3):
    """Small whole numbers, whose products and sums are exact."""
    return (make.integers(*shape, below=7) - 3.0).to(dtype)


def check_exactly(make, batches, rows, columns, depth, transposed=False):
    a, b = whole(make, batches, rows, depth, dtype=e5m2), whole(make, batches, columns, depth).mT
    if transposed:
        a, b = a.mT.contiguous().mT, b.contiguous()
    shapes = (rows, 1), (batches, 1, columns), (columns,), (batches, rows, columns)
    a_scale, b_scale, bias, d = (whole(make, *shape, dtype=fp32) for shape in shapes)
    result = fp8_gemm_v2(a, False, b, False, d, fp32, a_scale, b_scale, bias, True)
    assert torch.equal(result, a.float() @ b.float() * a_scale * b_scale + bias + d)


@property_test(batches=st.integers(1, 2), rows=st.integers(1, 16), columns=st.integers(0, 7), more=st.integers(0, 600))
def test_each_term_counts_once(batches, rows, columns, more, grids):
    with plans.override(host=plans.emulator("sm_90", more % 3)):
        check_exactly(Inputs("cpu"), batches, rows, 4 * columns + 1, 4096 + more)


def test_each_term_counts_once_on_hopper(grids):
    with plans.override(host=plans.emulator("sm_90a", 2)):
        check_exactly(Inputs("cpu"), 2, 21, 44, 2200)


@pytest.mark.slow
@pytest.mark.parametrize("arch", ["sm_80", "sm_89"])
@pytest.mark.parametrize("rows", [5, 40])
def test_each_term_counts_once_in_transposed_operands(arch, rows, grids):
    with plans.override(host=plans.emulator(arch, 1)):
        check_exactly(Inputs("cpu"), 2, rows, 24, 4200, transposed=True)


@pytest.mark.slow
def test_more_splits_than_multiprocessors_on_hopper(grids):
    """Three tiles take three waves in four splits, so some blocks take a second tile."""
    with plans.override(host=plans.emulator("sm_90a", 1)):
        check_exactly(Inputs("cpu"), 3, 17, 8, 12000)
    assert grids[0][0] == 8


def test_a_repeated_call_takes_its_shortcut_and_gives_the_same_bits(grids, monkeypatch):
    make, results = Inputs("cpu"), []
    a, b = make.normal(8, 4096, dtype=e4m3), make.normal(32, 4096, dtype=e4m3)
    for order in range(3):
        with plans.override(host=plans.emulator("sm_90", order)), monkeypatch.context() as patch:
            results.append(fp8_gemm_v2(a, False, b, True, None, fp32, 0.5, 3.0))
            patch.delattr(definitions["fp8_gemm"], "run")
            results.append(fp8_gemm_v2(a, False, b, True, None, fp32, 0.5, 3.0))
    assert all(torch.equal(result, results[0]) for result in results)
    torch.testing.assert_close(results[0], 1.5 * a.float() @ b.float().mT, rtol=0, atol=1e-3)


@pytest.mark.slow
def test_half_precision_results_are_rounded_once(grids):
    """The first split's sum is past float16's range, and the last one's takes it back."""
    a, b = torch.zeros(2, 8, 4096)
    a[:, 0], a[:, 2000], a[:, -1], b[:] = 448, 0.125, -448, 448
    with plans.override(host=plans.emulator("sm_90")):
        result = fp8_gemm_v2(a.to(e4m3), False, b.to(e4m3), True, None, fp16)
    assert torch.equal(result, torch.full((8, 8), 56.0, dtype=fp16))


@pytest.mark.slow
@pytest.mark.parametrize(("sizes", "arch"), [((13, 8300, 16), "sm_90"), ((24, 4200, 24), "sm_90a")], ids=str)
def test_every_schedule(sizes, arch):
    builds = run_every_schedule(sample(sizes, scales="row and column", has_bias=True), emulated(arch))
    assert all(build.problem.split for build in builds)
    assert_no_spills(builds, arch)


@pytest.mark.slow
def test_the_widest_tile_on_hopper(grids):
    with plans.override(host=plans.emulator("sm_90a", 2)):
        assert_accurate(sample((130, 2600, 136), has_bias=True), Inputs("cpu"))
