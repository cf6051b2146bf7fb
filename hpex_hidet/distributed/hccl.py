"""Importing this module registers the backend "hccl" and reads the launcher's variables, as on Gaudi."""

import torch.distributed

from hpex_hidet.distributed._launcher import initialize_distributed_hpu

__all__ = ["initialize_distributed_hpu"]

if torch.distributed.is_available():
    from hpex_hidet.distributed import _backend

    _backend.register()

initialize_distributed_hpu()
