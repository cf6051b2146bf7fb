"""The optimizers as torch's ecosystem uses them. Their arithmetic is compared with float64 in test_cases.py."""

import copy
import warnings
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from torch.testing import assert_close

from helpers import property_test, recorded
from hpex_hidet import optimizers
from hpex_hidet._cases.case import Inputs
from hpex_hidet._ops.multi_tensor.cases import plain, samples
from hpex_hidet._runtime import events, plans
from hpex_hidet._runtime.program import CompileError
from hpex_hidet.optimizers import FusedAdagrad, FusedAdamW, FusedLamb, FusedLars, FusedResourceApplyMomentum, FusedSGD
from training import MAKERS, assert_identical, give_gradients, parameters, snapshot, train, twins

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
CPU = Inputs("cpu")


def in_two_groups(params):
    return [{"params": params[:2]}, {"params": params[2:], "lr": 0.03, "weight_decay": 0.0}]


@pytest.mark.parametrize("name", [name for name in samples.OPTIMIZERS if name != "FusedLars"])
def test_groups_and_schedulers_work_as_in_plain_pytorch(name, make):
    start, results = parameters(make), []
    for maker in samples.OPTIMIZERS[name]:
        params = twins(start)
        optimizer = maker(in_two_groups(params)[:1])
        optimizer.add_param_group(in_two_groups(params)[1])
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for seed in range(4):
            give_gradients(params, seed)
            params[1].grad = params[1].grad if seed % 2 else None
            optimizer.step()
            scheduler.step()
        results.append(params)
    assert_close(*results)


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (FusedSGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "weight_decay": 0.1, "nesterov": True}),
        (FusedAdagrad, torch.optim.Adagrad, {"lr": 0.1, "lr_decay": 0.1, "weight_decay": 0.1}),
        (FusedAdamW, torch.optim.AdamW, {"lr": 0.1, "eps": 0.0, "weight_decay": 0.1}),
        (optimizers.AdamW, torch.optim.AdamW, {}),
        (optimizers.Adam, torch.optim.Adam, {"weight_decay": 0.1, "betas": (0.0, 0.5)}),
    ],
)
def test_torchs_namesake_agrees_where_the_maths_is_the_same(ours, theirs, options, make):
    params = parameters(make)
    expected = twins(params)
    train(ours(params, **options), params, range(12))
    train(theirs(expected, **options), expected, range(12))
    assert_close(params, expected)


@property_test(
    sizes=st.lists(st.sampled_from([0, 1, 7, 8, 33, 64, 257, 8191, 8193]), min_size=1, max_size=6),
    dtypes=st.lists(st.sampled_from([torch.float32, torch.bfloat16]), min_size=6, max_size=6),
    skew=st.integers(0, 3),
)
def test_any_list_of_tensors_is_updated_and_nothing_between_them(sizes, dtypes, skew, make):
    buffers = [make.normal(size + 8, dtype=dtype) for size, dtype in zip(sizes, dtypes, strict=False)]
    expected = [buffer.clone() for buffer in buffers]
    for maker, stores in zip(samples.OPTIMIZERS["FusedAdamW"], (buffers, expected), strict=True):
        params = [store[skew : skew + size] for store, size in zip(stores, sizes, strict=True)]
        train(maker(params), params, [0])
    assert_close(buffers, expected)


@pytest.mark.parametrize("name", samples.OPTIMIZERS)
def test_strided_parameters_and_gradients_give_the_dense_result(name, make):
    whole = make.normal(6, 10)
    untouched = whole[:, 1::2].clone()
    params = [whole[:, ::2], make.normal(4, 9).T, make.normal(2, 3, 4, 5).to(memory_format=torch.channels_last)]
    params.append(make.normal(3, 8))
    dense = [param.contiguous().clone() for param in params]
    for tensors in (params, dense):
        optimizer = MAKERS[name](tensors)
        for seed in range(2):
            give_gradients(tensors, seed)
            if tensors is params:
                tensors[3].grad = tensors[3].grad.T.contiguous().T
            optimizer.step()
    assert_close(params, dense)
    assert torch.equal(whole[:, 1::2], untouched)


def test_a_broadcast_gradient_and_a_tensor_that_is_no_leaf(make):
    param = make.normal(4, 5).requires_grad_() * 2
    param.retain_grad()
    before, param.grad = param.detach().clone(), make.normal(5).expand(4, 5)
    FusedSGD([param], lr=0.5).step()
    assert_close(param, before - 0.5 * param.grad)


