"""Every change that Gaudi mode makes to torch, one module for each."""

import warnings
from types import ModuleType

from hpex_hidet.gaudi._patches import (
    accelerator,
    autocast,
    checkpoints,
    collective_order,
    cuda_module,
    default_device,
    device_arguments,
    device_type,
    dispatch_key,
    distributed,
    generator,
    host_operands,
    library,
    pinning,
    profiler,
    recomputation,
    replacing,
    storages,
    streams,
    torchscript,
)

PATCHES = (
    device_arguments,
    dispatch_key,
    default_device,
    generator,
    autocast,
    checkpoints,
    recomputation,
    profiler,
    pinning,
    streams,
    host_operands,
    distributed,
    collective_order,
    device_type,
    cuda_module,
    accelerator,
    storages,
    torchscript,
    library,  # after `dispatch_key`, whose kernels are for the real HPU key
)


def apply(patch: ModuleType) -> None:
    """A patch that does not fit this torch is left out, so that programs that do not need it still run."""
    try:
        with replacing.all_or_nothing():
            patch.install()
    except Exception as error:
        name = patch.__name__.rpartition(".")[2]
        warnings.warn(f"Gaudi mode goes without its patch {name}, which failed its check: {error!r}", stacklevel=1)


def install() -> None:
    for patch in PATCHES:
        apply(patch)
