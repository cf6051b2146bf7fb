"""Host and card have memory of their own, also where both are the CPU."""

import copy
import io
import pickle
import threading

import numpy
import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from habana_frameworks.torch.hpex.experimental import transformer_engine as te
from habana_frameworks.torch.hpex.normalization import FusedRMSNorm
from habana_frameworks.torch.hpex.optimizers import FusedAdamW
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.utils.checkpoint import checkpoint

import hpex_hidet
from sides import are_apart, on_card

TO_HOST = {
    "cpu": lambda x: x.cpu(),
    "to": lambda x: x.to("cpu"),
    "to a device": lambda x: x.to(device=torch.device("cpu"), non_blocking=True),
    "to a numbered device": lambda x: x.to(torch.device("cpu", 0)),
    "to a generator's device": lambda x: x.to(torch.Generator().device),
    "to a storage's device": lambda x: x.to(torch.UntypedStorage(1).device),
    "to with its dtype": lambda x: x.to("cpu", torch.float32),
    "to a tensor": lambda x: x.to(torch.ones(1)),
    "to a tensor's device": lambda x: x.to(torch.ones(1).device),
    "type_as": lambda x: x.type_as(torch.ones(1)),
    "type": lambda x: x.type(torch.FloatTensor),
    "as_tensor": lambda x: torch.as_tensor(x, device="cpu"),
    "numpy": lambda x: torch.from_numpy(x.detach().cpu().numpy()),
    "forced numpy": lambda x: torch.from_numpy(x.numpy(force=True)),
    "a view's data": lambda x: x.data[:].cpu(),
    "copy_": lambda x: torch.empty(4).copy_(x),
}
TO_CARD = {
    "to": lambda x: x.to("hpu"),
    "to a number": lambda x: x.to(0, non_blocking=True),
    "to a tensor": lambda x: x.to(on_card()),
    "to a tensor's device": lambda x: x.to((on_card() * 2).device),
    "type_as": lambda x: x.type_as(on_card()),
    "type": lambda x: x.type(torch.hpu.FloatTensor),
    "to a generator's device": lambda x: x.to(torch.Generator("hpu").device),
    "to a storage's device": lambda x: x.to(on_card().untyped_storage().device),
    "place": lambda x: hpex_hidet.place(x, accelerator="hpu"),
    "hpu": lambda x: x.hpu(),
    "as_tensor": lambda x: torch.as_tensor(x, device="hpu"),
    "asarray": lambda x: torch.asarray(x, device="hpu"),
    "from NumPy": lambda x: torch.as_tensor(x.numpy(), device="hpu"),
    "new_tensor": lambda x: on_card().new_tensor(x.numpy()),
    "typed": lambda x: torch.hpu.FloatTensor(x),
    "copy_": lambda x: on_card().copy_(x),
}


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("way", TO_HOST)
def test_a_transfer_to_the_host_copies(way, mode):
    with mode():
        x = on_card() * 2
        y = TO_HOST[way](x)
        assert y.tolist() == [2] * 4 and y.is_cpu and x.is_hpu and are_apart(x, y)


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
@pytest.mark.parametrize("way", TO_CARD)
def test_a_transfer_to_the_card_copies(way, mode):
    with mode():
        x = torch.ones(4) * 2
        y = TO_CARD[way](x)
        assert y.tolist() == [2] * 4 and y.is_hpu and x.is_cpu and are_apart(x, y)


def in_a_thread(function, x):
    results = []
    thread = threading.Thread(target=lambda: results.append(function(x)))
    thread.start()
    thread.join()
    return results[0]


def gradient(x):
    leaf = x.detach().requires_grad_()
    leaf[1:].square().sum().backward()
    return leaf.grad


def reloaded(x, **options):
    torch.save(x, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), **options)


def assigned(x):
    y = torch.zeros(x.shape, device=x.device)
    y[1:] = x.cpu()[1:]
    y[:1] = x.to("hpu")[:1]
    return y


