"""For each op: sample calls, bad calls, and benchmarks with their peers."""

from hpex_hidet._cases import attention, rms_norm, rope, softmax

ALL_CASES = {module.CASES.name: module.CASES for module in (rms_norm, rope, softmax, attention)}
