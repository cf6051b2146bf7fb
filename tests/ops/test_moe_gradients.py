"""Training through `mixture_of_experts`, its biases and its clamped gate."""

import dataclasses
import math

import pytest
import torch
from hypothesis import strategies as st
from torch.nn import functional as nn

from _hpex_kernels.lib.tiling import Tiling
from _hpex_kernels.moe.problem import MOST_EXPERTS, Sizes
from helpers import assert_accurate, property_test, recorded
from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, Inputs
from hpex_hidet._ops.moe.cases.samples import as_in_gpt_oss, biased, sample
from hpex_hidet._runtime import events, plans
from hpex_hidet.gaudi import _operators
from schedules import assert_no_spills, run_schedule
from stand_in_card import Card, our_warnings

_operators.install()

mixture = functional.mixture_of_experts
fp32, bf16, fp16 = DTYPES
SMALL = biased(Sizes(60, 2, 3, 40, 24), bf16)


def gradients(function, arguments, positions=SMALL.gradients):
    leaves = [x.detach().requires_grad_(i in positions) for i, x in enumerate(arguments)]
    y = function(*leaves)
    grad = Inputs(y.device, seed=1).normal(*y.shape, dtype=y.dtype)
    return dict(zip(positions, torch.autograd.grad(y, [leaves[i] for i in positions], grad), strict=True))


def assert_equal(found, expected):
    torch.testing.assert_close(found, expected, rtol=0, atol=0)


@property_test(
    tokens=st.sampled_from([70, 0, 1, 131]),
    top_k=st.sampled_from([2, 0, 1, 3]),
    experts=st.sampled_from([2, 1, 4]),
    widths=st.tuples(*[st.sampled_from([8, 24, 136])] * 2),
    table=st.lists(st.integers(0, 4) | st.sampled_from([-1, 2**32, -(2**63)]), min_size=1, max_size=9),
)
def test_any_sizes_and_any_ids(tokens, top_k, experts, widths, table, make):
    case = biased(Sizes(tokens, top_k, experts, *widths), bf16)

    def arguments(make):
        x, ids, weights, *rest = case.arguments(make)
        ids = ids.new_tensor(table)[make.integers(tokens, top_k, below=len(table))]
        return x, ids, weights.masked_fill((ids < 0) | (ids >= experts), math.nan), *rest

    if torch.isin(arguments(Inputs("cpu"))[1], torch.arange(experts)).any():
        assert_accurate(dataclasses.replace(case, arguments=arguments), Inputs(make.device))
    else:  # no expert has a token, and so the reference has no graph
        assert not any(grad.any() for grad in gradients(case.function, arguments(Inputs(make.device))).values())


@pytest.mark.parametrize("widths", [(8, 0), (0, 8)])
def test_with_nothing_to_multiply_the_biases_still_count(widths, make):
    assert_accurate(biased(Sizes(5, 2, 3, *widths), bf16), make)


def test_an_expert_with_no_tokens_is_never_read_and_gets_zeros(make):
    x, ids, weights, *stacks = SMALL.arguments(make)
    expected = gradients(SMALL.function, [x, ids % 2 * 2, weights, *stacks])
    for stack in stacks:
        stack[1] = math.nan
    assert_equal(gradients(SMALL.function, [x, ids % 2 * 2, weights, *stacks]), expected)
    assert not any(expected[position][1].any() for position in range(3, 9))


def test_each_gradient_is_the_same_alone_and_a_frozen_matrix_costs_no_launch(make):
    arguments = SMALL.arguments(make)
    for position, expected in gradients(SMALL.function, arguments).items():
        with recorded(events.Launched) as launches:
            assert_equal(gradients(SMALL.function, arguments, [position])[position], expected)
        assert len(launches) == (3 if position in (3, 4, 5) else 2)


