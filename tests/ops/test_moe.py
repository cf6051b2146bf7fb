"""`mixture_of_experts`, as Gaudi's operator and in `functional`."""

import dataclasses
import math

import pytest
import torch
from hypothesis import strategies as st
from torch import Tensor
from torch.nn import functional as nn

from _hpex_kernels.moe.problem import MOST_EXPERTS, Sizes
from helpers import assert_accurate, far_apart, property_test, recorded
from hpex_hidet import functional, hpu
from hpex_hidet._cases.case import DTYPES, Inputs, labelled
from hpex_hidet._ops.moe.cases.samples import SAMPLES, sample
from hpex_hidet._runtime import events, plans
from hpex_hidet.gaudi import _operators
from schedules import assert_no_spills, emulated, run_every_schedule, run_schedule

_operators.install()

operator, mixture = torch.ops.hpu.mixture_of_experts, functional.mixture_of_experts
fp32, bf16, fp16 = DTYPES
TINY, MEASURED = (
    labelled(SAMPLES, "3 tokens to 2 of 4 experts of 40 x 24, bf16, silu, permuted"),
    labelled(SAMPLES, "70 tokens to 3 of 2 experts of 48 x 88, fp16, relu, fused, measured"),
)


def by_function(case):
    return dataclasses.replace(case, function=mixture)


def test_each_overload_takes_gaudis_keywords_and_gives_the_formula(make):
    x, ids, weights, w12, w3 = MEASURED.arguments(make)
    w1, w2 = w12.chunk(2, -1)
    gated = nn.relu(x.float() @ w1.float()) * (x.float() @ w2.float())
    shares = torch.stack([(weights.float() * (ids == expert)).sum(1) for expert in range(len(w3))])
    expected = (gated @ w3.float() * shares[..., None]).sum(0)

    common = {"hidden_states": x, "expert_routing_table": ids + 5, "router_weights": weights, "w3": list(w3)}
    common |= {"permuted_weights": False, "activation": "relu", "experts_min": 5, "experts_max": 6}
    apart, fused = {"w1": list(w1), "w2": list(w2), **common}, {"w12": list(w12), **common}
    y = operator.default(**apart)
    torch.testing.assert_close(y.float(), expected, rtol=0, atol=2e-3 * expected.abs().max().item())
    for same in (operator(**apart), operator(**fused), operator.fused_weights(**fused)):
        assert torch.equal(same, y)
    for overload, arguments in ((operator.fp8_measurement, apart), (operator.fp8_measurement_fused_weights, fused)):
        same, amax = overload(**arguments, measurement_mode=True)
        assert torch.equal(same, y)
        torch.testing.assert_close(amax, gated.amax((1, 2)), rtol=1e-3, atol=0)
        same, amax = operator(**arguments, measurement_mode=False)
        assert torch.equal(same, y)
        assert torch.equal(amax, gated.new_zeros(2))


def test_the_measure_keeps_its_sign_and_a_nan(make):
    x, ids, weights, w12, w3 = MEASURED.arguments(make)
    x, w12 = x.abs(), w12.abs()
    w12[0, :, 88:].neg_()
    w12[1, 3, 87] = math.nan
    (_, amax), (_, expected) = (call(x, ids, weights, w12, w3) for call in (MEASURED.function, MEASURED.reference))
    assert amax[0] < 0
    torch.testing.assert_close(amax, expected, rtol=2e-3, atol=0, equal_nan=True)


WILD_IDS = st.sampled_from([-1, -(2**63), 2**63 - 1, 2**31, 2**32, 2**32 + 1, -(2**32), 1024])


