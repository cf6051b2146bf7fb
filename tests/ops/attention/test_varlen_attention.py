"""`varlen_attn`: packed sequences, and caches in slots or pages."""

import inspect
import itertools
import math

import pytest
import torch
from hypothesis import strategies as st
from torch.nn.attention import varlen as torchs

from helpers import assert_accurate, far_apart, property_test, recorded
from hpex_hidet import hpu
from hpex_hidet._cases.case import DTYPES, Inputs, Sample
from hpex_hidet._ops.attention.cases.varlen import CAUSAL, Batch, operands, ours, plain, sample
from hpex_hidet._ops.attention.varlen import output_op
from hpex_hidet._runtime import events, plans
from hpex_hidet.functional import varlen_attn
from schedules import assert_no_spills, emulated, run_every_schedule, run_schedule, run_two_schedules

fp32, bf16, fp16 = DTYPES
PAGED = Batch([1, 1, 1], [300, 17, 130], page_size=16)
PROMPTS = Batch([70, 1, 0, 35], [70, 9, 5, 20])
windows = st.tuples(*[st.sampled_from([-1, 0, 3, 70])] * 2)


def check(make, arguments, **options):
    functions = (lambda *given, attend=attend: attend(*given, **options) for attend in (ours, plain))
    assert_accurate(Sample("varlen", *functions, lambda make: arguments), make)


@pytest.mark.skipif(torch.__version__ < "2.13", reason="torch added arguments up to 2.13")
def test_the_signature_is_torchs():
    def outline(function):
        return [(one.name, one.kind, one.default) for one in inspect.signature(function).parameters.values()]

    assert outline(varlen_attn) == outline(torchs.varlen_attn)[: len(outline(varlen_attn))]


