"""State dicts: ours, Gaudi's and torch's."""

import copy
import io

import pytest
import torch
from torch.testing import assert_close

from hpex_hidet import optimizers
from hpex_hidet._cases.case import Inputs
from hpex_hidet._ops.multi_tensor.cases import plain
from hpex_hidet.optimizers import FusedAdagrad, FusedAdamW, FusedSGD
from places import STORED
from training import FP8, MAKERS, assert_identical, parameters, snapshot, train, twins

CPU = Inputs("cpu")
FORMATS = {version: STORED / f"optimizer_states_{version}.pt" for version in (1, 2)}
"""For each of `MAKERS`: `params` and `state_dict` after the steps with seeds 0 and 1, and
the `later` parameters, after one more with the saved `grads`. Never write one again: add a file for a new format."""


def through_a_file(value, weights_only=True):
    file = io.BytesIO()
    torch.save(value, file)
    return torch.load(io.BytesIO(file.getvalue()), weights_only=weights_only, map_location="cpu")


def resumed_from(saved, maker, params):
    params = twins(params)
    optimizer = maker(params)
    optimizer.load_state_dict(saved)
    return optimizer, params


def trained(maker, make=CPU, dtype=torch.float32):
    params = parameters(make, dtype)
    optimizer = maker(params)
    train(optimizer, params, range(2))
    return optimizer, params


@pytest.mark.parametrize("name", MAKERS)
def test_a_checkpoint_resumes_bit_for_bit(name, make):
    optimizer, params = trained(MAKERS[name], make, torch.bfloat16)
    saved = through_a_file(optimizer.state_dict())
    resumed, copies = resumed_from(saved, MAKERS[name], params)
    untouched = copy.deepcopy(saved)
    train(optimizer, params, range(2, 5))
    train(resumed, copies, range(2, 5))
    assert_identical(snapshot(resumed, copies), snapshot(optimizer, params))
    assert_identical(saved, untouched)


@pytest.mark.parametrize("name", MAKERS)
def test_a_pickled_optimizer_carries_on(name):
    optimizer, params = trained(MAKERS[name])
    resumed, copies = through_a_file((optimizer, params), weights_only=False)
    train(optimizer, params, [2])
    train(resumed, copies, [2])
    assert_identical(snapshot(resumed, copies), snapshot(optimizer, params))


@pytest.mark.parametrize("name", MAKERS)
@pytest.mark.parametrize("version", FORMATS)
def test_every_format_still_opens(version, name):
    saved = torch.load(FORMATS[version], weights_only=True)[name]
    optimizer, params = resumed_from(saved["state_dict"], MAKERS[name], saved["params"])
    loaded = optimizer.state_dict()["state"]
    for key, state in saved["state_dict"]["state"].items():
        for entry in state.keys() - {"step"} if version == 1 else state:
            value = loaded[key][entry]
            assert_identical(value, state[entry].to(value.dtype) if torch.is_tensor(value) else state[entry])
        assert int(optimizer.state[params[key]].get("step", 2)) == 2
    for param, grad in zip(params, saved["grads"], strict=True):
        param.grad = grad
    optimizer.step()
    assert_close(params, saved["later"])


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize(
    ("way", "name"),
    [("partial load", name) for name in MAKERS]
    + [("full state dict", name) for name in ("FusedAdamW", "FusedLamb", "FusedAdagrad")],
)
def test_a_distributed_checkpoint_of_format_1_resumes_at_its_groups_step(way, name, tmp_path):
    import torch.distributed.checkpoint as dcp
    from torch.distributed.checkpoint import state_dict as states

    stored = torch.load(FORMATS[1], weights_only=True)[name]
    model = torch.nn.ParameterList(params := twins(stored["params"]))
    saved = {
        "state": {str(key): state for key, state in stored["state_dict"]["state"].items()},
        "param_groups": [g | {"params": list(map(str, g["params"]))} for g in stored["state_dict"]["param_groups"]],
    }
    optimizer, options = MAKERS[name](params), states.StateDictOptions(full_state_dict=way == "full state dict")
    if way == "partial load":
        dcp.save(saved, checkpoint_id=tmp_path)
        saved = states.get_optimizer_state_dict(model, optimizer)
        dcp.load(saved, checkpoint_id=tmp_path, planner=dcp.DefaultLoadPlanner(allow_partial_load=True))
    states.set_optimizer_state_dict(model, optimizer, saved, options=options)
    assert all(int(optimizer.state[param].get("step", 2)) == 2 for param in params)
    for param, grad in zip(params, stored["grads"], strict=True):
        param.grad = grad
    optimizer.step()
    assert_close(params, stored["later"])