@property_test(
    tokens=st.sampled_from([0, 1, 2, 7, 70]),
    top_k=st.integers(0, 4),
    experts=st.sampled_from([1, 2, 5]),
    widths=st.tuples(*[st.sampled_from([8, 24, 72, 0])] * 2),
    table=st.lists(st.integers(0, 5) | WILD_IDS, min_size=1, max_size=9),
)
def test_any_sizes_and_any_ids(tokens, top_k, experts, widths, table, make):
    case = sample(Sizes(tokens, top_k, experts, *widths), bf16)

    def arguments(make):
        x, ids, weights, *stacks = case.arguments(make)
        ids = ids.new_tensor(table)[make.integers(tokens, top_k, below=len(table))]
        return x, ids, weights.masked_fill((ids < 0) | (ids >= experts), math.nan), *stacks

    assert_accurate(dataclasses.replace(by_function(case), arguments=arguments), Inputs(make.device))


def test_an_expert_with_no_tokens_is_never_read_and_a_nan_stays_in_its_token(make):
    x, ids, weights, *stacks = labelled(
        SAMPLES, "150 tokens to 2 of 3 experts of 136 x 200, bf16, silu, permuted"
    ).arguments(make)
    ids = ids % 2 * 2
    expected = mixture(x, ids, weights, *stacks)
    x[7, 5] = expected[7] = math.nan
    for stack in stacks:
        stack[1] = math.nan
    torch.testing.assert_close(mixture(x, ids, weights, *stacks), expected, rtol=0, atol=0, equal_nan=True)


def test_the_bits_do_not_depend_on_the_order_of_threads():
    case, results = sample(Sizes(1100, 4, 2, 8, 8), bf16), []  # several routing blocks, and several bands an expert
    for order in (1, 2):
        with plans.override(host=plans.emulator("sm_90", order)):
            results.append(case.function(*case.arguments(Inputs("cpu"))))
    assert torch.equal(*results)
    with plans.override(host=plans.emulator("sm_90")):
        assert_accurate(case, Inputs("cpu"))


def test_many_experts_take_one_program_and_no_copy():
    make = Inputs("cuda" if torch.cuda.is_available() else "cpu")  # the emulator copies every tensor
    x, ids, weights, *stacks = sample(Sizes(9, 8, 256, 16, 8), bf16).arguments(make)
    lists = [[matrix.clone() for matrix in stack] for stack in stacks]
    with recorded(events.Launched) as launches, torch.profiler.profile() as profile:
        y = mixture(x, ids, weights, *lists)
    assert len(launches) == 1
    assert not {"aten::copy_", "aten::cat", "aten::item"} & {event.name for event in profile.events()}
    assert torch.equal(y, mixture(x, ids, weights, *stacks))


@pytest.mark.slow
def test_the_most_experts(make):
    assert_accurate(sample(Sizes(40, 8, MOST_EXPERTS, 8, 8), bf16), make)
    with pytest.raises(ValueError, match="must have from 1 to 1024 experts, got 1025"):
        mixture(*sample(Sizes(1, 1, MOST_EXPERTS + 1, 8, 8), bf16).arguments(make))
    with pytest.raises(ValueError, match="must have from 1 to 1024 experts, got 0"):
        mixture(*TINY.arguments(make)[:3], [], [], [])


LAYOUTS = {
    "dense": lambda x: x,
    "transposed": lambda x: x.mT.contiguous().mT,
    "rows apart": lambda x: torch.cat([x, x], -1)[..., : x.shape[-1]],
    "columns apart": lambda x: x.repeat_interleave(2, -1)[..., ::2],
    "one row for all": lambda x: x[..., :1, :].expand_as(x),
    "the first for all": lambda x: x[:1].expand_as(x),
}


def laid_out(case, changes):
    def arguments(make):
        return [change(x) for change, x in zip(changes, case.arguments(make), strict=True)]

    return dataclasses.replace(case, arguments=arguments)


@pytest.mark.slow
@property_test(layouts=st.lists(st.sampled_from(list(LAYOUTS)), min_size=6, max_size=6))
def test_any_layout(layouts, make):
    assert_accurate(laid_out(by_function(TINY), [LAYOUTS[name] for name in layouts]), Inputs(make.device))


