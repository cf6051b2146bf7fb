"""`fp8_fused_sdpa`, its wrappers and `fp8_sdpa_bwd`. The default tests share their programs with the samples."""

import itertools
import math
from functools import partial

import pytest
import torch
from hypothesis import strategies as st

from _hpex_kernels.attention.problem import Problem
from _hpex_kernels.attention.schedule import BACKWARD, DECODE, FORWARD
from helpers import assert_accurate, property_test, recorded
from hpex_hidet._cases.case import Inputs
from hpex_hidet._ops.attention import reference
from hpex_hidet._ops.attention.cases.forward import Shape
from hpex_hidet._ops.fp8_attention.cases import SCALES, e4m3, e5m2, plain, sample, training_sample
from hpex_hidet._ops.fp8_cast.reference import to_fp8
from hpex_hidet._runtime import events, plans
from hpex_hidet.gaudi import _operators
from hpex_hidet.kernels import FusedSDPA, fp8_fused_sdpa, fp8_sdpa_bwd_wrapper, fp8_sdpa_fwd_wrapper
from hpex_hidet.kernels.Fp8FusedSDPA import Fp8FusedSDPA
from schedules import assert_no_spills, emulated, run_every_schedule, run_two_schedules

_operators.install()

bf16, fp16, fp32 = torch.bfloat16, torch.float16, torch.float32
PROMPT = Shape(2, 4, 2, 70, 70, 64)
D_SCALES = {name: SCALES[name] for name in ("d_scale_q", "d_scale_k", "d_scale_v")}
attend = partial(fp8_fused_sdpa, is_causal=True, is_amax_s=True, is_amax_o=True)


def tensors(make, shape=PROMPT, dtype=e4m3):
    return sample(shape, dtype).arguments(make)[:3]


def assert_close(ours, exact, share=2**-7):
    assert ours.shape == exact.shape
    assert (ours.double() - exact).abs().max() <= share * exact.abs().max()


def test_it_differs_from_gaudis_chain_only_by_the_rounding_of_the_probabilities(make):
    q, k, v = tensors(make)
    wide = [tensor.double() for tensor in (q, k, v)]
    chain, exact = (plain(*wide, causal=True, weights_dtype=dtype, **SCALES)[0] for dtype in (e4m3, None))
    sizes = plain(*wide[:2], wide[2].abs(), causal=True, **SCALES)[0]
    out = attend(q, k, v, **SCALES)[0].double()
    assert ((out - chain).abs() <= sizes * (2**-4 + 2**-7)).all()  # half a step of e4m3 in each weight
    assert (out - exact).abs().mean() < (chain - exact).abs().mean() / 4


def test_the_two_scales_of_the_probabilities_act_as_their_product(make):
    qkv = tensors(make)
    out = attend(*qkv, **D_SCALES)[0]
    assert torch.equal(attend(*qkv, **D_SCALES, q_scale_s=2.0**20)[0], out)  # which would saturate in FP8
    assert torch.equal(attend(*qkv, **D_SCALES, q_scale_s=8.0, d_scale_s=0.5)[0], out * 4)
    assert torch.equal(attend(*qkv, **D_SCALES, d_scale_s=0.5, q_scale_o=0.0)[0], out / 2)


def test_scales_are_read_when_the_kernel_runs(make):
    qkv, slots = tensors(make), torch.tensor([0.125, 0.0625, 0.25], device=make.device)
    views = dict(zip(D_SCALES, (slots[0], slots[1:2], slots[2:].view(1, 1)), strict=True))
    for _ in range(3):  # the later calls take the shortcut
        out = fp8_fused_sdpa(*qkv, is_causal=True, **views)[0]
        assert torch.equal(out, attend(*qkv, **dict(zip(D_SCALES, slots.tolist(), strict=True)))[0])
        slots *= 2


