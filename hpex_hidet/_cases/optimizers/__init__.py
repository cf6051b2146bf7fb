"""The optimizers, clipping and moving averages, which share one kernel."""

from hpex_hidet._cases.case import Cases
from hpex_hidet._cases.optimizers.benchmarks import benchmarks, host_steps
from hpex_hidet._cases.optimizers.samples import BAD_CALLS, SAMPLES

__all__ = ["CASES", "host_steps"]

CASES = Cases("optimizers", SAMPLES, BAD_CALLS, benchmarks)