@pytest.mark.parametrize("window", [(-1, -1), CAUSAL, (2, 1)])
@pytest.mark.parametrize("held", [{}, {"spare": 3}, {"page_size": 4}], ids=str)
def test_the_reference_is_the_formula(held, window):
    batch, (left, right) = Batch([3, 5], [9, 4], head=8, **held), (99 if side < 0 else side for side in window)
    q, k, v, cu_seq_q, cu_seq_k, *_, table = arguments = operands(batch, torch.float64, Inputs("cpu"))
    out, lse = plain(*arguments, window_size=window, lse=True)
    for sequence, (queries, keys) in enumerate(zip(batch.queries, batch.keys, strict=True)):
        for i, head in itertools.product(range(queries), range(4)):
            token, seen = cu_seq_q[sequence] + i, [j for j in range(keys) if -left <= j - (i + keys - queries) <= right]
            at = torch.tensor(seen, dtype=torch.long)
            place = (cu_seq_k[sequence] + at,) if table is None else (table[sequence, at // 4], at % 4)
            scores = k[*place, head // 2] @ q[token, head] / math.sqrt(8)
            torch.testing.assert_close(out[token, head], scores.softmax(0) @ v[*place, head // 2])
            torch.testing.assert_close(lse[head, token], scores.logsumexp(0))


@property_test(
    lengths=st.lists(st.tuples(st.integers(0, 1), st.integers(0, 500)), min_size=1, max_size=4),
    page_size=st.sampled_from([1, 7, 16, 256]),
    window=windows,
    splits=st.sampled_from([None, 2, 9]),
)
def test_decoding_from_any_pages(lengths, page_size, window, splits, make):
    batch = Batch(*zip(*lengths, strict=True), page_size=page_size)
    assert_accurate(sample(batch, bf16, window_size=window, num_splits=splits), Inputs(make.device))


@property_test(
    lengths=st.lists(st.tuples(st.integers(0, 100), st.integers(0, 300)), max_size=3),
    held=st.sampled_from([{"page_size": 1}, {"page_size": 48}, {"spare": 5}]),
    window=windows,
)
def test_prompts_beside_lone_queries(lengths, held, window, make):
    batch = Batch(*zip(*lengths, (20, 31), (1, 40), strict=True), **held)
    assert_accurate(sample(batch, bf16, window_size=window), Inputs(make.device))


@property_test(lengths=st.lists(st.tuples(st.integers(0, 60), st.integers(0, 90)), max_size=3), window=windows)
def test_training_at_any_lengths(lengths, window, make):
    batch = Batch(*zip(*lengths, (20, 31), strict=True))
    assert_accurate(sample(batch, bf16, trains=True, window_size=window, lse=True), Inputs(make.device))


@pytest.mark.slow
@pytest.mark.parametrize("splits", [None, 1, 2])
def test_training_on_short_sequences(splits, make):
    assert_accurate(sample(Batch([3, 4], [40, 4]), fp32, trains=True, scale=0.3, num_splits=splits), make)


@pytest.mark.parametrize(
    "batch", [PAGED, Batch([40, 1], [90, 33], page_size=16), Batch([40, 1], [90, 33], spare=20)], ids=str
)
def test_nothing_past_a_sequences_keys_is_read(batch, make):
    q, k, v, cu_seq_q, cu_seq_k, *rest, table = operands(batch, bf16, make)
    is_used = torch.zeros(k.shape[:-2], dtype=torch.bool, device=make.device)
    for sequence, length in enumerate(batch.keys):
        at = torch.arange(length, device=make.device)
        is_used[(cu_seq_k[sequence] + at,) if table is None else (table[sequence, at // 16], at % 16)] = True
    spoiled = (pool.where(is_used[..., None, None], math.nan) for pool in (k, v))
    rest = cu_seq_q, cu_seq_k, *rest, table
    assert torch.equal(ours(q, *spoiled, *rest), ours(q, k, v, *rest))


@pytest.mark.parametrize("batch", [PAGED, PROMPTS], ids=str)
def test_tokens_of_no_sequence_give_zeros_on_every_call(batch, make):
    q, *rest = operands(batch, bf16, make)
    padded = torch.cat([q, torch.full_like(q[:2], math.nan)])
    for _ in range(3):
        out = ours(padded, *rest)
        assert torch.equal(out[:-2], ours(q, *rest)) and not out[-2:].any()
        out.fill_(1)


def test_one_split_makes_a_sequence_independent_of_its_batch(make):
    q, k, v, cu_seq_q, _, max_q, max_k, used, table = operands(
        Batch([1, 90, 30], [700, 90, 400], page_size=16), bf16, make
    )
    together = ours(q, k, v, cu_seq_q, None, max_q, max_k, used, table, window_size=(300, 0), num_splits=1)
    for i, (first, end) in enumerate(itertools.pairwise(cu_seq_q.tolist())):
        alone = q[first:end], k, v, cu_seq_q[i : i + 2] - first, None, end - first, int(used[i]), used[i : i + 1]
        assert torch.equal(ours(*alone, table[i : i + 1], window_size=(300, 0), num_splits=1), together[first:end])


def test_pages_are_read_in_place_at_any_strides(make):
    q, k, v, *rest, table = operands(Batch([1, 1], [20, 9], page_size=16), bf16, make)
    heads_first = v.transpose(1, 2).contiguous().transpose(1, 2)
    check(make, (q, far_apart(k, 0), heads_first, *rest, table.mT.contiguous().mT))


FAULTS = {
    "a page past the pool": (8, (0, 1), 10**6, "block_table must name pages from 0 to 30, got 1000000 for sequence 0"),
    "a negative page": (8, (2, 8), -1, "block_table must name pages .* got -1 for sequence 2"),
    "too many keys": (7, 1, 2**31 - 1, "seqused_k must be from 0 to 320 for sequence 1"),
    "too few keys": (7, 1, -(2**31), "seqused_k must be from 0"),
    "queries past the end": (3, 3, 99, "cu_seq_q must hold values from 0 to 3, got 99"),
    "queries before the start": (3, 0, -5, "cu_seq_q must hold values from 0 to 3, got -5"),
    "a boundary that goes back": (3, 3, 0, "cu_seq_q must not decrease"),
    "more than max_q": (3, 1, 0, "max_q must be at least the longest sequence's 2 queries, got 1"),
}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_bad_integer_raises_on_the_cpu_and_is_clamped_on_a_gpu(fault, make, backend):
    (position, index, value, message), arguments = FAULTS[fault], operands(PAGED, bf16, make)
    for _ in range(2):  # so that the bad call takes a shortcut
        ours(*arguments)
    arguments[position][index] = value
    if backend == "cpu":
        with pytest.raises(ValueError, match=message):
            ours(*arguments)
    else:
        check(make, arguments)


@pytest.mark.parametrize("splits", [None, 1])
def test_bad_boundaries_of_prompts(splits, make, backend):
    q, k, v, cu_seq_q, cu_seq_k, _, *rest = operands(PROMPTS, bf16, make)
    cu_seq_k[0], cu_seq_k[2], cu_seq_k[4] = -9, 3, 10**9
    if backend == "cpu":
        with pytest.raises(ValueError, match="cu_seq_k must not decrease"):
            ours(q, k, v, cu_seq_q, cu_seq_k, 70, *rest, num_splits=splits)
    else:
        check(make, (q, k, v, cu_seq_q, cu_seq_k, 50, *rest), window_size=CAUSAL, num_splits=splits)


@pytest.mark.parametrize(("queries", "keys"), [(0, 5), (30, 0), (None, None)])
def test_empty_batches(queries, keys, make):
    q, k, v, cu_seq_q, cu_seq_k, *rest = operands(Batch([queries or 0], [keys or 0]), fp32, make)
    boundaries = (cu_seq_q[:1], cu_seq_k[:1]) if queries is None else (cu_seq_q, cu_seq_k)
    out = ours(q.requires_grad_(), k, v, *boundaries, *rest)
    assert out.shape == q.shape and not out.any() and not torch.autograd.grad(out.sum(), q)[0].any()


def test_autocast_and_torchs_request_for_sums(make):
    q, k, v, *rest = operands(PROMPTS, bf16, make)[:7]
    options = dict(enable_gqa=True, window_size=CAUSAL, return_aux=torchs.AuxRequest(lse=True))
    with torch.autocast(make.device.type, bf16):
        out, lse = varlen_attn(q.float(), k.float(), v, *rest, **options)
    assert torch.equal(out, varlen_attn(q, k, v, *rest, **options)[0])
    assert (lse.shape, lse.dtype) == ((4, 106), fp32)


def test_a_growing_cache_skips_the_checks_of_its_geometry(make, monkeypatch):
    *first, max_k, used, table = operands(PAGED, bf16, make)
    expected = ours(*first, max_k, used + 1, table)
    monkeypatch.setattr("hpex_hidet._ops.attention.varlen.operands.Varlen.check", None)
    assert torch.equal(ours(*first, max_k + 1, used + 1, table), expected)


@pytest.mark.parametrize("batch", [PAGED, PROMPTS], ids=str)
def test_compiles_as_one_graph_for_any_lengths(batch):
    def attend(*arguments):
        return ours(*arguments, window_size=CAUSAL, lse=True)

    torch.compiler.reset()
    compiled = torch.compile(attend, backend="aot_eager", fullgraph=True, dynamic=True)
    for more in (0, 1):
        grown = batch._replace(queries=[*batch.queries, *[1] * more], keys=[*batch.keys, *[500] * more])
        q, *rest = operands(grown, bf16, Inputs("cpu"))
        traced, eager = (function(q.requires_grad_(not batch.page_size), *rest) for function in (compiled, attend))
        torch.testing.assert_close(traced, eager)
        if q.requires_grad:
            assert torch.equal(*(torch.autograd.grad(out.sum(), q)[0] for out, _ in (traced, eager)))


@pytest.mark.filterwarnings("error:.*without an HPU graph")
def test_a_graph_replays_with_other_lengths():
    *first, used, table = operands(PAGED, bf16, Inputs("cuda" if torch.cuda.is_available() else "cpu"))
    graphed = hpu.wrap_in_hpu_graph_func(lambda used: ours(*first, used, table))
    for fewer in (0, 5, 16):
        assert torch.equal(graphed(used - fewer), ours(*first, used - fewer, table))


@pytest.mark.filterwarnings("ignore:hpex_hidet runs")
def test_float64_falls_back_with_true_gradients(monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_STRICT", "0")
    q, k, v, *rest = operands(Batch([3, 2], [4, 1], head=8), torch.float64, Inputs("cpu"))
    with recorded(events.FellBack) as fallbacks:
        tensors = [tensor.requires_grad_() for tensor in (q, k, v)]
        assert torch.autograd.gradcheck(lambda *qkv: ours(*qkv, *rest, window_size=CAUSAL), tensors, fast_mode=True)
    assert fallbacks


SCHEDULED = [
    sample(Batch([1, 2], [330, 70], 6, 2, 128, 16), bf16, window_size=CAUSAL),
    sample(Batch([70, 2], [150, 70], 2, 1, 128, 16), bf16, window_size=(90, 0), lse=True),
    *(
        sample(Batch(queries, [150, 70], 2, 1, head, **held), dtype, window_size=(90, 2), lse=head < 512)
        for queries in ([1, 3], [70, 2])
        for head, dtype, held in [
            (37, fp16, {"page_size": 5}),
            (256, bf16, {"page_size": 32}),
            (128, fp32, {"page_size": 32}),
            (512, fp32, {"spare": 1}),
        ]
    ),
]


@pytest.mark.slow
@pytest.mark.parametrize("case", SCHEDULED, ids=lambda case: case.label)
def test_schedules_are_right_and_fit_their_registers(case):
    run_two_schedules(case)
    assert_no_spills(run_two_schedules(case, emulated("sm_86")), "sm_80", "sm_90")


@pytest.mark.slow
def test_every_schedule_for_many_rows():
    assert_no_spills(run_every_schedule(SCHEDULED[1], emulated("sm_90")), "sm_90")


@pytest.mark.slow
def test_packed_prompts_use_hoppers_kernel():
    with plans.override(host=plans.emulator("sm_90a")), recorded(events.Launched) as launches:
        assert_accurate(sample(PROMPTS, bf16, window_size=CAUSAL), Inputs("cpu"))
    assert all(launch.build.is_hoppers for launch in launches) and launches


@pytest.mark.slow
@pytest.mark.parametrize(("queries", "head"), [([1, 1], 64), ([70, 2], 256)], ids=str)
def test_the_caps_and_sinks_that_continuous_batching_brings(queries, head):
    def arguments(make):
        q, k, v, cu_seq_q, _, max_q, max_k, used, table = operands(
            Batch(queries, [400, 70], 2, 1, head, 16), bf16, make
        )
        return q, k, v, cu_seq_q, None, used, table, make.normal(2) + 5, max_q, max_k, 300, 0, 0.1, 5.0, 0

    case = Sample("capped, with sinks", output_op, output_op.reference, arguments)
    run_schedule(case, lambda space: space[0])
    assert_no_spills(run_schedule(case, lambda space: space[0], [plans.emulator("sm_90")]), "sm_80", "sm_90")
