"""The name under which Gaudi ships its Transformer Engine."""

import importlib

from hpex_hidet.gaudi import _modules

importlib.import_module("habana_frameworks.torch")
_modules.share_modules(__name__)
