"""Runs under torchrun, on gloo. Each rank also runs the whole problem alone, to compare with."""

import copy
import itertools
import math
import os
import shutil
import tempfile
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_model_state_dict, set_model_state_dict
from torch.distributed.fsdp import fully_shard
from torch.testing import assert_close
from torch.utils.checkpoint import checkpoint

from fp8_layers import amax_of, assert_identical, batch, layer, scale_for, scaling_state, step
from hpex_hidet import hpu
from hpex_hidet.experimental import transformer_engine as te
from hpex_hidet.experimental.transformer_engine.recipe import DelayedScaling

ALONE = DelayedScaling(reduce_amax=False)


def two_layers():
    return nn.Sequential(layer(), nn.Tanh(), layer(20, 24))


def of_every_rank(value):
    dist.all_gather_object(values := [None, None], value)
    return values


def ranks_have_the_scales_of_the_whole_batch():
    whole, shared, own = two_layers(), two_layers(), two_layers()
    parallel = nn.parallel.DistributedDataParallel(shared)
    for number in range(3):
        halves = [batch(number + 3 * rank).detach() for rank in (0, 1)]
        step(whole, torch.cat(halves), ALONE)
        step(own, halves[RANK], ALONE)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as all_reduce:
            step(parallel, halves[RANK])
        assert all_reduce.call_count == 2  # one for each pass, however many layers there are
        assert of_every_rank(scaling_state(shared)) == [scaling_state(whole)] * 2
    first, second = of_every_rank(scaling_state(own))
    assert first != second
    assert_identical(*of_every_rank(shared.state_dict()))


def ranks_agree_in_one_long_region_with_checkpointing():
    for use_reentrant in (False, True):
        model, plain = two_layers(), two_layers()
        with te.fp8_autocast():
            for number in range(3):
                checkpoint(model, batch(number + 3 * RANK), use_reentrant=use_reentrant).square().sum().backward()
                plain(batch(number + 3 * RANK)).square().sum().backward()
        assert of_every_rank(scaling_state(model)) == [scaling_state(plain)] * 2


def one_ranks_nan_leaves_both_the_others_scale():
    for bad_rank in (0, 1):
        linear = layer()
        step(linear, batch(0).detach() * (math.nan if bad_rank == RANK else 1))
        step(linear, batch(0))
        assert linear.fp8_meta["scaling_fwd"].scale[0] == scale_for(amax_of(batch(0)), 240)


def one_rank_may_evaluate_or_be_its_own_group():
    groups, linear, alone = [dist.new_group([rank]) for rank in (0, 1)], layer(), layer()
    if RANK == 0:
        with te.fp8_autocast():
            layer().eval()(batch(0))
        for number in range(2):
            with te.fp8_autocast(fp8_group=groups[0]):
                linear(batch(number))
            with te.fp8_autocast(fp8_recipe=ALONE):
                alone(batch(number))
        assert scaling_state(linear) == scaling_state(alone)


def a_graph_gives_way_to_the_reduction():
    graphed, plain = hpu.ModuleCacher()(two_layers()), two_layers()
    with pytest.warns(UserWarning, match="without an HPU graph.*reduce_amax=False"):
        for number in range(3):
            assert_identical(step(graphed, batch(number + RANK)), step(plain, batch(number + RANK)))
    assert scaling_state(graphed) == scaling_state(plain)


def shard(whole, mode, **options):
    part = te.Linear(whole.in_features, whole.out_features, parallel_mode=mode, device="cpu", **options)
    part.weight.data.copy_(whole.weight.chunk(2, int(mode == "row"))[RANK])
    part.bias.data.copy_(whole.bias if mode == "row" else whole.bias.chunk(2)[RANK])
    return part


def columns_and_then_rows_make_the_whole_layers():
    for enabled, splits in itertools.product((False, True), repeat=2):
        whole = two_layers()
        column = shard(whole[0], "column", tp_group=dist.group.WORLD, sequence_parallel=splits)
        row = copy.deepcopy(shard(whole[2], "row", tp_size=2, sequence_parallel=splits))
        row.set_tensor_parallel_group(dist.group.WORLD)
        own = (lambda tensor: tensor.chunk(2)[RANK]) if splits else (lambda tensor: tensor)
        for number in range(2):
            x, grad = batch(number, 6, 2, 24), batch(2, 6, 2, 24).detach()
            with te.fp8_autocast(enabled, ALONE):
                y = whole(x)
            with te.fp8_autocast(enabled):
                part = row(column(x_part := own(x).detach().requires_grad_()).tanh())
            dx, dw1, db1, dw2, db2 = torch.autograd.grad(y, [x, *whole.parameters()], grad)
            *actual, db = torch.autograd.grad(part, [x_part, *column.parameters(), *row.parameters()], own(grad))
            expected = [own(y), own(dx), dw1.chunk(2)[RANK], db1.chunk(2)[RANK], dw2.chunk(2, 1)[RANK], db2]
            assert_close([part, *actual, db], expected, rtol=1e-4, atol=1e-4)


