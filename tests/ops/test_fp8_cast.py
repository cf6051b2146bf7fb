"""The casts, against a reference that shares nothing with the kernels or with torch's conversions."""

import math

import pytest
import torch
from hypothesis import strategies as st

from helpers import far_apart, property_test, recorded, views
from hpex_hidet import hpu as device_api
from hpex_hidet._cases.accuracy import outputs_start_as_nan
from hpex_hidet._cases.case import Inputs, labelled
from hpex_hidet._ops._core.comparison import compare_exactly
from hpex_hidet._ops.fp8_cast import Copy, cases, cast, reference
from hpex_hidet._runtime import card, plans
from hpex_hidet._runtime.events import Launched
from hpex_hidet.gaudi import _operators
from hpex_hidet.kernels.Fp8Ops import cast_to_fp8_v2
from schedules import assert_no_spills, emulated, run_every_schedule

_operators.install()

hpu = torch.ops.hpu
fp32, bf16, fp16 = torch.float32, torch.bfloat16, torch.float16
FORMATS = e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2
NAN_CODE = 0x7F
EVERY_BFLOAT16 = torch.arange(2**16).to(torch.int16).view(bf16)


def value_of(code, dtype):
    """From the formats' definition."""
    places, bias = (3, 7) if dtype is e4m3 else (2, 15)
    exponent, mantissa = (code & 0x7F) >> places, code % 2**places
    if dtype is e5m2 and exponent == 31:
        size = math.nan if mantissa else math.inf
    elif code & 0x7F == NAN_CODE:
        size = math.nan
    else:
        size = (bool(exponent) + mantissa / 2**places) * 2.0 ** (max(exponent, 1) - bias)
    return -size if code & 0x80 else size


VALUES = {dtype: torch.tensor([value_of(code, dtype) for code in range(256)], dtype=torch.float64) for dtype in FORMATS}


def neighbours(x, dtype):
    """The codes below and above each magnitude, and how far it is from the first to the second."""
    sizes = VALUES[dtype][:128][VALUES[dtype][:128].isfinite()]
    held = x.cpu().double().abs().nan_to_num().clamp(max=sizes[-1])
    above = torch.searchsorted(sizes, held.contiguous()).clamp(min=1)
    return above - 1, above, (held - sizes[above - 1]) / (sizes[above] - sizes[above - 1])


def signed(codes, x):
    return torch.where(x.cpu().isnan(), NAN_CODE, codes + 128 * x.cpu().signbit()).to(torch.uint8)


def nearest_codes(x, dtype):
    below, above, way = neighbours(x, dtype)
    return signed(torch.where((way < 0.5) | ((way == 0.5) & (below % 2 == 0)), below, above), x)


def codes_of(y):
    return y.view(torch.uint8).cpu()


def assert_same(ours, expected):
    assert compare_exactly("result", ours.cpu(), expected.cpu()).passed


@pytest.fixture(params=["cpu", "sm_80", "sm_90", *(["cuda"] if card.is_gpu() else [])])
def place(request):
    """As `make`, with both of the GPUs' ways to convert."""
    with plans.override(host=plans.emulator(request.param) if "sm_" in request.param else None):
        yield "cuda" if request.param == "cuda" else "cpu"


@pytest.mark.parametrize("scales", [(1.0, 1.0), (0.7, 3.3e-7), (-1e30, 1e-39), (0.0, math.inf), (math.nan, 2.0**20)])
def test_every_bfloat16(place, scales):
    x, scales = EVERY_BFLOAT16.to(place), torch.tensor(scales, device=place)
    *copies, amax = hpu.cast_to_fp8_hybrid(x, *scales, is_amax=True)
    for y, scale in zip(copies, scales, strict=True):
        product = (x.double() * scale.to(bf16).double()).to(bf16)
        assert torch.equal(codes_of(y), nearest_codes(product, y.dtype))
    assert [y.dtype for y in copies] == [e5m2, e4m3]
    assert amax.isnan()


@pytest.mark.slow
def test_float32_beside_every_tie(place):
    sizes = torch.cat([values[:128][values[:128].isfinite()] for values in VALUES.values()]).float()
    ties = torch.cat([sizes, (sizes[1:] + sizes[:-1]) / 2, torch.tensor([464, 61440, 1e-45, 3e38])])
    x = torch.stack([ties, ties.nextafter(ties * 2), ties.nextafter(ties * 0), -ties] * 2).to(place)
    for y in hpu.cast_to_fp8_hybrid(x)[:2]:
        assert torch.equal(codes_of(y), nearest_codes(x, y.dtype))


@pytest.mark.parametrize("dtype", FORMATS)
def test_every_code(place, dtype):
    y = hpu.cast_from_fp8(torch.arange(256, device=place).to(torch.uint8).view(dtype), None, fp32)
    assert_same(y, VALUES[dtype].float())
    assert y[128].signbit()


@pytest.mark.parametrize("dtype", FORMATS)
def test_the_reference_is_exact_too(dtype):
    assert torch.equal(codes_of(reference.to_fp8(EVERY_BFLOAT16, dtype)), nearest_codes(EVERY_BFLOAT16, dtype))


