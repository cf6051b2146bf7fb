"""FBGEMM's permutations and bounds check on sound data: against FBGEMM itself, and beside the rest of torch."""

import dataclasses
import enum

import pytest
import torch
from hypothesis import strategies as st
from torch import int32, int64

from helpers import assert_accurate, property_test, recorded
from hpex_hidet import hpu
from hpex_hidet._cases.accuracy import deterministic_mode
from hpex_hidet._cases.case import DTYPES, Inputs, labelled
from hpex_hidet._ops.sparse.cases import samples
from hpex_hidet._ops.sparse.cases.jagged import offsets_of
from hpex_hidet._runtime import events, plans
from hpex_hidet.kernels import fbgemm
from schedules import assert_no_spills, emulated, run_every_schedule, run_schedule

fp32, bf16, fp16 = DTYPES
widths = pytest.mark.parametrize("dtype", [int32, int64], ids=str)
LENGTH = st.sampled_from([0, 0, 0, 1, 2, 3, 7, 16, 17, 300, 2500])
SEED = st.integers(0, 999)


@pytest.fixture(scope="module")
def theirs():
    pytest.importorskip("fbgemm_gpu")
    return torch.ops.fbgemm


def assert_equal(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, check_device=False)


def on(make, *values):
    return [value.to(make.device, copy=True) if isinstance(value, torch.Tensor) else value for value in values]


@st.composite
def tables(draw):
    width = draw(st.integers(1, 6))
    return draw(st.lists(st.lists(LENGTH, min_size=width, max_size=width), min_size=1, max_size=6))


@widths
@property_test(lengths=tables(), picks=st.lists(SEED, max_size=12), is_flat=st.booleans(), is_told=st.booleans())
def test_permutes_match_fbgemm(theirs, make, dtype, lengths, picks, is_flat, is_told):
    lengths, host = torch.tensor(lengths, dtype=dtype), Inputs("cpu")
    lengths, count = lengths.flatten() if is_flat else lengths, int(lengths.sum())
    permute = torch.tensor([0, *picks], dtype=int32) % len(lengths)
    arguments = permute, lengths, host.integers(count, below=torch.iinfo(dtype).max).to(dtype), host.normal(count)
    name = f"permute_{lengths.dim()}D_sparse_data"
    expected = getattr(theirs, name)(*arguments)
    assert_equal(getattr(fbgemm, name)(*on(make, *arguments), len(expected[1]) if is_told else None), expected)


@widths
@property_test(lengths=st.lists(LENGTH, min_size=1, max_size=40), seed=SEED)
def test_expansion_matches_fbgemm(theirs, make, dtype, lengths, seed):
    lengths = torch.tensor(lengths, dtype=dtype)
    permute = Inputs("cpu", seed).normal(len(lengths)).argsort().to(dtype)
    arguments = permute, offsets_of(lengths), offsets_of(lengths[permute]), int(lengths.sum())
    assert_equal(
        fbgemm.expand_into_jagged_permute(*on(make, *arguments)), theirs.expand_into_jagged_permute(*arguments)
    )


@property_test(batch=st.integers(1, 70), features=st.integers(1, 9), dims=st.sampled_from([1, 3, 8, 20, 700]))
def test_split_permute_cat_matches_fbgemm(theirs, make, batch, features, dims):
    host, columns = Inputs("cpu"), torch.arange(features + 1) * dims
    x, permute = host.normal(batch, features * dims), host.normal(features).argsort()
    expected = theirs.permute_pooled_embs(x, columns, permute, columns, permute.argsort())
    assert_equal(fbgemm.split_permute_cat(*on(make, x, permute), batch, features, dims), expected)


@widths
@property_test(
    lengths=tables(),
    nudges=st.lists(
        st.tuples(st.sampled_from([0, 1, -1]) | SEED, st.sampled_from([-9999, -4, -1, 1, 4, 9999])), max_size=4
    ),
    spread=st.sampled_from([0, 5]),
    mode=st.sampled_from([0, 1, 1, 1, 2, 3]),
)
def test_bounds_check_matches_fbgemm(theirs, make, dtype, lengths, nudges, spread, mode):
    host, offsets = Inputs("cpu"), offsets_of(torch.tensor(lengths, dtype=dtype))
    indices = (host.integers(int(offsets[-1]), below=11 + 3 * spread) - 1 - spread).to(dtype)
    for at, change in nudges:
        offsets[at % len(offsets)] += change
    expected = [host.integers(len(lengths), below=5) + 10, indices, offsets, mode, torch.tensor([77])]
    ours = on(make, *expected)
    try:
        theirs.bounds_check_indices(*expected)
    except RuntimeError:
        with pytest.raises(RuntimeError, match=r"^(indices|offsets) must"):
            fbgemm.bounds_check_indices(*ours)
    else:
        fbgemm.bounds_check_indices(*ours)
    assert_equal(ours, expected)