@pytest.mark.parametrize("name", MAKERS)
def test_a_step_bumps_versions_leaves_gradients_and_takes_few_launches(name, make):
    params = parameters(make, shapes=[(3,)] * 40)
    optimizer = MAKERS[name](params)
    give_gradients(params, 0)
    grads, loss = [param.grad.clone() for param in params], params[0].square().sum()
    with recorded(events.Launched) as launches:
        optimizer.step()
    assert 1 <= len(launches) <= 4
    assert name == "FusedLars" or all(map(torch.equal, grads, [param.grad for param in params]))
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        loss.backward()


def test_a_thousand_tensors_take_two_launches_on_a_gpu():
    params = [torch.zeros(n % 5) for n in range(1000)]
    give_gradients(params, 0)
    with plans.override(host=plans.emulator("sm_80")), recorded(events.Launched) as launches:
        FusedSGD(params, lr=1.0).step()
    assert len(launches) == 2
    assert all(torch.equal(param, -param.grad) for param in params)


def test_hooks_and_the_closure_run_in_torchs_order():
    params, calls = parameters(CPU), []
    optimizer = FusedAdamW(params)
    optimizer.register_step_pre_hook(lambda *_: calls.append("before"))
    optimizer.register_step_post_hook(lambda *_: calls.append(f"after step {optimizer.param_groups[0]['step']}"))

    def closure():
        calls.append("closure")
        sum(param.sum() for param in params).backward()
        return 7.0

    with torch.no_grad():
        assert optimizer.step(closure) == 7.0
    assert calls == ["before", "closure", "after step 1"]


@pytest.mark.parametrize("kind", [FusedAdamW, lambda params, lr: optimizers.AdamW(params, lr, fused=True)])
def test_grad_scaler_unscales_and_skips_a_step_that_overflowed(kind, make):
    params = parameters(make)
    expected = twins(params)
    optimizer, unscaled, scaler = kind(params, 0.1), kind(expected, 0.1), torch.amp.GradScaler(make.device.type)
    for factor in (1e-6, torch.inf, 2e-6):
        optimizer.zero_grad()
        scaler.scale(sum(param.square().sum() for param in params) * factor).backward()
        scaler.step(optimizer)
        scaler.update()
        if factor != torch.inf:
            unscaled.zero_grad()
            (sum(param.square().sum() for param in expected) * factor).backward()
            unscaled.step()
    assert_identical(snapshot(optimizer, params), snapshot(unscaled, expected))
    assert scaler.get_scale() == 2.0**15


def test_a_tensor_rate_is_read_by_the_kernel_and_follows_a_scheduler(make):
    params = parameters(make)
    expected = twins(params)
    for tensors, lr in ((params, torch.tensor(0.25, device=make.device)), (expected, 0.25)):
        optimizer = FusedAdamW(tensors, lr, weight_decay=0.1)
        scheduler = torch.optim.lr_scheduler.ExponentialLR(optimizer, 0.5)
        for seed in range(3):
            with mock.patch.multiple(torch.Tensor, item=None, __float__=None, __int__=None, __bool__=None):
                train(optimizer, tensors, [seed])
            scheduler.step()
    assert_identical(params, expected)


def test_a_first_step_in_inference_mode_leaves_ordinary_state():
    params = parameters(CPU)
    optimizer = FusedAdamW(params)
    give_gradients(params, 0)
    torch.inference_mode()(optimizer.step)()
    optimizer.step()
    assert optimizer.state_dict()["param_groups"][0]["step"] == 2


def test_a_compiled_training_step_calls_the_optimizer():
    params = parameters(CPU)
    expected = twins(params)
    optimizer = FusedAdamW(params)
    compiled = torch.compile(lambda: optimizer.step(), backend="eager")
    for seed in range(2):
        give_gradients(params, seed)
        compiled()
    train(FusedAdamW(expected), expected, range(2))
    assert_identical(params, expected)


def _freed(param):
    param.grad.untyped_storage().resize_(0)


def _resized(param):
    param.data = param.new_zeros(param.numel() + 1)


