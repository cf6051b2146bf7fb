"""`fp8_gemm` and `fp8_gemm_v2`."""

import dataclasses
import itertools

import pytest
import torch
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from _hpex_kernels.gemm.problem import SHORT_SUM_ERROR
from helpers import assert_accurate, far_apart, property_test, recorded
from hpex_hidet import hpu as device
from hpex_hidet import tuning
from hpex_hidet._cases.case import DTYPES, Inputs, labelled
from hpex_hidet._ops.fp8_gemm import cases
from hpex_hidet._runtime import events, plans
from hpex_hidet._runtime.emulator.launcher import SHARED_BYTES
from hpex_hidet.gaudi import _operators
from schedules import assert_no_spills, emulated, run_every_schedule

_operators.install()

hpu = torch.ops.hpu
fp32, bf16, fp16 = DTYPES
e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2


def whole(make, *shape, dtype=e4m3):
    """Small whole numbers, whose products and sums are exact on every target."""
    return (make.integers(*shape or (1,), below=7) - 3.0).view(shape).to(dtype)


def product(a, b, *rest, **keywords):
    return hpu.fp8_gemm_v2(a, False, b, False, None, fp32, *rest, **keywords)


def exactly(a, b):
    return a.float() @ b.float()


def operands(make):
    return whole(make, 5, 32), whole(make, 8, 32).mT


def test_scales_may_be_tensors_numbers_or_lists(make):
    a, b = operands(make)
    by_column, expected = torch.arange(8.0, device=make.device), exactly(a, b)
    assert torch.equal(product(a, b), expected)
    assert torch.equal(product(a, b, 0.5, 6.0), 3 * expected)
    assert torch.equal(product(a, b, None, 6.0), 6 * expected)
    assert torch.equal(product(a, b, [0.5], by_column.tolist()), 0.5 * by_column * expected)
    assert torch.equal(product(a, b, B_scale_inv=by_column), by_column * expected)
    assert torch.equal(hpu.fp8_gemm_v2.scalar(a, False, b, False, None, fp32, 2.0, 2.0), 4 * expected)
    assert torch.equal(hpu.fp8_gemm_v2.scalar_list(a, False, b, False, None, fp32, [2.0], [2.0]), 4 * expected)


@pytest.mark.parametrize("other", [3.0, 3, [3.0], [3.0] * 8], ids=str)
def test_a_tensor_scale_is_not_read_on_the_host_beside_another_form(other):
    a, b = operands(Inputs("cpu"))
    assert torch.equal(product(a, b, 2.0, other), 6 * exactly(a, b))
    for order in (1, -1):
        assert torch.equal(product(a, b, *[torch.tensor([2.0]), other][::order]), 6 * exactly(a, b))
        with FakeTensorMode(allow_non_fake_inputs=True):  # whose tensors have no values to read
            assert product(a, b, *[torch.empty(1), other][::order]).shape == (5, 8)


def test_parameters_are_taken_as_constants():
    make = Inputs("cpu")
    (a, b), terms = operands(make), [whole(make, 8, dtype=fp32) for _ in range(4)]
    a_scale, b_scale, bias, d = map(torch.nn.Parameter, terms)
    result = hpu.fp8_gemm_v2(a, False, torch.nn.Parameter(b), False, d, fp32, a_scale, b_scale, bias, True)
    assert torch.equal(result, exactly(a, b) * a_scale * b_scale + bias + d) and not result.requires_grad


@pytest.mark.parametrize("shape", [[1], [1, 1, 1]], ids=str)
def test_one_element_may_have_more_axes_than_the_result(shape):
    (a, b), two = operands(Inputs("cpu")), torch.full(shape, 2.0)
    for left, right in itertools.product((a, a[0]), (b, b[:, 0])):
        assert torch.equal(product(left, right, two, two, two), exactly(left, right) * 4 + 2)


def test_b_scale_shape_makes_a_vector_scale_rows(make):
    a, b = operands(make)
    by_row = torch.arange(5.0, device=make.device)
    for scale in (by_row, by_row.tolist()):
        assert torch.equal(product(a, b, B_scale_inv=scale, B_scale_shape=[5, 1]), by_row[:, None] * exactly(a, b))


def test_d_counts_only_when_accumulating_and_may_be_the_output(make):
    (a, b), d = operands(make), whole(make, 5, 8, dtype=fp32)
    expected, version = exactly(a, b) + d, d._version
    assert torch.equal(hpu.fp8_gemm_v2(a, False, b.mT, True, d, fp32), exactly(a, b))
    assert hpu.fp8_gemm(a, False, b, False, d, fp32, None, None, None, True, d) is d
    assert torch.equal(d, expected)
    assert d._version > version


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        (lambda out: out[1:], ValueError, r"out must have shape \[5, 8\], got \[4, 8\]"),
        (torch.Tensor.half, TypeError, "out must have dtype torch.float32"),
        (lambda out: out[:1].expand(5, 8), ValueError, "out changes in place"),
    ],
)
def test_a_bad_output_is_left_alone(change, error, message):
    (a, b), out = operands(Inputs("cpu")), change(torch.zeros(5, 8))
    with pytest.raises(error, match=message):
        hpu.fp8_gemm(a, False, b, False, None, fp32, None, None, None, False, out)
    assert not out.any()


