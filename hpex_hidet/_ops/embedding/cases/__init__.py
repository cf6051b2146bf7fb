from hpex_hidet._cases.case import Cases
from hpex_hidet._ops.embedding.cases.benchmarks import benchmarks
from hpex_hidet._ops.embedding.cases.samples import BAD_CALLS, SAMPLES

CASES = Cases("embedding", SAMPLES, BAD_CALLS, benchmarks)
