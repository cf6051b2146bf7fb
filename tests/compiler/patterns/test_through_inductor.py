"""The backend as a user names it, with Inductor behind the patterns."""

import copy
import json
from unittest import mock

import pytest
import torch
from torch import nn
from torch.nn import functional as F
from torch.utils.checkpoint import checkpoint

from helpers import run_python
from hpex_hidet import compiler
from hpex_hidet._ops._core.shortcuts import Shortcuts
from hpex_hidet.compiler import _backend

pytestmark = pytest.mark.slow

SIZES = dict(vocab_size=64, hidden_size=32, num_hidden_layers=1, num_attention_heads=2)
LLAMA = {"rms_norm": 3, "residual": 2, "rope": 2, "gate": 1, "linear": 8, "cross_entropy": 1}
GPT2 = {"layer_norm": 3, "residual": 2, "activation": 1, "linear": 5, "cross_entropy": 1}
NO_DROPOUT = dict(attn_pdrop=0, embd_pdrop=0, resid_pdrop=0)


def assert_same_gradients(ours, stock):
    for got, wanted in zip(ours.parameters(), stock.parameters(), strict=True):
        torch.testing.assert_close(got.grad, wanted.grad, atol=1e-6, rtol=1e-4)


@pytest.mark.parametrize(
    ("family", "settings", "attention", "expected"),
    [
        ("llama", dict(intermediate_size=48, num_key_value_heads=1), "eager", LLAMA | {"written-out attention": 1}),
        ("gpt2", NO_DROPOUT, "sdpa", GPT2 | {"attention": 1}),
    ],
)
def test_a_model_of_hugging_faces_trains_as_it_did(family, settings, attention, expected):
    transformers = pytest.importorskip("transformers")
    config = transformers.AutoConfig.for_model(family, **SIZES, **settings, use_cache=False)
    stock = transformers.AutoModelForCausalLM.from_config(config, attn_implementation=attention)
    ours, tokens = copy.deepcopy(stock), torch.randint(64, (2, 9))
    batch = dict(input_ids=tokens, labels=tokens, attention_mask=(torch.arange(9) < torch.tensor([[9], [6]])).long())
    compiler.report(clear=True)
    losses = [model(**batch).loss for model in (torch.compile(ours, backend="hpex_hidet"), stock)]
    torch.testing.assert_close(*losses)
    sum(losses).backward()
    assert_same_gradients(ours, stock)
    assert compiler.report().replaced == expected


def test_a_checkpoint_drops_the_same_weights_again_with_dynamic_shapes():
    def attend(q, v):
        return F.dropout((q @ q.mT).softmax(-1), 0.25) @ v

    compiled = torch.compile(
        lambda q, v: checkpoint(attend, q, v, use_reentrant=False), backend="hpex_hidet", dynamic=True
    )
    compiler.report(clear=True)
    for batch in 3, 5:
        v = torch.eye(16).repeat(batch, 2, 1, 1).requires_grad_()
        weights = compiled(torch.zeros_like(v), v)
        weights.backward(v.detach())
        assert (weights == 0).any()
        torch.testing.assert_close(v.grad, weights.mT)
    assert compiler.report().replaced == {"written-out attention": 1}


def test_inductors_code_calls_our_ops_past_the_dispatcher_in_a_branch_too():
    def branches(x, flag):
        return torch.cond(flag, F.gelu, lambda x: F.rms_norm(x, (32,)), (F.layer_norm(x, (32,)),))

    compiled, x = torch.compile(branches, backend="hpex_hidet"), torch.randn(3, 32)
    for flag in map(torch.tensor, (True, False)):
        compiled(x, flag)
        with mock.patch.object(Shortcuts, "find", autospec=True, side_effect=Shortcuts.find) as find:
            for _ in range(3):
                find.reset_mock()
                torch.testing.assert_close(compiled(x, flag), branches(x, flag))
        assert not find.called


class ThreeBuckets(nn.Module):
    def __init__(self):
        super().__init__()
        self.layers = nn.ModuleList(nn.Sequential(nn.RMSNorm(512), nn.Linear(512, 1024)) for _ in range(3))

    def forward(self, x):
        for layer in self.layers:
            gate, up = layer(x).chunk(2, -1)
            x = F.silu(gate) * up
        return x


def test_each_bucket_of_ddp_is_rewritten():
    stock, x = ThreeBuckets(), torch.randn(4, 512)
    ours = copy.deepcopy(stock)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        compiler.report(clear=True)
        parallel = nn.parallel.DistributedDataParallel(ours, bucket_cap_mb=1)
        with mock.patch.object(_backend, "rewrite", wraps=_backend.rewrite) as rewrite:
            torch.compile(parallel, backend="hpex_hidet")(x).square().mean().backward()
    finally:
        torch.distributed.destroy_process_group()
    stock(x).square().mean().backward()
    assert_same_gradients(ours, stock)
    assert rewrite.call_count > 1
    assert compiler.report().replaced == {"rms_norm": 3, "linear": 3, "gate": 3}


def test_inductors_cache_serves_a_new_process_until_our_source_changes(tmp_path):
    def counts(change=""):
        code = f"""
            import json, torch, hpex_hidet
            {change}
            layer = torch.nn.Sequential(torch.nn.LayerNorm(32), torch.nn.GELU())
            torch.compile(layer, backend="hpex_hidet")(torch.randn(4, 32)).backward(torch.randn(4, 32))
            counters = torch._dynamo.utils.counters
            hits = counters["aot_autograd"]["autograd_cache_hit"], counters["inductor"]["fxgraph_cache_hit"]
            print(json.dumps([*hits, hpex_hidet.compiler.report().replaced.total()]))
        """
        return json.loads(run_python(code, TORCHINDUCTOR_CACHE_DIR=tmp_path).stdout)

    assert counts() == [0, 0, 2]
    assert counts() == [1, 2, 2]
    assert counts("from hpex_hidet.compiler import _rewrite; _rewrite._version = lambda: 'newer'") == [0, 0, 2]
