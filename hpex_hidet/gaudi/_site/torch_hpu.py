"""Gaudi's old name for `habana_frameworks.torch.hpu`."""

import importlib
import sys

sys.modules[__name__] = importlib.import_module("habana_frameworks.torch.hpu")
