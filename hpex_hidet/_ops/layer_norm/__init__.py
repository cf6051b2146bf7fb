"""LayerNorm over the last axis: RMSNorm's kernels and reference, on rows that first lose their mean.

    general(input, weight, bias, eps, dtype, offset=0.0) -> y
    general.with_residual(input, residual, weight, bias, eps, dtype, offset=0.0) -> (y, input + residual)

`_ops.rms_norm` describes the arguments.
"""

from hpex_hidet._ops._core.family import Family
from hpex_hidet._ops.rms_norm import launches
from hpex_hidet._ops.rms_norm.norm import Norm

general = Norm("layer_norm", Family("layer_norm", launches.small_call), centered=True)
