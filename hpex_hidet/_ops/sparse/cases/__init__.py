"""FBGEMM's permutations and its bounds check."""

from hpex_hidet._cases.case import Cases
from hpex_hidet._ops.sparse.cases import benchmarks, samples

CASES = Cases("sparse", samples.SAMPLES, samples.BAD_CALLS, benchmarks.benchmarks, reads_back=True)
