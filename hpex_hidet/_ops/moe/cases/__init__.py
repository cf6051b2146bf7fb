from _hpex_kernels.moe.problem import Sizes
from hpex_hidet._cases.case import DTYPES, Cases, Hopper, compute_bound
from hpex_hidet._ops.moe.cases.benchmarks import benchmarks
from hpex_hidet._ops.moe.cases.samples import BAD_CALLS, SAMPLES, sample

_, bf16, fp16 = DTYPES

_MIXTURE = sample(Sizes(150, 2, 3, 136, 200), bf16)
_HOPPER = Hopper(
    "grouped GEMM",
    "moe",
    [
        _MIXTURE,
        sample(Sizes(150, 3, 2, 48, 88), fp16, "relu", permuted=False, fused=True),
        _MIXTURE.expanded("one token and one expert's weights", {0: 0, 3: 0, 4: 0, 5: 0}),
    ],
    [sample(Sizes(3000, 2, 8, 1032, 1400), bf16), sample(Sizes(2000, 8, 64, 512, 264), bf16, fused=True)],
    lambda device: [case for case in compute_bound(benchmarks)(device) if not case.sample.gradients],
)

CASES = Cases("moe", SAMPLES, BAD_CALLS, benchmarks, hopper=_HOPPER)
