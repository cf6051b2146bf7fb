import math

import pytest
import torch
from hypothesis import strategies as st

from helpers import assert_accurate, far_apart, property_test, recorded
from hpex_hidet._cases.case import Inputs, Sample
from hpex_hidet._ops.attention.cases.forward import Shape, plain, sample
from hpex_hidet._runtime import events
from hpex_hidet.functional import scaled_dot_product_attention as attention
from hpex_hidet.kernels import FusedSDPA

fp32, bf16 = torch.float32, torch.bfloat16


def qkv(make, queries, keys, heads=2, kv_heads=2, batch=1, dtype=bf16):
    q = make.normal(batch, heads, queries, 64, dtype=dtype, scale=3)
    return q, *(make.normal(batch, kv_heads, keys, 64, dtype=dtype) for _ in "kv")


def check(make, *arguments):
    assert_accurate(Sample("attention", FusedSDPA.apply, plain, lambda m: arguments), make)


@pytest.mark.parametrize("options", [{}, {"is_causal": True}, {"scale": 0.3}, {"attn_mask": torch.randn(6, 9, 11)}])
def test_the_reference_is_torchs(options):
    q, k, v = qkv(Inputs("cpu"), 9, 11, heads=6, dtype=torch.float64)
    mask = options["attn_mask"].double() if "attn_mask" in options else None
    expected = torch.nn.functional.scaled_dot_product_attention(
        q, k, v, **options | {"attn_mask": mask}, enable_gqa=True
    )
    torch.testing.assert_close(
        plain(q, k, v, mask, 0.0, options.get("is_causal", False), options.get("scale")), expected
    )


@property_test(
    batch=st.integers(1, 3),
    heads=st.sampled_from([(1, 1), (4, 2), (3, 1)]),
    queries=st.integers(17, 200),
    keys=st.integers(1, 300),
    variant=st.sampled_from([("", True), ("padding", False), ("scattered", False)]),
)
def test_any_lengths(batch, heads, queries, keys, variant, make):
    assert_accurate(sample(Shape(batch, *heads, queries, keys, 64), bf16, *variant), Inputs(make.device))


@property_test(batch=st.integers(1, 3), keys=st.integers(1, 1200), mask=st.sampled_from(["padding", "scattered"]))
def test_decoding_at_any_length(batch, keys, mask, make):
    assert_accurate(sample(Shape(batch, 3, 1, 1, keys, 64), bf16, mask), Inputs(make.device))


@pytest.mark.parametrize("additive", [False, True])
@pytest.mark.parametrize("capacity", [1024, 1001])
def test_decoding_reads_only_the_part_of_a_cache_that_its_mask_shows(capacity, additive, make):
    ranges = [(0, 100), (333, 700), (capacity - 1, capacity), (5, 5), (0, capacity)]
    q, k, v = qkv(make, 1, capacity, heads=3, kv_heads=1, batch=len(ranges))
    key = torch.arange(capacity, device=make.device)
    shown = torch.stack([(first <= key) & (key < end) for first, end in ranges])[:, None, None]
    mask = torch.zeros_like(shown, dtype=bf16).masked_fill(~shown, -math.inf) if additive else shown
    check(make, q, k, v, mask)
    far = torch.stack([(key < first - 16) | (key >= end + 16) for first, end in ranges])[:, None, :, None]
    spoiled = (cache.masked_fill(far, math.nan) for cache in (k, v))
    assert torch.equal(FusedSDPA.apply(q, *spoiled, mask), FusedSDPA.apply(q, k, v, mask))


@property_test(kept=st.lists(st.booleans(), max_size=4), transposed=st.booleans(), expanded=st.booleans())
def test_every_mask_shape(kept, transposed, expanded, make):
    make, full = Inputs(make.device), (2, 4, 20, 33)
    shape = [size if keep else 1 for size, keep in zip(full[4 - len(kept) :], kept, strict=True)]
    mask = (
        make.booleans(*shape[::-1]).permute(*range(len(shape))[::-1]) if transposed and shape else make.booleans(*shape)
    )
    check(make, *qkv(make, 20, 33, heads=4, batch=2), mask.expand(full) if expanded else mask)


@pytest.mark.parametrize(("queries", "keys"), [(5, 2), (2, 5), (1, 9)])
def test_the_causal_corner_is_top_left(queries, keys, make):
    q, k, v = qkv(make, queries, keys)
    triangle = torch.ones(queries, keys, dtype=torch.bool, device=make.device).tril()
    torch.testing.assert_close(attention(q, k, v, is_causal=True), plain(q, k, v, triangle), atol=0.02, rtol=0)
    assert torch.equal(attention(q, k, v, is_causal=True)[:, :, 0], v[:, :, 0])


@pytest.mark.parametrize("queries", [8, 40])
def test_a_row_that_sees_nothing_gives_zeros(queries, make):
    q, k, v = qkv(make, queries, 300, heads=1, kv_heads=1)
    mask = torch.ones(queries, 300, dtype=torch.bool, device=make.device)
    mask[4:8] = False
    for form in (mask, torch.zeros_like(mask, dtype=fp32).masked_fill(~mask, -math.inf)):
        result = attention(q, k, v, form)
        assert not result[:, :, 4:8].any() and result[:, :, :4].all()


