"""One small program for each group of calls on Intel's API page, written as its readers would write them."""

import json

import habana_frameworks.torch as ht
import habana_frameworks.torch.hpu.random as htrandom
import torch
from habana_frameworks.torch.distributed.hccl import initialize_distributed_hpu
from habana_frameworks.torch.hpex import kernels
from habana_frameworks.torch.hpu.metrics import metric_global, metric_localcontext, metrics_dump
from torch import nn
from torch.nn import functional as F
from torch.testing import assert_close


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(*shape, dtype=dtype, device="hpu")


def test_device_queries():
    assert ht.hpu.is_available() and ht.hpu.device_count() >= 1 and ht.hpu.current_device() == 0
    assert ht.hpu.get_device_name() == "GAUDI3" and initialize_distributed_hpu() == (1, -1, -1)
    ht.hpu.enable_dynamic_shape()
    assert ht.hpu.get_dynamic_shape_status()
    ht.hpu.disable_dynamic_shape()


def test_kernels():
    x = randn(2, 4, 16, 64)
    assert_close(kernels.CustomSoftmax.apply(x, 2), x.softmax(-1), atol=1e-2, rtol=2e-2)
    expected = F.scaled_dot_product_attention(x, x, x, is_causal=True)
    assert_close(kernels.FusedSDPA.apply(x, x, x, None, 0.0, True), expected, atol=2e-2, rtol=2e-2)
    still = torch.ones(1, 1, 1, 64).to(x), torch.zeros(1, 1, 1, 64).to(x)
    assert_close(kernels.apply_rotary_pos_emb(x, *still, None, 0, kernels.RotaryPosEmbeddingMode.PAIRWISE), x)


def test_sparse_kernels():
    from habana_frameworks.torch.hpex.kernels.fbgemm import split_permute_cat

    pooled, order = randn(3, 4 * 8, dtype=torch.float32), torch.tensor([2, 0, 3, 1], device="hpu")
    assert torch.equal(split_permute_cat(pooled, order, 3, 4, 8), pooled.view(3, 4, 8)[:, order].flatten(1))


def test_memory():
    ht.hpu.reset_peak_memory_stats()
    before = ht.hpu.memory_allocated()
    block = torch.ones(1 << 24, device="hpu")
    assert ht.hpu.max_memory_allocated() >= ht.hpu.memory_stats()["InUse"] - (1 << 20) > before + block.nbytes / 2
    assert "MaxInUse" in ht.hpu.memory_summary()


def test_metrics(tmp_path, monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_CACHE", str(tmp_path))
    monkeypatch.chdir(tmp_path)
    with metric_localcontext("graph_compilation") as local:
        ht.hpex.normalization.FusedRMSNorm.apply(randn(2, 24), randn(24), 1e-6)
    metrics_dump("metrics.json", "json")
    dumped = {
        entry["metric_name"]: entry["statistics"] for entry in json.loads((tmp_path / "metrics.json").read_text())
    }
    assert dict(local.stats())["TotalNumber"] == 1
    assert dumped["graph_compilation"] == dict(metric_global("graph_compilation").stats())


def test_streams_and_events():
    side, start, end = ht.hpu.Stream(), ht.hpu.Event(enable_timing=True), ht.hpu.Event(enable_timing=True)
    total = torch.zeros(5).to("hpu")
    start.record()
    side.wait_event(start)
    with ht.hpu.stream(side):
        total += 3
        end.record()
    side.synchronize()
    assert side.query() and start.elapsed_time(end) > 0 and total.sum() == 15


def test_a_graph_replays_on_new_contents():
    graph, x = ht.hpu.HPUGraph(), torch.zeros(3, device="hpu")
    with ht.hpu.stream(ht.hpu.Stream()):
        graph.capture_begin()
        y = x + torch.full((3,), 2, device="hpu")
        graph.capture_end()
    ht.hpu.synchronize()
    x += 5
    graph.replay()
    assert y.tolist() == [7, 7, 7]


def test_graphed_modules_train_as_plain_ones_do():
    batches = [randn(4, 3, dtype=torch.float32) for _ in range(4)]

    def weight_after_training(wrap):
        torch.manual_seed(0)
        layer = nn.Linear(3, 2).to("hpu")
        optimizer, model = torch.optim.SGD(layer.parameters(), lr=0.1), wrap(layer)
        for batch in batches:
            optimizer.zero_grad(set_to_none=True)
            model(batch).square().mean().backward()
            optimizer.step()
            ht.core.mark_step()
        with torch.no_grad():
            return ht.hpu.wrap_in_hpu_graph(nn.Sequential(layer).eval())(batches[0])

    expected = weight_after_training(lambda layer: layer)
    assert_close(weight_after_training(lambda layer: ht.hpu.make_graphed_callables(layer, (batches[0],))), expected)
    assert_close(weight_after_training(lambda layer: ht.hpu.ModuleCacher()(model=layer, inplace=True)), expected)


def test_random_state():
    htrandom.manual_seed(2)
    state, first = htrandom.get_rng_state(), randn(4)
    htrandom.set_rng_state(state)
    assert htrandom.initial_seed() == 2 and torch.equal(randn(4), first)
