"""Checkpointing and HPU graphs repeat a forward pass. Neither may change a result or a scale."""

import gc
import weakref
from contextlib import nullcontext
from functools import partial

import pytest
import torch
from torch import nn
from torch.utils.checkpoint import checkpoint

from fp8_layers import assert_identical, batch, fresh_state, layer, scaling_state, step  # noqa: F401
from hpex_hidet import hpu
from hpex_hidet.experimental import transformer_engine as te
from hpex_hidet.experimental.transformer_engine.distributed import activation_checkpointing
from hpex_hidet.experimental.transformer_engine.recipe import DelayedScaling

pytestmark = pytest.mark.filterwarnings("error:.*without an HPU graph")

RECIPE = DelayedScaling(amax_history_len=3, amax_compute_algo="max")


class Block(nn.Module):
    """Runs one layer twice, and one outside FP8."""

    def __init__(self):
        super().__init__()
        self.shared, self.plain = layer(24, 24), layer(24, 24, seed=1)

    def forward(self, x, **options):
        x = self.shared(self.shared(x, **options).relu() * 40, **options)
        with te.fp8_autocast(enabled=False):
            return self.plain(x).sin()


def nested(outer, inner):
    return lambda function, x: checkpoint(partial(checkpoint, function, use_reentrant=inner), x, use_reentrant=outer)


def offloaded(function, x):
    with torch.autograd.graph.save_on_cpu():
        return function(x)


WAYS = {
    "reentrant": partial(checkpoint, use_reentrant=True),
    "not reentrant": partial(checkpoint, use_reentrant=False),
    "marked, reentrant": lambda function, x: checkpoint(activation_checkpointing()(function), x, use_reentrant=True),
    "marked": lambda function, x: checkpoint(activation_checkpointing()(function), x, use_reentrant=False),
    "ours": te.distributed.checkpoint,
    "ours, not reentrant": partial(te.distributed.checkpoint, use_reentrant=False),
    **{f"nested {outer} {inner}": nested(outer, inner) for outer in (False, True) for inner in (False, True)},
}


def train(run, order, around_backward=nullcontext, caches=False):
    """Each step has three microbatches in flight, and one forward pass that no backward follows."""
    model, results = Block(), []
    for number in range(2):
        inputs = [batch(3 * number + micro) for micro in range(3)]
        calls = [partial(model, is_first_microbatch=micro == 0 if caches else None) for micro in range(3)]
        with te.fp8_autocast(fp8_recipe=RECIPE):
            with torch.no_grad():
                run(model, batch(1))
            outputs = list(map(run, calls, inputs))
        for micro in order:
            model.zero_grad()
            with around_backward():
                outputs[micro].sum().backward(retain_graph=True)
            results += [outputs[micro].detach(), inputs[micro].grad.clone(), *(p.grad for p in model.parameters())]
    return results, scaling_state(model)


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize(
    "options",
    [
        {"order": [0, 1, 2]},
        {"order": [2, 0, 1, 0], "around_backward": partial(te.fp8_autocast, fp8_recipe=RECIPE)},
        {"order": [2, 1, 0], "caches": True},
    ],
    ids=["in order", "in a region", "cached weights"],
)
def test_checkpointing_changes_no_gradient_and_no_scale(way, options):
    (results, state), (expected, expected_state) = train(WAYS[way], **options), train(lambda f, x: f(x), **options)
    assert_identical(results, expected)
    assert state == expected_state


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("inner", [WAYS["reentrant"], WAYS["not reentrant"], offloaded], ids=["True", "False", "hooks"])
def test_a_checkpoint_finds_the_passes_under_other_checkpoints_and_hooks(inner):
    def run(outer, inner):
        return lambda function, x: outer(lambda x: inner(function, function(inner(function, x) * 40)).sin(), x)

    def plain(function, x):
        return function(x)

    results, state = train(run(WAYS["not reentrant"], inner), [1, 0])
    expected, expected_state = train(run(plain, plain), [1, 0])
    assert state == expected_state
    torch.testing.assert_close(results, expected)  # a re-entrant checkpoint adds its gradients in another order


@pytest.mark.slow
@pytest.mark.parametrize("use_reentrant", [False, True])
def test_checkpointing_attention_and_stochastic_rounding(use_reentrant, monkeypatch):
    monkeypatch.delenv("PT_TE_FORCE_SR_BWD")

    def train(run):
        model, results = nn.ModuleList([layer(24, 128), te.FusedAttention()]), []

        def block(x):
            q = model[0](x).view(2, 19, 4, 32).transpose(1, 2)
            return model[1](q, q[:, :2] * 2, q[:, 2:] * 3, None, True, "None")

        for number in range(3):
            with te.fp8_autocast():
                out = run(block, x := batch(number, 2, 19, 24))
            out.backward(out.detach())
            results += [out.detach(), x.grad]
        return results, scaling_state(model)

    (results, state), (expected, expected_state) = (
        train(partial(checkpoint, use_reentrant=use_reentrant)),
        train(lambda f, x: f(x)),
    )
    assert_identical(results, expected)
    assert state == expected_state


def test_a_recomputation_by_hand_beside_a_layer_that_runs_once():
    model, plain = (nn.Sequential(layer(), layer(20, 24)) for _ in range(2))
    for number in range(3):
        with activation_checkpointing():
            assert te.distributed.is_fp8_activation_recompute_enabled()
            with torch.no_grad(), te.fp8_autocast():
                model[0](batch(number))
            assert_identical(step(model, batch(number)), step(plain, batch(number)))
        assert scaling_state(model) == scaling_state(plain)
    assert not te.distributed.is_fp8_activation_recompute_enabled()


