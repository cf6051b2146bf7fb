"""The optimizers, clipping and moving averages, which share one kernel."""

from torch import Tensor

from hpex_hidet._cases.case import Cases
from hpex_hidet._ops.multi_tensor.cases.benchmarks import benchmarks, host_steps
from hpex_hidet._ops.multi_tensor.cases.samples import BAD_CALLS, SAMPLES
from hpex_hidet.normalization import FusedClipNorm
from hpex_hidet.optimizers import FusedAdamW


def _with_shape(x: Tensor) -> None:
    x.requires_grad_().grad = x.new_empty(x.shape)
    FusedClipNorm([x], 1.0).clip_norm([x])
    FusedAdamW([x]).step()


CASES = Cases("optimizers", SAMPLES, BAD_CALLS, benchmarks, with_shape=_with_shape, host_benchmarks=host_steps)