def test_lists_may_be_partly_frozen_and_transposed_matrices_get_transposed_gradients(make):
    arguments = SMALL.arguments(make)
    expected = gradients(SMALL.function, arguments)
    lists = [[one.clone().requires_grad_(number != 1) for number, one in enumerate(stack)] for stack in arguments[3:]]
    lists[2] = [one.detach().T.contiguous().T.requires_grad_(one.requires_grad) for one in lists[2]]
    y = SMALL.function(*arguments[:3], *lists)
    trained = [one for listed in lists for one in listed[::2]]
    found = torch.autograd.grad(y, trained, Inputs(y.device, seed=1).normal(*y.shape, dtype=y.dtype))
    assert_equal(found, [one for position in range(3, 9) for one in expected[position][::2]])
    assert [grad.stride() for grad in found] == [one.stride() for one in trained]


def test_it_saves_only_the_first_projections(make):
    arguments, saved = SMALL.arguments(make)[:6], []
    with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
        mixture(arguments[0].requires_grad_(), *arguments[1:])
    assert [x.shape for x in saved if not any(x is given for given in arguments[1:])] == [(60, 2, 48)]


def test_a_broadcast_gradient_and_strided_tokens(make):
    def arguments(make):
        x, ids, weights, *rest = SMALL.arguments(make)
        return torch.cat([x, x], 1)[:, :40], ids.int().T.contiguous().T, weights.T.contiguous().T, *rest

    for grad in (make.normal(40, dtype=bf16), make.normal(1, dtype=bf16)):
        assert_accurate(dataclasses.replace(SMALL, arguments=arguments), make, grad.expand(60, 40))


def test_gaudis_operator_has_the_same_gradients(make):
    def apart(x, ids, weights, *stacks):
        return torch.ops.hpu.mixture_of_experts(x, ids + 4, weights, *map(list, stacks), True, "silu", 4, 6)

    arguments, positions = SMALL.arguments(make)[:6], (0, 2, 3, 4, 5)
    assert_equal(gradients(apart, arguments, positions), gradients(mixture, arguments, positions))
    assert_accurate(sample(Sizes(60, 2, 3, 40, 24), bf16, fused=True, trained=True), make)


def test_autocast_gives_float32_weights_their_gradients(make):
    def under_autocast(x, ids, weights, *rest):
        with torch.autocast(make.device.type, bf16):
            return SMALL.function(x, ids, weights, *rest)

    arguments = SMALL.arguments(make)
    wide = [x if i in (1, 2) else x.float() for i, x in enumerate(arguments)]
    expected = gradients(SMALL.function, arguments)
    assert_equal(gradients(under_autocast, wide), {i: grad.to(wide[i].dtype) for i, grad in expected.items()})


