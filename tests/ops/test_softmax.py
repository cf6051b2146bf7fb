import math

import pytest
import torch
from hypothesis import strategies as st

from helpers import assert_accurate, far_apart, property_test, recorded, views
from hpex_hidet import functional
from hpex_hidet._cases.case import Inputs, Sample
from hpex_hidet._ops.softmax.cases import plain
from hpex_hidet._runtime import events, plans
from hpex_hidet.kernels import CustomSoftmax

fp32, bf16, fp16 = torch.float32, torch.bfloat16, torch.float16


@property_test(view=views(st.lists(st.integers(1, 5), max_size=4)), width=st.integers(2, 64))
def test_any_layout_and_width(view, width, make):
    case = Sample("view", CustomSoftmax.apply, plain, lambda m: (view(m, width, bf16), 0), gradients=(0,))
    assert_accurate(case, Inputs(make.device))


@pytest.mark.parametrize(
    ("dtype", "flavor", "relative_error"), [(fp32, 0, 1e-5), (bf16, 0, 0.0042), (bf16, 1, 0.01), (fp32, 2, 0.01)]
)
def test_even_the_smallest_probability_is_accurate(dtype, flavor, relative_error, make):
    x = make.normal(40, 200, dtype=dtype, scale=8)
    exact = x.double().softmax(-1)
    assert exact.min() < 1e-20
    assert (CustomSoftmax.apply(x, flavor) / exact - 1).abs().max() < relative_error


@pytest.mark.parametrize("width", [200, 70000])
def test_special_values_land_where_torch_puts_them(width, make):
    x = make.normal(5, width, dtype=bf16)
    x[0, : width - 3], x[1], x[2, 5], x[3, -1] = -math.inf, -math.inf, math.inf, math.nan
    x[4] = torch.finfo(bf16).min
    assert_accurate(Sample("special", CustomSoftmax.apply, plain, lambda m: (x, 0)), make)
    assert not CustomSoftmax.apply(x, 0)[0, : width - 3].any()


@property_test(
    rows=st.integers(1, 4),
    chunks=st.integers(4097, 9000),
    special=st.sampled_from([-math.inf, math.inf, math.nan, -1e38, 80.0]),
    run=st.tuples(st.integers(0, 40000), st.sampled_from([1, 10000, 10**6])),
)
def test_few_long_rows_with_a_run_of_special_values(rows, chunks, special, run, make):
    """On CUDA blocks share such rows, and a run may cover the whole part of some."""
    x, (start, length) = Inputs(make.device).normal(rows, 8 * chunks, dtype=bf16, scale=4), run
    x[0, start : start + length] = special
    assert_accurate(Sample("run", CustomSoftmax.apply, plain, lambda m: (x, 0), (0,)), Inputs(make.device))


def test_a_shared_row_of_nothing_but_minus_infinity_is_nan(make):
    assert CustomSoftmax.apply(make.normal(1, 40000, dtype=bf16).fill_(-math.inf), 0).isnan().all()


def test_shared_rows_give_the_same_bits_in_any_order_of_blocks_and_from_a_shortcut():
    x, results = Inputs("cpu").normal(2, 40000, dtype=bf16, scale=4).requires_grad_(), []
    for order in range(3):
        with plans.override(host=plans.emulator("sm_90", order)):
            for _ in range(2):
                y = CustomSoftmax.apply(x, 0)
                results.append((y, *torch.autograd.grad(y, x, x.detach())))
            assert plans.shortcuts
    assert all(all(map(torch.equal, results[0], other)) for other in results)


@pytest.mark.parametrize("shape", [(), (0,), (0, 8), (3, 0), (3, 1)])
def test_empty_and_scalar_tensors(shape, make):
    case = Sample("degenerate", functional.softmax, torch.softmax, lambda m: (m.normal(*shape, dtype=bf16), -1), (0,))
    assert_accurate(case, make)


@pytest.mark.parametrize("dim", [0, 1, -2])
def test_functional_takes_any_axis(dim, make):
    x = make.normal(5, 7, 3, dtype=bf16)
    result = functional.softmax(x, dim)
    torch.testing.assert_close(result, x.softmax(dim))
    assert result.is_contiguous()


def test_functional_casts_first_and_guesses_the_axis_as_torch_does(make):
    x = make.integers(3, 7, 5, below=9)
    with pytest.warns(UserWarning, match="Implicit dimension"):
        torch.testing.assert_close(functional.softmax(x, dtype=bf16), x.softmax(0, dtype=bf16))


def test_offsets_beyond_32_bits(make):
    x, grad = make.normal(3, 200, dtype=bf16), make.normal(3, 200, dtype=bf16)

    def results(x, grad):
        y = CustomSoftmax.apply(x.requires_grad_(), 0)
        return y, *torch.autograd.grad(y, x, grad)

    assert all(map(torch.equal, results(far_apart(x), far_apart(grad)), results(x, grad)))


def test_growing_rows_share_a_program(make):
    with recorded(events.Launched) as launches:
        for width in range(136, 257, 8):
            CustomSoftmax.apply(make.normal(2, width), 0)
    assert len({launch.build for launch in launches}) == 1
