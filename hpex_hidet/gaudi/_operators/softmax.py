from torch import Tensor

from hpex_hidet._ops import checks
from hpex_hidet._ops.autocast import reduction_dtype
from hpex_hidet._ops.softmax import forward_op


def custom_softmax(input: Tensor, flavor: int) -> Tensor:
    checks.is_tensor("input", input)
    if flavor not in (0, 1, 2):
        raise ValueError(f"flavor must be 0, 1 or 2, got {flavor}")
    return forward_op(input, reduction_dtype(input), bool(flavor))
