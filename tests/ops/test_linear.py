"""The linear layer, and the products that other ops build on. Small integers give the same bits in any order."""

import itertools

import pytest
import torch
from hypothesis import strategies as st

from helpers import property_test
from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES
from hpex_hidet._ops.linear import add_product, beats_torch, product
from hpex_hidet._runtime import plans
from modelled_cpus import Modelled
from schedules import covering

fp32, bf16, fp16 = DTYPES


def integers(*shape, dtype=fp32):
    return torch.randint(-2, 3, shape, generator=torch.Generator().manual_seed(sum(shape))).to(dtype)


def matrix(rows, columns, dtype, transposed):
    """Unaligned, and with NaN between its lines."""
    values = integers(*((columns, rows + 3) if transposed else (rows, columns + 3)), dtype=dtype)
    values[:, :3] = torch.nan
    return values[:, 3:].T if transposed else values[:, 3:]


def check_product(layout, dtype, rows, depth, columns):
    a, b = matrix(rows, depth, dtype, layout[0] == "T"), matrix(depth, columns, dtype, layout[1] == "T")
    assert torch.equal(product(a, b, None, dtype), (a.float() @ b.float()).to(dtype)), (rows, depth, columns)


def both_passes(linear, *arguments):
    leaves = [x.detach().requires_grad_() for x in arguments]
    y = linear(*leaves)
    return y, *torch.autograd.grad(y, leaves, integers(*y.shape, dtype=y.dtype))


def assert_like_torch(*arguments, linear=functional.linear):
    expected = both_passes(torch.nn.functional.linear, *arguments)
    torch.testing.assert_close(both_passes(linear, *arguments), expected, rtol=0, atol=0)


def sizes(*edges):
    return st.builds(int.__add__, st.sampled_from(edges), st.integers(0, 9))


@pytest.mark.parametrize("layout", ["NT", "NN", "TN"])
@property_test(rows=sizes(17, 92, 190, 1052), depth=sizes(2, 60, 252, 570), columns=sizes(2, 60, 380, 770))
def test_any_size(layout, rows, depth, columns):
    check_product(layout, fp32, rows, depth, columns)


@pytest.mark.parametrize("dtype", [fp32, bf16])
@property_test(rows=st.integers(1, 16), depth=sizes(2, 60, 570, 2044, 8190), columns=sizes(2, 28, 190))
def test_few_rows_of_any_size(dtype, rows, depth, columns):
    check_product("NT", dtype, rows, depth, columns)


@pytest.mark.parametrize("rows", [1, 3, 13, 500])
@pytest.mark.parametrize("threads", [1, 2, 7])
def test_the_bits_do_not_depend_on_the_threads(threads, rows):
    x, weight = torch.randn(rows, 700), torch.randn(450, 700)
    expected, before = functional.linear(x, weight), torch.get_num_threads()
    torch.set_num_threads(threads)
    try:
        assert torch.equal(functional.linear(x, weight), expected)
    finally:
        torch.set_num_threads(before)


def test_strided_inputs_and_repeated_calls():
    weight = integers(24, 40)
    for x in (integers(20, 3, 40).transpose(0, 1), integers(30, 80)[:, ::2], integers(1, 40).expand(30, 40)):
        for _ in range(3):
            weight.data += 1
            assert_like_torch(x, weight)


def test_a_bias_that_broadcasts():
    for bias in (integers(1), integers(30, 1), integers(30, 24)):
        assert_like_torch(integers(30, 40), integers(24, 40), bias)


@pytest.mark.slow
@pytest.mark.parametrize(
    "shapes",
    [
        [(40,), (24, 40), (24,)],
        [(30, 40), (40,)],
        [(40,), (40,)],
        [(0, 40), (24, 40), (24,)],
        [(2, 0, 40), (24, 40)],
        [(30, 0), (24, 0), (24,)],
        [(30, 40), (0, 40), (0,)],
        [(30, 1), (1, 1), (1,)],
    ],
    ids=str,
)
def test_vectors_and_empty_axes(make, shapes):
    assert_like_torch(*(integers(*shape).to(make.device) for shape in shapes))


@pytest.mark.slow
def test_autocast():
    def lowered(linear):
        return torch.autocast("cpu", bf16)(linear)

    arguments = integers(2, 37, 40), integers(24, 40), integers(24)
    ours, expected = (both_passes(lowered(f), *arguments) for f in (functional.linear, torch.nn.functional.linear))
    torch.testing.assert_close(ours, expected, rtol=0, atol=0)


def test_a_bias_gradient_stays_accurate_over_many_rows():
    grad, bias = (
        torch.randn(16384, 64, generator=torch.Generator().manual_seed(0)) + 1,
        torch.zeros(64).requires_grad_(),
    )
    functional.linear(torch.zeros(16384, 8), torch.zeros(64, 8), bias).backward(grad)
    torch.testing.assert_close(bias.grad.double(), grad.double().sum(0), rtol=8 * torch.finfo(fp32).eps, atol=0)


def test_a_frozen_weight_keeps_no_input():
    saved, weight = [], integers(24, 40)
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        functional.linear(integers(30, 40).requires_grad_(), weight).sum().backward()
    assert [x.shape for x in saved] == [weight.shape]


@pytest.mark.slow
def test_compiles_with_dynamic_shapes():
    compiled = torch.compile(functional.linear, backend="aot_eager", fullgraph=True, dynamic=True)
    for tokens in (20, 33):
        assert_like_torch(integers(2, tokens, 40), integers(24, 40), integers(24), linear=compiled)


@pytest.mark.parametrize("depth", [70, pytest.param(2100, marks=pytest.mark.slow)])  # CUDA splits the deeper
def test_adding_in_place(make, depth):
    a, b = integers(depth, 40, dtype=bf16).T.to(make.device), integers(depth, 24, dtype=bf16).to(make.device)
    whole = integers(40, 32).to(make.device)
    expected, version = whole.clone(), whole._version
    for _ in range(3):
        add_product(whole[:, 4:28], a, b)
        expected[:, 4:28] += a.float() @ b.float()
    assert torch.equal(whole, expected)
    assert whole._version > version
    with pytest.raises(ValueError, match="out must be a matrix with dense rows"):
        add_product(whole.new_zeros(24, 40).T, a, b)


def test_torch_keeps_gpus_and_float64():
    assert not beats_torch(torch.device("cuda"), bf16)
    assert not beats_torch(torch.device("cpu"), torch.float64)
    assert beats_torch(torch.device("cpu"), fp32)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "turn"), list(itertools.product(["avx2", "avx512_bf16"], range(6))))
def test_each_choice_of_the_cpus_schedules(arch, turn):
    with plans.override(host=Modelled(arch), chooser=covering(turn)):
        for shape in [(200, 1400, 70), (17, 3, 2100), (410, 35, 400), (1100, 9, 800)]:
            check_product(["NT", "NN", "TN", "TT"][turn % 4], bf16, *shape)


@pytest.mark.slow
@pytest.mark.parametrize(("arch", "turn"), list(itertools.product(["avx2", "avx512_bf16"], range(1, 6))))
def test_each_choice_of_the_cpus_schedules_for_decoding(arch, turn):
    with plans.override(host=Modelled(arch), chooser=covering(turn)):
        for shape in [(1, 4200, 21), (2, 77, 70), (7, 1100, 37), (16, 130, 2100)]:
            check_product("NT", bf16, *shape)
