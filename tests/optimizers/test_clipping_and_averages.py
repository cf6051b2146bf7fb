import copy
import math
import pickle
from functools import partial

import pytest
import torch
from torch import nn
from torch.testing import assert_close

from hpex_hidet import hpu
from hpex_hidet._cases.case import Inputs
from hpex_hidet.movingavrg import FusedEMA
from hpex_hidet.normalization import FusedClipNorm
from training import assert_identical, give_gradients, parameters, twins


@pytest.mark.parametrize("max_norm", [0.0, 0.5, 1e4, math.inf])
@pytest.mark.parametrize("planted", [1.0, math.inf, math.nan])
def test_clipping_agrees_with_torch_on_any_gradient(max_norm, planted, make):
    params = parameters(make)
    expected = twins(params)
    for tensors in (params, expected):
        give_gradients(tensors[:-1], 0)
        tensors[1].grad[77] = planted
    norm = FusedClipNorm(iter(params), max_norm).clip_norm(iter(params))
    assert_close(norm, nn.utils.clip_grad_norm_(expected, max_norm).reshape(1), equal_nan=True)
    assert_close([param.grad for param in params], [param.grad for param in expected], equal_nan=True)


def test_clipping_has_gaudis_attributes_and_results(make):
    params = [*parameters(make, torch.bfloat16), *parameters(make)]
    clipper = FusedClipNorm(params, 2.0)
    assert (clipper.dtype, clipper.norm_type, FusedClipNorm([], 1).dtype) == (torch.bfloat16, 2.0, torch.float32)
    assert_identical(clipper.max_norm_t, torch.tensor([2.0], dtype=torch.bfloat16))
    assert_identical(clipper.clip_norm(params), torch.tensor(0.0))
    params[0].grad, params[-2].grad = torch.full_like(params[0], 4.0), torch.full_like(params[-2], 4.0)
    assert_identical(clipper.clip_norm([*params, params[0]]), torch.tensor([24.0], dtype=torch.bfloat16))
    assert_close(params[-2].grad.item(), 1 / 3)
    clipper.max_norm_t.fill_(0.25)
    clipper.clip_norm(params[-2])
    assert_close(params[-2].grad.item(), 0.25, rtol=1e-5, atol=0)


def test_a_float16_norm_is_summed_in_float32(make):
    param = make.normal(10_000, dtype=torch.float16)
    param.grad = torch.full_like(param, 300.0)  # whose square is beyond float16
    assert FusedClipNorm([param], 1.0).clip_norm(param).item() == 30_000


def test_the_norm_is_precise_and_the_same_on_any_number_of_threads():
    params = [torch.empty(size) for size in (5_000_000, 17, 300_001)]
    give_gradients(params, 0)
    exact, norms = torch.cat([param.grad for param in params]).double().norm(), []
    try:
        for threads in (1, 2, 3, 2):
            torch.set_num_threads(threads)
            norms.append(FusedClipNorm(params, math.inf).clip_norm(params).item())
    finally:
        torch.set_num_threads(2)
    assert len(set(norms)) == 1
    assert abs(norms[0] / exact - 1) < 4 * torch.finfo(torch.float32).eps


@pytest.mark.slow
def test_a_gradient_of_more_than_2_to_the_31_elements():
    param = torch.empty(2**31 + 100, dtype=torch.bfloat16)
    param.grad = torch.zeros_like(param)
    param.grad[0], param.grad[-1] = 3.0, 4.0
    assert FusedClipNorm([param], 2.5).clip_norm(param).item() == 5
    assert (param.grad[0].item(), param.grad[-1].item()) == (1.5, 2.0)


def test_refused_clipping_changes_no_gradient(make):
    params = parameters(make)
    give_gradients(params, 0)
    params[-1].grad, before = params[-1].grad.to_sparse(), params[0].grad.clone()
    with pytest.raises(RuntimeError, match="grad of tensor 3 must be dense"):
        FusedClipNorm(params, 0.1).clip_norm(params)
    with pytest.raises(TypeError, match="parameters must hold tensors, got tuple"):
        FusedClipNorm(params, 0.1).clip_norm(nn.Linear(2, 2).named_parameters())
    assert torch.equal(params[0].grad, before)


def tied_model(make):
    model = nn.Sequential(nn.Linear(6, 6), nn.BatchNorm1d(6), nn.Linear(6, 6)).to(make.device)
    model[2].weight = model[0].weight
    return model


