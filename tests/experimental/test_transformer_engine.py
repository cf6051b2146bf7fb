"""`Linear` under FP8, and the bad calls of the Transformer Engine."""

import copy
import math
import pickle
from functools import partial
from types import SimpleNamespace

import pytest
import torch
from torch.nn import functional

from fp8_layers import (
    E4M3,
    E5M2,
    amax_of,
    assert_identical,
    assert_near,
    batch,
    fitted,
    fresh_state,  # noqa: F401
    layer,
    scale_for,
    scales,
    scaling_state,
    step,
)
from hpex_hidet.experimental import transformer_engine as te
from hpex_hidet.experimental.transformer_engine.fp8 import get_fp8_te_sr
from hpex_hidet.experimental.transformer_engine.recipe import DelayedScaling, Format

slow = pytest.mark.slow


def expected_step(linear, x, grad, format, kept=(False, False, False), margin=0):
    """In float64, with the scales that the layer has now."""
    forward, backward = {Format.HYBRID: (E4M3, E5M2), Format.E5M2: (E5M2, E5M2), Format.E4M3: (E4M3, E4M3)}[format]
    rounded = partial(fitted, margin=margin)
    originals = x.detach().double(), linear.weight.detach().double()
    x8, w8 = originals if kept[0] else map(rounded, originals, scales(linear), [forward] * 2)
    y = x8 @ w8.T + linear.bias.detach()
    x8, w8 = map(rounded, originals, scales(linear, "hybrid" if format is Format.HYBRID else "fwd"), [backward] * 2)
    grad8 = rounded(grad, scales(linear, "bwd")[0], backward)
    dx = grad.double() @ originals[1] if kept[1] else grad8 @ w8
    dw = grad.double().T @ originals[0] if kept[2] else grad8.T @ x8
    return [y, dx, dw, grad.double().sum(0)]


def check_three_steps(format, device="cpu", **options):
    linear, last, limits = layer(device=device, **options), None, format.value
    for number in range(3):
        x = batch(number, device=device)
        results = step(linear, x, DelayedScaling(fp8_format=format, margin=1))
        assert_near(results, expected_step(linear, x, results[0], format, margin=1))
        amaxes = [amax_of(x), amax_of(linear.weight), amax_of(results[0])]
        wanted = {"fwd": (slice(2), limits.max_fwd), "bwd": (slice(2, 3), limits.max_bwd)}
        wanted |= {"hybrid": (slice(2), limits.max_bwd)} if format is Format.HYBRID else {}
        assert linear.fp8_meta.keys() == {"recipe", *(f"scaling_{entry}" for entry in wanted)}
        for entry, (slots, limit) in wanted.items():
            meta = linear.fp8_meta[f"scaling_{entry}"]
            assert meta.scale.tolist() == ([scale_for(amax, limit, 1) for amax in last] if last else [1.0] * 3)[slots]
            assert_identical(meta.scale_inv, 1 / meta.scale)
            assert meta.amax_history.tolist() == [amaxes[slots]]
        last = amaxes
    assert linear.run_cnt == 3


def test_each_step_casts_with_the_scales_of_the_one_before(make):
    check_three_steps(Format.HYBRID, make.device)


@slow
@pytest.mark.parametrize("format", list(Format))
@pytest.mark.parametrize("minimize_memory", [False, True])
def test_each_format_with_and_without_keeping_the_weight(format, minimize_memory):
    check_three_steps(format, minimize_memory=minimize_memory)


@pytest.mark.parametrize("product", range(3))
def test_a_product_can_be_kept_out_of_fp8(product):
    linear, x, kept = layer(), batch(1), tuple(number == product for number in range(3))
    results = step(linear, x, DelayedScaling(override_linear_precision=kept))
    assert_near(results, expected_step(linear, x, results[0], Format.HYBRID, kept))


def test_with_fp8_off_it_is_torchs_linear_and_nothing_changes():
    linear, x = layer(), batch(0, 2, 5, 24)
    before = scaling_state(linear)
    with te.fp8_autocast(), te.fp8_autocast(enabled=False):
        assert_identical(linear(x), functional.linear(x, linear.weight, linear.bias))
    assert_identical(linear(x), functional.linear(x, linear.weight, linear.bias))
    assert scaling_state(linear) == before


