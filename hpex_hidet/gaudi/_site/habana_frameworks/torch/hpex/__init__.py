"""The fused kernels and optimizers of hpex_hidet."""

import functools

from hpex_hidet.gaudi import _modules

__getattr__ = functools.partial(_modules.import_attribute, __name__)