@pytest.mark.slow
@pytest.mark.parametrize("option", [{"bias_correction": False}, {"moments_dtype": FP8}], ids=str)
def test_a_flattened_state_dict_resumes_with_an_option_that_torch_lacks(option):
    from torch.distributed.checkpoint import state_dict as states

    flat = states.StateDictOptions(flatten_optimizer_state_dict=True)
    optimizer, params = trained(lambda params: FusedAdamW(params, **option))
    saved = states.get_optimizer_state_dict(torch.nn.ParameterList(params), optimizer, options=flat)
    resumed = FusedAdamW(copies := twins(params), **option)
    states.set_optimizer_state_dict(torch.nn.ParameterList(copies), resumed, saved, options=flat)
    assert_identical(snapshot(resumed, copies), snapshot(optimizer, params))


LAYOUTS = {
    "FusedAdamW": ("step exp_avg exp_avg_sq", "lr betas eps weight_decay bias_correction step decoupled_weight_decay"),
    "FusedAdamW, fp8 moments": (
        "step exp_avg exp_avg_sq exp_avg_scale exp_avg_sq_scale",
        "lr betas eps weight_decay bias_correction step decoupled_weight_decay",
    ),
    "FusedSGD, momentum": ("momentum_buffer", "lr momentum weight_decay dampening nesterov"),
    "FusedAdagrad": ("step sum", "lr lr_decay eps weight_decay initial_accumulator_value lr_t step_t"),
    "FusedLamb": (
        "step exp_avg exp_avg_sq",
        "lr bias_correction betas eps weight_decay grad_averaging max_grad_norm step",
    ),
    "FusedResourceApplyMomentum": ("momentum_buffer", "lr momentum weight_decay nesterov"),
    "FusedLars": ("momentum_buffer", "lr momentum weight_decay nesterov skip_mask eeta eps"),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_layout_is_gaudis_with_a_count_for_each_parameter(name):
    saved = trained(MAKERS[name])[0].state_dict()
    state, (group,) = saved["state"][0], saved["param_groups"]
    assert (set(state), set(group) - {"params"}) == tuple(set(keys.split()) for keys in LAYOUTS[name])
    assert (int(group.get("step", group.get("step_t", 2))), saved["hpex_hidet_format"]) == (2, 2)


def gaudi_checkpoint(exp_avg, exp_avg_sq, scales=(), **group):
    state = {"step": 0, "exp_avg": exp_avg, "exp_avg_sq": exp_avg_sq}
    state |= {name: torch.tensor([s]) for name, s in zip(("exp_avg_scale", "exp_avg_sq_scale"), scales, strict=False)}
    group = {"lr": 0.1, "betas": (0.9, 0.999), "eps": 1e-6, "weight_decay": 0.0, "step": 7, "params": [0]} | group
    return {"state": {0: state}, "param_groups": [group]}


M, V = torch.tensor([0.5, -0.25, 0.125]), torch.tensor([0.25, 0.5, 1.0])


@pytest.mark.parametrize("moments_dtype", [None, torch.float32, FP8], ids=str)
@pytest.mark.parametrize(
    "saved",
    [
        gaudi_checkpoint(M, V, bias_correction=True),
        gaudi_checkpoint(M, V),
        gaudi_checkpoint(M, V, correct_bias=False),
        gaudi_checkpoint((M * 256).to(FP8[0]), (V * 1024).to(FP8[1]), (256.0, 1024.0)),
        gaudi_checkpoint(M * 256, V * 1024, (256.0, 1024.0)),
    ],
    ids=["current", "no bias key", "older bias key", "fp8", "fp8, once loaded on Gaudi"],
)
def test_gaudis_checkpoint_resumes_at_its_groups_step(saved, moments_dtype):
    optimizer, params = resumed_from(saved, lambda p: FusedAdamW(p, moments_dtype=moments_dtype), [torch.ones(3)])
    expected = twins(params)
    reference = plain.AdamW(expected, lr=0.1, bias_correction="correct_bias" not in saved["param_groups"][0])
    reference.state[expected[0]].update(step=7, exp_avg=M, exp_avg_sq=V)
    train(optimizer, params, [0])
    train(reference, expected, [0])
    assert_close(params, expected)
    kept = saved["state"][0]["exp_avg"].dtype
    assert optimizer.state[params[0]]["exp_avg"].dtype == {None: kept, FP8: FP8[0]}.get(moments_dtype, moments_dtype)


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (FusedAdamW, torch.optim.AdamW, {"eps": 0.0}),
        (FusedAdagrad, torch.optim.Adagrad, {"lr_decay": 0.5}),
        (FusedSGD, torch.optim.SGD, {"momentum": 0.9}),
        (optimizers.AdamW, torch.optim.AdamW, {"amsgrad": True}),
        (torch.optim.AdamW, optimizers.AdamW, {"amsgrad": True}),
        (torch.optim.AdamW, FusedAdamW, {"eps": 0.0, "weight_decay": 0.1}),
        (optimizers.AdamW, FusedAdamW, {"eps": 0.0, "weight_decay": 0.1}),
        (torch.optim.Adam, FusedAdamW, {"eps": 0.0, "weight_decay": 0.1}),
        (optimizers.Adam, FusedAdamW, {"eps": 0.0, "weight_decay": 0.1}),
        (torch.optim.Adagrad, FusedAdagrad, {"lr_decay": 0.5}),
        (torch.optim.SGD, FusedSGD, {"momentum": 0.9}),
    ],
)
def test_a_checkpoint_crosses_to_and_from_torch_with_its_step_count(ours, theirs, options, make):
    optimizer, params = trained(lambda params: theirs(params, lr=0.1, **options), make)
    resumed, copies = resumed_from(through_a_file(optimizer.state_dict()), lambda p: ours(p, lr=9.0), params)
    train(optimizer, params, [2, 3])
    train(resumed, copies, [2, 3])
    assert_close(copies, params)


