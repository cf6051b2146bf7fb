"""Gaudi mode, in which programs that were written for a Gaudi run unchanged. See docs/porting.md.

Gaudi mode is the folder `_site` being on Python's path. It holds Intel's package names, and importing them, which
`import torch` then does by itself, applies the patches in `_patches`.
"""

import importlib
import os
import sys

from hpex_hidet.gaudi import _paths

__all__ = ["enable"]


def enable() -> None:
    """Turns Gaudi mode on for this process and its children. It cannot be turned off again."""
    _paths.refuse_beside_intels_package()
    os.environ.update(_paths.child_variables())
    if _paths.SITE not in sys.path:
        sys.path.append(_paths.SITE)
    importlib.import_module("habana_frameworks.torch")
