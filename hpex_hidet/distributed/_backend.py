"""The backend "hccl": NCCL where the card is a GPU, gloo where it is the host."""

from typing import Any

import torch
import torch.distributed as dist
from torch._C._distributed_c10d import _DistributedBackendOptions

from hpex_hidet._runtime import card

NAME = "hccl"


def _gloo(request: _DistributedBackendOptions, options: Any) -> Any:
    if options is not None:
        raise TypeError(f'pg_options must be None where "hccl" runs on gloo, got {type(options).__name__}')
    backend: Any = dist.ProcessGroupGloo(request.store, request.group_rank, request.group_size, timeout=request.timeout)
    backend.options.global_ranks_in_group = request.global_ranks_in_group
    backend.options.group_name = request.group_id
    return backend


def _nccl(request: _DistributedBackendOptions, options: Any) -> Any:
    if not dist.is_nccl_available():
        raise RuntimeError('"hccl" runs on NCCL where there is a GPU, and this build of torch has no NCCL')
    if options is None:
        options = dist.ProcessGroupNCCL.Options()
    elif not isinstance(options, dist.ProcessGroupNCCL.Options):
        raise TypeError(f"pg_options must be a ProcessGroupNCCL.Options or None, got {type(options).__name__}")
    options._timeout = request.timeout
    options.global_ranks_in_group = request.global_ranks_in_group
    options.group_name = request.group_id
    return dist.ProcessGroupNCCL(request.store, request.group_rank, request.group_size, options)


def _create_group(request: _DistributedBackendOptions, options: Any) -> dist.ProcessGroup:
    """A whole group rather than a backend, which torch would file under a device named at registration.

    The card is not known by then, as looking for a GPU starts the driver.
    """
    device = card.device()
    kinds = dist.ProcessGroup.BackendType
    kind, create = (kinds.NCCL, _nccl) if device.type == "cuda" else (kinds.GLOO, _gloo)
    backend = create(request, options)
    group = dist.ProcessGroup(request.store, request.group_rank, request.group_size)
    group._set_default_backend(kind)
    group._register_backend(torch.device(device.type), kind, backend)
    if kind == kinds.NCCL:
        # Otherwise a barrier that comes first guesses the GPU from the rank. The group itself stays unbound: torch
        # would have the ranks outside a later subgroup split this communicator, while those inside it do not.
        backend.bound_device_id = device
    return group


def register() -> None:
    dist.Backend.register_backend(NAME, _create_group, extended_api=True, devices=["hpu"])
    # torch's backend "fake" may have claimed the device already.
    dist.Backend.default_device_backend_map["hpu"] = NAME