@pytest.mark.parametrize("shape", [(24,), (2, 3, 24), (0, 24)])
def test_any_leading_axes(shape):
    x = batch(0, *shape)
    y, dx, *rest = step(layer(), x)
    assert (y.shape, dx.shape) == ((*shape[:-1], 20), shape)
    flat = step(layer(), x.detach().reshape(-1, 24).requires_grad_())
    assert_identical([y.view(-1, 20), dx.view(-1, 24), *rest], flat)


def test_parameters_and_where_they_may_come_from():
    own, x = layer(), batch(0)
    assert not isinstance(own, torch.nn.Linear)
    assert te.Linear(500, 500).weight.std().item() == pytest.approx(0.023, rel=0.01)
    assert te.Linear(3, 4, init_method=torch.nn.init.ones_).weight.sum() == 12
    assert te.Linear(3, 4, bias=False).bias.numel() == 0
    assert list(te.Linear(3, 4, bias=False).state_dict()) == ["weight", "_extra_state"]
    passed, assigned = (te.Linear(24, 20, skip_weight_param_allocation=True) for _ in range(2))
    assert not list(passed.parameters())
    assigned.weight, assigned.bias = own.weight, own.bias
    with te.fp8_autocast():
        y = own(x)
        assert_identical([passed(x, own.weight, own.bias), assigned(x)], [y, y])
        apart, bias = layer(return_bias=True)(x)
    torch.testing.assert_close(apart + bias, y)


@pytest.mark.parametrize("bias", [True, False])
def test_a_layer_from_the_meta_device_is_filled_as_a_new_one(bias):
    tracker = SimpleNamespace(fork=torch.random.fork_rng)
    options = {"init_method": lambda weight: weight.uniform_(), "get_rng_state_tracker": lambda: tracker}
    with torch.device("meta"):
        late = te.Linear(24, 20, bias=bias, return_bias=True, **options)
    late, random_state = copy.deepcopy(late).to_empty(device="cpu"), torch.get_rng_state()
    late.reset_parameters()
    assert torch.equal(torch.get_rng_state(), random_state)
    new = te.Linear(24, 20, bias=bias, return_bias=True, device="cpu", **options)
    with te.fp8_autocast():
        assert_identical(late(batch(0)), new(batch(0)))


def test_resetting_forgets_the_scales_and_the_cached_weight():
    used = layer(seed=1)
    for number in range(2):
        step(used, batch(number), DelayedScaling(amax_history_len=2), is_first_microbatch=True)
    torch.manual_seed(0)
    used.reset_parameters()
    torch.manual_seed(0)
    new = te.Linear(24, 20, device="cpu")
    assert_identical(step(used, batch(3), is_first_microbatch=False), step(new, batch(3)))
    assert scaling_state(used) == scaling_state(new)
    te.Linear(3, 4, skip_weight_param_allocation=True).reset_parameters()


def test_a_pass_on_the_meta_device_gives_shapes_and_leaves_the_state():
    linear, attention, x = layer(device="meta"), te.FusedAttention(), torch.empty(2, 4, 7, 24, device="meta")
    with te.fp8_autocast():
        assert (linear(x).shape, attention(x, x, x).shape) == ((2, 4, 7, 20), x.shape)
    linear.load_state_dict((original := layer()).state_dict(), assign=True)
    assert_identical(step(linear, batch(0)), step(original, batch(0)))
    assert attention.run_cnt == 0


def test_loading_a_weight_alone_drops_the_cached_one():
    cached, plain, weights = layer(), layer(), torch.nn.Linear(24, 20).state_dict()
    for linear, is_first in ((cached, True), (plain, None)):
        step(linear, batch(0), is_first_microbatch=is_first)
        linear.load_state_dict(weights, strict=False)
    assert_identical(step(cached, batch(1), is_first_microbatch=False), step(plain, batch(1)))


def test_a_layer_pickles_whatever_its_init_method():
    named, closure = (
        pickle.loads(pickle.dumps(layer(init_method=method))) for method in (torch.nn.init.ones_, lambda w: w.fill_(1))
    )
    named.reset_parameters()
    with pytest.raises(RuntimeError, match="could not be pickled"):
        closure.reset_parameters()
    assert named.weight.sum() == closure.weight.sum() == 24 * 20


