"""The operators of `torch.ops.hpu` that make up a step of LAMB."""

import pytest
import torch
from torch.testing import assert_close

from hpex_hidet.gaudi import _operators

_operators.install()

hpu = torch.ops.hpu
SHAPES = (5, 33), (), (0,), (70,)
LISTS = "gradients", "weights", "exp_avg", "exp_avg_sq"


def first_phase(make, **changes):
    arguments = {name: [make.normal(*shape) for shape in SHAPES] for name in (*LISTS, "out_adam_steps")}
    arguments["exp_avg_sq"] = [moment.abs() for moment in arguments["exp_avg_sq"]]
    arguments |= {name: [make.normal(1) for _ in SHAPES] for name in ("out_weight_norms", "out_adam_norms")}
    arguments |= {"clip_global_grad_norm": torch.tensor([4.0], device=make.device), "grad_averaging": 1}
    arguments |= {"beta1": 0.75, "beta2": 0.5, "epsilon": 0.125, "weight_decay": 0.25}
    return arguments | {"bias_correction1": 0.5, "bias_correction2": 0.25} | changes


@pytest.mark.parametrize(("max_norm", "expected"), [(2.0, 6.5), (13.0, 1.0), (float("inf"), 1.0)])
def test_the_divisor_is_the_excess_of_the_norm(max_norm, expected, make):
    grads = [torch.tensor(values, device=make.device) for values in ([3.0, 4.0], [], [[12.0]])]
    assert hpu.optimizer_lamb_fused_norm(grad=grads, max_norm=max_norm).tolist() == [expected]


@pytest.mark.parametrize("averaging", [0, 1])
@pytest.mark.parametrize("as_tensor", [float, torch.tensor])
def test_the_first_phase_moves_the_moments_and_fills_its_outputs(averaging, as_tensor, make):
    given = first_phase(make, grad_averaging=averaging, bias_correction1=as_tensor(0.5))
    given["bias_correction2"] = as_tensor(0.25)
    given["out_adam_steps"][0].fill_(torch.nan)
    before = [[tensor.clone() for tensor in given[name]] for name in LISTS]
    hpu.optimizer_lamb_phase1(**given)
    for row, (g, w, m, v) in enumerate(zip(*before, strict=True)):
        m, v = 0.75 * m + (0.25 if averaging else 1) * g / 4, 0.5 * v + 0.5 * (g / 4) ** 2
        u = m / 0.5 / ((v / 0.25).sqrt() + 0.125) + 0.25 * w
        expected = {"gradients": g, "weights": w, "exp_avg": m, "exp_avg_sq": v, "out_adam_steps": u}
        expected |= {"out_weight_norms": w.norm().view(1), "out_adam_norms": u.norm().view(1)}
        assert_close({name: given[name][row] for name in expected}, expected)


@pytest.mark.parametrize(
    ("wd", "use_lamb", "norms", "trust"),
    [
        (0.1, False, (6, 2), 3),
        (0, True, (6, 2), 3),
        (0, False, (6, 2), 1),
        (0.1, True, (6, 0), 1),
        (1, True, (0, 2), 1),
    ],
)
def test_the_second_phase_descends_by_the_trust_ratio(wd, use_lamb, norms, trust, make):
    weight, u = make.normal(9, 7).requires_grad_(), make.normal(9, 7)
    w_norm, u_norm = (torch.tensor([norm], dtype=torch.float16, device=make.device) for norm in norms)
    expected, version = weight.detach() - 0.5 * trust * u, weight._version
    hpu.optimizer_lamb_phase2([weight], [u_norm], [w_norm], [u], torch.tensor(-0.5), wd=wd, use_lamb=use_lamb)
    assert_close(weight.detach(), expected)
    assert weight._version > version


@pytest.mark.parametrize(
    ("name", "spoil", "message"),
    [
        ("exp_avg", lambda tensors: tensors[1:], "exp_avg must have a tensor for each of the 4 weights, got 3"),
        ("out_adam_norms", lambda tensors: [t.repeat(2) for t in tensors], "out_adam_norms must have one element"),
        ("out_adam_norms", lambda tensors: [tensors[0]] * 4, "must have memory of its own"),
        ("out_weight_norms", lambda tensors: [t.to("meta") for t in tensors], "meta"),
        ("gradients", lambda tensors: tensors[::-1], "the grad of tensor 0 must have shape"),
        ("clip_global_grad_norm", lambda tensor: tensor.repeat(3), "clip_global_grad_norm must have one element"),
    ],
)
def test_a_refused_first_phase_changes_nothing(name, spoil, message, make):
    given = first_phase(make)
    given[name] = spoil(given[name])
    before = [moment.clone() for moment in given["exp_avg_sq"]]
    with pytest.raises(ValueError, match=message):
        hpu.optimizer_lamb_phase1(**given)
    assert_close(given["exp_avg_sq"], before, rtol=0, atol=0)


def test_the_phases_compile_whole(make):
    def step(given):
        divisor = hpu.optimizer_lamb_fused_norm(given["gradients"], 1.0)
        hpu.optimizer_lamb_phase1(**given | {"clip_global_grad_norm": divisor})
        outputs = given["out_adam_norms"], given["out_weight_norms"], given["out_adam_steps"]
        hpu.optimizer_lamb_phase2(given["weights"], *outputs, -divisor / 100, 0.25, False)

    eager, compiled = (first_phase(type(make)(make.device)) for _ in range(2))
    step(eager)
    torch.compile(step, backend="aot_eager", fullgraph=True)(compiled)
    assert_close(compiled, eager, rtol=0, atol=0)
