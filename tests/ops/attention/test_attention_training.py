"""Attention's gradients, dropout and rules of position."""

import math
from functools import partial

import pytest
import torch
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right, causal_upper_left
from torch.utils.checkpoint import checkpoint

from helpers import assert_accurate, far_apart, property_test, run_python
from hpex_hidet import hpu
from hpex_hidet._cases.case import Inputs, Sample
from hpex_hidet._ops.attention import dropout
from hpex_hidet._ops.attention.cases.forward import Shape, plain
from hpex_hidet._ops.attention.cases.training import QKV, padded_sample, sample, seeded
from hpex_hidet.functional import scaled_dot_product_attention as attention
from hpex_hidet.gaudi import _operators
from hpex_hidet.kernels import FusedSDPA, PySDPA, PySDPAHinted
from hpex_hidet.kernels.FusedSDPA import sdpa_bwd_wrapper, sdpa_fwd_wrapper

_operators.install()
fp32, bf16 = torch.float32, torch.bfloat16
needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")


def qkv(make, queries, keys, heads=2, kv_heads=1, batch=1, dtype=bf16):
    q = make.normal(batch, heads, queries, 64, dtype=dtype, scale=2)
    return [q, *(make.normal(batch, kv_heads, keys, 64, dtype=dtype) for _ in "kv")]


def check(make, *arguments, grad=None):
    assert_accurate(Sample("attention", FusedSDPA.apply, plain, lambda m: arguments, QKV), make, grad)


def gradients(function, tensors, grad=None):
    leaves = [tensor.detach().requires_grad_() for tensor in tensors]
    out = function(*leaves)
    return torch.autograd.grad(out, leaves, out.detach() if grad is None else grad)


def with_extras(q, k, v, dropout_p, mask=False, probabilities=False, causal=False):
    return FusedSDPA.apply(q, k, v, None, dropout_p, causal, None, "None", None, None, "left", mask, probabilities)


@property_test(
    heads=st.sampled_from([(1, 1), (3, 1), (4, 2)]),
    queries=st.integers(2, 210),
    keys=st.integers(2, 210),
    variant=st.sampled_from([{"causal": True}, {"causal": True, "mask": "padding"}]),
)
def test_gradients_at_any_lengths(heads, queries, keys, variant, make):
    assert_accurate(sample(Shape(2, *heads, queries, keys, 64), bf16, **variant), make)


@property_test(
    tokens=st.integers(6, 280),  # so some query sees two keys; with one, the exact gradient of q is 0
    window=st.none() | st.integers(2, 300),
    cuts=st.lists(st.lists(st.floats(0, 1), min_size=4, max_size=4), min_size=1, max_size=2),
    causal=st.booleans(),
)
def test_windows_and_packed_sequences(tokens, window, cuts, causal, make):
    boundaries = [sorted(round(cut * tokens) for cut in row) for row in cuts]
    case = sample(Shape(2, 2, 1, tokens, tokens, 64), bf16, "", causal, sliding_window=window, cu_seqlens=boundaries)
    assert_accurate(case, make)


@pytest.mark.parametrize(("queries", "keys"), [(150, 40), (40, 150), (1, 70)])
def test_a_window_between_unequal_lengths(queries, keys, make):
    assert_accurate(sample(Shape(1, 2, 1, queries, keys, 64), bf16, sliding_window=33), make)


@pytest.mark.parametrize("bias", [causal_lower_right, causal_upper_left])
@pytest.mark.parametrize("function", [attention, FusedSDPA.apply])
def test_torchs_causal_bias(bias, function, make):
    q, k, v = qkv(make, 30, 70, kv_heads=2)
    visible = torch.ones(30, 70, dtype=torch.bool, device=make.device).tril(40 if bias is causal_lower_right else 0)
    ours, exact = (lambda *qkv: function(*qkv, bias(30, 70))), (lambda *qkv: plain(*qkv, visible))
    assert_accurate(Sample("bias", ours, exact, lambda m: (q, k, v), QKV), make)
    with pytest.raises(ValueError, match=r"CausalBias for the lengths \[30, 70\], got one for \[3, 7\]"):
        function(q, k, v, bias(3, 7))