STEPS = {
    "arithmetic": lambda x: 2 * x + 1,
    "product": lambda x: x @ x.T,
    "cat": lambda x: torch.cat([x[2:], x[:2]]),
    "reshape": lambda x: x.T.reshape(4, 4),
    "dtype": lambda x: x.bfloat16().float(),
    "index": lambda x: x[[3, 2, 1, 0]],
    "several results": lambda x: x.sort().values,
    "foreach": lambda x: torch._foreach_neg([x, x])[1],
    "like": torch.rand_like,
    "new": lambda x: x.new_zeros(4, 4) if x.new(1).device == x.new_tensor([1]).device == x.device else None,
    "factory": lambda x: torch.eye(4, device=x.device),
    "one_hot": lambda x: F.one_hot(x.argmax(0), 4).float(),
    "pad_sequence": lambda x: nn.utils.rnn.pad_sequence(list(x)),
    "sparse": lambda x: x.to_sparse().coalesce().to_dense(),
    "resized": lambda x: x.new_empty(0).resize_(4, 4).fill_(1),
    "assigned": assigned,
    "parameter": lambda x: nn.Parameter(x).data,
    "deepcopy": copy.deepcopy,
    "reloaded": reloaded,
    "mapped": lambda x: reloaded(x.cpu(), map_location=x.device),
    "pickled": lambda x: pickle.loads(pickle.dumps(x)),
    "dlpack": lambda x: torch.from_dlpack(x.contiguous()),
    "gradient": gradient,
    "thread": lambda x: in_a_thread(torch.neg, x),
    "vmap": torch.vmap(lambda row: torch.ones(4, device=row.device)),
    "our kernel": lambda x: FusedRMSNorm.apply(x.repeat(1, 16), x.new_ones(64), 1e-6)[:, :4],
}


def assert_stays(x, device):
    other = "cpu" if device == "hpu" else "hpu"
    assert x.device.type == device and x.to(device) is x and x.to(x.device) is x
    assert x.to(other).data_ptr() != x.data_ptr()


@pytest.mark.parametrize("step", STEPS)
def test_a_result_is_where_its_operands_are(step):
    for device in ("hpu", "cpu", "hpu", "hpu", "cpu"):  # our kernels repeat a call in another way
        assert_stays(STEPS[step](torch.ones(4, 4, device=device)), device)


@given(st.lists(st.sampled_from([*STEPS, "hpu", "cpu", "hpu", "cpu"]), max_size=12))
def test_a_tensor_is_where_it_was_last_sent(steps):
    x, device = torch.ones(4, 4), "cpu"
    for step in steps:
        x, device = (STEPS[step](x), device) if step in STEPS else (x.to(step), step)
        assert_stays(x, device)


def test_the_best_weights_stay_on_the_host():
    model = nn.Linear(4, 4).to("hpu")
    optimizer = FusedAdamW(model.parameters(), lr=0.1)
    best = {name: value.cpu() for name, value in model.state_dict().items()}
    expected = copy.deepcopy(best)
    model(on_card()).sum().backward()
    optimizer.step()
    torch.testing.assert_close(best, expected, rtol=0, atol=0)
    assert not torch.equal(model.weight.cpu(), best["weight"])
    state = optimizer.state[model.weight]["exp_avg"]
    assert are_apart(state, state.cpu()) and are_apart(model.weight.grad, model.weight.grad.cpu())


def test_moving_a_module_keeps_its_ties_and_its_optimizer():
    model = nn.Sequential(nn.Linear(4, 4), nn.Linear(4, 4), nn.BatchNorm1d(4))
    model[1].weight = weight = model[0].weight
    optimizer, on_host = torch.optim.SGD(model.parameters(), lr=1), weight.detach()
    address = model.to("hpu")[0].weight.data_ptr()
    assert model.to("hpu")[1].weight is weight and weight.data_ptr() == address and are_apart(on_host, weight)
    before = weight.detach().cpu()
    model(torch.randn(3, 4, device="hpu"))[0].sum().backward()
    optimizer.step()
    assert not torch.equal(weight.cpu(), before)
    assert all(tensor.is_cpu for tensor in (*model.cpu().state_dict().values(), weight.grad))


def test_a_file_keeps_the_sides_unless_they_are_mapped():
    def loaded(location):
        saved = [nn.Parameter(on_card()), on_card().to(torch.float8_e4m3fn), torch.ones(1)]
        return [x.device.type for x in reloaded(saved, map_location=location)]

    assert loaded(None) == loaded({"cuda:0": "cpu"}) == ["hpu", "hpu", "cpu"] and loaded("hpu") == ["hpu"] * 3
    assert loaded("cpu") == loaded({"hpu:0": "cpu"}) == loaded(lambda storage, _: storage) == ["cpu"] * 3


def test_place_moves_a_model_and_its_optimizer_between_the_sides():
    model = nn.Linear(4, 4)
    optimizer = FusedAdamW(model.parameters())
    for device in ("hpu", "cpu", "hpu"):
        hpex_hidet.place(model, optimizer, accelerator=device)
        assert all(x.device.type == device for x in (model.weight, *optimizer.state[model.weight].values()))
        model(torch.ones(4, device=device)).sum().backward()
        optimizer.step()
    assert isinstance(model.weight, torch.hpu.FloatTensor) and not isinstance(torch.ones(1), torch.hpu.FloatTensor)