def test_a_second_derivative_raises():
    x, ids, weights, gate, up, down = SMALL.arguments(Inputs("cpu"))[:6]
    y = mixture(x.requires_grad_(), ids, weights, gate, up, down.requires_grad_())
    (dx,) = torch.autograd.grad(y.sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(dx.sum(), down)


@pytest.mark.slow
def test_the_bits_do_not_depend_on_the_order_of_threads():
    case, results = biased(Sizes(1100, 4, 3, 8, 8), bf16), []  # several routing blocks
    for order in (1, 2):
        with plans.override(host=plans.emulator("sm_90", order)):
            results.append(gradients(case.function, case.arguments(Inputs("cpu"))))
    assert_equal(*results)
    with plans.override(host=plans.emulator("sm_90")):
        assert_accurate(case, Inputs("cpu"))


@pytest.mark.slow
def test_traces_as_one_graph_for_any_number_of_tokens():
    def with_lists(x, ids, weights, gate, up, down, gate_bias, up_bias, down_bias):
        biases = {"gate_bias": gate_bias, "up_bias": up_bias.unbind(), "down_bias": down_bias}
        return mixture(x, ids, weights, gate, up.unbind(), down, **biases)

    make = Inputs("cuda" if torch.cuda.is_available() else "cpu")
    compiled = torch.compile(with_lists, backend="aot_eager", fullgraph=True)
    for tokens in (60, 61):  # the second is traced with a symbolic size
        arguments = biased(Sizes(tokens, 2, 3, 40, 24), bf16).arguments(make)
        assert_equal(gradients(compiled, arguments), gradients(SMALL.function, arguments))


@pytest.mark.filterwarnings("ignore:.*no float64 kernels")
@pytest.mark.parametrize(
    "case",
    [biased(Sizes(4, 2, 2, 3, 2), fp32, "gelu_tanh"), as_in_gpt_oss(Sizes(4, 2, 2, 3, 2), fp32)],
    ids=lambda case: case.label,
)
def test_float64_takes_the_reference_whose_gradients_are_right(case, monkeypatch):
    monkeypatch.delenv("HPEX_HIDET_STRICT")
    arguments = [x.double().requires_grad_() if x.is_floating_point() else x for x in case.arguments(Inputs("cpu"))]
    assert torch.autograd.gradcheck(case.function, arguments, fast_mode=True)


def clamped(gate, up):
    gate = gate.clamp(max=7.0)
    return gate * torch.sigmoid(1.702 * gate) * (up.clamp(-7.0, 7.0) + 1)


FORMULAS = {
    "silu": lambda gate, up: nn.silu(gate) * up,
    "relu": lambda gate, up: nn.relu(gate) * up,
    "gelu": lambda gate, up: nn.gelu(gate) * up,
    "gelu_tanh": lambda gate, up: nn.gelu(gate, approximate="tanh") * up,
    "clamped_swiglu": clamped,
}


@pytest.mark.slow
@pytest.mark.parametrize("activation", FORMULAS)
def test_each_gate_at_its_corners_and_far_out(activation):
    make = Inputs("cuda" if torch.cuda.is_available() else "cpu")
    values = torch.tensor([0.0, 0.3, 1.0, 2.5, 7.0, 7.5, 20.0, 100.0, 1e6], device=make.device)
    x = torch.cartesian_prod(*[torch.cat([values, -values])] * 2).requires_grad_()
    pick, ids = torch.eye(2, device=make.device)[:, None, None], x.new_zeros(len(x), 1, dtype=torch.long)
    y = mixture(x, ids, ids + 1.0, pick[0], pick[1], pick[0].mT, activation=activation)[:, 0]
    expected = FORMULAS[activation](*x.double().T)
    found, exact = (torch.cat([z[:, None], *torch.autograd.grad(z.sum(), x)], 1).double() for z in (y, expected))
    factors = x.detach().abs().clamp(min=1).flip(1)  # each derivative is a multiple of the other input
    assert ((found - exact).abs() <= 2e-6 * exact.abs() + 1e-6 * factors[:, [0, 0, 1]]).all()


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        as_in_gpt_oss(Sizes(9, 2, 3, 37, 51), fp32, permuted=True),
        as_in_gpt_oss(Sizes(400, 2, 2, 40, 1100), bf16),
        sample(Sizes(70, 3, 2, 33, 88), fp16, "gelu", permuted=False, trained=True, first=3),
        biased(Sizes(40, 8, MOST_EXPERTS, 8, 8), bf16),
    ],
    ids=lambda case: case.label,
)
def test_other_problems(case, make):
    assert_accurate(case, make)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [SMALL, as_in_gpt_oss(Sizes(9, 2, 3, 40, 24), bf16), as_in_gpt_oss(Sizes(60, 2, 3, 40, 24), fp32, permuted=True)],
    ids=lambda case: case.label,
)
def test_the_default_cuda_programs_fit_their_registers(case):
    assert_no_spills(run_schedule(case, lambda space: space[0], [plans.emulator("sm_90", 1)]), "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("turn", [1, 2, 3])
def test_the_other_tilings_of_the_matrices_gradients(turn):
    def pick(space):
        return space[turn if isinstance(space[0], Tiling) else 0]

    builds = run_schedule(biased(Sizes(150, 2, 3, 136, 200), bf16), pick, [plans.emulator("sm_90", turn)])
    assert_no_spills(builds, "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize("case", [SMALL, as_in_gpt_oss(Sizes(9, 2, 3, 40, 24), bf16)], ids=lambda case: case.label)
def test_the_programs_pass_their_check_at_first_use_when_few_gradients_are_wanted(case, start_process):
    start_process(Card())
    with recorded(events.Checked) as checked, our_warnings() as said:
        for positions in ([0], case.gradients):  # the first call's check covers the matrices' program too
            gradients(case.function, case.arguments(Inputs("cpu")), positions)
    assert not said
    assert [check.build.kernel.name for check in checked] == ["moe", "moe_backward"]