@pytest.mark.parametrize("queries", [1, 8])
def test_a_window_follows_a_lower_right_bias(queries, make):
    q, k, v = qkv(make, 40, 40, kv_heads=2)
    last_rows = attention(q[:, :, -queries:], k, v, causal_lower_right(queries, 40), sliding_window=8)
    torch.testing.assert_close(last_rows, attention(q, k, v, is_causal=True, sliding_window=8)[:, :, -queries:])


@pytest.mark.parametrize("side", ["left", "right"])
@pytest.mark.parametrize("leading", [(3,), (3, 2), (3, 2, 2)], ids=lambda leading: f"rank {len(leading) + 2}")
def test_a_padded_sequence_is_the_bare_one_and_its_padding_is_zero(side, leading, make):
    tensors, lengths = [make.normal(*leading, 50, 64, dtype=bf16) for _ in "qkv"], [50, 17, 0]
    rest = None, 0.0, True, None, "None", None, torch.tensor(lengths, dtype=torch.int32), side.upper()
    padded = [FusedSDPA.apply(*tensors, *rest), *gradients(lambda *qkv: FusedSDPA.apply(*qkv, *rest), tensors)]
    for sequence, length in enumerate(lengths):
        real = slice(50 - length, 50) if side == "left" else slice(length)
        bare = [tensor[sequence, ..., real, :].float() for tensor in tensors]
        causal = partial(plain, causal=True)
        for ours, exact in zip(padded, [causal(*bare), *gradients(causal, bare)], strict=True):
            expected = torch.zeros_like(ours[sequence], dtype=fp32)
            expected[..., real, :] = exact
            assert not ours[sequence][expected.abs().sum(-1) == 0].abs().gt(1e-4).any()
            assert (ours[sequence] - expected).norm() <= 0.01 * expected.norm()


@pytest.mark.parametrize("lowest", [-1e9, torch.finfo(fp32).min])
def test_a_row_masked_everywhere_by_a_finite_value_has_softmaxs_gradient(lowest, make):
    q, k, v = (make.normal(1, 2, tokens, 32) for tokens in (8, 70, 70))
    mask = torch.zeros(8, 70, device=make.device)
    mask[4:] = lowest
    ours, exact = (gradients(lambda *qkv, f=f: f(*qkv, mask), (q, k, v)) for f in (FusedSDPA.apply, plain))
    torch.testing.assert_close(ours, exact)
    assert ours[0][..., 4:, :].abs().min() > 0


def test_a_row_that_sees_nothing_has_no_gradient(make):
    mask = torch.ones(8, 8, dtype=torch.bool, device=make.device)
    mask[4:] = False
    tensors = qkv(make, 8, 8)
    check(make, *tensors, mask, 0.0, True)
    assert not gradients(lambda *qkv: FusedSDPA.apply(*qkv, mask, 0.0, True), tensors)[0][..., 4:, :].any()


@pytest.mark.parametrize(("queries", "keys"), [(5, 2), (2, 5)])
def test_gradients_of_the_top_left_corner(queries, keys, make):
    check(make, *qkv(make, queries, keys), None, 0.0, True)


def test_a_nan_reaches_the_gradients(make):
    tensors, grad = qkv(make, 20, 20), make.normal(1, 2, 20, 64, dtype=bf16)
    grad[0, 0, 19, 3] = math.nan
    dq, dk, dv = gradients(lambda *qkv: FusedSDPA.apply(*qkv, None, 0.0, True), tensors, grad)
    assert dq[0, 0, 19].isnan().all() and dk.isnan().all() and dv[..., 3].isnan().all()
    assert dq[0, 1].isfinite().all()


def test_a_gradient_whose_offsets_pass_32_bits(make):
    tensors, grad = qkv(make, 3, 9), make.normal(1, 2, 3, 64, dtype=bf16)
    check(make, *tensors, None, 0.0, True, grad=far_apart(grad))