def test_the_amaxes_cover_only_the_rows_that_exist(make):
    """With equal scores the first causal row would have a weight of 1, as would a tile's padding."""
    q, k, v = tensors(make, Shape(2, 6, 2, 1, 700, 64))
    visible = torch.arange(700, device=make.device) < torch.tensor([[500], [0]], device=make.device)
    out, amax_s, amax_o = attend(q, k, v, visible[:, None, None], is_causal=False, d_scale_q=0.0, q_scale_o=1e4)
    means = v[0, :, :500].double().mean(1)
    assert (amax_s.shape, amax_s.dtype, amax_o.shape, amax_o.dtype) == ((1,), fp32, (1,), fp32)
    assert amax_s.item() == pytest.approx(1 / 500, rel=1e-3)
    assert amax_o.item() == pytest.approx(means.abs().max().item(), rel=1e-3)
    assert out.dtype is e4m3 and out.float().abs().max() == 448 and not out[1].float().any()


def test_an_fp8_output_is_rounded_once_from_float32(make):
    """With one key in sight, the output is that key's value times the scales."""
    q, k, v = tensors(make, Shape(2, 6, 2, 1, 700, 64))
    visible = (torch.arange(700, device=make.device) == 333).expand(2, 1, 1, 700)
    out = attend(q, k, v, visible, is_causal=False, d_scale_q=0.0, d_scale_v=1.37, q_scale_o=4.0)[0]
    expected = to_fp8(v[:, :, 333:334].float() * 1.37 * 4, e4m3).float().repeat_interleave(3, 1)
    assert torch.equal(out.float(), expected)


@pytest.mark.parametrize("argument", range(3))
def test_a_nan_reaches_the_output_and_its_amax(make, argument):
    qkv = tensors(make)
    qkv[argument].view(torch.uint8)[1, 1, 69, 5] = 0x7F
    out, amax_s, amax_o = attend(*qkv, **SCALES)
    assert out[1, :, 69].isnan().any() and not out[0].isnan().any()
    assert amax_o.isnan() and amax_s.isnan() == (argument < 2)


@pytest.mark.parametrize(
    "shape", [Shape(0, 2, 2, 3, 3, 64), Shape(1, 2, 2, 0, 3, 64), Shape(1, 2, 2, 3, 0, 64)], ids=str
)
def test_empty_tensors(shape):
    out, amax_s, amax_o = attend(*tensors(Inputs("cpu"), shape), **SCALES, q_scale_o=2.0)
    assert out.shape == (shape.batch, 2, shape.queries, 64) and not (out.float().any() or amax_s or amax_o)


@property_test(batch=st.integers(1, 2), group=st.integers(1, 3), queries=st.integers(1, 140), keys=st.integers(1, 140))
def test_any_size(make, batch, group, queries, keys):
    assert_accurate(sample(Shape(batch, group, 1, queries, keys, 64), e4m3, causal=True), make)


def test_ranks_broadcast_and_autocast_leaves_fp8_alone():
    q, k, v = tensors(Inputs("cpu"))
    out = attend(q, k, v, **SCALES)[0]
    with torch.autocast("cpu", fp16):
        at_rank_5 = attend(q.unflatten(1, (2, 2)), k[:, :, None], v[:, :, None], **SCALES)[0]
    assert torch.equal(at_rank_5.flatten(1, 2), out)
    assert torch.equal(attend(q[0, :2], k[0, :1], v[0, :1], **SCALES)[0], out[0, :2])


class CastAndAttend(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, q_scale_o=None):
        cast = [(x / scale).to(e4m3) for x, scale in zip((q, k, v), D_SCALES.values(), strict=True)]
        out = fp8_sdpa_fwd_wrapper(ctx, *cast, is_causal=True, q_scale_o=q_scale_o, **D_SCALES)[0]
        return out if q_scale_o is None else out.float() / q_scale_o

    backward = staticmethod(fp8_sdpa_bwd_wrapper)


def dequantised_leaves():
    qkv = tensors(Inputs("cpu"))
    return [(x.float() * scale).requires_grad_() for x, scale in zip(qkv, D_SCALES.values(), strict=True)]