@pytest.mark.parametrize(("shape", "picks"), [((0,), []), ((3,), []), ((3,), [2, 2]), ((0, 4), []), ((3, 0), [1, 0])])
def test_permutes_of_nothing(make, shape, picks):
    permute, lengths = on(make, torch.tensor(picks, dtype=int32), torch.zeros(shape, dtype=int32))
    indices, weights = make.integers(0, below=1), make.normal(0).requires_grad_()
    results = getattr(fbgemm, f"permute_{len(shape)}D_sparse_data")(permute, lengths, indices, weights)
    assert_equal(results, (lengths[permute], indices, weights))
    assert torch.autograd.grad(results[2].sum(), weights)[0].shape == (0,)


@pytest.mark.parametrize(("batch", "dims", "picks"), [(0, 4, 3), (2, 0, 3), (2, 4, 0)])
def test_features_of_nothing(make, batch, dims, picks):
    x = make.normal(batch, 3 * dims).requires_grad_()
    y = fbgemm.split_permute_cat(x, make.integers(picks, below=3), batch, 3, dims)
    assert y.shape == (batch, picks * dims)
    assert_equal(torch.autograd.grad(y.sum(), x)[0], torch.zeros_like(x))


@pytest.mark.parametrize("rows", [[], [5, 5]])
def test_a_bounds_check_of_no_bags(make, rows):
    rows, indices, offsets, warning = on(make, *(torch.tensor(x, dtype=int64) for x in (rows, [9, 9], [0], 7)))
    fbgemm.bounds_check_indices(rows, indices, offsets, 1, warning)
    assert (indices.tolist(), offsets.tolist(), warning.item()) == ([9, 9], [2], 1)


def strided(value):
    return torch.stack([value, value + 1], -1)[..., 0] if isinstance(value, torch.Tensor) else value


def misaligned(value):
    return (
        torch.cat([value.new_zeros(1), value.flatten()])[1:].view(value.shape)
        if isinstance(value, torch.Tensor)
        else value
    )


@pytest.mark.parametrize("view", [strided, misaligned])
@pytest.mark.parametrize(
    "sample",
    [
        labelled(samples.SAMPLES, "permute 1D, 9,000 int64 in [3000] skewed, fp32 weights"),
        labelled(samples.SAMPLES, "permute 2D, 40,001 int64 in [7, 501] skewed, fp32 weights"),
        labelled(samples.SAMPLES, "expand, 40,001 int32 in [3000] skewed"),
        labelled(samples.SAMPLES, "split_permute_cat, [37, 26, 32] fp32"),
    ],
    ids=lambda sample: sample.label,
)
def test_views_and_a_broadcast_gradient(make, sample, view):
    viewed = dataclasses.replace(sample, arguments=lambda make: [*map(view, sample.arguments(make))])
    shape = sample.gradients and sample.arguments(make)[sample.gradients[0]].shape
    assert_accurate(viewed, make, make.normal(1).expand(shape) if shape else None)


@pytest.mark.parametrize("view", [strided, misaligned])
def test_a_bounds_check_repairs_views_and_raises_their_versions(make, view):
    rows, indices, offsets, warning = (
        view(torch.tensor(x, device=make.device)) for x in ([5], [1, 5, -1, -2, 3], [0, 9, 4], [0])
    )
    before = [tensor._version for tensor in (indices, offsets, warning)]
    fbgemm.bounds_check_indices(rows, indices, offsets, enum.IntEnum("Mode", "WARNING").WARNING, warning, None)
    assert (indices.tolist(), offsets.tolist(), warning.item()) == ([1, 0, -1, 0, 3], [0, 5, 5], 4)
    assert all(tensor._version > old for tensor, old in zip((indices, offsets, warning), before, strict=True))


def test_columns_of_a_wider_tensor_are_read_in_place(make):
    x, picks = make.normal(9, 40)[:, 8:32], make.integers(3, below=3)
    assert_equal(fbgemm.split_permute_cat(x, picks, 9, 3, 8), x.unflatten(1, (3, 8))[:, picks].flatten(1))


REPEATS = [samples.permute((3,), 40, weights=fp32, picks=700), samples.features(2, 3, 8, fp32, picks=700)]


def gradient_of(sample, make):
    arguments = list(sample.arguments(make))
    leaf = arguments[sample.gradients[0]].requires_grad_()
    result = sample.function(*arguments)
    result = result if isinstance(result, torch.Tensor) else result[2]
    return torch.autograd.grad(result, leaf, make.normal(*result.shape).requires_grad_(), create_graph=True)[0]