SPOILERS = {
    "sparse": (lambda param: setattr(param, "grad", param.grad.to_sparse()), RuntimeError, "grad.* must be dense"),
    "freed": (_freed, ValueError, "storage has been freed"),
    "resized": (_resized, ValueError, "must have shape"),
    "overlapping": (lambda param: setattr(param, "data", param.data[:1].expand(6, 4)), ValueError, "may not overlap"),
}


@pytest.mark.parametrize("steps", [0, 1])
@pytest.mark.parametrize("spoiler", SPOILERS)
@pytest.mark.parametrize("name", MAKERS)
def test_a_refused_step_changes_nothing(name, spoiler, steps):
    params = parameters(CPU, shapes=[(3,), (5,), (7,), (6, 4)])
    optimizer = MAKERS[name](params if name == "FusedLars" else in_two_groups(params))
    train(optimizer, params, range(steps))
    give_gradients(params, 9)
    spoil, error, message = SPOILERS[spoiler]
    spoil(params[-1])
    before = snapshot(optimizer, params)
    with pytest.raises(error, match=message):
        optimizer.step()
    assert_identical(snapshot(optimizer, params), before)


@pytest.mark.parametrize("name", MAKERS)
def test_a_second_device_is_refused_and_changes_nothing(name):
    params = [*parameters(CPU), torch.zeros(3, device="meta")]
    optimizer = MAKERS[name](params)
    give_gradients(params, 0)
    before = [param.detach().clone() for param in params[:-1]], len(optimizer.state)
    with pytest.raises(ValueError, match=r"device of the first tensor, \w+, got \w+"):
        optimizer.step()
    assert_identical(([param.detach() for param in params[:-1]], len(optimizer.state)), before)


def test_a_parameter_listed_twice_is_refused():
    params = parameters(CPU)
    with warnings.catch_warnings(action="ignore"):
        optimizer = FusedAdamW([*params, params[0]])
    with pytest.raises(
        ValueError, match="tensor 4 must have memory of its own, but shares that of the param of tensor 0"
    ):
        train(optimizer, params, [0])


def test_lamb_compiles_its_last_pass_before_it_changes_the_moments():
    params = parameters(CPU)
    first, optimizer = FusedLamb(params), FusedLamb(params)
    train(first, params, [0])
    optimizer.load_state_dict(first.state_dict())
    before, plan = snapshot(optimizer, params), plans.plan

    def fail_on_last_pass(kernel, problem, *rest):
        if problem.rule == "lamb":
            raise CompileError("no compiler")
        return plan(kernel, problem, *rest)

    with mock.patch.object(plans, "plan", fail_on_last_pass), pytest.raises(CompileError):
        optimizer.step()
    assert_identical(snapshot(optimizer, params), before)


@pytest.mark.filterwarnings("ignore:hpex_hidet runs")
@pytest.mark.parametrize("name", samples.NAMES)
def test_float64_raises_in_strict_mode_and_otherwise_falls_back(name, monkeypatch):
    sample = samples.sample(name, torch.float32)
    arguments = [tensor.double() for tensor in sample.arguments(CPU)]
    with pytest.raises(RuntimeError, match="no float64 kernels"):
        sample.function(*arguments)
    monkeypatch.setenv("HPEX_HIDET_STRICT", "0")
    assert_close(sample.function(*arguments), sample.reference(*arguments), rtol=1e-11, atol=1e-12)


def test_adam_takes_complex_parameters_and_counts_for_each(make):
    params = [torch.view_as_complex(make.normal(5, 2)), make.normal(3)]
    expected = [param.clone() for param in params]
    for kind, tensors in ((optimizers.Adam, params), (torch.optim.Adam, expected)):
        optimizer = kind(tensors, lr=0.1)
        train(optimizer, tensors[:1], [0, 1])
        train(optimizer, tensors, [2])
        assert [float(optimizer.state[tensor]["step"]) for tensor in tensors] == [3, 1]
    assert_close(params, expected)