def test_the_average_covers_buffers_and_a_tied_weight_once_and_leaves_integers(make):
    model = tied_model(make)
    start, ema = copy.deepcopy(model.state_dict()), FusedEMA(nn.DataParallel(model, [0]), decay=0.9, updates=999)
    model(make.normal(8, 6))
    with torch.no_grad():
        model[0].weight += 1
    ema.update(model)
    decay = 0.9 * (1 - math.exp(-0.5))
    assert (ema.updates, ema.decay(1000), ema.ema.training, model.training) == (1000, decay, False, True)
    for average, (name, now) in zip(ema.updated_ema, model.state_dict().items(), strict=True):
        assert_close(average, decay * start[name] + (1 - decay) * now if now.is_floating_point() else start[name])


def test_the_average_may_be_cast_or_pickled(make):
    model = tied_model(make).bfloat16()
    ema = pickle.loads(pickle.dumps(FusedEMA(model, decay=0.5, updates=10**6)))
    ema.ema.float()
    expected = ema.ema[0].bias.detach() / 2
    nn.init.zeros_(model[0].bias)
    ema.update(model)
    assert torch.equal(ema.ema[0].bias, expected)


def test_a_model_that_does_not_fit_changes_no_average(monkeypatch):
    ema = FusedEMA(nn.Sequential(nn.Linear(2, 2), nn.Linear(2, 3, bias=False)))
    before = copy.deepcopy(ema.updated_ema)
    with pytest.raises(ValueError, match=r"1.weight must have shape \[3, 2\], got \[2, 3\]"):
        ema.update(nn.Sequential(nn.Linear(2, 2), nn.Linear(3, 2, bias=False)))
    with pytest.raises(ValueError, match="3 state-dict entries, got 2"):
        ema.update(nn.Linear(2, 2))
    monkeypatch.setattr("hpex_hidet._ops._core.capture.is_under_way", lambda: True)
    with pytest.raises(RuntimeError, match="cannot be captured"):
        ema.update(ema.ema)
    assert_identical((ema.updated_ema, ema.updates), (before, 0))


def test_update_attr_copies_public_attributes():
    model = tied_model(Inputs("cpu"))
    ema = FusedEMA(model)
    model.names, model.stride, model.reducer, model._hidden = ["a"], 8, 1, 2
    ema.update_attr(model, include=["names", "reducer", "_hidden"])
    assert [hasattr(ema.ema, name) for name in ("names", "stride", "reducer", "_hidden")] == [True, False, False, False]
    ema.update_attr(model)
    assert (ema.ema.stride, ema.ema.training) == (8, False)


def _with_closure(model):
    original = model.forward
    model.forward = lambda x: original(x)


WRAPPERS = {
    "ModuleCacher": lambda model: hpu.ModuleCacher()(model),
    "wrap_in_hpu_graph": hpu.wrap_in_hpu_graph,
    "closure": _with_closure,
    "partial": lambda model: setattr(model, "forward", partial(nn.Linear.forward, model)),
    "compile": lambda model: setattr(model, "forward", torch.compile(model.forward, backend="eager")),
}


@pytest.mark.parametrize("wraps_first", [True, False])
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_the_average_of_a_wrapped_model_runs_its_own_weights(wrapper, wraps_first):
    model, x = nn.Linear(3, 2), torch.ones(1, 3)
    expected = model(x).detach()
    ema = None if wraps_first else FusedEMA(model)
    WRAPPERS[wrapper](model)
    ema = ema or FusedEMA(model)
    model.predict = model.forward
    nn.init.zeros_(model.weight)
    assert_close(ema.ema(x), expected)
    ema.update_attr(model)
    assert_close([ema.ema(x), ema.ema.predict(x), getattr(ema.ema, "orig_forward", ema.ema)(x)], [expected] * 3)


def test_clipping_looks_past_a_frozen_integer_parameter():
    assert FusedClipNorm([torch.ones(2, dtype=torch.int8), torch.ones(2).bfloat16()], 1.0).dtype is torch.bfloat16


def test_an_average_refuses_entries_that_overlap():
    model = torch.nn.Module()
    model.register_buffer("flat", torch.ones(8))
    model.register_buffer("part", model.flat[:4])
    with pytest.raises(ValueError, match="memory of its own"):
        FusedEMA(model).update(model)