@pytest.mark.parametrize("queries", [3, 40])
def test_special_values_land_where_torch_puts_them(queries, make):
    q, k, v = qkv(make, queries, 300, heads=5, kv_heads=5)
    q[0, 0, 1, 5], k[0, 1, 299, 0], v[0, 2, 7, 3], k[0, 3, 4, 1] = math.nan, math.nan, math.nan, math.inf
    check(make, q / 8, k, v)


def test_huge_scores_do_not_overflow(make):
    q, k, v = qkv(make, 40, 130)
    check(make, q * 1e15, k * 1e15, v)


@pytest.mark.slow
@pytest.mark.parametrize("shape", [(1, 65536, 10, 16), (65536, 1, 10, 16)])
def test_more_heads_than_a_grids_second_axis_holds(shape, make, backend):
    if backend == "emulator":
        pytest.skip("takes minutes; its grids have only the first axis")
    x = make.normal(*shape, dtype=bf16)
    check(make, x, x, x)


@pytest.mark.parametrize("causal", [False, True])
def test_offsets_beyond_32_bits(causal, make):
    tensors = qkv(make, 3, 3)
    assert torch.equal(attention(*map(far_apart, tensors), is_causal=causal), attention(*tensors, is_causal=causal))


def test_a_strided_last_axis(make):
    q, k, v = qkv(make, 40, 50)
    check(make, q.mT.contiguous().mT, k.mT.contiguous().mT, v[..., :1].expand_as(v), None, 0.0, True)


@pytest.mark.parametrize(
    "shapes",
    [
        [(20, 64), (30, 64), (30, 64)],
        [(1, 1, 20, 64), (2, 3, 30, 64), (2, 3, 30, 64)],
        [(2, 3, 20, 64), (30, 64), (3, 30, 64)],
        [(2, 1, 2, 2, 20, 64), (3, 1, 1, 30, 64), (1, 2, 30, 64)],
    ],
)
def test_leading_axes_broadcast(shapes, make):
    arguments = [make.normal(*shape, dtype=bf16) for shape in shapes]
    assert_accurate(Sample("broadcast", attention, plain, lambda m: (*arguments, None, 0.0, True)), make)


def test_enable_gqa_lets_keys_and_values_differ_in_heads(make):
    q, k, _ = qkv(make, 20, 30, heads=6, kv_heads=2)
    v = make.normal(1, 3, 30, 64, dtype=bf16)
    expected = attention(q, k.repeat_interleave(3, 1), v.repeat_interleave(2, 1), is_causal=True)
    assert torch.equal(attention(q, k, v, is_causal=True, enable_gqa=True), expected)


@pytest.mark.parametrize(
    "shape",
    [Shape(0, 2, 2, 3, 4, 8), Shape(1, 0, 0, 3, 4, 8), Shape(1, 2, 2, 0, 4, 8), Shape(1, 2, 2, 3, 0, 8)],
    ids=str,
)
def test_empty_tensors(shape, make):
    assert_accurate(sample(shape, bf16), make)


def test_heads_without_channels_average_the_values(make):
    q, k, v = qkv(make, 3, 5)
    torch.testing.assert_close(attention(q[..., :0], k[..., :0], v), v.mean(2, keepdim=True).expand(1, 2, 3, 64))


def test_the_result_keeps_a_transposed_layout(make):
    q, k, v, *_ = sample(Shape(2, 4, 2, 20, 20, 64), bf16).arguments(make)
    assert FusedSDPA.apply(q, k, v, None, 0.0, True).transpose(1, 2).is_contiguous()


def test_one_program_serves_a_growing_cache(make):
    with recorded(events.Launched) as launches:
        for keys in (1, 2, 17, 64, 1001):
            attention(*qkv(make, 1, keys, heads=3, kv_heads=1), make.booleans(1, 1, 1, keys), enable_gqa=True)
    assert len({launch.build for launch in launches}) == 1


def test_gaudis_switches_are_accepted(make):
    q, k, v = qkv(make, 20, 20)
    expected = FusedSDPA.apply(q, k, v, None, 0.0, True)
    assert torch.equal(FusedSDPA.apply(q, k, v, None, 0.0, True, None, "FAST", False, None, "None"), expected)


def test_a_few_queries_need_few_programs():
    with recorded(events.Launched) as launches:
        for queries in range(1, 17):
            check(Inputs("cpu"), *qkv(Inputs("cpu"), queries, 300))
    assert len({launch.build for launch in launches}) == 5


def test_a_float64_mask_and_a_tensor_for_the_scale(make):
    tensors, mask = qkv(make, 20, 30), make.normal(20, 30)
    mask[3], mask[4, 5:] = torch.finfo(fp32).min, -math.inf
    wide = mask.double().index_fill(0, torch.tensor(3, device=make.device), torch.finfo(torch.float64).min)
    assert torch.equal(attention(*tensors, wide, scale=torch.tensor(0.25)), attention(*tensors, mask, scale=0.25))
