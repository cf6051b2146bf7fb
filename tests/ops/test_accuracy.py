"""The comparison that every other test relies on must be able to fail."""

import math

import pytest
import torch

from hpex_hidet._cases.accuracy import measure
from hpex_hidet._cases.case import Inputs, Sample


def changed(value):
    return lambda x: x.softmax(-1).index_fill(-1, torch.tensor([999]), value)


WRONG = {
    "zeros": lambda x: x * 0,
    "one element": changed(0.5),
    "one NaN": changed(math.nan),
    "three percent": lambda x: x.softmax(-1) * 1.03,
    "never written": lambda x: torch.empty_like(x) + x * 0,
    "no gradient": lambda x: x.softmax(-1).detach() + x * 0,
}


def passes(function, dtype):
    sample = Sample("", function, lambda x: x.softmax(-1), lambda make: (make.normal(4, 1000, dtype=dtype),), (0,))
    return all(comparison.passed for comparison in measure(sample, Inputs("cpu")))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_only_the_right_result_passes(dtype):
    assert passes(lambda x: x.softmax(-1), dtype)
    assert [name for name, function in WRONG.items() if passes(function, dtype)] == []