def assert_no_pass_awaits_a_repeat(linear):
    count = linear.run_cnt
    with activation_checkpointing():
        step(linear, batch(2))
    assert linear.run_cnt == count + 1


@pytest.mark.filterwarnings("ignore:None of the inputs")
@pytest.mark.parametrize("way", WAYS)
@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
def test_a_checkpoint_without_gradients_leaves_nothing_to_repeat(way, mode):
    with mode(), te.fp8_autocast():
        WAYS[way](linear := layer(), batch(0))
    assert_no_pass_awaits_a_repeat(linear)


@pytest.mark.parametrize("way", WAYS)
@pytest.mark.filterwarnings("ignore:None of the inputs")
def test_a_frozen_part_of_a_checkpoint_leaves_nothing_to_repeat(way):
    frozen = torch.no_grad()(linear := layer(24, 24))
    with te.fp8_autocast():
        WAYS[way](lambda x: frozen(x) * x, batch(0)).sum().backward()
    assert linear.run_cnt == 1
    assert_no_pass_awaits_a_repeat(linear)


def test_a_pass_that_raises_leaves_nothing_to_repeat():
    attention, q = te.FusedAttention(), batch(0, 2, 4, 19, 32)
    with activation_checkpointing(), te.fp8_autocast():
        with torch.no_grad(), pytest.raises(ValueError, match="attn_mask"):
            attention(q, q, q, torch.ones(3, 3))
        attention(q, q[:, :2], q[:, :2], None, True)
    assert attention.run_cnt == 1


@pytest.mark.parametrize("use_reentrant", [False, True])
def test_a_first_pass_is_forgotten_with_its_graph(use_reentrant):
    linear = layer()
    with te.fp8_autocast():
        y = checkpoint(linear, batch(0), use_reentrant=use_reentrant)
    (passes,) = [*linear._first_passes._by_context.values(), *linear._first_passes._by_hook.values()]
    kept = weakref.ref(passes)
    del y, passes
    gc.collect()
    assert kept() is None


@pytest.mark.parametrize("by_position", [False, True])
def test_our_checkpoint_takes_keywords_and_rewinds_a_tracker(by_position):
    class Tracker:
        draws = 0

        def get_states(self):
            return {"draws": self.draws}

        def set_states(self, states):
            self.draws = states["draws"]

    def function(x, *, factor):
        tracker.draws += 1
        return x * factor * tracker.draws

    tracker, x, factor = Tracker(), batch(0), batch(1)
    if by_position:
        y = te.distributed.checkpoint(function, False, lambda: tracker, None, x, factor=factor)
    else:
        y = te.distributed.checkpoint(function, x, factor=factor, get_rng_state_tracker=lambda: tracker)
    tracker.draws = 7
    y.sum().backward()
    assert_identical([x.grad, factor.grad], [factor.detach(), x.detach()])
    assert tracker.draws == 7


def two_layers():
    return nn.Sequential(layer(), nn.Tanh(), layer(20, 24))


def cached(model):
    model = hpu.ModuleCacher()(model)
    snapshots = [model[number].save_fp8_meta() for number in (0, 2)]
    for _ in range(2):
        model(batch(9)).sum().backward()
    for number, snapshot in zip((0, 2), snapshots, strict=True):
        model[number].load_fp8_meta(snapshot)
    return model


@pytest.mark.parametrize("wrap", [cached, lambda model: hpu.make_graphed_callables(model, (batch(9),))])
def test_replays_measure_and_update(wrap):
    recipe = partial(DelayedScaling, interval=2, amax_history_len=3)
    plain = two_layers()
    with te.fp8_autocast(fp8_recipe=recipe()):
        graphed = wrap(two_layers())
    for number in range(6):
        assert_identical(step(graphed, batch(number), recipe()), step(plain, batch(number), recipe()))
        assert scaling_state(graphed) == scaling_state(plain)
    assert graphed.forward.counts["captured"] == 1
    assert graphed.forward.counts["replayed"] >= 5


def test_a_graph_follows_the_settings():
    graphed, plain = hpu.ModuleCacher()(two_layers()), two_layers()
    regions = [{}, {"enabled": False}, {"force_measurement": False}, {"fp8_recipe": DelayedScaling(margin=3)}]
    for number, options in enumerate(region for region in regions for _ in range(3)):
        with te.fp8_autocast(**options):
            assert_identical(graphed(batch(number % 5)), plain(batch(number % 5)))
        assert scaling_state(graphed) == scaling_state(plain)
    assert graphed.forward.counts["replayed"] >= len(regions)


def test_an_inference_graph_replays():
    graphed, plain = hpu.wrap_in_hpu_graph(two_layers()), two_layers()
    for number in range(4):
        with torch.no_grad(), te.fp8_autocast():
            assert_identical(graphed(batch(number)), plain(batch(number)))
    assert scaling_state(graphed) == scaling_state(plain)
    assert graphed.forward.counts["replayed"] == 2


def test_a_whole_step_in_one_graph():
    graphed, plain, graph, x = two_layers(), two_layers(), hpu.HPUGraph(), batch(0)
    with hpu.graph(graph):
        results = step(graphed, x, RECIPE)
    step(plain, batch(0), RECIPE)
    for number in range(1, 4):
        x.data.copy_(batch(number))
        graph.replay()
        assert_identical(results, step(plain, batch(number), RECIPE))
        assert scaling_state(graphed) == scaling_state(plain)