@pytest.mark.parametrize(
    ("planted", "expected"),
    [([-7.5], 7.5), ([-math.inf], math.inf), ([math.inf, -math.nan, 9], math.nan), ([-1e-40], 1e-40), ([], 0)],
)
def test_amax(make, planted, expected):
    x = make.normal(3, 8000, dtype=bf16) * 0
    x[: len(planted), -1] = torch.tensor(planted)
    with outputs_start_as_nan():
        assert_same(cast_to_fp8_v2(x, 4.0, False, True, e4m3)[1], torch.tensor(expected).to(bf16).float())


def test_stochastic_rounding_picks_a_neighbour_as_the_reference_does(place):
    x = EVERY_BFLOAT16.view(-1, 512).to(place)
    torch.manual_seed(0)
    seed = torch.randint(2**63 - 1, (1,), device=place)
    torch.manual_seed(0)
    wide, precise, _ = hpu.cast_to_fp8_hybrid(x, stochastic_rounding=True)
    below, above, way = neighbours(x, e5m2)
    codes = codes_of(wide)
    assert (((codes == signed(below, x)) & (way < 1)) | ((codes == signed(above, x)) & (way > 0))).all()
    assert torch.equal(codes, codes_of(reference.to_fp8(x, e5m2, reference.noise_like(x, seed))))
    assert torch.equal(codes_of(precise), nearest_codes(x, e4m3))
    assert not torch.equal(codes, codes_of(hpu.cast_to_fp8_hybrid(x, stochastic_rounding=True)[0]))


@pytest.mark.parametrize("dtype", FORMATS)
def test_stochastic_rounding_is_unbiased(make, dtype):
    """For normal and subnormal values, and ones that nearest even would always take to zero."""
    limits, draws = torch.finfo(dtype), 2**14
    sizes = torch.tensor([limits.max / 2, 1, limits.smallest_normal, limits.smallest_normal * limits.eps / 8])
    x = (sizes[:, None] * torch.tensor([1.01, -1.3, 0.777, -0.999])).flatten().to(make.device)
    torch.manual_seed(0)
    y = cast_to_fp8_v2(x[:, None].expand(-1, draws), None, True, False, dtype)[0]
    below, above, way = neighbours(x, dtype)
    steps = VALUES[dtype][above] - VALUES[dtype][below]
    errors = (y.cpu().double().abs() - x.cpu().abs()[:, None]) / (steps * (way * (1 - way)).sqrt())[:, None]
    assert errors.mean(1).abs().max() < 4 / draws**0.5
    assert errors.mean().abs() < 4 / errors.numel() ** 0.5
    for shift, axis in (1, 0), (1, 1), (2, 1), (8, 1):  # neighbours draw independently
        assert (errors * errors.roll(shift, axis)).mean().abs() < 4 / errors.numel() ** 0.5


def assert_casts_like_the_reference(x, first, second):
    torch.manual_seed(0)
    seed = torch.randint(2**63 - 1, (1,), device=x.device)
    torch.manual_seed(0)
    with outputs_start_as_nan():
        ours = cast(x, first, second, amax=True)
    for copy, plain, transposed in (first, *ours[:2]), (second, *ours[2:4]):
        noise = reference.noise_like(x, seed) if copy.stochastic else None
        expected = reference.to_fp8(reference.product(x, copy.scale, 1.0, x.dtype is bf16), copy.dtype, noise)
        assert (plain is not None, transposed is not None) == (copy.plain, copy.transposed)
        assert not copy.plain or torch.equal(codes_of(plain), codes_of(expected))
        assert not copy.transposed or torch.equal(codes_of(transposed), codes_of(reference.as_matrix(expected).T))
    assert_same(ours.amax, reference.largest_size(x))


@property_test(view=views(st.lists(st.integers(0, 13), max_size=3)), width=st.sampled_from([0, 1, 7, 8, 72, 131, 520]))
def test_any_view_to_transposed_copies(make, view, width):
    x = view(make, width, bf16)
    first = Copy(e5m2, make.normal(), stochastic=True, transposed=True)
    assert_casts_like_the_reference(x, first, Copy(e4m3, make.normal(), plain=False, transposed=True))


@pytest.mark.slow
@property_test(view=views(st.lists(st.integers(1, 5), max_size=4)), width=st.sampled_from([1, 8, 43]), data=st.data())
def test_any_view_with_any_scales(make, view, width, data):
    x = view(make, width, fp16)
    shape = [size if data.draw(st.booleans()) else 1 for size in x.shape[:-1]]
    by_column, by_row = make.normal(width, *shape).movedim(0, -1) * 1e3, make.normal(*shape, 1) * 1e6
    assert_casts_like_the_reference(x, Copy(e4m3, by_column), Copy(e5m2, by_row))


def test_a_repeated_call_has_results_of_its_own(make):
    inputs = [make.normal(3, 40, dtype=bf16) for _ in range(3)]
    for x, (y, amax) in [(x, cast_to_fp8_v2(x, None, False, True, e4m3)) for x in inputs]:
        assert torch.equal(codes_of(y), nearest_codes(x, e4m3))
        assert amax == x.abs().max()


