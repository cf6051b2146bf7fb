"""Pooled lookups. Most tests keep to float32 tables of width 16, and so share their programs."""

import itertools
from dataclasses import replace

import pytest
import torch
from hypothesis import strategies as st
from torch._subclasses import FakeTensorMode

from helpers import property_test, recorded
from hpex_hidet import hpu
from hpex_hidet._cases.case import DTYPES, Inputs, labelled
from hpex_hidet._ops.embedding import reference, tables
from hpex_hidet._ops.embedding.cases.model import Model
from hpex_hidet._ops.embedding.cases.peers import peers
from hpex_hidet._ops.embedding.cases.samples import EVEN, SAMPLES, short, with_long
from hpex_hidet._runtime import events, plans
from hpex_hidet.kernels import fbgemm
from schedules import assert_no_spills, emulated, run_every_schedule, run_schedule

fp32, bf16, fp16 = DTYPES
lookup = fbgemm.split_embedding_codegen_lookup_function


def whole_numbers(make, *shape):
    """Their sums are exact in any order."""
    return make.integers(*shape, below=9).float() - 4


def with_gradient(function, weights, *arguments):
    weights = weights.detach().requires_grad_()
    output = function(weights, *arguments)
    grad = whole_numbers(Inputs(weights.device, seed=1), *output.shape).to(output.dtype)
    return output.detach(), torch.autograd.grad(output, weights, grad)[0]


def assert_same(ours, expected):
    torch.testing.assert_close(ours, expected, rtol=0, atol=0, equal_nan=True)


def exact_inputs(make, model, lengths):
    return whole_numbers(make, sum(model.sizes)), *model.bags(make, lengths, skew=4)


def by_reference(starts, columns, mean=False):
    layout = torch.tensor(starts), torch.tensor(columns), None
    return lambda w, indices, offsets: reference.forward(w, None, indices, offsets, *layout, columns[-1], mean, w.dtype)


bag_lengths = st.sampled_from([0, 0, 1, 1, 2, 3, 5, 63, 64, 127, 128, 129, 300, 2048, 2100])


@property_test(
    rows=st.lists(st.sampled_from([1, 2, 255, 256, 700]), min_size=1, max_size=3),
    batch=st.integers(1, 3),
    data=st.data(),
)
def test_any_bags_match_embedding_bag(make, rows, batch, data):
    model, count = Model(rows, [16] * len(rows)), len(rows) * batch
    lengths = torch.tensor(data.draw(st.lists(bag_lengths, min_size=count, max_size=count))).view(-1, batch)
    arguments = exact_inputs(make, model, lengths)
    assert_same(with_gradient(model.ours, *arguments), with_gradient(model.plain, *arguments))


def test_a_bag_and_a_row_long_enough_for_large_tiles(make, backend):
    length = 300_000 if backend == "cpu" else 21_000
    model = Model((3, 1, 5000), (16, 16, 16))
    arguments = exact_inputs(make, model, with_long(model, 777, length, 9000)(make))
    assert_same(with_gradient(model.ours, *arguments), with_gradient(model.plain, *arguments))


def test_features_may_share_tables_in_any_order_and_with_gaps(make):
    starts, columns = [200, 8, 200, 400], [0, 16, 32, 48]  # the fourth start only ends a table
    arguments = whole_numbers(make, 480), make.integers(30, below=12), torch.arange(8, device=make.device) * 4 + 1

    def ours(weights, indices, offsets):
        return lookup(weights, starts, columns, 48, indices, offsets, 0)

    assert_same(with_gradient(ours, *arguments), with_gradient(by_reference(starts, columns), *arguments))


