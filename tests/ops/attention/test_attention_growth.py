"""Steps on a cache that grows share one shortcut, which must give what the long way gives at every length."""

import pytest
import torch
from hypothesis import strategies as st

from helpers import property_test, recorded
from hpex_hidet._cases.case import Inputs
from hpex_hidet._ops.attention import forward, growth
from hpex_hidet._runtime import events, plans, tuned
from hpex_hidet.functional import scaled_dot_product_attention

bf16 = torch.bfloat16


def step(make, keys, masked=True, queries=1, margin=0):
    """Each row of the cache is followed by `margin` other elements."""
    q = make.normal(2, 4, queries, 32, dtype=bf16)
    k, v = (make.normal(2, 2, keys, 32 + margin, dtype=bf16)[..., :32] for _ in "kv")
    return q, k, v, make.booleans(2, 1, queries, keys) if masked else None


def attend(*tensors):
    return scaled_dot_product_attention(*tensors, enable_gqa=True)


def with_program(tensors):
    with recorded(events.Launched) as launches:
        return attend(*tensors), [launch.build for launch in launches]


def assert_as_without_shortcuts(steps):
    found = [with_program(tensors) for tensors in steps]
    for tensors, (out, builds) in zip(steps, found, strict=True):
        plans.shortcuts.clear()
        expected, expected_builds = with_program(tensors)
        assert torch.equal(out, expected) and builds == expected_builds


@pytest.mark.parametrize("masked", [False, True])
def test_a_new_length_skips_the_dispatcher_and_keeps_nothing(masked, make, monkeypatch):
    for keys in (65, 66):
        attend(*step(make, keys, masked))
    kept = len(plans.shortcuts)
    monkeypatch.delattr(forward.output_op, "registered")
    for keys in range(67, 129):
        attend(*step(make, keys, masked))
    assert len(plans.shortcuts) == kept


@pytest.mark.slow
@property_test(first=st.integers(0, 700), gains=st.lists(st.integers(0, 150), min_size=4, max_size=4))
def test_any_run_of_lengths(first, gains, make):
    assert_as_without_shortcuts([step(make, first + sum(gains[:count])) for count in range(5)])


def test_the_shortest_caches(make):
    assert_as_without_shortcuts([step(make, keys) for keys in (1, 1, 1, 0, 2, 2, 1, 3, 4, 0)])


def test_strides_may_leave_their_alignment(make):
    assert_as_without_shortcuts([step(make, 40 + i, margin=margin) for i, margin in enumerate((0, 0, 8, 1, 1, 3, 0))])


def test_a_chunk_is_split_once_its_keys_are_many():
    make = Inputs("cpu")
    steps = [[tensor[:1, :1] for tensor in step(make, keys, queries=17)] for keys in (900, 901, 1023, 1024, 1023)]
    with plans.override(host=plans.emulator("sm_90")):
        assert [with_program(tensors)[1][0].problem.split for tensors in steps] == [False, False, False, True, False]
        assert_as_without_shortcuts(steps)


def test_other_layouts_of_the_same_sizes(make):
    q, k, v, mask = step(make, 50)
    others = [
        (q, k[:1].expand_as(k), v.transpose(1, 2).contiguous().transpose(1, 2), mask),
        (q, k.mT.contiguous().mT, v, mask),
        (q, k, make.misaligned(*v.shape, dtype=bf16), mask),
        (q, k, v, mask[..., :1]),
        (q, k, v, mask[..., :1].expand_as(mask)),
        (q, k, v, mask[:1].expand_as(mask)),
    ]
    assert_as_without_shortcuts([*[(q, k, v, mask)] * 3, *others])


def test_lengths_must_still_agree_and_fit(monkeypatch):
    monkeypatch.setattr(growth, "MAX_EXTENT", 4 * 55)
    plans.forget()
    q, k, v, mask = step(Inputs("cpu"), 60)
    rest, short = (None, None, False, 1.0, 0.0), (k[:, :, :50], v[:, :, :50], mask[..., :50])
    for _ in range(3):
        forward.output_op(q, *short, *rest)
    for op in (forward.output_op, forward.output_op.registered):
        with pytest.raises(ValueError, match="value must have shape"):
            op(q, short[0], v[:, :, :49], short[2], *rest)
        with pytest.raises(ValueError, match="attn_mask must broadcast"):
            op(q, *short[:2], mask[..., :49], *rest)
    checked = []
    monkeypatch.setattr("hpex_hidet._ops._core.checks.fits_kernels", lambda name, tensor: checked.append(name))
    forward.output_op(q, k, v, mask, *rest)
    assert "key" in checked


def test_each_bucket_of_lengths_gets_its_tuned_schedule(monkeypatch):
    make, lengths = Inputs("cpu"), (62, 63, 64, 65, 66, 64)
    monkeypatch.setattr(tuned, "has_results", lambda *site: True)
    monkeypatch.setattr(tuned, "schedule_for", lambda site, space: space[tuned.bucket(site.sizes)[-1] > 64])
    with plans.override():
        builds = [with_program(step(make, keys))[1][0] for keys in lengths]
    space = builds[0].kernel.space(builds[0].problem, builds[0].target)
    assert [build.schedule for build in builds] == [space[keys > 64] for keys in lengths]
