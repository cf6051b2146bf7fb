"""Mends optimum-habana's own faults as its modules are imported, so that it gives transformers' results.

Most faults lie in the middle of long methods, where no wrapper reaches. So a repair edits the source in memory, and
the files stay as they are. Other programs do not even load the repairs.
"""

import importlib
import sys
import warnings
from collections.abc import Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType

from hpex_hidet.gaudi._optimum.changes import PACKAGE, Change, Edit, Wrap

VERSION = "1.21.2"


def _repairs() -> ModuleType:
    return importlib.import_module(f"{__name__}.repairs")


def _changes_to(module: str) -> dict[str, list[Change]]:
    """By the name of their repair."""
    changes = {
        repair.__name__.rpartition(".")[2]: [change for change in repair.CHANGES if module in change.modules]
        for repair in _repairs().ALL
    }
    return {name: some for name, some in changes.items() if some}


def _go_without(repair: str, why: str) -> None:
    warnings.warn(f"Gaudi mode goes without its patch {repair} for optimum-habana, which {why}", stacklevel=1)


class _Loader(SourceFileLoader):
    """Compiles the source each time, as the cached bytecode is the original's."""

    def exec_module(self, module: ModuleType) -> None:
        source, fitting = self.get_source(self.name) or "", []
        for repair, changes in _changes_to(self.name).items():
            if all(change.fault.search(source) for change in changes):
                fitting += changes
            else:
                _go_without(repair, f"is not version {VERSION}")
        for change in fitting:
            if isinstance(change, Edit):
                source = change.applied_to(source)
        vars(module)["_repairs"] = _repairs()
        exec(compile(source, self.path, "exec", dont_inherit=True), vars(module))
        for change in fitting:
            if isinstance(change, Wrap):
                change.apply_to(module)


def find(name: str, path: Sequence[str] | None) -> ModuleSpec | None:
    if not name.startswith(PACKAGE) or not _changes_to(name):
        return None
    spec = PathFinder.find_spec(name, path)
    if spec and isinstance(spec.loader, SourceFileLoader):
        spec.loader = _Loader(name, spec.loader.path)
    return spec


def warn_if_too_late() -> None:
    for name in [name for name in sys.modules if name.startswith(PACKAGE)]:
        for repair in _changes_to(name):
            _go_without(repair, "was imported before habana_frameworks.torch")