def test_strided_and_misaligned_tensors(make):
    weights, indices, offsets = exact_inputs(make, EVEN, short(EVEN, 4)(make))
    expected = with_gradient(EVEN.plain, weights, indices, offsets)
    strided = [tensor.repeat_interleave(2)[::2] for tensor in (weights, indices, offsets)]
    assert_same(with_gradient(EVEN.ours, *strided), expected)
    assert_same(EVEN.ours(make.misaligned(len(weights)).copy_(weights), indices, offsets), expected[0])
    sums = [function(weights.requires_grad_(), indices, offsets).sum() for function in (EVEN.ours, EVEN.plain)]
    assert_same(*(torch.autograd.grad(total, weights) for total in sums))


@pytest.mark.parametrize("batch", [0, 2])
def test_no_indices_give_zeros(make, batch):
    nothing = make.integers(0, below=1), make.integers(3 * batch + 1, below=1)
    output, gradient = with_gradient(EVEN.ours, make.normal(sum(EVEN.sizes)), *nothing)
    assert output.shape == (batch, 48)
    assert not output.any()
    assert not gradient.any()


def test_kernel_mode_0_ignores_the_offsets(make):
    model, indices = replace(EVEN, kernel_mode=(0, 0, 0)), make.integers(12, below=7)
    arguments = whole_numbers(make, sum(EVEN.sizes)), indices, make.integers(13, below=1 << 40) - (1 << 39)
    assert_same(with_gradient(model.ours, *arguments), with_gradient(model.plain, *arguments))


def test_a_pruned_row_adds_nothing_and_counts_in_a_mean(make):
    weights = torch.arange(1, 4, device=make.device).repeat_interleave(16).half()
    weights[:16] = torch.nan  # which stands in for absent rows, but must not show
    indices, offsets = (torch.tensor(values, device=make.device) for values in ([-1, 2, -1, 1, -1], [0, 4, 5]))
    weights.requires_grad_()
    output = lookup(weights, [0], [0, 16], 16, indices.int(), offsets, 1)
    assert output[:, 0].tolist() == [1.25, 0]
    assert torch.autograd.grad(output.sum(), weights)[0][::16].tolist() == [0, 0.25, 0.25]


def to_damage(make, backend):
    """Two bags are long enough for tiles, and every index suits every table."""
    lengths = with_long(EVEN, 130, 3, 2100 if backend == "cpu" else 200)(Inputs("cpu"))
    weights, indices, offsets = exact_inputs(Inputs(make.device), EVEN, lengths)
    return weights, indices % 7, offsets


def damaged(data, tensor, values):
    for _ in range(data.draw(st.integers(1, 3))):
        tensor[data.draw(st.integers(0, len(tensor) - 1))] = data.draw(values)
    return tensor


far_out = st.sampled_from([-(2**63), -(2**32), -2, 2**31, 2**32, 2**32 + 1, 2**63 - 1])
guard_sides = st.sampled_from([0, 1])


def guarded(backend, order):
    return plans.override(host=plans.emulator("sm_90", order) if backend == "emulator" else None)


def backward_alone(grad, indices, offsets):
    layout = *map(torch.tensor, EVEN.layout[:2]), None
    return torch.ops.hpex_hidet.embedding_backward(grad, None, indices, offsets, *layout, sum(EVEN.sizes), False, fp32)