@pytest.mark.slow
@pytest.mark.parametrize("leading", [(1, 65536), (65536, 1)])
def test_more_heads_than_a_grids_second_axis_holds(leading, make, backend):
    if backend == "emulator":
        pytest.skip("it would take minutes, and every grid has one axis")
    check(make, *(make.normal(*leading, 10, 16, dtype=bf16) for _ in "qkv"))


@pytest.mark.parametrize(
    "shapes",
    [
        [(2, 9), (1, 11), (1, 11)],
        [(1, 2, 9), (3, 2, 11), (3, 1, 11)],
        [(2, 1, 9), (2, 3, 11), (2, 3, 11)],
        [(2, 2, 3, 9), (2, 2, 1, 11), (2, 2, 1, 11)],
        [(2, 3, 9), (11,), (3, 11)],
    ],
    ids=str,
)
def test_gradients_come_back_in_each_inputs_shape(shapes, make):
    check(make, *(make.normal(*shape, 64, dtype=bf16) for shape in shapes))


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(2, 2, 35, 67), (2, 35, 67), (2, 1, 1, 67), (35, 1)], ids=str)
def test_a_masks_gradient_has_its_shape(shape, make):
    def arguments(make):
        return *(make.normal(2, 2, *sizes) for sizes in ((35, 19), (67, 19), (67, 7))), make.normal(*shape), 0.5

    # Softmax ignores what is added to a whole row, so that mask's gradient is all rounding.
    case = Sample("mask", seeded(attention), seeded(plain), arguments, QKV if shape[-1] == 1 else (*QKV, 3))
    assert_accurate(case, make)
    *others, mask, p = arguments(make)
    assert gradients(lambda mask: attention(*others, mask, p), [mask])[0].shape == shape


class MaskComesLast(torch.autograd.Function):
    @staticmethod
    def forward(ctx, q, k, v, scale, mask):
        return sdpa_fwd_wrapper(ctx, q, k, v, mask, scale=scale)

    backward = staticmethod(sdpa_bwd_wrapper)


WAYS_TO_A_MASK = {
    "class": lambda *qkvm: FusedSDPA.apply(*qkvm),
    "function": attention,
    "wrappers": lambda q, k, v, mask: MaskComesLast.apply(q, k, v, None, mask),
    "sdpa_fwd": lambda *qkvm: torch.ops.hpu.sdpa_fwd(*qkvm, 0.0, 0.125, False, "None", None, "left")[0],
    "recomp": lambda *qkvm: torch.ops.hpu.sdpa_recomp_fwd(*qkvm, 0.0, 0.125, False, True, "None", None, "left")[0],
}


def check_mask_gradient(attend, make):
    (q, k, v), mask = qkv(make, 9, 9), make.normal(2, 1, 9, dtype=bf16)
    (ours,) = gradients(partial(attend, q, k, v), [mask])
    (exact,) = gradients(partial(plain, q.double(), k.double(), v.double()), [mask.double()])
    assert ours.shape == mask.shape and (ours - exact).norm() < 0.02 * exact.norm()


@pytest.mark.parametrize("way", WAYS_TO_A_MASK)
def test_a_learned_mask_gets_its_gradient_through_every_way_in(way):
    check_mask_gradient(WAYS_TO_A_MASK[way], Inputs("cpu"))


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS_TO_A_MASK)
def test_a_learned_mask_on_every_target_and_compiled(way, make):
    torch.compiler.reset()
    check_mask_gradient(WAYS_TO_A_MASK[way], make)
    check_mask_gradient(torch.compile(WAYS_TO_A_MASK[way], fullgraph=True, backend="aot_eager"), make)


@pytest.mark.parametrize(
    "shapes",
    [
        [(0, 2, 5, 8)] * 3,
        [(1, 2, 0, 8), (1, 2, 5, 8), (1, 2, 5, 8)],
        [(1, 2, 5, 8), (1, 2, 0, 8), (1, 2, 0, 8)],
        [(1, 2, 5, 8), (1, 2, 5, 8), (1, 2, 5, 0)],
        [(1, 2, 5, 0), (1, 2, 5, 0), (1, 2, 5, 8)],
    ],
    ids=str,
)
def test_gradients_of_empty_tensors(shapes, make):
    check(make, *(make.normal(*shape) for shape in shapes), None, 0.0, False, 1.0)


