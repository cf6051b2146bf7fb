"""A 16-bit parameter, and its average, follow the float32 one."""

import pickle

import pytest
import torch
from torch import nn

from hpex_hidet import optimizers
from hpex_hidet._runtime import plans
from hpex_hidet.movingavrg import FusedEMA
from hpex_hidet.optimizers import FusedAdamW
from training import MAKERS, assert_identical, parameters, train, twins

bf16, fp16 = torch.bfloat16, torch.float16
slow = pytest.mark.slow
DTYPES = [bf16, pytest.param(fp16, marks=slow)]


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
@pytest.mark.parametrize("name", [name if name == "FusedAdamW" else pytest.param(name, marks=slow) for name in MAKERS])
def test_updates_far_below_the_last_place_add_up(name, dtype, make):
    size, results = torch.finfo(dtype).eps / 16, []
    for param in (torch.full((37,), 1.5, dtype=each, device=make.device) for each in (dtype, torch.float32)):
        optimizer = MAKERS[name]([param])
        optimizer.param_groups[0]["lr"] = size * (6 if name in ("FusedAdagrad", "FusedLars") else 1)
        param.grad = torch.full_like(param, size if name == "FusedResourceApplyMomentum" else 1.0)
        for _ in range(60):
            optimizer.step()
        results.append(param)
    ours, exact = results
    assert (exact - 1.5).abs().min() > torch.finfo(dtype).eps
    assert (ours - exact).abs().max() <= 0.52 * torch.finfo(dtype).eps


@pytest.mark.parametrize(
    ("dtype", "phases"),
    [pytest.param(bf16, [(300, 1.0), (4000, 0.01)], marks=slow), pytest.param(fp16, [(100, 1e-3)], marks=slow)],
    ids=["bf16", "fp16"],
)
@pytest.mark.parametrize("kind", [FusedAdamW, optimizers.AdamW, optimizers.FusedAdagrad])
def test_moments_keep_moving(kind, dtype, phases):
    last_steps = []
    for param in (torch.zeros(3, dtype=each) for each in (dtype, torch.float32)):
        optimizer = kind([param])
        for steps, grad in phases:
            param.grad = torch.full_like(param, grad)
            for _ in range(steps):
                optimizer.step()
        param.zero_()  # beside which the old remainder counts for nothing
        optimizer.step()
        last_steps.append(param[0].item())
    assert last_steps[0] == pytest.approx(last_steps[1], rel=0.01)


def test_a_mixed_group_and_a_cast_parameter_are_updated_each_in_its_own_way(make):
    params = parameters(make)
    optimizer = FusedAdamW(params, lr=0.1)
    train(optimizer, params[:3], [0])
    params[1].data = params[1].data.bfloat16()
    expected = twins(params)
    apart = FusedAdamW([{"params": [param]} for param in expected], lr=0.1)
    groups = [optimizer.param_groups[0] | {"params": [number]} for number in range(len(params))]
    apart.load_state_dict({"state": optimizer.state_dict()["state"], "param_groups": groups})
    train(optimizer, params, [1, 2])
    train(apart, expected, [1, 2])
    assert_identical(params, expected)
    assert optimizer.state[params[1]]["remainder"].any()


@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_an_average_follows_a_slow_decay_and_resumes_from_a_pickle(dtype, make):
    model = nn.ParameterList([torch.ones(19, dtype=dtype, device=make.device)])
    model.register_buffer(
        "mask", torch.tensor([-torch.inf, 0, torch.finfo(dtype).min], dtype=dtype, device=make.device)
    )
    ema = FusedEMA(model, updates=20000)
    model[0].data.fill_(2)
    expected = 1.0
    for update in range(300):
        ema = pickle.loads(pickle.dumps(ema)) if update % 20 == 0 else ema
        ema.update(model)
        expected += (1 - ema.decay(ema.updates)) * (2 - expected)
    assert_identical([ema.ema[0].data, ema.ema.mask], [torch.full_like(model[0].data, expected), model.mask])
    assert expected > 1.04


@slow
def test_a_lars_step_that_float16_cannot_hold_still_counts():
    results = []
    for dtype in (fp16, torch.float32):
        param = torch.full((9,), 2.0**-10, dtype=dtype)
        lars = optimizers.FusedLars(optimizers.FusedResourceApplyMomentum([param], 0.02, 0.9), [True])
        for _ in range(100):
            param.grad = torch.ones_like(param)
            lars.step()
        assert param.grad.dtype is dtype
        results.append(param.half())
    assert torch.equal(*results) and results[0][0] < 2.0**-10


@pytest.mark.filterwarnings("ignore:hpex_hidet runs")
@pytest.mark.parametrize("dtype", DTYPES, ids=str)
def test_every_16_bit_value_splits_as_where_there_are_no_kernels(dtype, make, monkeypatch):
    start = torch.arange(-(2**15), 2**15, dtype=torch.int32).to(torch.int16).view(dtype).to(make.device)
    start = start[(start == 0) | ((start.abs() > 1e-20) & (start.float().abs() < 1e30))]
    results = []
    for has_kernels in (True, False):
        if not has_kernels:
            monkeypatch.setenv("HPEX_HIDET_STRICT", "0")
            monkeypatch.setattr(plans, "device_for", lambda place: "this is a test")
        param = start.clone()
        optimizer = optimizers.FusedSGD([param], lr=2.0**-10)
        for shift in (1, 77, 500):
            param.grad = start.roll(shift)
            optimizer.step()
        is_finite = param.isfinite()
        results.append([param.nan_to_num(0), optimizer.state[param]["remainder"][is_finite]])
    assert all(map(torch.equal, *results))
