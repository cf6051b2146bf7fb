"""Runs under torchrun, on gloo. Each rank also trains the whole model alone in plain PyTorch, to compare with."""

import sys
from contextlib import nullcontext
from functools import partial
from itertools import product

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
import transformers
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_optimizer_state_dict, set_optimizer_state_dict
from torch.distributed.fsdp import FullyShardedDataParallel, ShardingStrategy, fully_shard
from torch.distributed.optim import ZeroRedundancyOptimizer
from torch.distributed.tensor import DTensor, Partial, Replicate, Shard, distribute_tensor
from torch.testing import assert_close

from hpex_hidet._cases.case import Inputs
from hpex_hidet._ops.multi_tensor.cases import plain
from hpex_hidet.integrations.transformers import patch
from hpex_hidet.movingavrg import FusedEMA
from hpex_hidet.normalization import FusedClipNorm
from hpex_hidet.optimizers import FusedAdagrad, FusedAdamW, FusedLamb, FusedLars, FusedSGD
from training import FP8, MAKERS, assert_identical, give_gradients, loss_curve, parameters, train, twins


def small_llama():
    torch.manual_seed(0)
    sizes = {"vocab_size": 97, "hidden_size": 128, "intermediate_size": 75, "num_hidden_layers": 2}
    config = transformers.LlamaConfig(**sizes, num_attention_heads=2, num_key_value_heads=1, tie_word_embeddings=True)
    return transformers.LlamaForCausalLM(config)


def sharded(model):
    for module in (*model.model.layers, model):
        fully_shard(module, mesh=MESH)
    return model


def follows_plain_pytorch(wrap):
    batches = list(Inputs("cpu").integers(2, 4, 24, below=97)) * 5
    expected = loss_curve(small_llama(), batches, plain.AdamW, plain.ClipNorm, lr=3e-3)
    own_halves = [batch.chunk(2)[dist.get_rank()] for batch in batches]
    curve = loss_curve(wrap(patch(small_llama())), own_halves, FusedAdamW, FusedClipNorm, lr=3e-3)
    dist.all_reduce(losses := curve.losses / 2)
    assert expected.losses[-1] < expected.losses[0] - 1 and expected.norms.min() > 1  # it learns, and it clips
    assert_close((losses, curve.norms), tuple(expected), rtol=1e-4, atol=0)


def ddp():
    follows_plain_pytorch(torch.nn.parallel.DistributedDataParallel)


def fsdp2():
    follows_plain_pytorch(sharded)


def spread(tensors):
    """Unevenly, along either axis, as a replica, and so that one rank's shard is empty."""
    placements = Shard(0), Shard(1), Replicate(), Shard(0)
    pairs = zip(tensors, placements, strict=True)
    return [distribute_tensor(tensor.detach().clone(), MESH, [how]) for tensor, how in pairs]


def whole_and_spread(dtype=torch.float32):
    whole = parameters(Inputs("cpu"), dtype, shapes=[(5, 7), (3, 9), (4,), (1, 6)])
    return whole, twins(spread(whole))


def share_gradients(whole, shards, seed):
    give_gradients(whole, seed)
    for shard, grad in zip(shards, spread([param.grad for param in whole]), strict=True):
        shard.grad = grad


def every_optimizer_on_shards():
    for name, maker in MAKERS.items():
        whole, shards = whole_and_spread()
        alone, together = maker(whole), maker(shards)
        for seed in range(1 if "fp8" in name else 3):  # a shard's rounding noise is its own
            share_gradients(whole, shards, seed)
            versions = [shard._version for shard in shards]
            norms = [FusedClipNorm(params, 4.0).clip_norm(params) for params in (whole, shards)]
            alone.step()
            together.step()
            assert all(shard._version > version for shard, version in zip(shards, versions, strict=True))
            assert_close(*norms)
        assert_close([shard.full_tensor() for shard in shards], whole, msg=partial("{}: {}".format, name))
        for key in ("exp_avg_scale", "exp_avg_sq_scale") if "fp8" in name else ():
            assert_identical([together.state[shard][key] for shard in shards], [alone.state[p][key] for p in whole])


def averages_of_shards():
    whole, shards = whole_and_spread(torch.bfloat16)
    averages = []
    for params in (whole, shards):
        ema = FusedEMA(torch.nn.ParameterList(params), decay=0.5, updates=5000)
        ema.update(torch.nn.ParameterList([2 * param.detach() for param in params]))
        averages.append(ema.updated_ema)
    assert_close([average.full_tensor() for average in averages[1]], averages[0])


def unreduced_gradients_are_refused():
    whole, shards = whole_and_spread()
    share_gradients(whole, shards, 0)
    shards[2].grad = DTensor.from_local(whole[2].grad, MESH, [Partial()])
    for refused in (FusedAdamW(shards).step, partial(FusedClipNorm(shards, 1.0).clip_norm, shards)):
        try:
            refused()
        except ValueError as error:
            assert "grad of tensor 2" in str(error)
        else:
            raise AssertionError("a partial gradient was accepted")
    assert_identical([shard.detach().full_tensor() for shard in shards], [param.detach() for param in whole])