@pytest.mark.parametrize("sample", REPEATS, ids=["segments", "features"])
def test_repeats_add_up_in_one_order_when_that_is_asked_for(sample):
    def gradient(order, is_deterministic):
        with plans.override(host=plans.emulator("sm_90", order)), deterministic_mode(is_deterministic):
            return gradient_of(sample, Inputs("cpu"))

    on_cpu = gradient_of(sample, Inputs("cpu"))
    for order in (0, 1, 2):
        assert_equal(gradient(order, True), on_cpu)
        torch.testing.assert_close(gradient(order, False), on_cpu, rtol=0, atol=1e-4)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        on_cpu.sum().backward()


def sparse_path(permute, lengths, indices, weights, size):
    lengths, indices, weights = fbgemm.permute_2D_sparse_data(permute, lengths, indices, weights, size)
    offsets, warning = offsets_of(lengths), indices.new_zeros(1)
    fbgemm.bounds_check_indices(permute.long() + 2**62, indices, offsets.long(), 1, warning)
    numbers = fbgemm.expand_into_jagged_permute(permute * 0, offsets, offsets_of(lengths.sum(1)).int(), len(indices))
    return fbgemm.split_permute_cat(weights * weights, warning[:1] * 0, len(indices), 1, 1), indices, numbers, warning


@pytest.mark.parametrize("is_told", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_traces_as_one_graph_for_any_size(is_told):
    make = Inputs("cuda" if torch.cuda.is_available() else "cpu")
    torch.compiler.reset()
    compiled = torch.compile(sparse_path, backend="aot_eager", fullgraph=True)
    for batch, count in ((5, 40), (7, 90)):
        *arguments, weights = samples.permute((3, batch), count, weights=fp32).arguments(make)
        arguments += [weights.requires_grad_(), count if is_told else None]
        traced, eager = compiled(*arguments), sparse_path(*arguments)
        assert_equal(traced, eager)
        assert_equal(*(torch.autograd.grad(results[0].sum(), weights) for results in (traced, eager)))


@pytest.mark.filterwarnings("error:.*without an HPU graph")
def test_an_hpu_graph_replays_with_other_data():
    graphed = hpu.wrap_in_hpu_graph_func(sparse_path)
    for seed in range(3):
        make = Inputs("cuda" if torch.cuda.is_available() else "cpu", seed)
        arguments = *samples.permute((3, 5), 40, weights=fp32).arguments(make), 40
        assert_equal(graphed(*arguments), sparse_path(*arguments))


def test_float64_falls_back(monkeypatch):
    monkeypatch.delenv("HPEX_HIDET_STRICT")
    *arguments, weights = samples.permute((4,), 9, weights=fp32, picks=6).arguments(Inputs("cpu"))
    with recorded(events.FellBack) as seen, pytest.warns(UserWarning, match="plain PyTorch"):
        assert torch.autograd.gradcheck(
            lambda weights: fbgemm.permute_1D_sparse_data(*arguments, weights)[2], weights.double().requires_grad_()
        )
    assert {event.op for event in seen} == {"permute_segments", "permute_segments_backward"}


@pytest.mark.parametrize(
    "sample",
    [
        samples.permute((70000,), 200001, "skewed", fp32, picks=90000),
        samples.permute((5, 9001), 1700003, "skewed", fp32),
        samples.permute((3, 7), 6000007, picks=1),
        samples.expansion(70000, 200001, "skewed"),
        samples.features(1001, 13, 131, fp32),
        samples.features(2, 3, 300001, fp32, picks=4),
        samples.bounds((7, 9001), 300001, "skewed", is_faulty=True),
    ],
    ids=lambda sample: sample.label,
)
def test_inputs_that_several_threads_share_or_stream(sample):
    assert_accurate(sample, Inputs("cpu"))


ONE_OF_EACH = [
    labelled(samples.SAMPLES, "permute 2D, 40,001 int64 in [7, 501] skewed, fp32 weights"),
    labelled(samples.SAMPLES, "expand, 40,001 int32 in [3000] skewed"),
    labelled(samples.SAMPLES, "split_permute_cat, [37, 26, 32] fp32"),
    labelled(samples.SAMPLES, "bounds check, 20,001 int64 in [3, 900] skewed, mode 1, faulty"),
]


@pytest.mark.parametrize("sample", ONE_OF_EACH, ids=lambda sample: sample.label)
def test_default_cuda_programs_fit_their_registers(sample):
    assert_no_spills(run_schedule(sample, lambda space: space[0], [plans.emulator("sm_90", 3)]), "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize(
    "sample",
    [*ONE_OF_EACH, labelled(samples.SAMPLES, "permute 2D, 700 int32 in [9, 64] even, bf16 weights, 20 picks")],
    ids=lambda sample: sample.label,
)
def test_every_schedule(sample):
    run_every_schedule(sample)
    assert_no_spills(run_every_schedule(sample, emulated("sm_90")), "sm_80", "sm_90")


@pytest.mark.slow
def test_a_scan_whose_blocks_take_several_turns():
    run_schedule(samples.permute((3, 800000), 5000), lambda space: space[0], [plans.emulator("sm_90", 2)])