def a_row_layer_sums_its_bias_gradient_unless_megatron_will():
    for is_marked, return_bias in itertools.product((False, True), repeat=2):
        row = shard(layer(), "row", tp_group=dist.group.WORLD, sequence_parallel=True, return_bias=return_bias)
        row.bias.sequence_parallel = is_marked
        out = row(batch(RANK, 6, 12))
        (sum(out) if return_bias else out).sum().backward()
        assert row.bias.grad.tolist() == [3 if is_marked else 6] * 20


def another_ranks_scales_from_a_distributed_checkpoint_do_no_harm():
    original, resumed, folder = layer(), layer(), of_every_rank(None if RANK else tempfile.mkdtemp())[0]
    x = batch(12 * RANK).detach()
    for _ in range(2):
        step(original, x, ALONE)
    dcp.save({"model": original}, checkpoint_id=folder)
    dcp.load({"model": resumed}, checkpoint_id=folder)
    assert_identical(step(resumed, x, ALONE), step(original, x, ALONE))
    dist.barrier()
    if RANK == 0:
        shutil.rmtree(folder)


def another_ranks_share_is_refused():
    column = shard(layer(), "column", tp_group=dist.group.WORLD)
    for _ in range(2):  # before its first step in FP8, and after
        saved = of_every_rank(column.state_dict())
        with pytest.raises(ValueError, match=f"rank {RANK}, got rank {1 - RANK}'s"):
            column.load_state_dict(saved[1 - RANK])
        column.load_state_dict(saved[RANK])
        assert_identical(column.state_dict(), saved[RANK])
        step(column, batch(0))


def sharded_from_the_meta_device():
    with torch.device("meta"):
        model = nn.Sequential(te.Linear(24, 20), nn.Tanh(), te.Linear(20, 24, bias=False))
    for module in (model[0], model[2], model):
        fully_shard(module, mesh=dist.init_device_mesh("cpu", (2,)))
    model.to_empty(device="cpu")
    for linear in model[::2]:
        linear.reset_parameters()
    return model


def a_sharded_model_resumes_from_a_distributed_checkpoint():
    original, resumed, broadcast = (sharded_from_the_meta_device() for _ in range(3))
    assert original[0].weight.full_tensor().std().item() == pytest.approx(0.023, rel=0.2)
    recipe, folder = DelayedScaling(amax_history_len=16), of_every_rank(None if RANK else tempfile.mkdtemp())[0]
    for number in range(2):
        step(original, batch(number + RANK), recipe)
    dcp.save(get_model_state_dict(original), checkpoint_id=folder)
    dcp.load(state := get_model_state_dict(resumed), checkpoint_id=folder)
    set_model_state_dict(resumed, state)
    whole = get_model_state_dict(original, options=StateDictOptions(full_state_dict=True, cpu_offload=True))
    set_model_state_dict(broadcast, whole, options=StateDictOptions(full_state_dict=True, broadcast_from_rank0=True))
    expected = step(original, batch(RANK), recipe)[:2]
    for model in (resumed, broadcast):
        assert_identical(step(model, batch(RANK), recipe)[:2], expected)
        assert scaling_state(model) == scaling_state(original)
    if RANK == 0:
        shutil.rmtree(folder)


SCENARIOS = [
    ranks_have_the_scales_of_the_whole_batch,
    ranks_agree_in_one_long_region_with_checkpointing,
    one_ranks_nan_leaves_both_the_others_scale,
    one_rank_may_evaluate_or_be_its_own_group,
    a_graph_gives_way_to_the_reduction,
    columns_and_then_rows_make_the_whole_layers,
    a_row_layer_sums_its_bias_gradient_unless_megatron_will,
    another_ranks_scales_from_a_distributed_checkpoint_do_no_harm,
    another_ranks_share_is_refused,
    a_sharded_model_resumes_from_a_distributed_checkpoint,
]

if __name__ == "__main__":
    os.environ["PT_TE_FORCE_SR_BWD"] = "0"
    dist.init_process_group("gloo")
    RANK = dist.get_rank()
    for scenario in SCENARIOS:
        scenario()
        dist.barrier()
    print(f"{len(SCENARIOS)} scenarios passed on rank {RANK}\n", end="", flush=True)
    dist.destroy_process_group()
