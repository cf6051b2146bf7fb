"""The CUDA graph under the tape."""

from unittest import mock

import pytest
import torch

import graphs
from graphs import DEVICE, HAS_GPU, Net, assert_same, cached, needs_no_gpu, normal, pair
from hpex_hidet import hpu
from hpex_hidet.hpu.graphs import _cuda
from stand_in_graphs import cuda_graphs
from tools.gpu_report import shim

pytestmark = pytest.mark.filterwarnings("error:.*HPU graph")
device = graphs.device  # the fixture


@needs_no_gpu
@torch.no_grad()
def test_a_cache_that_stays_in_place_is_not_copied_and_one_that_moves_is_not_recaptured_for_ever():
    step = hpu.wrap_in_hpu_graph_func(lambda cache, x: cache.add_(x).sum())
    with cuda_graphs() as gpu:
        for cache in (first := torch.zeros(3), second := torch.zeros(3)):
            assert [step(cache, torch.ones(3)).item() for _ in range(4)] == [3, 6, 9, 12]
        assert gpu.replays() == [3, 4]
        for cache in (first, second) * 3:
            step(cache, torch.ones(3))
        assert first.tolist() == second.tolist() == [7] * 3
        assert gpu.replays() == [3, 4, 1, 5]


@needs_no_gpu
def test_training_replays_two_cuda_graphs():
    with cuda_graphs() as gpu:
        model = cached(Net())
        for _ in range(4):
            loss = model(normal(5, 8)).sum()  # while the last step's is still alive
            loss.backward()
    assert gpu.replays() == [3, 3]


@needs_no_gpu
@pytest.mark.parametrize(("fails", "reason"), [(True, "capture failed: CUDA error"), (False, "needs the host")])
def test_without_a_cuda_graph_the_tape_is_replayed(fails, reason):
    def function(x):
        return x + 1 if fails else x.index_put((x == x,), x + 1)

    with cuda_graphs() as gpu, pytest.warns(UserWarning, match=f"op by op.*{reason}") as caught:
        gpu.failures = int(fails)
        wrapped = hpu.wrap_in_hpu_graph_func(function)
        for _ in range(3):
            assert_same(wrapped(x := normal(3)), x + 1)
    assert len(caught) == 1
    # A capture that succeeds must follow one that fails, or torch's generator stays in capture mode.
    assert [graph.has_ended for graph in gpu.graphs] == [True, True] * fails


@needs_no_gpu
def test_a_backward_pass_outside_a_cuda_graph_gets_its_seed_on_the_host():
    host, seed, other = torch.device("cpu"), mock.Mock(), mock.Mock()
    program = mock.Mock(written=[], devices={host}, input_devices=[torch.device("cuda", 0), host])
    with cuda_graphs(), pytest.warns(UserWarning, match="op by op"):
        _cuda.Runner(program, [1, 1], ["it needs the host"], borrowed=2).run([other, seed])
    program.assert_called_once_with([other, seed.cpu()])


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_copy_from_the_host_is_replayed_op_by_op():
    wrapped = hpu.wrap_in_hpu_graph_func(lambda x: x.cuda() + 1)
    with pytest.warns(UserWarning, match="op by op.*uses a tensor on cpu"):
        for _ in range(3):
            assert_same(wrapped(x := torch.randn(3)), x.cuda() + 1)


@pytest.mark.slow
def test_transformers_outputs_and_caches(device):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    config._attn_implementation = "eager"
    model, eager = pair(transformers.LlamaForCausalLM(config).to(device).eval())
    mask = torch.full((5, 5), -1e9, device=device).triu(1)[None, None]
    with torch.no_grad():
        for _ in range(3):
            tokens = torch.randint(64, (1, 5), device=device)
            got, expected = (each(tokens, attention_mask=mask) for each in (model, eager))
            assert type(got) is type(expected)
            assert_same(got.logits, expected.logits)
            assert_same(got.past_key_values.layers[1].keys, expected["past_key_values"].layers[1].keys)
        with pytest.warns(UserWarning, match="runs without an HPU graph"):
            assert_same(*(each.generate(tokens, max_new_tokens=12, do_sample=False) for each in (model, eager)))


@pytest.mark.parametrize("check", ["cold_training_step", "cached_module"])
def test_the_gpu_reports_graphs(device, check):
    assert getattr(shim, check)(device).status == "passed"


@pytest.mark.parametrize("check", ["streams_and_events", "memory_statistics"])
def test_the_gpu_reports_streams_and_memory(check):
    assert getattr(shim, check)(DEVICE).status == "passed"


@needs_no_gpu
def test_the_gpu_reports_decode_step_is_one_cuda_graph():
    with cuda_graphs() as gpu:
        assert shim.decode_step(DEVICE).status == "passed"
    assert len(gpu.graphs) == 1