def a_distributed_checkpoint_resumes():
    whole, shards = whole_and_spread(torch.bfloat16)
    model, optimizer = torch.nn.ParameterList(shards), FusedAdamW(shards, lr=0.1, moments_dtype=FP8)
    for seed in range(2):
        share_gradients(whole, shards, seed)
        optimizer.step()
    dcp.save(get_optimizer_state_dict(model, optimizer), checkpoint_id=FOLDER)
    copies = twins(shards)
    copied_model, resumed = torch.nn.ParameterList(copies), FusedAdamW(copies, moments_dtype=FP8)
    dcp.load(saved := get_optimizer_state_dict(copied_model, resumed), checkpoint_id=FOLDER)
    set_optimizer_state_dict(copied_model, resumed, saved)
    for each, params in ((optimizer, shards), (resumed, copies)):
        share_gradients(whole, params, 2)
        each.step()
    assert_identical(*([param.detach().to_local() for param in params] for params in (shards, copies)))


def zero_redundancy_steps_and_resumes_as_one_rank_does():
    for kind in (FusedLamb, FusedAdamW, FusedAdagrad):
        whole = parameters(Inputs("cpu"), torch.bfloat16)
        params = twins(whole)
        alone = kind(whole, lr=0.1, eps=0.1)
        together = ZeroRedundancyOptimizer(params, kind, lr=0.1, eps=0.1)
        train(alone, whole[:1], [0])  # which leaves one rank without gradients
        train(together, params[:1], [0])
        train(alone, whole, [1, 2, 3])
        train(together, params, [1, 2])
        for rank in range(2):
            together.consolidate_state_dict(rank)
            if rank == dist.get_rank():
                saved = together.state_dict()
        (resumed := ZeroRedundancyOptimizer(params, kind, lr=0.1, eps=0.1)).load_state_dict(saved)
        train(resumed, params, [3])
        assert_identical(params, whole)


def norms_of_flat_shards_are_refused():
    for strategy, use_orig_params in product((ShardingStrategy.FULL_SHARD, ShardingStrategy.NO_SHARD), (False, True)):
        options = {"sharding_strategy": strategy, "use_orig_params": use_orig_params}
        model = FullyShardedDataParallel(torch.nn.Linear(5, 3), device_id=torch.device("cpu"), **options)
        model(torch.ones(2, 5)).sum().backward()
        params = list(model.parameters())
        FusedAdamW(params).step()
        lars = FusedLars(torch.optim.SGD(params), [True, True])
        for call in (FusedLamb(params).step, lars.step, partial(FusedClipNorm(params, 1.0).clip_norm, params)):
            is_whole = strategy is ShardingStrategy.NO_SHARD
            with nullcontext() if is_whole else pytest.raises(ValueError, match="only this rank's parts"):
                call()


def a_gathered_state_of_16_bit_parameters_resumes():
    older = partial(FullyShardedDataParallel, device_id=torch.device("cpu"))
    wrappers = older, partial(older, use_orig_params=True), partial(fully_shard, mesh=MESH), lambda model: model
    for wrap, kind in product(wrappers, (FusedAdamW, partial(FusedSGD, lr=0.01, momentum=0.9))):
        torch.manual_seed(0)
        model = wrap(torch.nn.Linear(5, 4, dtype=torch.bfloat16))
        optimizer, resumed = kind(model.parameters()), kind(model.parameters())
        for _ in range(2):
            model(torch.ones(2, 5, dtype=torch.bfloat16)).sum().backward()
            optimizer.step()
            optimizer.zero_grad()
        saved = get_optimizer_state_dict(model, optimizer, options=StateDictOptions(full_state_dict=True))
        is_older = isinstance(model, FullyShardedDataParallel)
        options = StateDictOptions(full_state_dict=True, broadcast_from_rank0=not is_older)
        set_optimizer_state_dict(model, resumed, saved, options=options)
        assert any(state["remainder"].any() for state in optimizer.state.values())
        for param, state in optimizer.state.items():
            assert_close(resumed.state[param], state, rtol=0, atol=0)


SCENARIOS = [
    a_gathered_state_of_16_bit_parameters_resumes,
    norms_of_flat_shards_are_refused,
    zero_redundancy_steps_and_resumes_as_one_rank_does,
    every_optimizer_on_shards,
    averages_of_shards,
    unreduced_gradients_are_refused,
    a_distributed_checkpoint_resumes,
    ddp,
    fsdp2,
]

if __name__ == "__main__":
    dist.init_process_group("gloo")
    MESH, FOLDER = dist.init_device_mesh("cpu", (2,)), sys.argv[1]
    for scenario in SCENARIOS:
        scenario()
        dist.barrier()
        print(f"{scenario.__name__} passed on rank {dist.get_rank()}", flush=True)
    dist.destroy_process_group()