@property_test(data=st.data(), order=guard_sides)
def test_bad_indices_raise_or_give_nan(make, backend, data, order):
    weights, indices, offsets = to_damage(make, backend)
    damaged(data, indices, far_out | st.just(300))
    pruned = indices.masked_fill((indices < 0) | (indices >= 300), -1)
    expected, gradient = with_gradient(by_reference(*EVEN.layout[:2]), weights, pruned, offsets)
    with guarded(backend, order):
        assert_same(backward_alone(whole_numbers(Inputs(make.device, seed=1), 5, 48), indices, offsets), gradient)
        if backend == "cpu":
            with pytest.raises(IndexError, match="indices must be rows of their table"):
                EVEN.ours(weights, indices, offsets)
            return
        for bag in torch.bucketize((pruned < 0).nonzero(), offsets, right=True).flatten() - 1:
            expected.view(5, 3, 16)[bag % 5, bag // 5] = torch.nan
        assert_same(EVEN.ours(weights, indices, offsets), expected)


@property_test(data=st.data(), order=guard_sides)
def test_bad_offsets_raise_or_give_nan(make, backend, data, order):
    weights, indices, offsets = to_damage(make, backend)
    bounds = list(itertools.pairwise(damaged(data, offsets, far_out | st.integers(0, len(indices) + 1)).tolist()))
    is_sound = [0 <= start <= end <= len(indices) for start, end in bounds]
    with guarded(backend, order):
        assert backward_alone(make.normal(5, 48), indices, offsets).isfinite().all()
        if backend == "cpu" and not all(is_sound):
            with pytest.raises(ValueError, match="offsets must"):
                EVEN.ours(weights, indices, offsets)
            return
        pooled = EVEN.ours(weights, indices, offsets).view(5, 3, 16)
    for bag, (start, end) in enumerate(bounds):
        ours = pooled[bag % 5, bag // 5]
        if not is_sound[bag]:
            assert ours.isnan().all()
        elif all(is_sound) or end - start < 64 or not ours.isnan().all():
            assert_same(ours, EVEN.tables(weights)[bag // 5][indices[start:end]].sum(0))


def test_results_do_not_depend_on_the_threads(make, backend):
    arguments, results = labelled(SAMPLES, "long bags and popular rows").arguments(make), []
    for order in (1, 2):
        torch.set_num_threads(order)
        with guarded(backend, order):
            results.append(with_gradient(EVEN.ours, *arguments))
    assert_same(*results)


def test_the_layout_may_be_tensors_and_is_read_again_once_changed(make):
    weights, indices, offsets = make.normal(160), make.integers(4, below=5), torch.arange(5, device=make.device)
    starts, columns = (torch.tensor(values, device=make.device) for values in ([0, 80], [0, 16, 32]))
    for listed in ([0, 80], [80, 0]):
        starts.copy_(torch.tensor(listed))
        output = lookup(weights, starts, columns.int(), torch.tensor(32), indices, offsets, 0)
        described = tables._describe.cache_info().misses
        assert_same(lookup(weights, listed, (0, 16, 32), 32, indices, offsets, 0), output)
        assert_same(output, by_reference(listed, [0, 16, 32])(weights, indices, offsets))
        assert tables._describe.cache_info().misses == described


class OnGpu(torch.Tensor):
    is_cpu = False
    __torch_function__ = torch._C._disabled_torch_function_impl


@pytest.mark.parametrize("assigns", [False, True], ids=["copied into", "assigned"])
def test_a_layout_on_a_gpu_may_change_through_its_data(assigns, make):
    weights, indices, offsets = make.normal(160), make.integers(4, below=5), torch.arange(5, device=make.device)
    starts = torch.tensor([0, 80], device=make.device).as_subclass(OnGpu)
    for listed in ([0, 80], [0, 80], [80, 0]):
        if assigns:
            starts.data = starts.new_tensor(listed)
        else:
            starts.data.copy_(torch.tensor(listed))
        output = lookup(weights, starts, [0, 16, 32], 32, indices, offsets, 0)
        assert_same(output, by_reference(listed, [0, 16, 32])(weights, indices, offsets))
    key = id(starts)
    del starts
    assert key not in tables._read


def test_a_capture_compares_a_layout_on_a_gpu_with_the_one_last_read(monkeypatch):
    make, starts = Inputs("cpu"), torch.tensor([0, 80]).as_subclass(OnGpu)
    call = make.normal(160), starts, [0, 16, 32], 32, make.integers(4, below=5), torch.arange(5), 0
    expected = lookup(*call)
    monkeypatch.setattr(tables.capture, "is_under_way", lambda: True)
    assert_same(lookup(*call), expected)
    starts.data.copy_(torch.tensor([80, 0]))
    with pytest.raises(RuntimeError, match="changed under a graph"):
        lookup(*call)


def test_a_fake_lookup_leaves_later_ones_real():
    weights, indices, offsets = exact_inputs(Inputs("cpu"), EVEN, short(EVEN, 4)(Inputs("cpu")))
    tables.tensor_of.cache_clear()
    with FakeTensorMode(allow_non_fake_inputs=True):
        assert EVEN.ours(weights, indices, offsets).shape == (4, 48)
    assert_same(EVEN.ours(weights, indices, offsets), EVEN.plain(weights, indices, offsets))


def test_the_wrappers_look_up_and_update_nothing():
    weights, indices, offsets = labelled(SAMPLES, "3 tables of width 16 fp32").arguments(Inputs("cpu"))
    state, before = torch.ones_like(weights), weights.clone()
    common = (
        weights.requires_grad_(),
        None,
        *EVEN.layout,
        16,
        None,
        0,
        indices,
        offsets,
        0,
        None,
        None,
        False,
        1.0,
        True,
    )
    sgd = fbgemm.split_embedding_codegen_lookup_sgd_function_hpu(*common, 0.1)
    adagrad = fbgemm.split_embedding_codegen_lookup_adagrad_function_hpu(*common, state, None, None, 0.1, 1e-8)
    (sgd + adagrad).sum().backward()
    assert_same([sgd, adagrad], [EVEN.ours(weights, indices, offsets)] * 2)
    assert_same([weights.detach(), state], [before, torch.ones_like(state)])
    assert weights.grad.any()
    rounded = fbgemm.split_embedding_codegen_lookup_sgd_function_hpu(*common, output_dtype=5)
    assert_same(rounded, sgd.to(bf16))


def test_there_is_no_second_derivative():
    weights, indices, offsets = labelled(SAMPLES, "3 tables of width 16 fp32").arguments(Inputs("cpu"))
    output = EVEN.ours(weights.requires_grad_(), indices, offsets)
    (gradient,) = torch.autograd.grad(output.square().sum(), weights, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradient.sum().backward()


@pytest.mark.parametrize("convert", [list, torch.tensor])
def test_traces_as_one_graph_for_any_batch(convert):
    make, (starts, columns) = Inputs("cpu"), map(convert, EVEN.layout[:2])

    def ours(weights, indices, offsets):
        return lookup(weights, starts, columns, 48, indices, offsets, 0, [1, 2, 1])

    torch.compiler.reset()
    compiled = torch.compile(ours, backend="aot_eager", fullgraph=True)
    for batch in (4, 7):
        arguments = exact_inputs(make, EVEN, short(EVEN, batch)(make))
        assert_same(with_gradient(compiled, *arguments), with_gradient(EVEN.plain, *arguments))


@pytest.mark.filterwarnings("error:.*without an HPU graph")
def test_an_hpu_graph_replays_with_other_bags():
    make, graphed = Inputs("cuda" if torch.cuda.is_available() else "cpu"), hpu.wrap_in_hpu_graph_func(EVEN.ours)
    lengths = short(EVEN, 4)(make)
    for turn in range(4):
        arguments = exact_inputs(make, EVEN, lengths.roll(turn))
        assert_same(graphed(*arguments), EVEN.plain(*arguments))


@pytest.mark.filterwarnings("ignore:hpex_hidet runs")
def test_float64_falls_back_to_the_reference(monkeypatch):
    monkeypatch.delenv("HPEX_HIDET_STRICT")
    model, make = Model((4, 3), (2, 3), mean=True, kernel_mode=(0, 1)), Inputs("cpu")
    indices, offsets = model.bags(make, torch.tensor([[1, 1, 1], [0, 4, 2]]))
    leaves = [make.normal(size).double().requires_grad_() for size in (17, 9)]
    layout = *map(torch.tensor, model.layout[:2]), torch.tensor(model.kernel_mode)

    def op(weights, scales):
        return torch.ops.hpex_hidet.embedding(weights, scales, indices, offsets, *layout, 5, True, torch.float64)

    with recorded(events.FellBack) as seen:
        torch.testing.assert_close(op(*leaves), model.plain(leaves[0], indices, offsets, leaves[1]))
    assert seen
    assert torch.autograd.gradcheck(op, leaves)


@pytest.mark.filterwarnings("ignore:hpex_hidet runs")
@pytest.mark.parametrize(
    ("name", "value"),
    [
        ("weights_offsets", [-32, 0]),
        ("total_D", 16),
        ("kernel_mode", [1, 7]),
        ("offsets", torch.arange(-1, 2)),
        ("indices", torch.tensor([0, -2])),
    ],
)
def test_the_fallback_refuses_what_the_cpu_does(monkeypatch, name, value):
    monkeypatch.delenv("HPEX_HIDET_STRICT")
    layout = {"weights_offsets": [0, 32], "D_offsets": [0, 16, 32], "total_D": 32}
    bags = {"indices": torch.arange(2), "offsets": torch.arange(3), "pooling_mode": 0}
    with pytest.raises((ValueError, IndexError), match=f"^{name} must"):
        lookup(torch.zeros(64, dtype=torch.float64), **layout | bags | {name: value})


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:fbgemm.*autograd kernel")
@pytest.mark.parametrize("mean", [False, True])
def test_matches_fbgemm(mean):
    pytest.importorskip("fbgemm_gpu")
    model = replace(EVEN, mean=mean)
    arguments = labelled(SAMPLES, "3 tables of width 16 fp32").arguments(Inputs("cpu"))
    theirs = with_gradient(peers(model, torch.device("cpu"))["FBGEMM"], *arguments)
    torch.testing.assert_close(with_gradient(model.ours, *arguments), theirs)


def test_the_default_cuda_programs_do_not_spill():
    assert_no_spills(
        run_schedule(labelled(SAMPLES, "3 tables of width 16 fp32"), lambda space: space[0], [plans.emulator("sm_90")]),
        "sm_90",
    )


ALIGNED = Model((300, 9), (8, 40), mean=True)
THOROUGH = [
    labelled(SAMPLES, "long bags and popular rows"),
    ALIGNED.sample("weighted fp16", with_long(ALIGNED, 0, 2100), fp16, weighted=True),
]


@pytest.mark.slow
@pytest.mark.parametrize(
    ("sample", "arch"), [(THOROUGH[0], "sm_80"), (THOROUGH[1], "sm_90")], ids=["plain", "weighted"]
)
def test_every_cuda_schedule(sample, arch):
    assert_no_spills(run_every_schedule(sample, emulated("sm_90")), arch)


@pytest.mark.slow
def test_every_cpu_schedule():
    run_every_schedule(THOROUGH[1])


@pytest.mark.slow
def test_an_index_that_a_single_and_a_bag_both_use_gets_both_gradients(make):
    layout = *map(torch.tensor, EVEN.layout[:2]), torch.tensor([1, 0, 1])
    bags = make.integers(18, below=7), torch.arange(7, device=make.device) * 3
    arguments = whole_numbers(make, 2, 48), whole_numbers(make, sum(EVEN.sizes)), *bags, *layout, False
    assert_same(torch.ops.hpex_hidet.embedding_products(*arguments), reference.products(*arguments))


@pytest.mark.slow
def test_offsets_past_32_bits():
    """Only the pages that are touched take memory."""
    weights, start = torch.empty(2**31 + 2**20, dtype=bf16), 2**31 + 16
    weights[2**31 : 2**31 + 16], weights[start + 16 : start + 32] = 2, 3
    output = lookup(weights, [0, start], [0, 16, 32], 32, torch.tensor([2**27, 1]), torch.arange(3), 0)
    assert output[0].tolist() == [2] * 16 + [3] * 16
