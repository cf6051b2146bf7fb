"""Every op's samples and bad calls, on every target."""

import pytest

from helpers import assert_accurate
from hpex_hidet._cases.catalog import ALL_CASES

SAMPLES = [pytest.param(s, id=f"{name}: {s.label}") for name, cases in ALL_CASES.items() for s in cases.samples]
BAD_CALLS = [pytest.param(c, id=f"{name}: {c.label}") for name, cases in ALL_CASES.items() for c in cases.bad_calls]


@pytest.mark.parametrize("sample", SAMPLES)
def test_sample_matches_its_reference(sample, make):
    assert_accurate(sample, make)


@pytest.mark.parametrize("call", BAD_CALLS)
def test_bad_call_names_its_argument(call, make):
    arguments = call.arguments(make)
    with pytest.raises(call.error, match=call.message):
        call.function(*arguments)
