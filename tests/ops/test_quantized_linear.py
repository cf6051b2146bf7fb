"""Small weights: their rounding, and their product on the CPU. Small integers give the same bits in any order."""

import pytest
import torch
from hypothesis import strategies as st

from helpers import assert_accurate, before_guard_page, far_apart, property_test, quick_first
from hpex_hidet._cases.case import DTYPES, Inputs
from hpex_hidet._ops.quantized_linear.cases import sample
from hpex_hidet._runtime import plans
from hpex_hidet.functional import QuantizedWeight, dequantize_weight, quantize_weight, quantized_linear
from modelled_cpus import Modelled
from schedules import covering

fp32, bf16, fp16 = DTYPES


def normal(*shape, dtype=fp32):
    return Inputs("cpu", seed=sum(shape)).normal(*shape, dtype=dtype)


def integers(*shape, dtype=fp32):
    return (Inputs("cpu", seed=sum(shape)).integers(*shape, below=5) - 2).to(dtype)


def whole_weight(columns, depth, bits):
    """Any codes, in the padding too, with scales that are small integers."""
    codes, scales, *_ = quantize_weight(torch.empty(columns, depth, device="meta"), bits)
    codes = (Inputs("cpu").integers(*codes.shape, below=2**32) - 2**31).int()
    scales = integers(*scales.shape, dtype=bf16)
    return QuantizedWeight(before_guard_page(codes), before_guard_page(scales), columns, depth)


def check_product(dtype, bits, has_bias, rows, depth, columns):
    x, weight = integers(rows, depth + 3, dtype=dtype), whole_weight(columns, depth, bits)
    x[:, :3] = torch.nan
    x, bias = before_guard_page(x)[:, 3:], before_guard_page(integers(columns, dtype=dtype)) if has_bias else None
    expected = x.float() @ dequantize_weight(weight).T + (bias if has_bias else 0)
    assert torch.equal(quantized_linear(x, weight, bias), expected.to(dtype)), (rows, depth, columns)


def sizes(*edges):
    return st.builds(int.__add__, st.sampled_from(edges), st.integers(0, 7))


# Rounding


@pytest.mark.parametrize("bits", [8, 4])
@pytest.mark.parametrize("size", [1e-30, 0.02, 1e30])
def test_rounding_beats_the_nearest_code_of_a_plain_scale(bits, size):
    weight = normal(300, 576) * normal(300, 576, 1)[..., 0].mul(0.5).exp() * size
    groups, most = weight.double().view(-1, 32), 2 ** (bits - 1)
    extremes = groups.gather(1, groups.abs().argmax(1, keepdim=True))
    error = (dequantize_weight(quantize_weight(weight, bits)).double() - weight).norm()
    for scales in (extremes / (most - 1), extremes / -most):
        assert error < ((groups / scales).round().clamp(-most, most - 1) * scales - groups).norm()


@pytest.mark.parametrize("bits", [8, 4])
@property_test(columns=sizes(0, 12, 28), depth=sizes(0, 28, 60))
def test_a_weight_that_fits_is_kept_exactly(bits, columns, depth):
    weight = integers(depth, columns, dtype=bf16).T
    weight[:, ::32] = -(2 ** (bits - 1))
    weight[::5] = 0
    assert torch.equal(dequantize_weight(quantize_weight(weight, bits), dtype=bf16), weight)


def test_the_stored_layout_does_not_change():
    weight = torch.zeros(17, 64)
    weight[16, 32:40] = torch.tensor([-8.0, 1, 2, 3, 4, 5, 6, 7]) / 4
    codes, scales, *_ = quantize_weight(weight, 4)
    assert (codes.shape, scales.shape) == ((2, 2, 4, 16), (2, 2, 16))
    assert (codes[1, 1, 0, 0].item() % 2**32, scales[1, 1, 0].item()) == (0xFDB9ECA0, 0.25)
    assert quantize_weight(weight, 8).codes[1, 1, 0, 0].item() % 2**32 == 0xB090A000


def test_chosen_rows():
    weight, rows = quantize_weight(normal(40, 70), 4), torch.tensor([[39, 0, 17], [17, 16, 15]])
    assert torch.equal(dequantize_weight(weight, rows, bf16), dequantize_weight(weight)[rows].bfloat16())
    for outside in (-1, 40):
        with pytest.raises(IndexError):
            dequantize_weight(weight, torch.tensor([outside]))


@pytest.mark.parametrize(
    ("weight", "bits", "error", "message"),
    [
        (torch.ones(4, 4), 2, ValueError, "bits must be 8 or 4, got 2"),
        (torch.ones(4), 8, ValueError, r"weight must be a matrix, got \[4\]"),
        (torch.ones(4, 4).int(), 8, TypeError, "weight must have dtype"),
        (torch.tensor([[1.0, torch.nan]]), 8, ValueError, "weight must be finite"),
    ],
)
def test_what_cannot_be_quantised(weight, bits, error, message):
    with pytest.raises(error, match=message):
        quantize_weight(weight, bits)


# The product. The quick tests keep to the programs of the samples.


@pytest.mark.parametrize("form", [(bf16, 4, True), (bf16, 8, False)], ids=str)
@property_test(rows=sizes(1, 9), depth=sizes(1, 28, 570), columns=sizes(1, 12, 90, 1020))
def test_few_rows_of_any_size(form, rows, depth, columns):
    check_product(*form, rows, depth, columns)


