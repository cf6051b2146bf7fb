"""Where a tensor lies."""

from torch import Tensor

from hpex_hidet._ops._core import checks


def _data_ptr(t: Tensor) -> int:
    checks.is_tensor("t", t)
    return t.data_ptr()
