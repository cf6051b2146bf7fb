"""The old home of `initialize_distributed_hpu`."""

import warnings

__all__ = ["initialize_distributed_hpu"]


def initialize_distributed_hpu() -> tuple[int, int, int]:
    # Importing it registers a backend and writes the launcher's variables, so that waits for a call.
    from hpex_hidet.distributed import hccl

    warnings.warn("initialize_distributed_hpu has moved to distributed.hccl", FutureWarning, stacklevel=2)
    return hccl.initialize_distributed_hpu()