def test_loading_into_an_optimizer_that_has_stepped_or_setting_its_step_takes_effect():
    optimizer, params = trained(FusedAdamW)
    (start, saved), results = snapshot(optimizer, params), []
    for rewind in (lambda: None, lambda: optimizer.load_state_dict(saved)):
        rewind()
        torch._foreach_copy_([param.data for param in params], start)
        train(optimizer, params, [2])
        results.append(snapshot(optimizer, params))
    assert_identical(*results)
    optimizer.param_groups[0]["step"] = 100
    optimizer.step()
    assert optimizer.state_dict()["param_groups"][0]["step"] == 101


UNFIT = {
    "format 3, and this release reads up to 2": lambda saved: saved.update(hpex_hidet_format=3),
    "must have `state` and `param_groups`": lambda saved: saved.pop("state"),
    r"must have \[4\] parameters, got \[3\]": lambda saved: saved["param_groups"][0]["params"].pop(),
    "parameter 3 .* must have exp_avg_sq": lambda saved: saved["state"][3].pop("exp_avg_sq"),
    "must have exp_avg_scale": lambda saved: saved["state"][3].pop("exp_avg_scale"),
    "one positive, finite number": lambda saved: saved["state"][3]["exp_avg_scale"].zero_(),
    r"exp_avg must have shape \[2, 3, 4\], got \[24\]": lambda saved: saved["state"][3].update(exp_avg=torch.ones(24)),
    "exp_avg must be a tensor, got list": lambda saved: saved["state"][3].update(exp_avg=[1.0]),
    "step must be a whole number": lambda saved: saved["param_groups"][0].update(step=-1),
    "eps must be at least 0": lambda saved: saved["param_groups"][0].update(eps=-1.0),
    "amsgrad=True": lambda saved: saved["param_groups"][0].update(amsgrad=True),
    "decoupled_weight_decay=False": lambda saved: saved["param_groups"][0].update(
        decoupled_weight_decay=False, weight_decay=0.1
    ),
    "maximize=True": lambda saved: saved["param_groups"][0].update(maximize=True),
}


