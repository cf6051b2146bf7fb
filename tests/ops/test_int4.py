"""`convert_from_int4` and `convert_from_uint4`."""

import pytest
import torch
from hypothesis import strategies as st

from helpers import assert_accurate, far_apart, property_test
from hpex_hidet._cases.case import DTYPES, Inputs, labelled
from hpex_hidet._ops.int4 import cases as int4
from hpex_hidet._runtime import plans
from hpex_hidet.gaudi import _operators
from schedules import assert_no_spills, emulated, run_every_schedule, run_schedule

_operators.install()

hpu = torch.ops.hpu
fp32, bf16, fp16 = DTYPES


def pack(values):
    return (values.unflatten(-1, (-1, 8)).long() % 16 << torch.arange(0, 32, 4, device=values.device)).sum(-1).int()


def test_the_lowest_bits_come_first_and_the_zero_point_is_used_as_it_is(make):
    words = torch.tensor([0x76543210, 0xFEDCBA98], device=make.device).int()
    scale, zero_point = words.new_full((16,), 2, dtype=bf16), words.new_full((2,), 0x11111111)
    unsigned = hpu.convert_from_uint4(input=words, scale=scale, zero_point=zero_point, out_dtype=bf16)
    assert unsigned.tolist() == list(range(-2, 30, 2))
    signed = hpu.convert_from_int4(input=words, scale=scale, zero_point=None, out_dtype=bf16)
    assert signed.tolist() == [*range(0, 16, 2), *range(-16, 0, 2)]


def test_a_signed_zero_point_is_twos_complement(make):
    values, zeros = make.integers(2, 1, 64, below=16) - 8
    y = hpu.convert_from_int4(pack(values), values.new_ones(1, 64, dtype=fp16), pack(zeros), fp16)
    assert torch.equal(y, (values - zeros).half())


def test_every_bfloat16_scale_gives_torchs_product(make):
    scale = torch.arange(-(2**15), 2**15, device=make.device).short().view(bf16)[None]
    values, zeros = make.integers(4, 2**16, below=16), make.integers(1, 2**16, below=16)
    y = hpu.convert_from_uint4(pack(values), scale, pack(zeros), bf16)
    torch.testing.assert_close(y, (values - zeros).to(bf16) * scale, rtol=0, atol=0, equal_nan=True)


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "rows apart": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "misaligned": lambda x: torch.cat([x[..., :1], x], -1)[..., 1:],
    "one row for all": lambda x: x[..., :1, :].expand_as(x),
}


@property_test(
    leading=st.lists(st.integers(0, 3), max_size=2),
    groups=st.integers(1, 3),
    group=st.sampled_from([1, 2, 9, 33]),
    words=st.sampled_from([1, 2, 3, 17]),
    layouts=st.lists(st.sampled_from(list(LAYOUTS)), min_size=3, max_size=3),
)
def test_any_shape_and_layout(leading, groups, group, words, layouts, make):
    sample = int4.sample((*leading, groups * group, 8 * words), group, bf16, "packed", signed=False)
    tensors = [LAYOUTS[name](x) for name, x in zip(layouts, sample.arguments(Inputs(make.device)), strict=False)]
    assert torch.equal(hpu.convert_from_uint4(*tensors, bf16), sample.reference(*tensors, bf16))


def test_strides_beyond_32_bits(make):
    *tensors, dtype = int4.sample((3, 16), 1, bf16, "packed", signed=False).arguments(make)
    assert torch.equal(hpu.convert_from_uint4(*map(far_apart, tensors), dtype), hpu.convert_from_uint4(*tensors, dtype))


@pytest.mark.parametrize(
    ("scale_dtype", "zero_dtype", "out_dtype"),
    [(bf16, bf16, bf16), (fp32, fp16, bf16), pytest.param(bf16, fp32, fp32, marks=pytest.mark.slow)],
    ids=str,
)
def test_unpacked_zero_points_in_any_dtypes_round_once(scale_dtype, zero_dtype, out_dtype, make):
    values = make.integers(6, 40, below=16)
    scale, zeros = make.normal(2, 40, dtype=scale_dtype), make.normal(2, 40, dtype=zero_dtype)
    expected = (values - zeros.float().repeat_interleave(3, 0)) * scale.float().repeat_interleave(3, 0)
    assert torch.equal(hpu.convert_from_uint4(pack(values), scale, zeros, out_dtype), expected.to(out_dtype))


def test_a_layer_traces_as_one_graph_for_any_size():
    def layer(x, words, scale, zero_point):
        return x @ torch.ops.hpu.convert_from_uint4(words, scale, zero_point, x.dtype)

    make = Inputs("cuda" if torch.cuda.is_available() else "cpu")
    compiled = torch.compile(layer, backend="aot_eager", fullgraph=True)
    for rows, columns in ((8, 16), (12, 40)):  # the second is traced with symbolic sizes
        weights = int4.sample((rows, columns), 4, bf16, "packed", signed=False).arguments(make)[:3]
        x = make.normal(3, rows, dtype=bf16).requires_grad_()
        assert torch.equal(compiled(x, *weights), layer(x, *weights))


@pytest.mark.parametrize(
    "sample",
    [
        labelled(int4.SAMPLES, "uint4 [256, 2120] to bf16, groups of 128, packed zero point"),
        labelled(int4.SAMPLES, "int4 [3, 37, 40] to fp16, groups of 37, packed zero point"),
        labelled(int4.SAMPLES, "int4 [9, 72] to fp32, groups of 1, unpacked zero point"),
    ],
    ids=lambda sample: sample.label,
)
def test_the_default_cuda_programs_fit_their_registers(sample):
    assert_no_spills(run_schedule(sample, lambda space: space[0], [plans.emulator("sm_90", 1)]), "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("signed", [False, True], ids=["uint4", "int4"])
@pytest.mark.parametrize("zeros", ["no", "packed", "unpacked"])
def test_every_kind_of_zero_point(zeros, signed, make):
    assert_accurate(int4.sample((10, 56), 5, fp16, zeros, signed), make)


@pytest.mark.slow
def test_every_schedule():
    sample = int4.sample((140, 4168), 70, bf16, "packed", signed=False)
    run_every_schedule(sample)
    assert_no_spills(run_every_schedule(sample, emulated("sm_90")), "sm_80", "sm_90")


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore::FutureWarning")
def test_backward_through_an_exported_conversion_raises():
    class Converter(torch.nn.Module):
        def forward(self, words, scale):
            return hpu.convert_from_uint4(words, scale, None, fp32)

    words, scale = int4.packed(Inputs("cpu"), 8, 16), torch.ones(2, 16)
    exported = torch.export.export(Converter(), (words, scale)).run_decompositions().module()
    with pytest.raises(RuntimeError, match="convert_from_uint4 have no gradient"):
        exported(words, scale.requires_grad_()).sum().backward()