@pytest.mark.parametrize("start", ["cpu", "hpu"])
def test_sharding_moves_tensors_to_the_card(start):
    from torch.distributed.fsdp import fully_shard
    from torch.distributed.tensor import distribute_tensor

    dist.init_process_group("hccl", rank=0, world_size=1, store=dist.HashStore())
    try:
        mesh = dist.init_device_mesh("hpu", (1,))
        assert distribute_tensor(torch.ones(2, device=start), mesh).is_hpu
        for options in ({}, {"mesh": mesh}):
            model = fully_shard(nn.Linear(4, 4).to(start), **options)
            model(on_card()).sum().backward()
            for tensor in (model.weight.detach(), model.weight.grad):
                assert tensor.is_hpu and are_apart(tensor.to_local(), tensor.cpu().to_local())
    finally:
        dist.destroy_process_group()


def test_fp8_scales_follow_their_layer():
    layer = te.Linear(16, 16)
    with te.fp8_autocast(enabled=True):
        layer(on_card(16, 16))
    scale = layer.fp8_meta["scaling_fwd"].scale
    assert scale.is_hpu and are_apart(scale, scale.cpu())


def test_a_gradient_goes_back_across_a_transfer():
    host, card = torch.ones(2, requires_grad=True), on_card(2, requires_grad=True)
    (host.to("hpu") * 3).sum().backward()
    card.cpu().sum().backward()
    assert host.grad.is_cpu and card.grad.is_hpu and (host.grad.tolist(), card.grad.tolist()) == ([3, 3], [1, 1])


def test_the_lazy_logits_of_a_patched_model_are_on_the_card():
    from hpex_hidet.integrations.transformers import patch
    from tiny_models import TOKENS, build

    logits = patch(build("llama").to("hpu"))(TOKENS.to("hpu"), labels=TOKENS.to("hpu")).logits
    assert logits.device.type == "hpu" and logits.is_hpu and not logits.is_cpu
    assert are_apart(logits.cpu(), logits) and logits.cpu().is_cpu and (logits * 2).is_hpu


def test_each_side_has_its_own_generator():
    torch.manual_seed(0)
    host, card = torch.rand(8), torch.rand(8, device="hpu")
    assert not torch.equal(host, card.cpu())
    torch.manual_seed(0)
    assert torch.equal(torch.rand(8, device="hpu"), card)
    F.dropout(on_card(), 0.5), torch.randperm(4, device="hpu"), torch.multinomial(on_card(), 1)
    torch.hpu.manual_seed(5)
    assert torch.equal(torch.rand(8), host)
    torch.hpu.manual_seed_all(0)
    state = torch.get_rng_state()
    assert torch.equal(torch.rand(8, device="hpu"), card)
    torch.set_rng_state(state)
    assert not torch.equal(torch.rand(8, device="hpu"), card)


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_draws_the_same_mask_again(use_reentrant):
    x = on_card(64, requires_grad=True)
    y = checkpoint(F.dropout, x, use_reentrant=use_reentrant)
    y.sum().backward()
    assert torch.equal(y, x.grad)


def test_each_side_has_its_own_autocast():
    def dtypes():
        return [(x @ x).dtype for x in (torch.ones(2, 2), on_card(2, 2))]

    with torch.autocast("hpu"):
        assert dtypes() == [torch.float32, torch.bfloat16] and not torch.is_autocast_enabled("cpu")
        with torch.autocast("cpu", torch.float16):
            assert dtypes() == [torch.float16, torch.bfloat16]
            with torch.autocast("hpu", enabled=False):
                assert dtypes() == [torch.float16, torch.float32] and not torch.hpu.is_autocast_hpu_enabled()
        with torch.autocast("cpu", enabled=False):
            assert dtypes() == [torch.float32, torch.bfloat16]
        assert dtypes() == [torch.float32, torch.bfloat16]
    with torch.autocast("cpu"):
        assert dtypes() == [torch.bfloat16, torch.float32]
    assert dtypes() == [torch.float32, torch.float32]


def test_host_arrays_are_still_shared_on_the_host():
    array = numpy.zeros(2, dtype=numpy.float32)
    torch.as_tensor(array, device="cpu").cpu().to("cpu").add_(1)
    assert array.tolist() == [1, 1]


@pytest.mark.parametrize("device_map", ["auto", "balanced", {"": 0}])
def test_transformers_loads_a_model_onto_the_card(device_map, tmp_path):
    from transformers import AutoModelForCausalLM, GPT2Config

    model = AutoModelForCausalLM.from_config(GPT2Config(vocab_size=32, n_embd=16, n_layer=1, n_head=2)).eval()
    model.save_pretrained(tmp_path)
    loaded, tokens = AutoModelForCausalLM.from_pretrained(tmp_path, device_map=device_map), torch.tensor([[1, 2, 3]])
    assert all(parameter.is_hpu for parameter in loaded.parameters()) and loaded.device == torch.device("hpu:0")
    torch.testing.assert_close(loaded(tokens.to(loaded.device)).logits.cpu(), model(tokens).logits)
