"""NVIDIA's CuTe checks the emulator's instructions and the kernels' layouts, which otherwise only check each other."""

import ctypes
import importlib.metadata
import operator
import re
from pathlib import Path

import pytest

from hpex_hidet._runtime import cxx
from hpex_hidet._runtime.emulator import launcher

pytestmark = pytest.mark.slow

SOURCE = Path(__file__).with_name("cute_oracle.cpp").read_text()
KERNELS = re.findall(r"^KERNEL\((\w+)", SOURCE, re.MULTILINE)
TILES = re.findall(r"^TILE\((\w+), (\d+), (\d+), (\w+)\)", SOURCE, re.MULTILINE)
_HEADERS = {
    "nvidia-cutlass": "cutlass_library/source/include",
    "nvidia-cuda-runtime": "nvidia/cu13/include",
    "nvidia-cuda-crt": "nvidia/cu13/include",
    "nvidia-cuda-cccl": "nvidia/cu13/include/cccl",
}
_START = (128 << 10) + 1024  # high enough to set a descriptor's top bit of address
_LEADING_OFFSET = 0x3FFF << 16


@pytest.fixture(scope="module")
def cute():
    folders = [importlib.metadata.distribution(name).locate_file(folder) for name, folder in _HEADERS.items()]
    flags = ["-O1", *(f"-I{folder}" for folder in [*folders, Path(launcher.__file__).parent])]
    launcher._runtime()  # which has the `simt::` symbols
    return cxx.load_library(cxx.compile_library(SOURCE, flags)[0])


@pytest.mark.parametrize("name", KERNELS)
def test_the_emulators_instructions_have_cutes_layouts(cute, name):
    compared, wrong = (ctypes.c_long.in_dll(cute, counter) for counter in ("compared", "wrong"))
    compared.value = wrong.value = 0
    threads = 128 if name.startswith("wgmma") else 32
    fault = launcher._runtime().simt_launch(cute[f"kernel_{name}"], b"", 1, threads, 128 << 10, 0, None)
    assert fault is None and compared.value >= 128
    assert bool(wrong.value) == name.startswith("planted"), f"{wrong.value} of {compared.value} values differ"


def evaluated(expression, unknown):
    """Hidet's expression, in which the thread's index or the start of shared memory is `unknown`."""
    kind = type(expression).__name__
    if kind in ("int", "Constant"):
        return int(expression)
    if kind == "Cast":
        return evaluated(expression.expr, unknown)
    if kind in ("Var", "Call"):
        return unknown
    return _OPERATORS[kind](evaluated(expression.a, unknown), evaluated(expression.b, unknown))


_OPERATORS = {
    "Add": operator.add,
    "Multiply": operator.mul,
    "Div": operator.floordiv,
    "Mod": operator.mod,
    "BitwiseAnd": operator.and_,
    "BitwiseOr": operator.or_,
}


def differences(cute, tile, major):
    """How many of the tile's descriptors, and of its elements' offsets, are not CuTe's."""
    from hidet.lang import i32

    from _hpex_kernels.lib.cuda.hopper.products import Matrix

    matrix = Matrix(tile, transposed=major == "MN")
    descriptors, offsets = (ctypes.c_uint64 * 64)(), (ctypes.c_int * (tile.rows * tile.width))()
    cute[f"tile_{tile.dtype}_{tile.rows}_{tile.width}_{major}"](_START, descriptors, offsets)
    assert matrix.steps == sum(map(bool, descriptors))
    unused = _LEADING_OFFSET if matrix.transposed and tile.panels == 1 else 0  # it leads to the next panel
    ours = [evaluated(matrix.descriptor(i32(0), step), _START) for step in range(matrix.steps)]
    return (
        sum(bool((descriptor ^ descriptors[step]) & ~unused) for step, descriptor in enumerate(ours)),
        sum(tile.any_offset(*divmod(index, tile.width)) != offset for index, offset in enumerate(offsets)),
    )


def shared_tile(dtype, rows, width):
    from _hpex_kernels.lib.cuda.shared_tile import SharedTile

    return SharedTile(dtype, int(rows), int(width))


@pytest.mark.parametrize(("dtype", "rows", "width", "major"), TILES)
def test_a_shared_tile_has_cutes_descriptors_and_offsets(cute, dtype, rows, width, major):
    assert differences(cute, shared_tile(dtype, rows, width), major) == (0, 0)


@pytest.mark.parametrize("major", ["K", "MN"])
def test_a_planted_tile_with_half_the_swizzle_is_caught(cute, major):
    tile = shared_tile("bfloat16", 128, 128)
    tile.pitch, tile.panel_chunks, tile.panels = 64, 4, 4
    assert all(differences(cute, tile, major))


def test_a_warp_tile_is_a_quarter_of_cutes_accumulator(cute):
    from _hpex_kernels.lib.cuda.warp_tile import WarpTile

    for thread in range(128):
        for value in range(64):
            pair, r, within_pair = value // 4, value // 2 % 2, value % 2  # the order of the instruction's registers
            row = thread // 32 * 16 + evaluated(WarpTile.row(r), thread)
            column = evaluated(WarpTile.column(2 * pair + within_pair), thread)
            assert (column, row) == divmod(cute.accumulator(thread, value), 64)