@slow
def test_autocast_gives_the_outputs_dtype_and_the_gradients_keep_theirs():
    linear, x = layer(), batch(0)
    with torch.autocast("cpu", torch.bfloat16):
        results = step(linear, x)
    assert [result.dtype for result in results] == [torch.bfloat16] + [torch.float32] * 3
    assert_near(results, expected_step(linear, x, results[0], Format.HYBRID), torch.finfo(torch.bfloat16).eps)


def test_backward_has_the_scales_of_its_own_forward():
    alone, together = layer(), layer()
    expected, inputs = [], [batch(number) for number in range(4)]
    for x in inputs:
        with te.fp8_autocast():
            expected.append(torch.autograd.grad(alone(x).sum(), [x, alone.weight]))
    with te.fp8_autocast():
        outputs = [together(x) for x in inputs]
    actual = [torch.autograd.grad(y.sum(), [x, together.weight]) for x, y in zip(inputs, outputs, strict=True)]
    assert_identical(actual, expected)


def test_later_microbatches_use_the_cached_weight_with_its_own_scale():
    cached, plain = layer(), layer()
    step(cached, batch(0), is_first_microbatch=False)  # nothing is cached yet
    step(plain, batch(0))
    assert_identical(step(cached, batch(1), is_first_microbatch=True), step(plain, batch(1)))
    cached.weight.data *= 100
    cached.fp8_meta["scaling_fwd"].amax_history[0, 1] = 1000.0
    assert_identical(step(cached, batch(2), is_first_microbatch=False), step(plain, batch(2)))
    assert scales(cached)[1] != scales(plain)[1]
    assert amax_of(step(cached, batch(3), is_first_microbatch=True)[0] - step(plain, batch(3))[0]) > 1


def test_only_hybrids_gradients_round_stochastically(monkeypatch):
    monkeypatch.delenv("PT_TE_FORCE_SR_BWD")
    assert [get_fp8_te_sr(DelayedScaling(fp8_format=format), False) for format in Format] == [False, False, True]
    assert not get_fp8_te_sr(DelayedScaling(), True)
    first, second = (layer() for _ in range(2))
    (y, dx, *_), (same_y, other_dx, *_) = step(first, batch(0)), step(second, batch(0))
    assert torch.equal(y, same_y)
    assert not torch.equal(dx, other_dx)
    assert_identical(step(layer(), batch(0))[1], dx)
    monkeypatch.setenv("PT_TE_FORCE_SR_BWD", "1")
    assert get_fp8_te_sr(DelayedScaling(fp8_format=Format.E5M2), False)


@pytest.mark.parametrize("duplicate", [copy.deepcopy, lambda module: pickle.loads(pickle.dumps(module))])
def test_a_copy_goes_on_by_itself(duplicate):
    linear, recipe = layer(), DelayedScaling(amax_compute_algo=lambda history: history[0])
    step(linear, batch(0), recipe)
    twin = duplicate(linear)
    assert_identical(step(twin, batch(1), recipe), step(linear, batch(1), recipe))
    assert (twin.run_cnt, linear.run_cnt) == (2, 2)


def test_a_weight_that_was_cached_in_inference_mode_trains():
    def train(mode):
        linear = layer()
        with mode(), te.fp8_autocast():
            linear(batch(0), is_first_microbatch=True)
        return step(linear, batch(1), is_first_microbatch=False)

    assert_identical(train(torch.inference_mode), train(torch.no_grad))


def test_a_layer_trains_after_a_first_step_in_inference_mode():
    linear, recipe = layer(), DelayedScaling(amax_history_len=2)
    with torch.inference_mode(), te.fp8_autocast(fp8_recipe=recipe):
        linear(batch(0))
    snapshot = linear.save_fp8_meta()
    expected = step(linear, batch(1), recipe)
    linear.load_fp8_meta(snapshot)
    assert_identical(step(linear, batch(1), recipe), expected)


@slow
def test_a_compiled_model_runs_its_layers_as_they_are():
    eager, traced = (torch.nn.Sequential(layer(), torch.nn.Tanh(), layer(20, 24)) for _ in range(2))
    assert_identical(torch.compile(traced, backend="aot_eager", fullgraph=True)(batch(0)), eager(batch(0)))
    traced.compile(backend="aot_eager")
    for number in range(3):
        assert_identical(step(traced, batch(number)), step(eager, batch(number)))
    assert scaling_state(traced) == scaling_state(eager)