def test_gradients_repeat_bit_for_bit_in_deterministic_mode(make):
    tensors = qkv(make, 300, 300, heads=3)
    torch._C._set_deterministic_algorithms(True)
    try:
        first, *others = (gradients(lambda *qkv: FusedSDPA.apply(*qkv, None, 0.0, True), tensors) for _ in range(3))
    finally:
        torch._C._set_deterministic_algorithms(False)
    assert all(torch.equal(a, b) for other in others for a, b in zip(first, other, strict=True))


@pytest.mark.parametrize("threads", [1, 3, 16])
def test_gradients_with_any_number_of_threads(threads):
    torch.set_num_threads(threads)
    try:
        assert_accurate(padded_sample(Shape(2, 3, 1, 230, 230, 64), bf16, "left"), Inputs("cpu"))
    finally:
        torch.set_num_threads(2)


def test_the_references_philox_gives_the_published_answers():
    zero = torch.zeros((), dtype=torch.int64)
    assert dropout.philox([zero] * 4, zero) == [0x5F6FB709, 0x0D893F64, 0x4F121F81, 0x4F730A48]
    assert dropout.philox([zero + 0xFFFFFFFF] * 4, zero - 1) == [0x5207DDC2, 0x45165E59, 0x4D8EE751, 0x8C52F662]


@pytest.mark.slow
def test_the_returned_probabilities_and_mask_explain_the_output_and_its_gradient(make):
    q, k, v = qkv(make, 77, 333, kv_heads=2)
    out, probabilities, kept = with_extras(q, k, v.requires_grad_(), 0.3, True, True)
    assert (probabilities.dtype, kept.dtype, kept.shape) == (bf16, torch.int8, (1, 2, 77, 333))
    assert not probabilities.requires_grad
    weights = probabilities.float() * kept / 0.7
    for ours, expected in ((out, weights @ v.float()), (torch.autograd.grad(out, v, q)[0], weights.mT @ q.float())):
        assert (ours - expected).norm() < 0.01 * expected.norm()


def test_each_flag_alone_returns_a_pair(make):
    q, k, v = (tensor[0] for tensor in qkv(make, 9, 9))
    assert with_extras(q, k, v, 0.0, probabilities=True)[1].shape == (2, 9, 9)
    assert with_extras(q, k, v, 0.5, mask=True)[1].shape == (2, 9, 9)
    assert with_extras(q, k, v, 0.0, mask=True)[1].shape == (1,)


@pytest.mark.parametrize("p", [0.01, 0.5])
def test_dropout_has_its_rate_and_no_two_axes_share_a_mask(p, make):
    torch.manual_seed(0)
    dropped = 1.0 - with_extras(*qkv(make, 128, 256, batch=2), p, mask=True)[1].double()
    assert abs(dropped.mean() - p) < 4 * math.sqrt(p * (1 - p) / dropped.numel())
    for axis, shift in [(0, 1), (1, 1), (2, 1), (3, 1), (3, 2), (3, 8), (3, 32)]:
        assert torch.corrcoef(torch.stack([dropped.flatten(), dropped.roll(shift, axis).flatten()]))[0, 1].abs() < 0.02


def test_dropout_follows_the_seed_and_leaves_it_alone_at_zero(make):
    tensors = qkv(make, 40, 40, kv_heads=2)
    assert torch.equal(*(seeded(attention)(*tensors, dropout_p=0.5) for _ in range(2)))
    assert not torch.equal(*(attention(*tensors, dropout_p=0.5) for _ in range(2)))
    torch.manual_seed(1)
    attention(*tensors)
    drawn = torch.rand(1, device=make.device)
    torch.manual_seed(1)
    assert drawn == torch.rand(1, device=make.device)


