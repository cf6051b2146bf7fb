"""The scaled, masked, ragged and triangular softmaxes, and Gaudi's operators for them."""

import dataclasses
import math
import re

import pytest
import torch
from hypothesis import strategies as st

from _hpex_kernels.kernel import Target
from helpers import assert_accurate, far_apart, property_test, recorded, views
from hpex_hidet import functional
from hpex_hidet import hpu as device_api
from hpex_hidet._cases.case import Inputs, Sample
from hpex_hidet._ops.masked_softmax import reference, statistics_op
from hpex_hidet._ops.masked_softmax.cases import ours, plain, sample
from hpex_hidet._runtime import compiler, events, nvrtc, plans, tuned
from hpex_hidet._runtime.recording import Site
from hpex_hidet.gaudi import _operators
from hpex_hidet.kernels.Softmax import RaggedSoftmax, triu_masked_softmax
from schedules import assert_no_spills, emulated, run_every_schedule, run_schedule

_operators.install()

hpu = torch.ops.hpu
fp32, bf16, fp16 = torch.float32, torch.bfloat16, torch.float16


def results(function, x, grad, *arguments, **keywords):
    y = function(x := x.detach().requires_grad_(), *arguments, **keywords)
    return y, *torch.autograd.grad(y, x, grad)


def assert_equal(left, right):
    torch.testing.assert_close(left, right, rtol=0, atol=0, equal_nan=True)


def assert_matches(function, x, make, scale=1.0, mask=None, causal=False, starts=None, ends=None):
    case = Sample("form", function, lambda x: plain(x, scale, mask, causal, starts, ends), lambda m: (x,), (0,))
    assert_accurate(case, make)


def test_rows_worked_by_hand(make):
    x = torch.tensor([1.0, 3, 4], device=make.device).log().expand(3, 3)
    expected = torch.tensor([[1, 0, 0], [1 / 4, 3 / 4, 0], [1 / 8, 3 / 8, 4 / 8]], device=make.device)
    mask, counts = torch.zeros(3, device=make.device), torch.tensor([1, 2, 3], device=make.device)
    torch.testing.assert_close(functional.masked_softmax(x, mask=mask, is_causal=True), expected)
    torch.testing.assert_close(functional.masked_softmax(x / 2, scale=2, mask=mask, ends=counts), expected)
    cut = functional.masked_softmax(x, mask=mask, is_causal=True, starts=counts[0])
    torch.testing.assert_close(cut, expected.new_tensor([[0, 0, 0], [0, 1, 0], [0, 3 / 7, 4 / 7]]))


@property_test(view=views(st.lists(st.integers(1, 5), min_size=1, max_size=5)), data=st.data())
def test_any_layout_and_any_broadcast(view, data, make):
    make, width = Inputs(make.device), data.draw(st.integers(1, 31)) * 2 + 1
    x = view(make, width, fp32)

    def broadcastable(shape):
        return [data.draw(st.sampled_from([1, size])) for size in shape[data.draw(st.integers(0, len(shape))) :]]

    mask = make.normal(*broadcastable(x.shape))
    starts, ends = (make.integers(*broadcastable(x.shape[:-1]), below=width + 1) for _ in range(2))
    arguments = x, -0.5, mask, data.draw(st.booleans()), starts.int(), ends
    assert_accurate(Sample("view", ours, plain, lambda m: arguments, gradients=(0,)), make)


BOUNDS = st.one_of(st.integers(-3, 203), st.sampled_from([-(2**63), -(2**31), 2**31 - 1, 2**32 + 5, 2**63 - 1]))


@property_test(pairs=st.lists(st.tuples(BOUNDS, BOUNDS), min_size=1, max_size=5), narrow=st.booleans())
@pytest.mark.parametrize("guard", [0, 1], ids=["guard page after", "guard page before"])
def test_cuda_clamps_any_bounds_to_the_row(pairs, narrow, guard):
    bounds = torch.tensor(pairs).to(torch.int32 if narrow else torch.int64)
    x, grad = Inputs("cpu").normal(2, len(pairs), 200, dtype=bf16)
    with plans.override(host=plans.emulator("sm_90", guard)):
        wild, clamped = (results(ours, x, grad, 1.0, None, False, *b.T) for b in (bounds, bounds.clamp(0, 200)))
    assert_equal(wild, clamped)
    torch.testing.assert_close(wild[0], plain(x, 1.0, None, False, *bounds.T))