@pytest.mark.parametrize("q_scale_o", [None, pytest.param(16.0, marks=pytest.mark.slow)])
def test_the_wrappers_train_inside_another_function(q_scale_o):
    leaves, grad = dequantised_leaves(), Inputs("cpu", 1).normal(2, 4, 70, 64, dtype=bf16)
    ours = torch.autograd.grad(CastAndAttend.apply(*leaves, q_scale_o), leaves, grad)
    exact = reference.forward(*(leaf.double() for leaf in leaves), None, None, None, True, 0.125, 0.0)
    for found, expected in zip(ours, torch.autograd.grad(exact, leaves, grad), strict=True):
        assert_close(found, expected, 2**-6)


@pytest.mark.slow
def test_a_learned_mask_gets_its_gradient(make):
    qkv, mask = tensors(make), make.normal(4, 70, 70).requires_grad_()
    grad = make.normal(2, 4, 70, 64, dtype=bf16)
    wide = [x.double() * scale for x, scale in zip(qkv, D_SCALES.values(), strict=True)]
    exact = reference.forward(*wide, mask, None, None, True, 0.125, 0.0)
    ours = attend(*qkv, mask, **D_SCALES, q_scale_s=4.0, d_scale_s=0.125)[0]
    (found,), (expected,) = (torch.autograd.grad(out, mask, grad) for out in (ours, exact / 2))
    assert_close(found, expected.double(), 2**-6)
    with pytest.raises(RuntimeError, match="no gradient for FP8 tensors"):
        attend(*qkv, mask, **D_SCALES, q_scale_o=2.0)[0].float().sum().backward()


def test_a_parameter_as_a_scale_does_not_make_the_call_train():
    qkv, scale = tensors(Inputs("cpu"), Shape(2, 6, 2, 1, 700, 64)), torch.nn.Parameter(torch.tensor([0.125]))
    visible = torch.ones(2, 1, 1, 700, dtype=torch.bool)

    def call():
        return attend(*qkv, visible, is_causal=False, d_scale_q=scale, q_scale_o=scale)[0]

    def apply():
        return Fp8FusedSDPA.apply(*qkv, visible, 0.0, False, None, "None", scale, None, None, None, 4.0)[0]

    compile_whole = partial(torch.compile, fullgraph=True, backend="aot_eager")
    for function in call, apply, compile_whole(call), compile_whole(apply):
        with recorded(events.Launched) as launches:
            assert not function().requires_grad
        assert [launch.build.kernel for launch in launches] == [DECODE]


def test_gradients_that_cannot_be_given_raise():
    q, k, v = tensors(Inputs("cpu"))
    with pytest.raises(RuntimeError, match="no gradient for FP8 tensors"):
        attend(q.requires_grad_(), k, v, **SCALES)[0].sum().backward()
    leaves = dequantised_leaves()
    loss = CastAndAttend.apply(*leaves, None).square().sum()
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(loss, leaves, create_graph=True)[0].sum().backward()


@pytest.mark.slow
def test_a_measurement_run_is_ordinary_attention_with_its_gradients(make):
    leaves = [tensor.requires_grad_() for tensor in tensors(make, dtype=bf16)]
    (out, amax_s, amax_o), ordinary = attend(*leaves), FusedSDPA.apply(*leaves, None, 0.0, True)
    assert_close(out, ordinary.double())
    assert amax_o.to(bf16) == out.abs().max()
    assert amax_s.item() == pytest.approx(1, rel=1e-3) and not amax_s.requires_grad
    for found, expected in zip(*(torch.autograd.grad(one, leaves, out) for one in (out, ordinary)), strict=True):
        assert_close(found, expected.double())


@pytest.mark.slow
@pytest.mark.parametrize("side", ["left", "right"])
def test_valid_seq_len(make, side):
    qkv, lengths = tensors(make), torch.tensor([33, 0], dtype=torch.int32, device=make.device)
    out, _, amax_o = attend(*qkv, **SCALES, valid_seq_len=lengths, seq_padding_type=side)
    real = slice(-33, None) if side == "left" else slice(33)
    exact, _, exact_amax = plain(*(x[:1, :, real].double() for x in qkv), causal=True, **SCALES)
    assert_close(out[:1, :, real], exact)
    assert_close(amax_o, exact_amax)
    assert out.count_nonzero() == out[:1, :, real].count_nonzero()