def test_the_functional_adamw_takes_its_gradients_and_counts_for_each_parameter(make):
    params = parameters(make)
    expected = twins(params)
    functional, ordinary = optimizers.distributed.FusedAdamW(params, lr=0.1), FusedAdamW(expected, lr=0.1)
    functional.step([None] * len(params))
    for seed in range(3):
        give_gradients(params, 99)
        give_gradients(expected[: 2 + seed], seed)
        functional.defaults["lr"] = ordinary.param_groups[0]["lr"] = 0.1 / (1 + seed)
        functional.step([param.grad for param in expected])
        ordinary.step()
    assert_identical(params, expected)
    assert_identical([functional.state[param]["step"] for param in params], list(torch.tensor([3.0, 3, 2, 1])))
    with pytest.raises(ValueError, match="one item a parameter, 4, got 1"):
        functional.step([None])
    with pytest.raises(ValueError, match=r"grad of tensor 0 must have shape \[5, 7\], got \[7, 5\]"):
        functional.step([make.normal(7, 5), None, None, None])
    with pytest.raises(RuntimeError, match="call step"):
        functional.step_param(params[0], params[0].grad)
    with pytest.raises(ValueError, match="empty list"):
        optimizers.distributed.FusedAdamW([])


@pytest.mark.parametrize("options", [{"use_lamb": True, "weight_decay": 0}, {"max_grad_norm": None}], ids=str)
def test_lambs_options_and_its_all_zero_tensor(options, make):
    params = [*parameters(make), torch.nn.Parameter(make.normal(9) * 0)]
    expected, options = twins(params), options | {"lr": 0.1, "grad_averaging": False, "bias_correction": False}
    train(FusedLamb(params, **options), params, range(3))
    train(plain.Lamb(expected, **options), expected, range(3))
    assert_close(params, expected)
    assert params[-1].all()


def test_lamb_counts_a_group_without_gradients_but_needs_one_to_clip():
    params = parameters(CPU)
    optimizer = FusedLamb(in_two_groups(params))
    train(optimizer, params[:2], [0])
    optimizer.zero_grad()
    with pytest.raises(RuntimeError, match="no parameter has one"):
        optimizer.step()
    assert [group["step"] for group in optimizer.param_groups] == [1, 1]


def test_lars_indexes_its_mask_within_each_group_and_hides_the_decay(make):
    start, results = parameters(make), []
    for kind in (FusedLars, plain.Lars):
        params = twins(start)
        wrapped = torch.optim.SGD(in_two_groups(params), lr=0.5, weight_decay=0.25)
        lars = kind(wrapped, [False, True], eeta=0.1)
        give_gradients(params[1:], 0)
        lars.step()
        assert [group["weight_decay"] for group in wrapped.param_groups] == [0.25, 0]
        results.append([param.grad for param in params[1:]])
        assert kind is plain.Lars or torch.allclose(params[1], start[1] - 0.5 * params[1].grad)
    assert_close(*results)
    with pytest.raises(ValueError, match="skip_mask must cover a group of 4 parameters, got 1"):
        FusedLars(FusedResourceApplyMomentum(start, 0.1), [True])


@pytest.mark.parametrize("kind", [FusedResourceApplyMomentum, torch.optim.SGD])
@pytest.mark.parametrize("dtype", [torch.float32, pytest.param(torch.float16, marks=pytest.mark.slow)], ids=str)
def test_lars_leaves_the_gradients_if_the_wrapped_optimizer_refuses(kind, dtype):
    params = parameters(CPU, dtype)
    lars = FusedLars(kind(params, lr=0.1, momentum=0.9), [True] * 4)
    train(lars, params, [0])
    lars.state[params[0]]["momentum_buffer"] = torch.zeros(3)
    give_gradients(params, 1)
    before = [param.grad.clone() for param in params]
    with pytest.raises((ValueError, RuntimeError), match=r"shape|size"):
        lars.step()
    assert_identical([param.grad for param in params], before)


@pytest.mark.parametrize("name", MAKERS)
def test_a_parameter_that_starts_late_moves_as_it_would_alone(name, make):
    late, early = params = parameters(make, shapes=[(5, 7), (9,)])
    alone = twins([late])
    optimizer, fresh = MAKERS[name](params), MAKERS[name](alone)
    train(optimizer, [early], range(20))
    early.grad = None
    seeds = range(1 if "fp8" in name else 3)
    train(optimizer, [late], seeds)
    train(fresh, alone, seeds)
    assert_identical([late], alone)
    assert optimizer.param_groups[0].get("step", 20 + len(seeds)) == 20 + len(seeds)


