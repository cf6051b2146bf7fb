"""What importing `habana_frameworks.torch` does."""

import functools
import os

import torch

from hpex_hidet import hpu
from hpex_hidet._runtime import card, settings, sides
from hpex_hidet.gaudi import _backend, _imports, _modules, _operators, _optimum, _patches, _paths
from hpex_hidet.gaudi._sides import (
    archives,
    autocast,
    compiled,
    exported,
    generator,
    pinning,
    saving,
    sharding,
    tensors,
)


def _keep_sides_apart() -> None:
    sides.keep_apart()
    for patch in (tensors, autocast, generator, pinning, saving, archives, sharding, compiled, exported):
        _patches.apply(patch)


@functools.cache
def start() -> None:
    _paths.refuse_beside_intels_package()
    torch._register_device_module("hpu", hpu)
    card.poses_as_gaudi = True
    os.environ.update(_paths.child_variables())
    _imports.install(_modules.find, _optimum.find)
    _optimum.warn_if_too_late()
    _operators.install()
    _backend.install()
    _patches.install()
    # Counting GPUs does not start CUDA, so the program may still fork, or hide them all.
    if settings.emulated_arch() or not torch.cuda.device_count():
        _keep_sides_apart()
    else:
        card.when_it_is_the_cpu = _keep_sides_apart


def migration_is_asked_for() -> bool:
    return settings.gaudi_flag("PT_HPU_GPU_MIGRATION")
