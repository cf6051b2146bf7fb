"""`torch.ops.hpu.conv2d_fp8`. Small integers make every sum exact, so results must equal torch's."""

import pytest
import torch
from hypothesis import assume
from hypothesis import strategies as st
from torch.nn import functional as F

from helpers import property_test
from hpex_hidet.gaudi import _operators

_operators.install()

conv2d_fp8 = torch.ops.hpu.conv2d_fp8
e4m3, e5m2 = torch.float8_e4m3fn, torch.float8_e5m2


def small_integers(make, *shape, dtype=e4m3):
    return (make.integers(*shape, below=7) - 3).float().to(dtype)


def pairs(least, most):
    return st.tuples(st.integers(least, most), st.integers(least, most))


@property_test(
    window=pairs(1, 3), stride=pairs(1, 3), padding=pairs(0, 2), dilation=pairs(1, 2), groups=st.integers(1, 3)
)
def test_any_geometry_matches_torch(window, stride, padding, dilation, groups, make):
    assume(window != (1, 1))  # whose patches are a view, and may need other programs
    x, weight = small_integers(make, 2, 3 * groups, 9, 11), small_integers(make, 19 * groups, 3, *window)
    bias, scales = small_integers(make, 19 * groups).float(), torch.tensor([0.5, 4.0], device=make.device)
    result = conv2d_fp8(x, weight, bias, stride, padding, dilation, groups, torch.float32, scales[:1], scales[1])
    expected = F.conv2d(x.double() * 0.5, weight.double() * 4, bias.double(), stride, padding, dilation, groups)
    assert result.is_contiguous() and torch.equal(result, expected.float())


@pytest.mark.parametrize("batch", [0, 2])
def test_the_defaults_give_bfloat16_from_channels_last(batch, make):
    x, weight = small_integers(make, batch, 5, 7, 16, dtype=e5m2).permute(0, 3, 1, 2), small_integers(make, 6, 16, 1, 1)
    assert torch.equal(conv2d_fp8(input=x, weight=weight), F.conv2d(x.float(), weight.float()).bfloat16())


def test_parameters_are_taken_as_constants(make):
    x, weight = small_integers(make, 2, 3, 9, 11), torch.nn.Parameter(small_integers(make, 19, 3, 3, 3))
    bias, one = (torch.nn.Parameter(torch.ones(count, device=make.device)) for count in (19, 1))
    result = conv2d_fp8(x, weight, bias, out_dtype=torch.float32, scale_input=one, scale_weight=one)
    assert torch.equal(result, F.conv2d(x.float(), weight.float(), bias)) and not result.requires_grad


def test_it_compiles_whole(make):
    x, weight = small_integers(make, 2, 3, 9, 11), small_integers(make, 19, 3, 3, 3)
    compiled = torch.compile(lambda x: conv2d_fp8(x, weight, stride=2, padding=1), backend="aot_eager", fullgraph=True)
    assert torch.equal(compiled(x), F.conv2d(x.float(), weight.float(), None, 2, 1).bfloat16())


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"input": torch.zeros(1, 4, 5, 5)}, TypeError, "input must have dtype torch.float8_e4m3fn or"),
        ({"weight": torch.zeros(6, 4, 3, dtype=e4m3)}, ValueError, r"weight must have 4 axes, got shape \[6, 4, 3\]"),
        ({"groups": 4}, ValueError, "groups must be a positive divisor of weight's 6 filters, got 4"),
        ({"groups": 2}, ValueError, "input must have 8 channels"),
        ({"stride": 0}, ValueError, "stride must be one or two integers from 1"),
        ({"padding": [1, -1]}, ValueError, r"padding must be .* got \[1, -1\]"),
        ({"dilation": 3}, ValueError, r"input must cover weight's window of \[7, 7\] once padded, got \[5, 5\]"),
        ({"bias": torch.zeros(4)}, ValueError, r"bias must have 6 elements, got shape \[4\]"),
        ({"scale_weight": torch.ones(6)}, ValueError, "scale_weight must have 1 element,"),
        ({"out_dtype": torch.int8}, TypeError, "out_dtype must be .* got torch.int8"),
    ],
)
def test_a_bad_call_names_its_argument(changes, error, message):
    arguments = {"input": torch.zeros(1, 4, 5, 5, dtype=e4m3), "weight": torch.zeros(6, 4, 3, 3, dtype=e4m3)}
    with pytest.raises(error, match=message):
        conv2d_fp8(**arguments | changes)