@pytest.mark.parametrize("form", [(fp32, 4, False), (fp16, 8, True)], ids=str)
@property_test(rows=sizes(17, 60, 200), depth=sizes(1, 28, 2040), columns=sizes(1, 12, 90))
def test_many_rows_of_any_size(form, rows, depth, columns):
    check_product(*form, rows, depth, columns)


@pytest.mark.parametrize(("dtype", "rows", "bits"), [(bf16, 3, 8), (fp32, 20, 4)])
@pytest.mark.parametrize("size", [1e-30, 1.0, 1e30])
def test_inputs_of_any_magnitude_with_outliers(dtype, rows, bits, size):
    x, weight = normal(rows, 256) * size, quantize_weight(normal(48, 256), bits)
    x[:, 5::64] *= 100
    x[0, :32] = size * (1 - 2**-24)
    exact = x.to(dtype).double() @ dequantize_weight(weight).double().T
    error = (quantized_linear(x.to(dtype), weight) - exact).abs().max()
    assert error <= torch.finfo(dtype).eps * exact.abs().max() * (4 if dtype is fp32 else 1)


@pytest.mark.parametrize(("dtype", "rows", "bits"), [(bf16, 5, 8), (fp32, 20, 4)])
def test_nan_and_infinity_stay_in_their_rows(dtype, rows, bits):
    x, weight = integers(rows, 96, dtype=dtype), whole_weight(40, 96, bits)
    x[0, 3], x[1, 40], x[2, 95], x[3, 0], x[3, 70] = torch.nan, torch.inf, -torch.inf, torch.inf, torch.inf
    expected = (x.float()[:, None] * dequantize_weight(weight)).sum(-1).to(dtype)
    torch.testing.assert_close(quantized_linear(x, weight), expected, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("dtype", "rows", "bits"), [(bf16, 7, 8), (fp32, 300, 4)])
@pytest.mark.parametrize("threads", [2, 7])
def test_the_bits_do_not_depend_on_the_threads(dtype, rows, bits, threads):
    x, weight, before = normal(rows, 700, dtype=dtype), quantize_weight(normal(450, 700), bits), torch.get_num_threads()
    try:
        torch.set_num_threads(1)
        expected = quantized_linear(x, weight)
        torch.set_num_threads(threads)
        assert torch.equal(quantized_linear(x, weight), expected)
    finally:
        torch.set_num_threads(before)


def test_the_bits_do_not_depend_on_the_other_rows():
    x, weight = normal(13, 700, dtype=bf16), quantize_weight(normal(450, 700), 8)
    for rows in (1, 2):
        parts = [quantized_linear(part, weight) for part in x.split(rows)]
        assert torch.equal(torch.cat(parts), quantized_linear(x, weight))


def test_strided_inputs_and_repeated_calls():
    weight = whole_weight(24, 40, 8)
    wide = integers(6, 80, dtype=bf16)
    for x in (wide[:, ::2], wide[:1, :40].expand(5, 40), wide.view(3, 4, 40).transpose(0, 1), far_apart(wide[:3, :40])):
        for _ in range(3):
            weight.scales.neg_()
            assert torch.equal(quantized_linear(x, weight), (x.float() @ dequantize_weight(weight).T).bfloat16())


@pytest.mark.parametrize(("rows", "depth", "columns"), [(0, 40, 24), (3, 0, 24), (3, 40, 0)])
def test_empty_axes(rows, depth, columns):
    weight, bias = quantize_weight(normal(columns, depth), 4), integers(columns, dtype=bf16)
    assert torch.equal(quantized_linear(normal(rows, depth, dtype=bf16), weight, bias), bias.expand(rows, columns))


def test_autocast():
    x, weight = normal(3, 40), quantize_weight(normal(24, 40), 8)
    with torch.autocast("cpu", bf16):
        result = quantized_linear(x, weight)
    torch.testing.assert_close(result, quantized_linear(x.bfloat16(), weight), rtol=0, atol=0)


def test_training_is_refused():
    result = quantized_linear(normal(3, 40, dtype=bf16).requires_grad_(), quantize_weight(normal(24, 40), 8))
    with pytest.raises(RuntimeError, match="quantized_linear is for inference"):
        result.sum().backward()


@pytest.mark.slow
def test_compiles_with_dynamic_shapes():
    compiled = torch.compile(quantized_linear, backend="aot_eager", fullgraph=True, dynamic=True)
    weight = quantize_weight(normal(24, 40), 8)
    for rows in (3, 7):
        x = normal(rows, 40, dtype=bf16)
        assert torch.equal(compiled(x, weight), quantized_linear(x, weight))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", DTYPES)
def test_long_sums_stay_accurate(dtype):
    assert_accurate(sample([2], 14336, 64, dtype, 8), Inputs("cpu"))


@pytest.mark.parametrize(
    ("arch", "schedule", "dtype", "bits"),
    quick_first(
        [
            ("avx2", 0, bf16, 4),
            ("avx2", 1, fp32, 8),
            ("avx512", 0, fp16, 4),
            ("avx512", 1, bf16, 8),
            ("avx512_bf16", 1, fp32, 4),
            ("avx512_bf16", 2, bf16, 8),
            ("avx512_bf16", 3, fp32, 8),
            ("avx2", 2, fp16, 4),
            ("avx2", 3, bf16, 8),
        ]
    ),
)
def test_each_choice_of_the_cpus_schedules(arch, schedule, dtype, bits):
    with plans.override(host=Modelled(arch), chooser=covering(schedule)):
        for shape in [(1, 1100, 70), (2, 33, 200), (3, 64, 16), (13, 3, 121), (70, 40, 50)]:
            check_product(dtype, bits, True, *shape)
