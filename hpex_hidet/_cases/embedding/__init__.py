from hpex_hidet._cases.case import Cases
from hpex_hidet._cases.embedding.benchmarks import benchmarks
from hpex_hidet._cases.embedding.samples import BAD_CALLS, SAMPLES

CASES = Cases("embedding", SAMPLES, BAD_CALLS, benchmarks)
