"""CUDA graphs share their memory, and cuBLAS's workspace, without spoiling each other's work."""

import gc

import numpy
import pytest
import torch
from hypothesis import strategies as st
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import graphs
from graphs import assert_same, cached, gradients, needs_no_gpu, normal, pair
from helpers import property_test
from hpex_hidet import hpu
from hpex_hidet._cases.accuracy import outputs_start_as_nan
from hpex_hidet.hpu._backends import heap
from hpex_hidet.hpu.graphs import _cache
from stand_in_graphs import WORKSPACE_BYTES, cuda_graphs
from tools.gpu_report import sharing

pytestmark = pytest.mark.filterwarnings("error:.*HPU graph")
device = graphs.device  # the fixture


@pytest.fixture
def gpu():
    if graphs.HAS_GPU:
        pytest.skip("stands in for a GPU")
    with cuda_graphs() as gpu:
        yield gpu


def mlp():
    torch.manual_seed(0)
    return nn.Sequential(nn.Linear(8, 64), nn.Tanh(), nn.Linear(64, 64), nn.Tanh(), nn.Linear(64, 8)).to(graphs.DEVICE)


def replayed(function, *arguments):
    """Records, captures and replays."""
    wrapped = hpu.wrap_in_hpu_graph_func(function)
    for _ in range(2):
        wrapped(*arguments)
    return wrapped


def square(x):
    return x @ x


def decode(cache, x):
    return cache.add_(x @ x).sum()


def test_a_new_kv_cache_leaves_other_graphs_their_workspace_and_takes_no_more_memory(gpu):
    x, caches, reserved = normal(4, 4), [torch.zeros(4, 4) for _ in range(5)], set()
    prefill, step = replayed(square, normal(8, 8)), hpu.wrap_in_hpu_graph_func(decode)
    for cache in caches:
        for _ in range(3):
            step(cache, x)
        assert_same(prefill(prompt := normal(8, 8)), square(prompt))
        reserved.add(gpu.reserved())
    assert len(gpu.graphs) == 1 + len(caches)
    assert len(reserved) == 1 and reserved.pop() < 2 * WORKSPACE_BYTES


def test_a_graph_outlives_inductors_clearing_of_the_workspaces(gpu):
    wrapped = replayed(square, x := normal(4, 4))
    gpu.workspaces.clear()
    torch.cuda.empty_cache()
    assert_same(wrapped(x), square(x))


def test_a_graph_that_is_collected_during_a_capture_leaves_the_workspace_in_its_place(gpu):
    large = replayed(square, normal(32, 32))
    doomed, model = [replayed(square, normal(4, 4))], cached(mlp())
    model(normal(2, 8)).sum().backward()
    gpu.during_capture = doomed.clear
    model(normal(2, 8)).sum().backward()
    assert not doomed
    assert len({block for graph in gpu.graphs for block in graph.workspaces}) == 1
    assert_same(large(x := normal(32, 32)), square(x))


def test_no_stream_that_torch_gives_to_users_is_captured(gpu):
    replayed(square, normal(4, 4))
    assert gpu.graphs[0].stream not in gpu.torch_streams


def most_reserved(sizes, trains):
    """By a model that meets each batch size three times running, and then all of them again."""
    with cuda_graphs() as gpu, torch.set_grad_enabled(trains):
        model = cached(mlp()) if trains else hpu.wrap_in_hpu_graph(mlp())
        for size in [size for size in sizes for _ in range(3)] + sizes:
            output = model(normal(size, 8))
            if trains:
                output.sum().backward()
        captures = len(gpu.graphs)
        for size in sizes:
            model(normal(size, 8))
        assert len(gpu.graphs) == captures
        return gpu.most_reserved - WORKSPACE_BYTES


@needs_no_gpu
@pytest.mark.parametrize("trains", [False, True], ids=["inference", "training"])
@pytest.mark.parametrize("sizes", [[200, 300, 400, 500], [500, 400, 300, 200], [300, 500, 200, 400]], ids=str)
def test_many_shapes_take_the_memory_of_the_largest(sizes, trains):
    assert most_reserved(sizes, trains) <= 1.1 * most_reserved([500], trains)


@torch.no_grad()
def test_only_the_latest_results_are_kept(device):
    model = hpu.wrap_in_hpu_graph(nn.Linear(8, 64, device=device))
    results = [StorageWeakRef(model(normal(rows, 8)).untyped_storage()) for rows in [*range(1, 9)] * 2]
    assert [result.expired() for result in results] == [True] * 15 + [False]


@pytest.mark.slow
@needs_no_gpu
@torch.no_grad()
def test_three_hundred_lengths_take_little_memory():
    model = hpu.wrap_in_hpu_graph(nn.Linear(64, 4096))
    model(normal(1, 64))
    before = heap._resident_bytes()
    for length in range(1, 301):
        model(normal(length, 64))
    assert heap._resident_bytes() - before < 32 << 20


@torch.no_grad()
def test_graphs_that_are_out_of_date_let_go_of_the_old_weights():
    model = hpu.wrap_in_hpu_graph(nn.Linear(8, 8, device=graphs.DEVICE))
    old = StorageWeakRef(model.weight.untyped_storage())
    model(normal(1, 8)), model(normal(2, 8))
    model.weight = nn.Parameter(normal(8, 8))
    model(normal(3, 8))
    assert old.expired()


def _with_a_constant(module, x):
    return x + torch.tensor(numpy.ones((1024, 256), "float32"), device=x.device).sum()


