"""Finds every op's cases, by listing the ops' folders."""

import importlib

from hpex_hidet._cases.case import Cases
from hpex_hidet._ops._core import catalog

_MODULES = [importlib.import_module(name) for name in catalog.modules() if name.endswith(".cases")]
_FOUND = [value for module in _MODULES for value in vars(module).values() if isinstance(value, Cases)]

ALL_CASES = {cases.name: cases for cases in sorted(_FOUND, key=lambda cases: cases.name)}
