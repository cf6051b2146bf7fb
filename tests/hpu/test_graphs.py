"""`HPUGraph`."""

import copy
import warnings
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from torch.multiprocessing.reductions import StorageWeakRef

import graphs
from graphs import (
    DEVICE,
    Net,
    ThroughNumpy,
    assert_same,
    needs_no_gpu,
    normal,
    pair,
    seeded,
)
from hpex_hidet import hpu, optimizers
from hpex_hidet._cases.case import Inputs
from hpex_hidet.movingavrg import FusedEMA
from hpex_hidet.normalization import FusedClipNorm
from training import MAKERS, give_gradients, parameters, twins

pytestmark = pytest.mark.filterwarnings("error:.*HPU graph")
device = graphs.device  # the fixture


def test_a_capture_computes_and_a_replay_recomputes(device):
    x, total, graph = normal(3, 4), torch.zeros(4, device=device), hpu.HPUGraph()
    with hpu.graph(graph):
        assert hpu.is_current_stream_capturing()
        y = (x.t() + torch.tensor([1.0, 2.0, 3.0], device=device).mul_(2))[1:]
        total += x[0]
    assert not hpu.is_current_stream_capturing()
    expected_total = x[0].clone()
    for _ in range(3):
        assert_same(y, (x.t() + torch.tensor([2.0, 4.0, 6.0], device=device))[1:])
        assert_same(total, expected_total)
        expected_total += x.normal_()[0]
        graph.replay()


def test_a_capture_on_a_stream():
    graph, stream = hpu.HPUGraph(), hpu.Stream()
    with hpu.graph(graph, stream):
        assert hpu.current_stream() == stream
        b = torch.full((100,), 1, device=DEVICE) + 1
    b.zero_()
    graph.replay(asynchronous=True)
    assert b.tolist() == [2] * 100


def test_a_dry_run_leaves_buffers_and_generators_alone(device):
    model, x, graph = Net(), normal(5, 8), hpu.HPUGraph()
    eager = copy.deepcopy(model)
    torch.manual_seed(1)
    with torch.no_grad(), hpu.graph(graph, dry_run=True):
        y = model(x)
    assert_same(model.state_dict(), eager.state_dict())
    graph.replay()
    assert_same(y, seeded(eager, x))
    assert_same(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, optimizers.FusedAdamW])