def test_rows_far_apart_and_a_misaligned_start(make):
    for x in far_apart(make.normal(3, 40, dtype=bf16)), make.misaligned(3, 40, dtype=bf16):
        assert torch.equal(codes_of(cast_to_fp8_v2(x, None, False, True, e4m3)[0]), nearest_codes(x, e4m3))


def test_the_forms_of_a_scale():
    x, numbers = Inputs("cpu").normal(3, 3).requires_grad_(), [0.3, 7.0, 900.0]
    vector = torch.tensor(numbers)
    forms = [(0.3, None, 0.3), (2, None, 2), ([0.3], [1, 1], 0.3), (vector[:1].view(1, 1, 1), None, 0.3)]
    forms += [(numbers, None, vector), (numbers, [3, 1], vector[:, None]), (vector.to(bf16), None, vector.to(bf16))]
    for scale, shape, meaning in forms:
        y, amax = hpu.cast_to_fp8_v2(input=x, scale=scale, dtype=e4m3, scale_shape=shape)
        assert torch.equal(codes_of(y), nearest_codes(x.detach() * meaning, e4m3))
        assert (amax.shape, y.requires_grad) == ((0,), False)
        assert torch.equal(
            hpu.cast_from_fp8(input=y, scale=scale, out_dtype=fp32, scale_shape=shape), y.float() * meaning
        )


def test_scalars_empty_tensors_and_an_fp8_input():
    y, amax = hpu.cast_to_fp8_v2(torch.tensor(-3.0, dtype=bf16), 2.0, False, True, e4m3)
    assert (y.shape, y.item(), amax.shape, amax.item()) == ((), -6, (), 3)
    assert hpu.cast_to_fp8_v2(y, 100.0, dtype=e4m3)[0].item() == -448
    y, amax = hpu.cast_to_fp8_v2(torch.empty(0, 4), None, True, True, e5m2)
    assert (y.shape, amax.item(), hpu.cast_from_fp8(y, None, bf16).shape) == ((0, 4), 0, (0, 4))


def test_cast_to_fp8_fills_its_arguments():
    x, out, amax = Inputs("cpu").normal(3, 40, dtype=bf16), torch.zeros(40, 3, dtype=e4m3).T, torch.zeros(1)
    results = hpu.cast_to_fp8(x, torch.tensor(4.0), False, out, amax)
    assert results[0] is out
    assert results[1] is amax
    assert torch.equal(codes_of(out), nearest_codes(x * 4, e4m3))
    assert (amax.item(), out._version, amax._version) == (x.abs().max().item(), 1, 1)


@pytest.mark.slow
def test_a_graph_reads_the_new_scale_and_draws_anew():
    make = Inputs("cuda" if card.is_gpu() else "cpu")
    x, graphed = (
        make.normal(4, 512),
        device_api.wrap_in_hpu_graph_func(lambda x, s: cast_to_fp8_v2(x, s, True, False, e4m3)[0]),
    )
    results = [graphed(x, x.new_tensor(scale)).float() / scale for scale in (16, 64, 64, 64)]
    for y in results:
        torch.testing.assert_close(y, x, rtol=1 / 8, atol=2**-13)
    assert not torch.equal(*results[2:])


@pytest.mark.slow
def test_traces_as_one_graph_for_any_length():
    def round_trip(x, scale):
        y, amax = hpu.cast_to_fp8_v2(x, scale, False, True, e4m3)
        turned = cast(x, Copy(e4m3, 2.0), Copy(e5m2, scale, plain=False, transposed=True), amax=True).second_transposed
        return hpu.cast_from_fp8(y, 0.5, fp32), amax, turned.float(), cast_to_fp8_v2(x, 2.0, False, True, e4m3)[1]

    torch.compiler.reset()
    compiled = torch.compile(round_trip, backend="aot_eager", fullgraph=True)
    for rows in 5, 19:
        arguments = Inputs("cpu").normal(rows, 40, dtype=bf16), torch.tensor(3.0)
        assert all(map(torch.equal, compiled(*arguments), round_trip(*arguments)))


@pytest.mark.slow
@pytest.mark.parametrize("sample", cases.SAMPLES[1:], ids=lambda sample: sample.label)
def test_every_schedule(sample):
    run_every_schedule(sample)
    assert_no_spills(run_every_schedule(sample, emulated("sm_80")), "sm_80", "sm_90")


@pytest.mark.parametrize(
    "sample",
    [
        labelled(cases.SAMPLES, "[150, 584] bf16 to e4m3 and transposed e5m2 with amax"),
        labelled(cases.SAMPLES, "[9, 144] e4m3 to bf16, scales [9, 1]"),
    ],
    ids=lambda sample: sample.label,
)
def test_the_default_cuda_programs_assemble_and_fit_their_registers(sample):
    for arch in "sm_80", "sm_90":
        with plans.override(host=plans.emulator(arch), loader=plans.load_nothing), recorded(Launched) as seen:
            sample.function(*sample.arguments(Inputs("cpu")))
        assert seen
        assert_no_spills({launch.build for launch in seen}, arch)
