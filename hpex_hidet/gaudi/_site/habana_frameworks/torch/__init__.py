"""Importing this makes "hpu" a device. Its submodules are those of hpex_hidet."""

import functools
import importlib

from hpex_hidet.gaudi import _modules, _start

_start.start()
__getattr__ = functools.partial(_modules.import_attribute, __name__)

for _name in ("core", "hpu", "distributed.hccl", *["gpu_migration"] * _start.migration_is_asked_for()):
    importlib.import_module(f"{__name__}.{_name}")