def test_a_cold_training_step_replays(device, optimizer):
    (model, eager), x, graph = pair(Net(), lambda model: model), normal(5, 8), hpu.HPUGraph()
    ours, theirs = (optimizer(each.parameters(), lr=0.01) for each in (model, eager))

    def step(model, optimizer):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    torch.manual_seed(1)
    with hpu.graph(graph):
        loss = step(model, ours)
    assert_same(loss, seeded(step, eager, theirs))
    for seed in (2, 3):
        x.normal_()
        seeded(graph.replay, seed=seed)
        assert_same(loss, seeded(step, eager, theirs, seed=seed))
    assert_same(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("name", MAKERS)
def test_a_fused_step_replays_with_a_new_count_and_rate(name):
    params = parameters(Inputs(DEVICE))
    expected, graph = twins(params), hpu.HPUGraph()
    ours, eager = MAKERS[name](params), MAKERS[name](expected)
    for each, tensors in ((ours, params), (eager, expected)):
        each.param_groups[0]["lr"] = torch.tensor(0.125, device=DEVICE)
        give_gradients(tensors, 0)
        if name in ("FusedResourceApplyMomentum", "FusedLars"):
            each.step()
    with hpu.graph(graph):
        FusedClipNorm(params, 100.0).clip_norm(params)
        ours.step()
    FusedClipNorm(expected, 100.0).clip_norm(expected)
    eager.step()
    for seed in (1, 2):
        give_gradients(expected, seed)
        hpu.copy_to([param.grad for param in params], [twin.grad for twin in expected])
        for each in (ours, eager):
            each.param_groups[0]["lr"].mul_(0.5)
        graph.replay()
        FusedClipNorm(expected, 100.0).clip_norm(expected)
        eager.step()
    assert_same(params, expected)
    assert ours.state_dict()["param_groups"][0].get("step") == eager.state_dict()["param_groups"][0].get("step")


def test_what_would_freeze_in_an_optimizer_is_reported():
    params, graph = parameters(Inputs(DEVICE)), hpu.HPUGraph()
    give_gradients(params, 0)
    with pytest.warns(UserWarning, match="SGD's first step"), hpu.graph(graph):
        torch.optim.SGD(params, lr=0.1, momentum=0.9).step()
    (adam := torch.optim.Adam(params)).step()
    with pytest.warns(UserWarning, match="reads a tensor's value"), hpu.graph(graph):
        adam.step()
    with pytest.raises(RuntimeError, match="rule of its own"), hpu.graph(graph):
        optimizers.FusedResourceApplyMomentum(params, lr=0.1, momentum=0.9).step()
    ema = FusedEMA(model := Net())
    with pytest.raises(RuntimeError, match="decay is worked out on the host"), hpu.graph(graph):
        ema.update(model)

    with hpu.graph(graph):
        (sgd := optimizers.FusedSGD(params, lr=0.1)).step()
    sgd.param_groups[0]["lr"] = 0.2
    with pytest.raises(RuntimeError, match=r"lr was captured as 0\.1 and is now 0\.2"):
        graph.replay()


def test_a_graph_reports_what_its_replay_would_get_wrong():
    x, graph = torch.tensor([1.0, 0.0, 2.0], device=DEVICE, requires_grad=True), hpu.HPUGraph()
    with pytest.warns(UserWarning, match="reads a tensor's value"), hpu.graph(graph):
        x * x.sum().item()
    with pytest.warns(UserWarning, match="numpy"), hpu.graph(graph):
        (ThroughNumpy.apply(x) * x).sum().backward()
    with pytest.raises(RuntimeError, match="not a plain dense tensor"), hpu.graph(graph):
        x.detach().to_sparse()

    with hpu.graph(graph):
        places = x.nonzero()
    with warnings.catch_warnings(action="ignore"):  # on a GPU, that it is no CUDA graph
        x.data[:] = torch.tensor([0.0, 1.0, 2.0])
        graph.replay()
    assert places.tolist() == [[1], [2]]
    x.data[0] = 1
    with pytest.raises(RuntimeError, match=r"gave shape \[3, 1\], captured as \[2, 1\]"):
        graph.replay()
    x.data = x.data.clone()
    with pytest.raises(RuntimeError, match="has moved to other memory"):
        graph.replay()


@pytest.mark.parametrize("freed", ["input", "input through a view", "result"])
def test_a_replay_refuses_memory_that_was_freed(freed):
    x, graph = torch.ones(3, 8), hpu.HPUGraph()
    alias = x.detach() if freed == "input through a view" else x
    with hpu.graph(graph):
        y = alias * 2
    del alias
    for _ in range(3):
        graph.replay()
    (y if freed == "result" else x).untyped_storage().resize_(0)
    with pytest.raises(RuntimeError, match=r"shape \[3, 8\] has moved to other memory"):
        graph.replay()


def test_misuse_of_a_graph_raises_and_leaves_no_capture_behind():
    graph = hpu.HPUGraph()
    with pytest.raises(RuntimeError, match="needs a finished capture"):
        graph.replay()
    with pytest.raises(RuntimeError, match="needs a capture_begin"):
        graph.capture_end()
    with pytest.raises(RuntimeError, match="during another capture"), hpu.graph(graph):
        hpu.HPUGraph().capture_begin()
    assert not hpu.is_current_stream_capturing()
    with pytest.raises(RuntimeError, match="needs a finished capture"):
        graph.replay()
    with hpu.graph(graph), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(hpu.is_current_stream_capturing).result()
        assert "on the thread that" in str(pool.submit(graph.capture_end).exception())


def test_replays_on_other_tensors(device):
    a, idle, total, graph = normal(3), normal(2), torch.zeros(3, device=device), hpu.HPUGraph()
    with hpu.graph(graph):
        graph.mark_user_inputs([a, idle, total])
        y, unmarked = a * 2, a * 3
        total += a
        graph.mark_user_outputs([y])
    assert graph.get_user_input_match_indices() == {0, 2}
    before, b, other = unmarked.clone(), normal(3), torch.zeros(3, device=device)
    graph.replayV3([b, other])
    graph.replayV3([b, idle, other])
    assert_same((y, other, unmarked), (b * 2, b * 2, before))
    graph.replayV2([a], [-b])
    assert_same(y, -b * 2)
    with pytest.raises(ValueError, match="tlist must have tensors of shapes"):
        graph.replayV2([a], [idle])


def test_a_replay_can_be_captured(device):
    x, inner, outer = torch.zeros(2, device=device), hpu.HPUGraph(), hpu.HPUGraph()
    with hpu.graph(inner):
        x += 1
    double = hpu.wrap_in_hpu_graph_func(lambda x: x * 2)
    double(x)
    with hpu.graph(outer):
        inner.replay()
        y = double(x)
    outer.replay()
    assert y.tolist() == [6, 6]


def test_a_tape_keeps_no_intermediates():
    x, graph, storages = normal(64), hpu.HPUGraph(), []
    with hpu.graph(graph):
        y = x
        for _ in range(5):
            y = y + 1
            storages.append(StorageWeakRef(y.untyped_storage()))
    graph.replay()
    assert [storage.expired() for storage in storages] == [True] * 4 + [False]


@needs_no_gpu
def test_a_replay_frees_each_intermediate_after_its_last_use():
    x, graph, made, most_alive = normal(64), hpu.HPUGraph(), [], []
    with hpu.graph(graph):
        x.copy_(x.sin().cos().tan().exp().neg())
    graph.replay()

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            made.append(StorageWeakRef((result := op(*args)).untyped_storage()))
            most_alive.append(sum(not storage.expired() for storage in made))
            return result

    with Watch():
        graph.replay()
    assert (len(made), max(most_alive)) == (6, 2)


def test_a_cache_kept_by_hand(device):
    cache = {}

    def run(inputs):
        if (cached := cache.get(key := hpu.input_hash(inputs))) is None:
            with hpu.graph(graph := hpu.HPUGraph()):
                output = inputs[0] * inputs[1]["scale"] + inputs[2]
            cache[key] = hpu.CachedParams(inputs, output, graph)
            return output
        hpu.copy_to(cached.graph_inputs, inputs)
        cached.graph.replay()
        return cached.graph_outputs

    for size, number in [(3, -1), (3, -1), (3, -2), (4, -1), (3, -2)]:
        x, scale = normal(size), normal(1)
        assert_same(run([x, {"scale": scale}, number]), x * scale + number)
    assert len(cache) == 3
    a, b = torch.zeros(2), torch.ones(2)
    hpu.copy_to([a, b], [b, a])
    assert (a.tolist(), b.tolist()) == ([1, 1], [0, 0])
    with pytest.raises(ValueError, match=r"shape \[1\] for a tensor of shape \[2\]"):
        hpu.copy_to([a, b], [b, torch.ones(1)])
    assert a.tolist() == [1, 1]