def test_batch_axes_must_broadcast():
    with pytest.raises(ValueError, match=r"batch axes of A and B must broadcast, got \[2, 1, 4\] times \[3, 4, 1\]"):
        product(torch.empty(2, 1, 4, dtype=e4m3), torch.empty(3, 4, 1, dtype=e4m3))


@pytest.mark.parametrize("arch", [pytest.param(None, marks=pytest.mark.slow), "sm_80", "sm_90"])
def test_every_pair_of_codes_gives_its_exact_product(arch):
    """NaN, infinity and the subnormals among them. Each sum has one term that is not zero."""
    codes = torch.arange(256).byte()
    a, b = torch.zeros(2, 256, 16, dtype=torch.uint8)
    a[:, 0] = b[:, 0] = codes
    expected = codes.view(e4m3).float()[:, None] * codes.view(e5m2).float()
    with plans.override(host=arch and plans.emulator(arch)):
        for place in range(4):  # of a word
            result = product(a.roll(place, 1).view(e4m3), b.roll(place, 1).view(e5m2).mT)
            torch.testing.assert_close(result, expected, rtol=0, atol=0, equal_nan=True)


def test_a_nan_spoils_only_the_sums_that_it_is_in():
    """sm_80 widens four codes at once, and 448 is the code below NaN's."""
    words = torch.tensor([*itertools.product([0x00, 0x7E, 0x7F, 0x81, 0xFE, 0xFF], repeat=4)], dtype=torch.uint8)
    a, b = words.repeat(1, 4).view(e4m3), torch.eye(16).to(e5m2)
    with plans.override(host=plans.emulator("sm_80")):
        result = product(a, b.repeat(9, 1).mT)
    torch.testing.assert_close(result, exactly(a, b).repeat(1, 9), rtol=0, atol=0, equal_nan=True)


@pytest.mark.slow
def test_a_long_chain_of_float16_products_stays_within_the_error_of_short_sums():
    """The tensor core truncates, so the worst terms all have one sign. There are tiles enough not to split them."""
    make = Inputs("cpu")
    a, b = make.normal(2, 4, 17, 16384, scale=4).abs().to(e4m3)
    with plans.override(host=plans.emulator("sm_90")):
        result = product(a, b.mT)
    torch.testing.assert_close(result.double(), a.double() @ b.double().mT, rtol=SHORT_SUM_ERROR / 16, atol=0)


def test_a_long_sum_keeps_its_small_terms_on_a_short_accumulator():
    """Left in sm_89's 14 bits, a sum that starts with 448 * 448 would drop each later 1."""
    a, b = torch.ones(2, 8, 8192)
    a[:, :512], b[:, :512] = 0, 0
    a[:, :512:128] = b[:, :512:128] = 448
    with plans.override(host=plans.emulator("sm_89")):
        assert torch.equal(product(a.to(e4m3), b.to(e4m3).mT), a @ b.mT)


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT if x.dim() > 1 else x,
    "rows apart": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "misaligned": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    "spread": lambda x: torch.stack([x, x], -1)[..., 0],
    "repeated": lambda x: x[:1].expand_as(x),
}


@st.composite
def broadcasting(draw, shape):
    """A shape that broadcasts to the given one."""
    return [draw(st.sampled_from([size, 1])) for size in shape[draw(st.integers(0, len(shape))) :]]


def check_any_product(make, data, rows, columns):
    def draw(*shape, dtype):
        layout = LAYOUTS[data.draw(st.sampled_from(list(LAYOUTS)))] if shape else LAYOUTS["dense"]
        return layout(whole(make, *shape, dtype=dtype))

    batch, depth = data.draw(st.lists(st.integers(1, 3), max_size=3)), data.draw(st.sampled_from([0, 1, 16, 47, 144]))
    a_shape = [depth] if rows is None else [*data.draw(broadcasting(batch)), rows, depth]
    b_shape = [depth] if columns is None else [*data.draw(broadcasting(batch)), depth, columns]
    a, b = draw(*a_shape, dtype=e5m2), draw(*b_shape, dtype=e4m3)
    sums = exactly(a, b)
    a_scale, b_scale, bias, d = (draw(*data.draw(broadcasting(sums.shape)), dtype=fp32) for _ in range(4))
    result = hpu.fp8_gemm_v2(a, False, b, False, d, fp32, a_scale, b_scale, bias, True)
    assert torch.equal(result, sums * a_scale * b_scale + bias + d)


