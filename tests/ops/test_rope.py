import math

import pytest
import torch
from hypothesis import strategies as st

from helpers import assert_accurate, far_apart, property_test, recorded, views
from hpex_hidet._cases.case import Inputs, Sample
from hpex_hidet._ops.rope.cases import SAMPLES, pairwise, plain_v2, v1, v2, v3, with_learned_tables
from hpex_hidet._runtime import events
from hpex_hidet.gaudi._operators.rope import rotary_pos_embedding_backward
from hpex_hidet.kernels import apply_rotary_pos_emb
from hpex_hidet.kernels.RotaryPosEmbeddingHelper import apply_rotary_pos_emb_bwd
from stand_in_card import Card

fp32, bf16, fp16 = torch.float32, torch.bfloat16, torch.float16


def test_worked_examples(make):
    p, cos, sin = torch.tensor([[1.0, 2, 3, 4], [10, 20, 30, 40], [100, 200, 300, 400]], device=make.device)
    assert apply_rotary_pos_emb(p, cos, sin).tolist() == [10 - 300, 40 - 800, 90 + 300, 160 + 800]
    assert pairwise(p, cos, sin).tolist() == [10 - 200, 40 + 200, 90 - 1200, 160 + 1200]
    cache = torch.tensor([[[10.0, 100.0]]], device=make.device)
    assert v3(p.view(1, 1, 1, 4), cache).flatten().tolist() == [10 - 200, 20 + 100, 3, 4]


@property_test(view=views(st.lists(st.integers(1, 4), max_size=5)), data=st.data())
def test_any_layout_and_broadcast(view, data, make):
    make = Inputs(make.device)
    p = view(make, 128, bf16)

    def table():
        sizes = [data.draw(st.sampled_from([1, size])) for size in p.shape[:-1]]
        return make.normal(*sizes[data.draw(st.integers(0, len(sizes))) :], 128, dtype=bf16)

    cos, sin = table(), table()
    assert_accurate(Sample("view", v2, plain_v2, lambda m: (p, cos, sin, None), gradients=(0,)), make)


def test_each_sequence_has_its_own_positions(make):
    p, cos, sin = make.normal(2, 3, 4, 64).requires_grad_(), make.normal(1, 1, 11, 64), make.normal(1, 1, 11, 64)
    ids, grad = torch.tensor([[0, 1, 2, 3], [7, 8, 9, 10]], device=make.device), make.normal(2, 3, 4, 64)
    together = v2(p, cos, sin, ids.int())
    (dp,) = torch.autograd.grad(together, p, grad)
    for b, first in enumerate((0, 7)):
        tables = cos[0, :, first : first + 4], sin[0, :, first : first + 4]
        torch.testing.assert_close(together[b], apply_rotary_pos_emb(p[b], *tables))
        torch.testing.assert_close(dp[b], apply_rotary_pos_emb_bwd(grad[b], *tables))
    assert torch.equal(v2(p, cos, sin, ids[1:])[1], together[1])


@pytest.mark.parametrize("position", [11, -1, 2**40])
def test_a_position_outside_the_table(position, make, backend):
    p, cos, sin = make.normal(1, 3, 2, 64), make.normal(1, 1, 11, 64), make.normal(1, 1, 11, 64)
    ids = torch.tensor([[10, position]], device=make.device)
    if backend == "cpu":
        with pytest.raises(IndexError, match=f"position_ids .* from 0 to 10, got {position}"):
            v2(p, cos, sin, ids)
    else:
        result = v2(p, cos, sin, ids)
        assert result[:, :, 0].isfinite().all() and result[:, :, 1].isnan().all()


def test_v1_takes_the_first_rows_of_a_longer_table(make):
    p, cos, sin = make.normal(4, 2, 32), make.normal(9, 1, 32), make.normal(9, 1, 32)
    assert torch.equal(v1(p, cos, sin, 0), v1(p, cos[:4], sin[:4], 0))


def test_v3_reshapes_its_cache(make):
    p, cache = make.normal(2, 1, 3, 8), make.normal(1, 2, 4, 2)
    assert torch.equal(apply_rotary_pos_emb(p, cache), v3(p, cache[0]))


@pytest.mark.parametrize(
    ("dtypes", "result"), [((bf16, bf16, fp32), fp32), ((fp32, fp16, fp16), fp32), ((fp16, bf16, bf16), fp16)]
)
def test_result_dtype(dtypes, result):
    assert apply_rotary_pos_emb(*(torch.empty(2, 8, dtype=dtype, device="meta") for dtype in dtypes)).dtype == result


def test_the_result_keeps_a_transposed_layout(make):
    p, table = make.normal(2, 5, 3, 64).transpose(1, 2), make.normal(5, 64)
    assert apply_rotary_pos_emb(p, table, table).stride() == p.stride()


def test_special_values_land_where_torch_puts_them(make):
    p, cos, sin = (make.normal(4, 128, dtype=bf16) for _ in range(3))
    p[0, 1], p[1, 70], cos[2, 3], sin[1, 6] = math.nan, math.inf, -math.inf, 0
    assert_accurate(Sample("special", v2, plain_v2, lambda m: (p, cos, sin, None), gradients=(0,)), make)


@pytest.mark.parametrize("shape", [(0, 3, 4, 8), (2, 3, 0, 8), (2, 3, 4, 0)])
def test_empty_tensors(shape, make):
    p, table = make.normal(*shape).requires_grad_(), make.normal(1, 1, 5, shape[-1])
    v2(p, table, table, make.integers(shape[0], shape[2], below=5)).sum().backward()
    assert p.grad.shape == shape