def test_it_compiles_whole():
    qkv, scale = tensors(Inputs("cpu")), torch.tensor([0.1])

    def call(q, k, v, scale):
        return fp8_fused_sdpa(q, k, v, is_causal=True, d_scale_q=scale, d_scale_k=0.1, is_amax_o=True)

    compiled = torch.compile(call, fullgraph=True, backend="aot_eager")
    assert all(map(torch.equal, compiled(*qkv, scale), call(*qkv, scale)))


def test_inference_is_one_launch_on_the_tensors_as_they_are(make):
    qkv = tensors(make)
    with recorded(events.Launched) as launches:
        attend(*qkv, **SCALES)
    assert [(launch.build.kernel.name, launch.build.problem.dtype) for launch in launches] == [
        ("attention", "float8_e4m3fn")
    ]


def backward_arguments(make, p=0.0, weights_dtype=e4m3):
    """At rank 5, with grouped heads. The mask is one that only P can tell the operator of."""
    q, k, v = tensors(make, Shape(1, 4, 2, 37, 45, 32, 16))
    q, k, v = q.unflatten(1, (2, 2)), k[:, :, None], v[:, :, None]
    weights = reference.probabilities(q.float() * 0.11, k.float() * 0.07, make.booleans(37, 45), None, False, 0.2)
    numbers = D_SCALES | {"q_scale_s": 256.0, "d_scale_s": 2**-8, "d_scale_do": 0.3}
    numbers |= {"q_scale_ds": 512.0, "d_scale_ds": 0.003}
    return {
        "grad": to_fp8(make.normal(1, 2, 2, 37, 16), e5m2),
        "q": q,
        "k": k,
        "v": v,
        "P": to_fp8(weights * 256, e4m3) if weights_dtype is e4m3 else weights.to(weights_dtype),
        "dm": make.booleans(*weights.shape).to(torch.int8) if p else None,
        "is_causal": False,
        "p": p,
        "scale": 0.2,
        "is_amax_ds": True,
        **{name: torch.tensor([number], device=make.device) for name, number in numbers.items()},
        "fwd_out": make.normal(1, 2, 2, 37, 16, dtype=bf16),
    }


def plain_backward(grad, q, k, v, P, dm, p, scale, **scales):
    real = {name: x.double() * scales[f"d_scale_{name}"] for name, x in {"do": grad, "q": q, "k": k, "v": v}.items()}
    weights = (P if P.dtype is e4m3 else to_fp8(P * scales["q_scale_s"], e4m3)).double() * scales["d_scale_s"]
    factors = 1 if dm is None else dm / (1 - p)
    out = weights * factors @ real["v"]
    dscores = weights * (real["do"] @ real["v"].mT * factors - (real["do"] * out).sum(-1, keepdim=True))
    rounded = to_fp8(dscores * scales["q_scale_ds"], e5m2).double() * scales["d_scale_ds"] * scale
    dk, dv = rounded.mT @ real["q"], (weights * factors).mT @ real["do"]
    return rounded @ real["k"], dk.sum(2, keepdim=True), dv.sum(2, keepdim=True), dscores.abs().max().reshape(1)


def check_backward_operator(arguments):
    results = torch.ops.hpu.fp8_sdpa_bwd(**arguments)
    assert [result.dtype for result in results] == [bf16, bf16, bf16, fp32]
    for found, expected in zip(results, plain_backward(**arguments), strict=True):
        assert_close(found, expected)


def test_the_backward_operator_follows_gaudis_chain():
    check_backward_operator(backward_arguments(Inputs("cpu"), p=0.3))


@pytest.mark.slow
@pytest.mark.parametrize(("p", "weights_dtype"), [(0.0, e4m3), (0.3, bf16)], ids=str)
def test_the_backward_operator_on_every_target(make, p, weights_dtype):
    check_backward_operator(backward_arguments(make, p, weights_dtype))