def test_counts_that_differ_share_a_launch_and_survive_a_checkpoint(make):
    late, early = params = [make.normal(4) * 0, make.normal(4)]
    early.grad, optimizer = torch.ones_like(early), FusedAdamW(params)
    optimizer.step()
    optimizer.param_groups[0]["step"] = 2000
    late.grad = torch.ones_like(late)
    for _ in range(12):
        with recorded(events.Launched) as launches:
            optimizer.step()
        optimizer.load_state_dict(optimizer.state_dict())
    assert late.tolist() == pytest.approx([-0.012] * 4, rel=1e-3) and len(launches) == 1
    assert [int(each["step"]) for each in (*map(optimizer.state.get, params), *optimizer.param_groups)] == [
        12,
        2012,
        2012,
    ]


def test_a_scheduler_reaches_through_lars_after_a_load():
    wrapped = FusedResourceApplyMomentum(parameters(CPU), lr=1.0, momentum=0.9)
    lars = FusedLars(wrapped, [True] * 4)
    scheduler = torch.optim.lr_scheduler.ExponentialLR(lars, 0.5)
    wrapped.load_state_dict(copy.deepcopy(lars.state_dict()))
    lars.step()
    scheduler.step()
    assert wrapped.param_groups[0]["lr"] == 0.5


def test_capture_is_refused_where_a_replay_would_be_wrong(monkeypatch):
    params = parameters(CPU)
    warm, scheduled = FusedAdamW(params), FusedAdamW(params)
    torch.optim.lr_scheduler.ExponentialLR(scheduled, 0.5)
    train(warm, params, [0])
    monkeypatch.setattr("hpex_hidet._ops._core.capture.is_under_way", lambda: True)
    warm.step()
    with pytest.raises(RuntimeError, match="take one step before capturing"):
        FusedAdamW(params).step()
    with pytest.raises(RuntimeError, match="give lr as a tensor"):
        scheduled.step()
    with pytest.raises(RuntimeError, match="counts its steps on the host"):
        optimizers.distributed.FusedAdamW(params).step([param.grad for param in params])


class Tape(torch.utils._python_dispatch.TorchDispatchMode):
    """Stands in for a CUDA graph: it runs again the ops that it saw, with the same tensors and no other Python."""

    def __init__(self):
        super().__init__()
        self.calls = []

    def __torch_dispatch__(self, op, types, arguments=(), options=None):
        result = op(*arguments, **options or {})
        if op.namespace != "profiler":
            self.calls.append((op, arguments, options or {}, result))
        return result

    @torch.no_grad()
    def replay(self):
        for op, arguments, options, first_result in self.calls:
            if isinstance(result := op(*arguments, **options), torch.Tensor):
                first_result.copy_(result)


def replays_like_eager_steps(name, make, capture):
    params = parameters(make)
    expected = twins(params)
    optimizer, eager = MAKERS[name](params), MAKERS[name](expected)
    for each, tensors in ((optimizer, params), (eager, expected)):
        each.param_groups[0]["lr"] = torch.tensor(0.125, device=make.device)
        train(each, tensors, [0])
        give_gradients(tensors, 1)
    replay = capture(optimizer.step)
    eager.step()
    for seed in (2, 3):
        give_gradients(expected, seed)
        for param, twin in zip(params, expected, strict=True):
            param.grad.copy_(twin.grad)
        for each in (optimizer, eager):
            each.param_groups[0]["lr"].mul_(0.5)
        replay()
        eager.step()
    assert_identical(snapshot(optimizer, params), snapshot(eager, expected))


@pytest.mark.parametrize("name", MAKERS)
def test_a_recorded_step_replays_with_a_new_count_and_rate(name, make):
    def capture(step):
        with Tape() as tape:
            step()
        return tape.replay

    replays_like_eager_steps(name, make, capture)


@needs_gpu
@pytest.mark.parametrize("name", MAKERS)
def test_a_captured_step_replays_with_a_new_count_and_rate(name):
    def capture(step):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            step()
        graph.replay()
        return graph.replay

    replays_like_eager_steps(name, Inputs("cuda"), capture)


def test_lars_takes_a_closure():
    param = torch.ones(3, requires_grad=True)
    FusedLars(FusedSGD([param], lr=0.5), [False]).step(lambda: param.sum().backward())
    assert param.tolist() == [0.75] * 3


def test_a_group_with_an_option_that_the_class_lacks_is_refused():
    params = parameters(CPU)
    with pytest.raises(ValueError, match="maximize=True, and FusedAdamW has no such option"):
        train(FusedAdamW([{"params": params, "maximize": True}]), params, [0])