@pytest.mark.parametrize("message", UNFIT)
def test_a_checkpoint_that_does_not_fit_changes_nothing(message):
    optimizer, params = trained(MAKERS["FusedAdamW, fp8 moments"])
    saved = copy.deepcopy(optimizer.state_dict())
    UNFIT[message](saved)
    train(optimizer, params, [2])
    before = snapshot(optimizer, params)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_identical(snapshot(optimizer, params), before)


@pytest.mark.parametrize("kind", [FusedAdagrad, lambda params: FusedSGD(params, 0.1, 0.9)])
def test_another_optimizers_checkpoint_is_refused(kind):
    optimizer, params = trained(FusedAdamW)
    with pytest.raises(ValueError, match=r"must have (sum|momentum_buffer)"):
        kind(params).load_state_dict(optimizer.state_dict())


@pytest.mark.parametrize("name", ["FusedAdamW", "FusedLars"])
def test_checkpoint_hooks_see_the_whole_state(name):
    optimizer, params = trained(MAKERS[name])
    resumed, seen = MAKERS[name](twins(params)), []
    optimizer.register_state_dict_post_hook(lambda _, saved: {"wrapped": saved})
    resumed.register_load_state_dict_pre_hook(lambda _, saved: saved["wrapped"])
    resumed.register_load_state_dict_post_hook(lambda loaded: seen.append(len(loaded.state)))
    resumed.load_state_dict(optimizer.state_dict())
    assert seen == [len(params)]


def test_a_rate_that_a_scheduler_left_below_zero_loads():
    param = torch.ones(3, requires_grad=True)
    saved, resumed = FusedAdamW([param]).state_dict(), FusedAdamW([param])
    saved["param_groups"][0]["lr"] = -1e-5
    resumed.load_state_dict(saved)
    assert resumed.param_groups[0]["lr"] == -1e-5


def test_steps_taken_in_torch_outrank_the_group_step_that_it_carried_along():
    param = torch.ones(3, requires_grad=True)
    param.grad, ours, theirs = torch.ones(3), FusedAdamW([param]), torch.optim.AdamW([param])
    ours.step()
    theirs.load_state_dict(ours.state_dict())
    for _ in range(5):
        theirs.step()
    ours.load_state_dict(theirs.state_dict())
    assert ours.param_groups[0]["step"] == ours.state[param]["step"] == 6


@pytest.mark.parametrize("kind", [torch.optim.AdamW, optimizers.AdamW])
@pytest.mark.parametrize("option", [{"bias_correction": False}, {"moments_dtype": FP8}], ids=str)
def test_an_option_that_torch_lacks_is_refused_by_name(kind, option):
    optimizer, params = trained(lambda params: FusedAdamW(params, **option))
    with pytest.raises(ValueError, match=next(iter(option))):
        kind(params).load_state_dict(through_a_file(optimizer.state_dict()))


def test_a_buffer_of_the_other_sign_is_refused():
    sgd, partner = MAKERS["FusedSGD, momentum"], lambda params: optimizers.FusedResourceApplyMomentum(params, 0.1, 0.9)
    for saver, loader in ((sgd, partner), (partner, sgd)):
        optimizer, params = trained(saver)
        with pytest.raises(ValueError, match="dampening"):
            loader(params).load_state_dict(optimizer.state_dict())


def test_torchs_16_bit_state_is_widened_and_a_remainder_that_it_carried_is_dropped():
    optimizer, params = trained(FusedAdamW, dtype=torch.bfloat16)
    (theirs := torch.optim.AdamW(params)).load_state_dict(optimizer.state_dict())
    train(theirs, params, [2])
    optimizer.load_state_dict(theirs.state_dict())
    state = optimizer.state[params[0]]
    assert (state["exp_avg_sq"].dtype, state["step"], state["remainder"].any()) == (torch.float32, 3, False)


def test_lambs_limit_comes_from_the_checkpoint():
    optimizer, params = trained(lambda params: optimizers.FusedLamb(params, max_grad_norm=None))
    resumed, copies = resumed_from(optimizer.state_dict(), optimizers.FusedLamb, params)
    train(optimizer, params, [2])
    train(resumed, copies, [2])
    assert_identical(copies, params)
