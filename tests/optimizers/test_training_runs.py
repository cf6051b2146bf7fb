"""Whole training runs with our kernels, clipping and optimizer, beside the same maths in plain PyTorch."""

import os
import socket
import subprocess
import sys

import pytest
import torch
import transformers

import two_ranks
from hpex_hidet._ops.multi_tensor.cases import plain
from hpex_hidet.integrations.transformers import patch
from hpex_hidet.normalization import FusedClipNorm
from hpex_hidet.optimizers import FusedAdamW
from training import loss_curve

SMOLLM2 = "HuggingFaceTB/SmolLM2-135M-Instruct"
TEXT = (
    "A lighthouse keeper climbs the stairs each evening to trim the wick and wind the clockwork. The lens turns, and "
    "its beam sweeps the bay every twelve seconds. Fishing boats count the flashes to learn which headland they have "
    "reached. In fog he sounds a horn instead, and in the morning he writes the weather in a ledger, polishes the "
    "brass, and sleeps until the gulls wake him."
)


@pytest.fixture(scope="module")
def output_of_two_ranks(tmp_path_factory):
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    torchrun = [sys.executable, "-m", "torch.distributed.run", "--master-addr=127.0.0.1", f"--master-port={port}"]
    command = [*torchrun, "--nproc-per-node=2", two_ranks.__file__, tmp_path_factory.mktemp("checkpoint")]
    environment = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "OMP_NUM_THREADS": "1"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    return result.stdout + result.stderr


@pytest.mark.slow
@pytest.mark.parametrize("name", [scenario.__name__ for scenario in two_ranks.SCENARIOS])
def test_on_two_ranks(name, output_of_two_ranks):
    if not all(f"{name} passed on rank {rank}" in output_of_two_ranks for rank in (0, 1)):
        pytest.fail(output_of_two_ranks, pytrace=False)


@pytest.mark.slow
def test_smollm2_follows_plain_pytorch_for_20_steps():
    def load():
        return transformers.AutoModelForCausalLM.from_pretrained(SMOLLM2, dtype=torch.float32).train()

    tokens = transformers.AutoTokenizer.from_pretrained(SMOLLM2)(TEXT, return_tensors="pt").input_ids
    batches = list(tokens[:, :64].split(16, dim=1)) * 5
    ours = loss_curve(patch(load()), batches, FusedAdamW, FusedClipNorm, lr=2e-5)
    expected = loss_curve(load(), batches, plain.AdamW, plain.ClipNorm, lr=2e-5)
    assert expected.losses[-4:].mean() < expected.losses[:4].mean() / 2 and expected.norms.min() > 1
    torch.testing.assert_close(ours, expected, rtol=1e-3, atol=0)


@pytest.mark.parametrize("second", [torch.float8_e4m3fn, torch.float8_e5m2], ids=str)
def test_fp8_moments_take_no_huge_steps_where_gradients_are_small(second, make):
    param = make.normal(4096).zero_().requires_grad_()
    sizes = torch.logspace(-6, 0, 4096, device=make.device)
    optimizer = FusedAdamW([param], lr=1.0, eps=1e-12, moments_dtype=(torch.float8_e4m3fn, second))
    for _ in range(12):
        before, param.grad = param.detach().clone(), make.normal(4096) * sizes
        optimizer.step()
        assert (param - before).abs().max() < 3