def test_the_backward_operator_undoes_a_scale_that_has_no_partner():
    arguments = backward_arguments(Inputs("cpu"), p=0.3)
    whole = torch.ops.hpu.fp8_sdpa_bwd(**arguments | {"d_scale_ds": torch.tensor([2.0**-9])})
    assert all(
        map(torch.equal, torch.ops.hpu.fp8_sdpa_bwd(**arguments | {"d_scale_s": None, "d_scale_ds": None}), whole)
    )


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"grad": torch.ones(1, 2, 2, 37, 16)}, TypeError, "grad must have dtype.*float32"),
        ({"P": torch.ones(1)}, ValueError, r"P must have shape \[37, 45\], got \[1\]"),
        ({"P": torch.ones(3, 1, 1, 37, 45)}, ValueError, "q must broadcast"),
        ({"p": 0.5}, ValueError, "dm must be dropout's mask"),
        ({"p": 0.5, "dm": torch.ones(1)}, ValueError, "dm must have shape"),
        ({"p": math.nan}, ValueError, "p must be between 0 and 1"),
        ({"fwd_out": torch.ones(2)}, ValueError, "fwd_out must have shape"),
        ({"q_scale_ds": torch.ones(2)}, ValueError, "q_scale_ds must have one element"),
    ],
)
def test_the_backward_operator_names_a_bad_argument(change, error, message):
    with pytest.raises(error, match=message):
        torch.ops.hpu.fp8_sdpa_bwd(**backward_arguments(Inputs("cpu")) | change)


def prompt(head, value_head, dtype, mask="", causal=False, **options):
    return sample(Shape(1, 2, 1, 135, 140, head, value_head), dtype, mask, causal, **options)


def decoding(head, value_head, dtype, mask="", **options):
    return sample(Shape(2, 3, 1, 2, 600, head, value_head), dtype, mask, name="decode", **options)


VARIETY = [
    prompt(128, 128, e4m3, causal=True, fp8_out=True),
    prompt(96, 80, e5m2, "lowest"),
    prompt(19, 7, e4m3, "scattered", dropout_p=0.3, fp8_out=True),
    prompt(32, 272, e5m2, "bias", causal=True),
    prompt(128, 128, bf16, causal=True),
    decoding(128, 128, e4m3),
    decoding(21, 300, e5m2, "bias", fp8_out=True),
    decoding(40, 24, fp32, "scattered"),
    training_sample(Shape(1, 2, 1, 135, 140, 128), e4m3, causal=True),
    training_sample(Shape(1, 2, 2, 45, 71, 40, 24), e5m2, "scattered", p=0.2),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("case", "arch"),
    [*zip(VARIETY, itertools.cycle(["sm_90", "sm_80", "sm_89"]))],
    ids=lambda x: getattr(x, "label", x),
)
def test_widths_masks_and_formats(case, arch):
    assert_accurate(case, Inputs("cpu"))
    assert_no_spills(run_two_schedules(case, emulated(arch)), arch)


@pytest.mark.slow
@pytest.mark.parametrize("case", [VARIETY[0], VARIETY[5]], ids=lambda case: case.label)
def test_every_schedule(case):
    run_every_schedule(case)
    assert_no_spills(run_every_schedule(case, emulated("sm_90")), "sm_90")


@pytest.mark.slow
def test_gradients_with_atomic_sums():
    """The samples run in deterministic mode, which has a sweep of its own for dq."""
    case = training_sample(Shape(1, 2, 1, 135, 140, 64), e4m3, causal=True)
    arguments = case.arguments(Inputs("cpu"))
    with plans.override(host=plans.emulator("sm_90")), recorded(events.Launched) as launches:
        results = case.function(*arguments)
    for found, expected in zip(results, case.reference(*arguments), strict=True):
        assert_close(found, expected.double(), 2**-6)
    assert_no_spills([launches[-1].build], "sm_80", "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize(("kernel", "dtype"), [(FORWARD, "float8_e4m3fn"), (BACKWARD, "bfloat16")], ids=["out", "dq"])
def test_the_default_programs_for_wide_heads_fit_their_registers(kernel, dtype):
    problem, target = Problem(dtype, 128, 128, None, True, True, scaled_to="bfloat16"), plans.emulator("sm_80").target
    assert_no_spills([events.Build(kernel, problem, kernel.space(problem, target)[0], target)], "sm_80")