def test_offsets_beyond_32_bits(make):
    p, cos, sin = make.normal(1, 2, 3, 64, dtype=bf16), make.normal(3, 64, dtype=bf16), make.normal(3, 64, dtype=bf16)
    ids = torch.tensor([[2, 0, 1]], device=make.device)
    assert torch.equal(v2(far_apart(p), far_apart(cos), sin, ids), v2(p, cos, sin, ids))


@pytest.mark.parametrize("table", [(4, 1, 5, 64), (2, 1, 5, 128)], ids=str)
def test_v2_cuts_nothing_from_a_table_that_does_not_fit(table, make):
    with pytest.raises(ValueError, match="cos must"):
        v2(make.normal(2, 4, 5, 64), make.normal(*table), make.normal(*table), None)


@pytest.mark.slow
@pytest.mark.parametrize("sample", [one for one in SAMPLES if one.gradients == (0,)], ids=lambda sample: sample.label)
def test_the_tables_of_every_form_get_their_gradients(sample, make):
    assert_accurate(with_learned_tables(sample), make)


@pytest.mark.slow
@pytest.mark.parametrize("sample", [one for one in SAMPLES if one.gradients != (0,)], ids=lambda sample: sample.label)
def test_the_tables_programs_pass_the_check_at_first_use(sample, start_process, monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_STRICT", "1")
    start_process(Card())
    with recorded(events.Checked) as checked:
        assert_accurate(sample, Inputs("cpu"))
    assert len(checked) == 3


def test_learned_frequencies_get_their_gradient(make):
    p, weights = make.normal(2, 3, 4, 64), make.normal(2, 3, 4, 64)
    ids = torch.tensor([[0, 1, 1, 3], [7, 1, 3, 10]], device=make.device)

    def turned_by(rotate):
        def loss(frequencies):
            angles = torch.outer(torch.arange(11, device=make.device), frequencies).repeat(1, 2)[None, None]
            return rotate(p.to(angles.dtype), angles.cos(), angles.sin(), ids) * weights

        return loss

    sample = Sample("learned", turned_by(apply_rotary_pos_emb), turned_by(plain_v2), lambda m: [m.normal(32)], (0,))
    assert_accurate(sample, make)


@pytest.mark.parametrize(
    ("p", "cos", "sin"),
    [
        ((3, 7, 5), (3, 1, 5), (7, 1)),
        ((9, 31), (), ()),
        ((), (), ()),
        ((2,) * 8, (2, 1) * 4, (2, 1) * 4),
        ((0, 3), (3,), (3,)),
    ],
    ids=["unlike tables", "one row for all", "one row", "nine axes", "empty"],
)
def test_a_tables_gradient_sums_over_its_broadcast(p, cos, sin, make):
    tensors = [make.normal(*shape, 128, dtype=bf16) for shape in (p, cos, sin)]
    assert_accurate(Sample("broadcast", v2, plain_v2, lambda m: (*tensors, None), gradients=(1, 2)), make)


def test_p_may_change_in_place_unless_a_table_learns(make):
    p, table = make.normal(4, 128, dtype=bf16).requires_grad_(), make.normal(4, 128, dtype=bf16)
    y = apply_rotary_pos_emb(copy := p.clone(), table, table)
    copy.zero_()
    y.backward(table)
    assert torch.equal(p.grad, apply_rotary_pos_emb_bwd(table, table, table))


WAYS_IN = {
    "V1 by rows": (lambda p, cos, sin: v1(p, cos, sin, 1), (5, 1, 1, 8)),
    "V1 by channels": (lambda p, cos, sin: v1(p, cos, sin, 2), (3, 1, 1, 11)),
    "V2": (lambda p, cos, sin: v2(p, cos, sin, torch.tensor([[4, 0]], dtype=torch.int32)), (1, 1, 5, 8)),
    "V3": (lambda p, cos, sin: v3(p, cos * sin), (5, 2, 3, 2)),
    "a cache": (lambda p, cos, sin: apply_rotary_pos_emb(p, cos * sin), (5, 3, 2)),
    "an offset": (lambda p, cos, sin: apply_rotary_pos_emb(p, cos, sin, None, 1), (5, 1, 1, 8)),
    "transposed": (lambda p, cos, sin: rotary_pos_embedding_backward(p, sin, cos, None, 0, 1), (2, 8)),
}


@pytest.mark.filterwarnings("ignore:.*float64")
@pytest.mark.parametrize("way", WAYS_IN)
def test_table_gradients_match_finite_differences(way, monkeypatch):
    monkeypatch.delenv("HPEX_HIDET_STRICT")
    (function, table), make = WAYS_IN[way], Inputs("cpu")
    tensors = [make.normal(*shape).double().requires_grad_() for shape in ((3, 2, 2, 8), table, table)]
    assert torch.autograd.gradcheck(function, tensors, fast_mode=True)


@pytest.mark.slow
@pytest.mark.parametrize("way", WAYS_IN)
def test_compiled_calls_give_the_same_table_gradients(way):
    (function, table), make = WAYS_IN[way], Inputs("cpu")
    p, *tables = make.normal(3, 2, 2, 8), make.normal(*table).requires_grad_(), make.normal(*table).requires_grad_()
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    torch.testing.assert_close(*(torch.autograd.grad(each(p, *tables), tables, p) for each in (compiled, function)))