@pytest.mark.parametrize("value", [math.inf, -math.inf, math.nan])
@pytest.mark.parametrize("measures", [True, False])
def test_a_gradient_that_is_not_finite_shows_where_it_does_without_fp8(make, value, measures):
    linear, x = layer(device=make.device), batch(0, device=make.device)
    with te.fp8_autocast(force_measurement=measures):
        y = linear(x)
    (grad := torch.ones_like(y))[3, 5] = value
    exact = torch.autograd.grad(functional.linear(x, linear.weight), [x, linear.weight], grad)
    for ours, stock in zip(torch.autograd.grad(y, [x, linear.weight], grad), exact, strict=True):
        assert torch.equal(ours.isnan(), ~stock.isfinite())


def test_a_loss_scaler_skips_an_overflow_and_the_scales_move_on():
    linear, recipe = layer(bias=False), DelayedScaling(amax_history_len=8, amax_compute_algo="max")
    optimizer, scaler = torch.optim.SGD(linear.parameters(), 0.1), torch.amp.GradScaler("cpu", 2.0**16)
    moved, first = [], linear.weight.clone()
    for _ in range(3):
        optimizer.zero_grad()
        with te.fp8_autocast(fp8_recipe=recipe):
            loss = linear(batch(0)).half().float().sum()  # float16 ends just short of 2^16
        scaler.scale(loss).backward()
        scaler.step(optimizer)
        scaler.update()
        moved.append(not torch.equal(linear.weight, first))
    assert (moved, scaler.get_scale()) == ([False, True, True], 2.0**15)
    assert linear.fp8_meta["scaling_bwd"].amax_history[:3, 0].tolist() == [0, 2.0**15, 2.0**15]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda m: m(torch.ones(3, 5)), ValueError, r"inp must have shape \[..., 24\], got \[3, 5\]"),
        (lambda m: m([1.0]), TypeError, "inp must be a tensor"),
        (lambda m: m(batch(0).bfloat16()), AssertionError, "without autocast, inp must have weight's torch.float32"),
        (lambda m: m(batch(0), bias=torch.ones(3)), ValueError, r"bias must have shape \[20\]"),
        (lambda m: m(batch(0), is_first_microbatch="no"), TypeError, "is_first_microbatch must be"),
        (lambda m: m.load_fp8_meta(te.FusedAttention().save_fp8_meta()), TypeError, "fp8_meta must come from"),
        (lambda m: te.Linear(3, 4, skip_weight_param_allocation=True)(batch(0)), ValueError, "weight must be passed"),
        (lambda m: te.Linear(3, 4, parallel_mode="diagonal"), ValueError, "parallel_mode must be"),
        (lambda m: te.Linear(3, 4, parallel_mode="row", tp_size=2), ValueError, "in_features must be a multiple"),
        (lambda m: layer(48, parallel_mode="row", tp_size=2)(batch(0)), RuntimeError, "give tp_group"),
        (lambda m: te.FusedAttention(None, 1.5), ValueError, "attention_dropout must be between"),
        (lambda m: DelayedScaling(interval=0), ValueError, "interval must be from 1"),
        (lambda m: DelayedScaling(fp8_format="HYBRID"), TypeError, "fp8_format must be a member"),
        (lambda m: DelayedScaling(amax_compute_algo="mean"), ValueError, "amax_compute_algo must be"),
        (lambda m: te.fp8_autocast(DelayedScaling()).__enter__(), TypeError, "enabled must be True or False"),
        (lambda m: step(m, batch(0), DelayedScaling(amax_compute_algo=torch.max)), ValueError, "must have 2 elements"),
    ],
)
def test_a_bad_call_names_its_argument_and_changes_nothing(call, error, message):
    linear = layer()
    before = scaling_state(linear)
    with te.fp8_autocast(), pytest.raises(error, match=message):
        call(linear)
    assert scaling_state(linear) == before


def test_a_second_derivative_is_refused():
    with te.fp8_autocast(), pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(layer()(x := batch(0)).sum(), x, create_graph=True)
