"""Every change that Gaudi mode makes to torch, one module for each."""

from types import ModuleType

from hpex_hidet.gaudi._patches import (
    accelerator,
    autocast,
    checkpoints,
    collective_order,
    compiled_answers,
    cuda_module,
    default_device,
    device_arguments,
    device_objects,
    dispatch_key,
    distributed,
    fp8_arithmetic,
    fp8_quantization,
    generator,
    host_operands,
    library,
    pinning,
    profiler,
    replacing,
    scaled_mm,
    storages,
    streams,
    tensor_answers,
    torchscript,
)

PATCHES = (
    fp8_arithmetic,  # first, while torch's functions are still its own
    fp8_quantization,
    scaled_mm,
    device_objects,
    device_arguments,
    tensor_answers,
    compiled_answers,
    dispatch_key,
    default_device,
    generator,
    autocast,
    checkpoints,
    profiler,
    pinning,
    streams,
    host_operands,
    distributed,
    collective_order,
    cuda_module,
    accelerator,
    storages,
    torchscript,
    library,  # after `dispatch_key`, whose kernels are for the real HPU key
)


def apply(patch: ModuleType) -> None:
    replacing.attempt(patch.install)


def install() -> None:
    for patch in PATCHES:
        apply(patch)
