"""Runs in Gaudi mode under torchrun, and calls torch.distributed as Gaudi programs do."""

import copy
import os
import warnings

import habana_frameworks.torch as ht
import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.testing import assert_close

import collective_order

HPU = torch.device("hpu")
_, RANK, LOCAL_RANK = ht.distributed.hccl.initialize_distributed_hpu()


def own(size=2):
    return torch.full((size,), RANK + 1.0, device="hpu")


def summed(group=None):
    dist.all_reduce(tensor := own(), group=group)
    return tensor.tolist()


def model_and_mean_gradients():
    torch.manual_seed(0)
    model = nn.Sequential(nn.Linear(2, 4), nn.Tanh(), nn.Linear(4, 2)).to("hpu")
    twin = copy.deepcopy(model)
    (twin(torch.tensor([[1.0, 1], [2, 2]], device="hpu")).sum() / 2).backward()
    return model, [param.grad for param in twin.parameters()]


def collectives():
    assert dist.get_backend() == dist.get_default_backend_for_device("hpu") == "hccl"
    assert summed() == [3, 3]
    dist.all_reduce(mean := own().bfloat16(), op=dist.ReduceOp.AVG)
    dist.broadcast(second := own(), src=1)
    dist.all_gather_into_tensor(gathered := own(4), own())
    dist.reduce_scatter_tensor(share := own(1), torch.tensor([1.0, 10], device="hpu") * (RANK + 1))
    dist.all_to_all_single(exchanged := own(), own())
    dist.all_gather_object(names := [None, None], f"rank {RANK}")
    results = [tensor.tolist() for tensor in (mean, second, gathered, share, exchanged)]
    assert results == [[1.5, 1.5], [2, 2], [1, 1, 2, 2], [[3], [30]][RANK], [1, 2]]
    assert names == ["rank 0", "rank 1"]


def a_kept_handle_does_not_block():
    store, tensor = dist.distributed_c10d._get_default_store(), own()
    if RANK == 1:
        store.wait(["started"])
    work = dist.all_reduce(tensor, async_op=True)
    store.set("started", "")
    work.wait()
    assert tensor.tolist() == [3, 3]


def barriers():
    with warnings.catch_warnings(action="error"):
        dist.barrier()
        dist.barrier(device_ids=[0])
        dist.barrier(dist.group.WORLD, True, [LOCAL_RANK]).wait()


def subgroups():
    for backend in (None, "hccl", "hpu:hccl", "cpu:gloo,hpu:hccl"):
        assert summed(dist.new_group(backend=backend, device_id=HPU)) == [3, 3]
    second_alone = dist.new_group([1], backend="hccl")
    assert summed(second_alone) == [2, 2] if RANK else second_alone == dist.GroupMember.NON_GROUP_MEMBER


def ddp_takes_every_name_of_the_card():
    for name in (0, LOCAL_RANK, "hpu", "hpu:0", HPU, torch.hpu.current_device(), None):
        model, expected = model_and_mean_gradients()
        wrapped = DistributedDataParallel(model, [name], output_device=name)
        wrapped(own()).sum().backward()
        assert_close([param.grad for param in model.parameters()], expected)
    with pytest.raises(RuntimeError, match="each process has one card"):
        DistributedDataParallel(model, device_ids=["hpu:7"])


def fsdp2_on_a_mesh_of_cards():
    from torch.distributed.fsdp import fully_shard

    model, expected = model_and_mean_gradients()
    fully_shard(model, mesh=dist.init_device_mesh("hpu", (2,)))(own()).sum().backward()
    assert_close([param.grad.full_tensor() for param in model.parameters()], expected)
    assert summed(dist.init_device_mesh("hpu", (1, 2), mesh_dim_names=("dp", "tp")).get_group("tp")) == [3, 3]


def all_reduce_compiles_into_the_graph():
    @torch.compile(backend="aot_eager", fullgraph=True)
    def doubled_sum(tensor):
        dist.all_reduce(doubled := tensor * 2)
        dist.all_reduce(doubled, dist.ReduceOp.SUM)
        dist.all_reduce(doubled, op=dist.ReduceOp.MAX)
        return doubled

    assert doubled_sum(own()).tolist() == [12, 12]


SCENARIOS = (
    collectives,
    *collective_order.SCENARIOS,
    a_kept_handle_does_not_block,
    barriers,
    subgroups,
    ddp_takes_every_name_of_the_card,
    fsdp2_on_a_mesh_of_cards,
    all_reduce_compiles_into_the_graph,
)

if __name__ == "__main__":
    dist.init_process_group(device_id=torch.device("hpu", 0))
    for scenario in SCENARIOS:
        scenario()
    dist.destroy_process_group()
    os.write(1, f"{len(SCENARIOS)} scenarios passed on rank {RANK}\n".encode())
