"""Finds the ops by listing their folders."""

import functools
import importlib
import pkgutil
from typing import Any

from hpex_hidet import _ops

definitions: dict[str, Any] = {}
"""The ops that have been imported so far, by name."""


def modules() -> list[str]:
    """Of every op's folder."""
    folders = [folder.name for folder in pkgutil.iter_modules(_ops.__path__) if not folder.name.startswith("_")]
    listed = ((name, pkgutil.iter_modules([f"{_ops.__path__[0]}/{name}"])) for name in folders)
    return [f"{_ops.__name__}.{name}.{module.name}" for name, inside in listed for module in inside]


@functools.cache
def every_op() -> dict[str, Any]:
    for module in modules():
        if not module.endswith(".cases"):
            importlib.import_module(module)
    return definitions


def definition_of(name: str) -> Any:
    if name not in every_op():
        raise ValueError(f"there is no op {name!r:.40}")
    return definitions[name]
