from hpex_hidet._cases.case import Cases
from hpex_hidet._cases.moe.benchmarks import benchmarks
from hpex_hidet._cases.moe.samples import BAD_CALLS, SAMPLES

CASES = Cases("moe", SAMPLES, BAD_CALLS, benchmarks)