@property_test(count=BOUNDS)
def test_the_cpu_refuses_bounds_outside_the_row(count):
    x, counts = Inputs("cpu").normal(2, 1, 200, dtype=bf16), torch.tensor([5, count])
    for name, call in [
        ("valid_count", lambda: RaggedSoftmax.apply(x, -1, False, counts)),
        ("start_end", lambda: hpu.scaled_masked_triangular_softmax(x, counts, 1.0, 2, True, 0)),
        ("starts", lambda: functional.masked_softmax(x, starts=counts[:, None])),
    ]:
        if 0 <= count <= 200:
            assert call().isfinite().all()
        else:
            with pytest.raises(ValueError, match=f"{name}.* from 0 to the length of a row, 200, got {count}"):
                call()


def test_a_repeated_call_reads_and_checks_its_own_bounds():
    x = Inputs("cpu").normal(2, 200, dtype=bf16)
    for ends in [200, 7], [3, 0]:
        assert functional.masked_softmax(x, ends=torch.tensor(ends)).count_nonzero(-1).tolist() == ends
    with pytest.raises(ValueError, match=r"^ends .* got 201"):
        functional.masked_softmax(x, ends=torch.tensor([5, 201]))


@pytest.mark.filterwarnings("ignore:hpex_hidet runs")
def test_float64_gets_its_gradient_through_a_narrower_result(monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_STRICT", "0")
    x, grad = Inputs("cpu").normal(2, 3, 8)
    expected = results(lambda x: x.softmax(-1).float(), x.double(), grad)
    actual = results(functional.masked_softmax, x.double(), grad, dtype=fp32)
    torch.testing.assert_close(actual, expected, atol=1e-6, rtol=0)


@pytest.mark.parametrize(("width", "dtype", "has_mask"), [(200, bf16, False), (37, fp32, True), (70000, fp16, False)])
@pytest.mark.parametrize("garbage", [math.nan, math.inf])
def test_hidden_columns_do_not_matter(width, dtype, has_mask, garbage, make):
    starts, ends = torch.tensor([[0, 3, 9, 16, 17, 5, 30], [1, 6, 9, 32, width, width - 1, 2]], device=make.device)
    clean = make.normal(3, 7, width, dtype=dtype)
    hidden = reference.hidden_columns(clean, starts[:, None], ends[:, None], False)
    dirty, tidy = (
        results(ours, x, grad, 0.5, mask if has_mask else None, False, starts, ends)
        for x, grad, mask in (clean.masked_fill(hidden, garbage), clean)
    )
    assert_equal(dirty, tidy)
    assert all(result.isfinite().all() and not result[hidden].any() for result in dirty)


SPANS = st.lists(st.tuples(st.integers(0, 70000), st.integers(0, 70000)), min_size=1, max_size=3)


@pytest.mark.slow
@property_test(spans=SPANS)
def test_a_few_long_rows_with_any_spans(spans, make):
    """On CUDA blocks share such rows, and most of their parts are wholly hidden or wholly visible."""
    make, (starts, ends) = Inputs(make.device), torch.tensor(spans, device=make.device).T
    x = make.normal(len(spans), 70000, dtype=fp16, scale=4)
    x[reference.hidden_columns(x, starts[:, None], ends[:, None], False)] = math.nan
    assert_matches(lambda x: ours(x, 0.5, None, False, starts, ends), x, make, 0.5, starts=starts, ends=ends)


def test_a_few_long_rows_keep_their_statistics(make):
    x = make.normal(3, 70000, dtype=fp16, scale=4)
    ends = torch.tensor([[70000], [0], [33333]], device=make.device)
    terms = x, None, None, ends, 0.5, False, fp16
    torch.testing.assert_close(statistics_op(*terms), reference.forward_with_statistics(*terms))


def test_a_visible_nan_stays_inside_its_span(make):
    x, grad = make.normal(2, 3, 200, dtype=bf16)
    x[1, 20] = math.nan
    starts, ends = torch.tensor([3, 99], device=make.device)
    for result in results(ours, x, grad, 1.0, None, False, starts, ends):
        assert result.isnan().nonzero().tolist() == [[1, column] for column in range(3, 99)]


@pytest.mark.parametrize(("dtype", "mask_dtype"), [(bf16, bf16), pytest.param(fp16, fp32, marks=pytest.mark.slow)])
def test_fully_masked_rows_stay_finite(dtype, mask_dtype, make):
    x, grad = make.normal(2, 4, 200, dtype=dtype, scale=20)
    mask = torch.full((4, 200), torch.finfo(mask_dtype).min, dtype=mask_dtype, device=make.device)
    mask[1, 7], mask[2:], mask[3, 7] = 0, -math.inf, torch.finfo(mask_dtype).min
    y, dx = results(hpu.scaled_masked_softmax, x, grad, mask, 0.3)
    expected = torch.zeros_like(x)
    expected[0], expected[1, 7], expected[3, 7] = 1 / 200, 1, 1
    assert_equal(y, expected)
    assert dx.isfinite().all() and not dx[1:].any()


def test_the_scale_is_applied_in_float32_and_huge_logits_do_not_overflow(make):
    x = make.normal(2, 70, 200, dtype=bf16, scale=20)
    x[1] *= 1e12
    y, exact = hpu.scaled_triangular_softmax(x, 0.3), plain(x.double(), 0.3, None, True, None, None)
    torch.testing.assert_close(y.double(), exact, rtol=0.0042, atol=1e-37)


@pytest.mark.parametrize("gradients", [(0, 2), (2,)], ids=["both", "mask alone"])
def test_the_mask_has_a_gradient(gradients, make):
    assert_accurate(dataclasses.replace(sample("everything", (2, 3, 9, 37), fp32), gradients=gradients), make)


def test_a_mask_is_read_in_place_and_offsets_have_64_bits(make):
    x, grad, mask = make.normal(3, 3, 2, 200, dtype=bf16)
    near = results(hpu.scaled_masked_softmax, x, grad, mask[:, :1], 0.5)
    assert_equal(results(hpu.scaled_masked_softmax, *(far_apart(t, 0) for t in (x, grad, mask[:, :1])), 0.5), near)
    passed = []
    with plans.override(loader=lambda *_: lambda tensors, scalars: passed.extend(tensors)):
        hpu.scaled_masked_softmax(x, broadcast := mask[:, :1], 0.5)
    assert any(tensor is broadcast for tensor in passed)


@pytest.mark.parametrize("shape", [(0, 3, 8), (2, 0, 8), (2, 3, 0)], ids=str)
def test_empty_tensors(shape, make):
    x, counts = make.normal(*shape), make.integers(*shape[:2], below=1)
    assert [result.shape for result in results(RaggedSoftmax.apply, x, x, 2, False, counts)] == [shape] * 2
    y, share, top = hpu.scaled_triangular_softmax_retain(x, 1.0)
    expected = reference.forward_with_statistics(x, None, None, None, 1.0, True, fp32)
    assert_equal((y, torch.cat([share, top], -1)), expected)


@pytest.mark.parametrize("counts_shape", [(6,), (2, 3), (2, 1)], ids=str)
@pytest.mark.parametrize("dim", [0, -1])
def test_ragged_softmax(dim, counts_shape, make):
    x, counts = make.normal(2, 3, 200, dtype=bf16, scale=4), make.integers(*counts_shape, below=201).int()

    def ragged(x):
        y = hpu.ragged_softmax(self=x.movedim(-1, dim), dim=dim, half_to_float=False, valid_count=counts)
        assert y.is_contiguous()
        return y.movedim(dim, -1)

    assert_matches(ragged, x, make, ends=counts.view(2, -1))


def test_results_may_be_wider_than_the_input(make):
    x, bounds = make.normal(2, 1, 200, dtype=bf16, scale=4), torch.tensor([0, 150], device=make.device)
    expected, grad = plain(x.float(), 1.0, None, False, None, bounds[1]), make.normal(2, 1, 200)
    y, dx = results(RaggedSoftmax.apply, x, grad, -1, True, bounds[1].expand(2))
    torch.testing.assert_close(y, expected)
    torch.testing.assert_close(dx, results(plain, x.float(), grad, 1.0, None, False, None, bounds[1])[1].bfloat16())
    assert_equal(hpu.scaled_masked_triangular_softmax(x, bounds, 1.0, 2, True, 0, out_dtype=fp32), y)
    assert_equal(functional.masked_softmax(x, ends=bounds[1], dtype=fp32), y)


def test_retained_statistics_give_the_same_result(make):
    x = make.normal(3, 50, 200, dtype=bf16, scale=8)
    with recorded(events.Launched) as launches:
        y, share, top = hpu.scaled_triangular_softmax_retain(self=x.clone().requires_grad_(), inv_scale_attn=0.5)
        assert_equal(hpu.scaled_triangular_softmax(self=x, inv_scale_attn=0.5, exp_sum_recpr=share, max=top), y)
    assert len({launch.build for launch in launches}) == 1
    assert y.requires_grad and not share.requires_grad and not top.requires_grad
    logits = (x.float() * 0.5).masked_fill(torch.ones_like(x, dtype=torch.bool).triu(1), -math.inf)
    assert_equal(top, logits.amax(-1, keepdim=True))
    torch.testing.assert_close(share, 1 / (logits - top).exp().sum(-1, keepdim=True), rtol=2e-4, atol=0)
    assert_matches(lambda x: hpu.scaled_triangular_softmax_retain(x, 0.5)[0], x, make, 0.5, causal=True)


@pytest.mark.parametrize("queries", [1, 2, 210])
@pytest.mark.parametrize("flat", [False, True])
def test_one_pair_of_bounds_serves_a_group_of_matrices(queries, flat, make):
    x = make.normal(6, queries, 200, dtype=bf16, scale=8)
    pairs = torch.tensor([[0, 200], [1, 77], [13, 13]], dtype=torch.int32, device=make.device)
    rest = {"inv_scale_attn": 0.5, "grouped_batch_size": 2, "use_max": flat, "mode": 15 * flat}

    def masked(x):
        return hpu.scaled_masked_triangular_softmax(self=x, start_end=pairs.flatten() if flat else pairs, **rest)

    assert_matches(masked, x, make, 0.5, None, queries > 1, *pairs.repeat_interleave(2, 0).T[..., None])


def every_operator(x, c, bounds):
    y, share, top = hpu.scaled_triangular_softmax_retain(x, 0.5)
    y = y + hpu.scaled_triangular_softmax(x, 0.5, share, top) + triu_masked_softmax(x)
    y = y + hpu.scaled_masked_triangular_softmax(x, bounds, 0.5, 2, True, 0)
    return y + hpu.ragged_softmax(x, -1, False, (c > 0).sum(-1).flatten()) + hpu.scaled_masked_softmax(x, c[0], 0.5)


def test_the_operators_trace_as_one_graph_for_any_length():
    make = Inputs("cuda" if torch.cuda.is_available() else "cpu")
    compiled = torch.compile(every_operator, backend="aot_eager", fullgraph=True)
    for tokens in (5, 7):  # the second is traced with a symbolic length
        (x, c), bounds = make.normal(2, 4, tokens, 200, dtype=bf16), make.integers(2, 2, below=200).sort().values
        torch.testing.assert_close(*(results(f, x, c, c, bounds) for f in (compiled, every_operator)))


@pytest.mark.filterwarnings("error:.*without an HPU graph")
def test_an_hpu_graph_replays_with_other_bounds():
    make = Inputs("cuda" if torch.cuda.is_available() else "cpu")
    graphed = device_api.wrap_in_hpu_graph_func(every_operator)
    for _ in range(3):
        arguments = *make.normal(2, 4, 5, 200, dtype=bf16), make.integers(2, 2, below=200).sort().values
        assert_equal(graphed(*arguments), every_operator(*arguments))


X, PAIRS = torch.ones(4, 3, 8), torch.tensor([[0, 8], [1, 5]])
BAD_CALLS = [
    ("ragged_softmax", (X, -1, False, X[..., 0]), TypeError, "valid_count must have dtype .*float32"),
    ("ragged_softmax", (X, -1, False, PAIRS), ValueError, r"valid_count must broadcast to \[4, 3\], got \[2, 2\]"),
    ("ragged_softmax", (X, -1, False, None), TypeError, "valid_count must be a tensor"),
    ("ragged_softmax", (X[0, 0, 0], 0, False, PAIRS), ValueError, "self must have at least one axis"),
    ("scaled_masked_softmax", (X, None, 1.0), TypeError, "mask must be a tensor"),
    ("scaled_masked_softmax", (X[0], X, 1.0), ValueError, r"mask must broadcast to \[3, 8\]"),
    ("scaled_masked_softmax", (X, X, 1e300), ValueError, "scale must fit in float32"),
    ("scaled_triangular_softmax", (X, 1.0, X), ValueError, r"exp_sum_recpr must have shape \[4, 3, 1\]"),
    ("scaled_triangular_softmax", (X, 1.0, None, X), ValueError, r"max must have shape \[4, 3, 1\]"),
    ("scaled_triangular_softmax_retain", (X[0, 0], 1.0), ValueError, "self must have at least two axes"),
    ("scaled_masked_triangular_softmax", (X, PAIRS, 1.0, 3, True, 0), ValueError, "grouped_batch_size .* 4, got 3"),
    ("scaled_masked_triangular_softmax", (X, PAIRS, 1.0, 0, True, 0), ValueError, "grouped_batch_size .* 4, got 0"),
    ("scaled_masked_triangular_softmax", (X, PAIRS, 1.0, 1, True, 0), ValueError, r"start_end .* \[4, 2\] or \[8\]"),
    ("scaled_masked_triangular_softmax", (X, PAIRS.to("meta"), 1.0, 2, True, 0), ValueError, "start_end .* meta"),
    ("scaled_masked_triangular_softmax", (X, PAIRS, 1.0, 2, True, 0, torch.int8), TypeError, "out_dtype .*int8"),
]


@pytest.mark.parametrize(("name", "arguments", "error", "message"), BAD_CALLS)
def test_bad_calls(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(hpu, name)(*arguments)


def test_the_plain_softmax_takes_nothing_of_the_masked_one():
    """Stored tuning results know a problem by its text, and each further argument would cost time at every launch."""
    with recorded(events.Launched) as launches:
        results(functional.softmax, *Inputs("cpu").normal(2, 3, 200, dtype=bf16), -1)
    text = "Problem(input='bfloat16', output='bfloat16', capacity=65536, aligned=True, fast=False)"
    device, builds = plans.device_for(torch.device("cpu")), [launch.build for launch in launches]
    keys = [tuned.key_for(Site(build.kernel, build.problem, device, (3, 200))) for build in builds]
    assert [(key.kernel, key.problem) for key in keys] == [("softmax", text), ("softmax_backward", text)]
    assert [len(compiler.compiled(build).parameters) for build in builds] == [10, 16]


def test_cuda_moves_rows_and_masks_16_bytes_at_a_time_and_does_not_spill():
    builds = run_schedule(sample("masked", (2, 3, 7, 200), bf16), lambda space: space[0], emulated("sm_90")(0))
    assert_no_spills(builds, "sm_90")
    target = Target("cuda", "sm_90")
    source = compiler.compiled(dataclasses.replace(builds[0], target=target)).source
    ptx = nvrtc.compile_source(source, compiler.flags(target), "PTX")[0].decode()
    assert set(re.findall(r"\bld\.global(?:\.nc)?\.(\S+)", ptx)) in ({"v4.u32"}, {"v4.b32"}, {"v2.b64"})


@pytest.mark.parametrize("width", [200, 203])
def test_streamed_rows_are_written_whole(width):
    case = sample("padded triangular", (3, 250, width), bf16)
    run_schedule(case, lambda space: next(schedule for schedule in space if schedule.streams_from == 0))


@pytest.mark.slow
@pytest.mark.parametrize(
    "case", [sample("everything", (2, 19, 1000), bf16), sample("ragged", (3, 32768), fp32)], ids=lambda s: s.label
)
def test_every_cuda_schedule(case):
    assert_no_spills(run_every_schedule(case, emulated("sm_90")), "sm_90")


@pytest.mark.slow
def test_every_cpu_schedule():
    assert len(run_every_schedule(sample("everything", (2, 150, 203), fp32))) > 12