def test_dropping_everything_gives_zeros(make):
    tensors, dropping = qkv(make, 40, 40, kv_heads=2), partial(attention, dropout_p=1.0)
    assert not dropping(*tensors).any()
    assert not any(gradient.any() for gradient in gradients(dropping, tensors, tensors[0]))


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_draws_the_same_dropout(reentrant, make):
    def backward(function):
        leaves = [tensor.requires_grad_() for tensor in qkv(Inputs(make.device), 40, 40)]
        torch.manual_seed(0)
        function(*leaves, None, 0.5).square().sum().backward()
        return [leaf.grad for leaf in leaves]

    checkpointed = partial(checkpoint, FusedSDPA.apply, use_reentrant=reentrant)
    torch.testing.assert_close(backward(checkpointed), backward(FusedSDPA.apply))


@needs_gpu
def test_each_replay_of_a_graph_draws_a_new_mask_and_backward_follows_it():
    q, k, v = qkv(Inputs("cuda"), 64, 64, kv_heads=2, dtype=fp32)

    def step():
        leaf = v.detach().requires_grad_()
        out, probabilities, kept = with_extras(q, k, leaf, 0.1, True, True)
        return probabilities * kept / 0.9, torch.autograd.grad(out, leaf, q)[0]

    with torch.cuda.stream(torch.cuda.Stream()):
        step()
    torch.cuda.synchronize()
    graph, seen = torch.cuda.CUDAGraph(), []
    with torch.cuda.graph(graph):
        weights, dv = step()
    for _ in range(2):
        graph.replay()
        torch.testing.assert_close(dv, weights.mT @ q, atol=1e-4, rtol=1e-4)
        seen.append(weights.clone())
    assert not torch.equal(*seen)


def test_autocast_returns_gradients_in_each_inputs_dtype(make):
    q, k, v = qkv(make, 20, 20)
    with torch.autocast(make.device.type, bf16):
        mixed = gradients(lambda *qkv: FusedSDPA.apply(*qkv, None, 0.0, True), (q.float(), k.float(), v))
    assert [gradient.dtype for gradient in mixed] == [fp32, fp32, bf16]
    same = gradients(lambda *qkv: FusedSDPA.apply(*qkv, None, 0.0, True), (q, k, v))
    torch.testing.assert_close([gradient.bfloat16() for gradient in mixed], list(same))


@pytest.mark.parametrize("function", [PySDPA, PySDPAHinted])
def test_the_python_forms_are_fused_too(function, make):
    tensors = qkv(make, 20, 20)
    assert torch.equal(function.apply(*tensors, True, True), FusedSDPA.apply(*tensors, None, 0.0, True))


def test_the_recompute_flag_is_restored_after_an_error():
    assert hpu.recompute_sdp_enabled()
    with pytest.raises(KeyError), hpu.sdp_kernel(enable_recompute=False) as given:
        assert given == {} and not hpu.recompute_sdp_enabled()
        raise KeyError
    assert hpu.recompute_sdp_enabled()


@pytest.mark.slow
def test_memory_grows_in_proportion_to_the_tokens():
    code = """
        import torch
        from hpex_hidet.kernels import FusedSDPA

        def kibibytes(field):
            return next(int(line.split()[1]) for line in open("/proc/self/status") if line.startswith(field))

        for tokens in (64, 2048, 20480):
            q, k, v = (torch.randn(1, 2, tokens, 64).requires_grad_() for _ in "qkv")
            mask = (torch.arange(tokens) >= 9).view(1, 1, 1, -1)
            open("/proc/self/clear_refs", "w").write("5")
            before = kibibytes("VmRSS")
            torch.autograd.grad(FusedSDPA.apply(q, k, v, mask, 0.1), (q, k, v), q)
            print(kibibytes("VmHWM") - before)
    """
    _, short, long = map(int, run_python(code, MALLOC_MMAP_THRESHOLD_=65536).stdout.split())
    print(f"{short} KiB and {long} KiB")
    output_kibibytes = 2 * 20480 * 64 * 4 // 1024
    assert 4 * output_kibibytes <= long <= min(11 * short, 7 * output_kibibytes)