@pytest.mark.parametrize("backend", [pytest.param("cpu", marks=pytest.mark.slow), "emulator"], indirect=True)
@property_test(data=st.data(), rows=st.sampled_from([None, 0, 1, 5]), columns=st.sampled_from([None, 1, 33]))
def test_any_batch_layout_and_broadcast(make, data, rows, columns):
    check_any_product(make, data, rows, columns)


@pytest.mark.slow
@property_test(data=st.data(), rows=st.sampled_from([16, 17, 144]), columns=st.sampled_from([8, 131, 144]))
def test_any_larger_product(make, data, rows, columns):
    check_any_product(make, data, rows, columns)


def test_batch_axes_that_do_not_fold(make):
    a, b = whole(make, 2, 1, 2, 1, 2, 5, 32), whole(make, 3, 1, 2, 1, 8, 32).mT
    scale = whole(make, 2, 3, 1, 1, 1, 1, 8, dtype=fp32)
    for _ in range(2):  # the second call may take no shortcut
        assert torch.equal(product(a, b, None, scale), exactly(a, b) * scale)


def test_a_batch_of_single_rows_is_one_product():
    make = Inputs("cpu")
    a, b = whole(make, 40, 1, 32), whole(make, 8, 32).mT
    with recorded(events.Launched) as launches:
        assert torch.equal(product(a, b), exactly(a, b))
    assert [launch.build.problem.few_rows for launch in launches] == [False]


def test_offsets_past_32_bits(make):
    a, b = operands(make)
    assert torch.equal(product(far_apart(a), far_apart(b[:, :5], -1)), exactly(a, b[:, :5]))
    assert torch.equal(product(far_apart(a[:, None], 0), far_apart(b.mT.expand(5, 8, 32), 0).mT)[:, 0], exactly(a, b))


def test_it_traces_as_one_graph_for_any_number_of_rows():
    def layer(a, b, scale):
        return hpu.fp8_gemm_v2(a, False, b, True, None, fp32, None, scale) + hpu.fp8_gemm_v2(
            a[0], False, b, True, None, fp32, 2.0, 3.0
        )

    make = Inputs("cpu")
    torch.compiler.reset()
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for rows in (5, 7):
        arguments = whole(make, rows, 32), whole(make, 8, 32), whole(make, 8, dtype=fp32)
        assert torch.equal(compiled(*arguments), layer(*arguments))


@pytest.mark.filterwarnings("error:.*without an HPU graph")
def test_an_hpu_graph_replays_it(make):
    graphed = device.wrap_in_hpu_graph_func(lambda a, b, scale: product(a, b, None, scale))
    for _ in range(3):
        (a, b), scale = operands(make), whole(make, 8, dtype=fp32)
        assert torch.equal(graphed(a, b, scale), exactly(a, b) * scale)


def test_autocast_leaves_the_output_dtype(make):
    with torch.autocast(make.device.type, bf16):
        assert product(*operands(make)).dtype is fp32


def test_float32_results_are_as_accurate_as_torchs():
    assert_accurate(
        dataclasses.replace(
            labelled(cases.SAMPLES, "[2, 1, 67, 133] e5m2 x [3, 133, 45] e4m3 to fp32, TN, accumulating"), slack=0.0
        ),
        Inputs("cpu"),
    )


@pytest.mark.parametrize("arch", ["sm_80", "sm_89", "sm_90"])
def test_the_default_programs_fit_their_registers(arch):
    a, b = torch.empty(2, 4096, 16, dtype=e4m3)
    (program,) = tuning.inspect(hpu.fp8_gemm_v2, a, False, b, True, None, bf16, arch=arch)
    assert program.spilled_bytes == 0
    if arch != "sm_89":  # whose two sets of sums leave room for one block, of eight warps
        assert 2 * program.threads * program.registers <= 1 << 16
        assert 2 * program.shared_bytes <= SHARED_BYTES[arch]


EVERY_KIND = {
    "few rows": cases.sample((13, 2192, 136), "NT", (e5m2, e4m3), fp16, has_bias=True),
    "few rows, transposed": cases.sample((16, 1100, 48), "TN", (e4m3, e5m2), scales="row and column"),
    "few tiles": cases.sample((70, 1040, 75), "TT", accumulate=True),
    "large": cases.sample((264, 528, 272), "NT", scales="row and column", has_bias=True, accumulate=True),
    "large, transposed": cases.sample((144, 400, 272), "TN", (e5m2, e5m2), fp32),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("kind", "arch"),
    [*((kind, "sm_90") for kind in EVERY_KIND), *itertools.product(["large", "large, transposed"], ["sm_80", "sm_89"])],
)
def test_every_cuda_schedule(kind, arch):
    assert_no_spills(run_every_schedule(EVERY_KIND[kind], emulated(arch)), arch)


def test_tiles_past_the_first_band_of_rows(make):
    a, b = whole(make, 2048 + 300, 16), whole(make, 136, 16, dtype=e5m2).mT
    assert torch.equal(product(a, b), exactly(a, b))