@pytest.mark.parametrize(("function", "most"), [(lambda _, x: x + 1, 20), (_with_a_constant, 16)])
@torch.no_grad()
def test_new_kinds_stop_adding_graphs_and_one_that_comes_again_gets_its_own(monkeypatch, function, most):
    monkeypatch.setattr(_cache, "_MOST_KINDS", 20)
    model = hpu.wrap_in_hpu_graph(graphs.Lambda(function))
    for length in [*range(1, 25), 30, 30, 30]:
        assert_same(model(x := normal(length)), function(None, x))
    assert (len(model.forward._graphs), model.forward.counts["replayed"]) == (most, 1)


def test_graphs_that_overlap_in_ever_new_pairs_do_not_each_take_a_pool(gpu):
    model, last = hpu.wrap_in_hpu_graph(mlp()), None
    for rows in torch.randint(500, 512, (150,), generator=torch.Generator().manual_seed(0)).tolist():
        last = model(normal(rows, 8))  # while the one before is alive, with its activations
    del last
    assert sum(bool(pool.users) for pool in gpu.pools.values()) <= 1 + 4


def test_what_the_recording_left_in_the_cache_is_given_back_before_the_capture(gpu):
    gpu.cache.allocate(8 * WORKSPACE_BYTES)
    replayed(square, normal(4, 4))
    assert gpu.most_reserved < 2 * WORKSPACE_BYTES


def test_the_largest_graphs_memory_goes_with_it(gpu):
    large, small = replayed(square, normal(256, 256)), replayed(square, x := normal(4, 4))
    large.clear_cache()
    torch.cuda.empty_cache()
    assert gpu.reserved() == WORKSPACE_BYTES
    assert_same(small(x), square(x))


def test_activations_outlive_their_graph(device):
    model, eager = pair(mlp())
    for _ in range(2):
        loss = model(x := normal(5, 8)).square().sum()
    model.clear_cache()
    gc.collect()
    torch.cuda.empty_cache()
    loss.backward()
    eager(x).square().sum().backward()
    torch.testing.assert_close(gradients(model), gradients(eager))


def test_modules_that_are_used_together_settle_into_graphs(gpu):
    first, second = cached(mlp()), cached(mlp())
    for model in (first, second) * 2:  # each alone, so that they share their memory at first
        model(normal(5, 8)).sum().backward()
    for _ in range(3):
        before, captures = sum(gpu.replays()), len(gpu.graphs)
        (first(normal(5, 8)) + second(normal(5, 8)) + first(normal(3, 8))[0]).sum().backward()
    assert (sum(gpu.replays()) - before, len(gpu.graphs)) == (6, captures)


def test_a_forward_pass_waits_for_whatever_read_the_last_activations(gpu):
    model, other, (first, second) = cached(mlp()), replayed(square, x := normal(4, 4)), gpu.torch_streams[:2]
    for _ in range(2):
        loss = model(normal(5, 8)).sum()
    gpu.set_stream(first)
    other(x)
    gpu.default_stream.follows.add("a backward pass, op by op")
    del loss
    gpu.set_stream(second)
    model(normal(5, 8))
    gpu.set_stream(gpu.default_stream)
    assert "a backward pass, op by op" in second.follows


def test_deterministic_mode_does_not_fill_the_inputs_with_nan(device):
    with outputs_start_as_nan():
        wrapped = replayed(torch.exp, x := normal(4, 4))
        assert_same(wrapped(x), x.exp())
        assert torch.empty(1).isnan()


@pytest.mark.parametrize("check", ["outlive_each_other", "share_memory"])
def test_the_gpu_reports_checks(device, check):
    assert getattr(sharing, check)(device).status == "passed"


def test_a_failed_capture_leaves_the_other_graphs_working(gpu):
    good, gpu.failures = replayed(square, x := normal(8, 8)), 1
    with pytest.warns(UserWarning, match="op by op"):
        replayed(square, normal(4, 4))
    assert_same(good(x), square(x))
    assert_same(replayed(square, small := normal(2, 2))(small), square(small))


def test_another_allocator_replays_op_by_op(gpu):
    torch.cuda.get_allocator_backend.side_effect = lambda: "cudaMallocAsync"
    with pytest.warns(UserWarning, match="op by op.*native allocator"):
        assert_same(replayed(square, x := normal(4, 4))(x), square(x))


_CALLS = st.tuples(
    st.sampled_from(["infer", "forward", "forward", "backward", "backward", "forget"]),
    st.integers(0, 1),  # the model
    st.sampled_from([2, 7]),  # the batch
    st.integers(0, 1),  # the stream
)


@pytest.mark.slow
@needs_no_gpu
@property_test(calls=st.lists(_CALLS, min_size=30, max_size=40))
def test_any_order_of_replays_on_any_streams_gives_eager_results(calls):
    with cuda_graphs() as gpu:
        pairs, streams, results, pending = [pair(mlp()) for _ in range(2)], [gpu.stream, gpu.Stream()], [], []
        for action, number, batch, stream in calls:
            gpu.set_stream(streams[stream])
            if action == "forget":
                pairs[number][0].clear_cache()
            elif action == "backward" and pending:
                for output in pending.pop(-number):
                    output.square().sum().backward()
            else:
                x = normal(batch, 8)
                with torch.set_grad_enabled(action == "forward"):
                    results.append([model(x) for model in pairs[number]])
                pending += results[-1:] * (action == "forward")
        gpu.set_stream(streams[0])
    for got, expected in results + [list(map(gradients, models)) for models in pairs]:
        torch.testing.assert_close(got, expected)