def test_experts_of_unlike_strides_int32_ids_and_strides_beyond_32_bits(make):
    x, ids, weights, gate, up, down = TINY.arguments(make)
    expected = mixture(x, ids, weights, gate, up, down)
    unlike = [change(matrix) for change, matrix in zip(list(LAYOUTS.values()), up, strict=False)]
    assert torch.equal(mixture(far_apart(x), ids.int(), weights, gate, unlike, down), expected)
    gate, up, down = gate[:1, :8, :8], up[:1, :8, :8], down[:1, :8, :8]
    if make.device.type == "cpu":  # where untouched pages take no memory
        routed = x[:, :8], ids * 0, weights
        assert torch.equal(mixture(*routed, far_apart(gate), up, far_apart(down)), mixture(*routed, gate, up, down))


def test_autocast_casts_as_for_linear(make):
    x, ids, weights, *stacks = TINY.arguments(make)
    with torch.autocast(make.device.type, bf16):
        y = mixture(x.float(), ids, weights, *(stack.float() for stack in stacks))
    assert torch.equal(y, mixture(x, ids, weights, *stacks))


def test_float64_takes_the_reference(monkeypatch):
    arguments = [x.double() if x.is_floating_point() else x for x in MEASURED.arguments(Inputs("cpu"))]
    monkeypatch.delenv("HPEX_HIDET_STRICT")
    with pytest.warns(UserWarning, match="no float64 kernels"):
        torch.testing.assert_close(MEASURED.function(*arguments), MEASURED.reference(*arguments), rtol=0, atol=0)


def test_traces_as_one_graph_for_any_number_of_tokens():
    def both(x, ids, weights, *stacks):
        lists = [stack.unbind() for stack in stacks]
        return mixture(x, ids, weights, *stacks), operator(x, ids, weights, *lists, True, "silu", 0, 3)

    make = Inputs("cuda" if torch.cuda.is_available() else "cpu")
    compiled = torch.compile(both, backend="aot_eager", fullgraph=True)
    for tokens in (3, 5):  # the second is traced with a symbolic size
        arguments = sample(Sizes(tokens, 2, 4, 40, 24), bf16).arguments(make)
        torch.testing.assert_close(compiled(*arguments), both(*arguments), rtol=0, atol=0)


@pytest.mark.filterwarnings("error:.*without an HPU graph")
def test_an_hpu_graph_replays_with_other_routes():
    make = Inputs("cuda" if torch.cuda.is_available() else "cpu")
    x, ids, weights, *stacks = TINY.arguments(make)
    graph = hpu.HPUGraph()
    with hpu.graph(graph):
        y = mixture(x, ids, weights, *stacks)
    ids.copy_(3 - ids)
    graph.replay()
    assert torch.equal(y, mixture(x, ids, weights, *stacks))


@pytest.mark.parametrize(
    "case",
    [
        pytest.param(TINY, marks=pytest.mark.slow),
        labelled(SAMPLES, "150 tokens to 2 of 3 experts of 136 x 200, bf16, silu, permuted"),
    ],
    ids=lambda case: case.label,
)
def test_the_default_cuda_programs_fit_their_registers(case):
    assert_no_spills(run_schedule(case, lambda space: space[0], [plans.emulator("sm_90", 1)]), "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        sample(Sizes(40, 2, 2, 40, 72), fp32, "gelu", permuted=False, measured=True),
        sample(Sizes(40, 2, 2, 33, 19), bf16, "gelu", permuted=False, fused=True),
        laid_out(
            sample(Sizes(3, 2, 4, 40, 24), fp16),
            [lambda x: torch.cat([x[:, :1], x], 1)[:, 1:], Tensor.clone, Tensor.float, *[Tensor.clone] * 3],
        ),
    ],
    ids=["float32", "odd widths", "misaligned, with float32 router weights"],
)
def test_other_problems(case, make):
    assert_accurate(case, make)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [sample(Sizes(20, 2, 3, 264, 136), bf16), sample(Sizes(300, 2, 2, 264, 136), bf16, permuted=False)],
    ids=["few rows", "many rows"],
)
def test_every_cuda_schedule(case):
    assert_no_spills(run_every_schedule(case, emulated("sm_90")), "sm_90")
