"""Data-parallel training, written for several Gaudis. Every rank calls its card "hpu". The data is generated.

hpex-hidet run torchrun --nproc-per-node 2 examples/gaudi/ddp.py
hpex-hidet run mpirun -n 2 python examples/gaudi/ddp.py
"""

import habana_frameworks.torch.core as htcore
import torch
import torch.distributed as dist
from habana_frameworks.torch.distributed.hccl import initialize_distributed_hpu
from habana_frameworks.torch.hpex.optimizers import FusedAdamW
from torch import nn
from torch.nn.parallel import DistributedDataParallel
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

EPOCHS = 4


def points(count: int) -> TensorDataset:
    """The same on every rank, of which the sampler gives each its share."""
    generator = torch.Generator().manual_seed(0)
    inputs = torch.randn(count, 16, generator=generator)
    return TensorDataset(inputs, torch.tanh(inputs @ torch.randn(16, 4, generator=generator) / 4))


def ranks_agree(model: nn.Module) -> bool:
    weights = nn.utils.parameters_to_vector(model.parameters()).detach()
    gathered = [torch.empty_like(weights) for _ in range(dist.get_world_size())]
    dist.all_gather(gathered, weights)
    return all(torch.equal(theirs, weights) for theirs in gathered)


def main() -> None:
    world_size, rank, _ = initialize_distributed_hpu()
    if rank == -1:
        raise SystemExit("Start this with torchrun or mpirun.")
    dist.init_process_group("hccl", rank=rank, world_size=world_size)

    torch.manual_seed(rank)  # DDP gives every rank the weights of the first
    device = torch.device("hpu")
    model = nn.Sequential(nn.Linear(16, 64), nn.GELU(), nn.Linear(64, 4)).to(device)
    model = DistributedDataParallel(model, device_ids=[device], broadcast_buffers=False, gradient_as_bucket_view=True)
    optimizer = FusedAdamW(model.parameters(), lr=1e-2)
    dataset = points(512)
    sampler = DistributedSampler(dataset)
    loader = DataLoader(dataset, batch_size=32, sampler=sampler)

    for epoch in range(EPOCHS):
        sampler.set_epoch(epoch)
        total = torch.zeros((), device=device)
        for inputs, targets in loader:
            loss = nn.functional.mse_loss(model(inputs.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            htcore.mark_step()
            optimizer.step()
            htcore.mark_step()
            total += loss.detach()
        dist.all_reduce(total, op=dist.ReduceOp.AVG)
        if rank == 0:
            print(f"epoch {epoch}: loss {total.item() / len(loader):.4f}")

    agree = ranks_agree(model)
    if rank == 0:
        print(f"{world_size} ranks on {dist.get_backend()}, with {'equal' if agree else 'different'} weights")
    dist.barrier()
    dist.destroy_process_group()


if __name__ == "__main__":
    main()
