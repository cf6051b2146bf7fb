"""`ModuleCacher` and `make_graphed_callables`."""

import copy
import itertools
import warnings

import pytest
import torch
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

import graphs
from graphs import (
    DEVICE,
    HAS_GPU,
    Lambda,
    Net,
    ThroughNumpy,
    assert_same,
    assert_trains_alike,
    cached,
    gradients,
    normal,
    pair,
    seeded,
)
from hpex_hidet import hpu
from hpex_hidet._cli.demo import tiny_llama

pytestmark = pytest.mark.filterwarnings("error:.*HPU graph")
device = graphs.device  # the fixture


@pytest.mark.parametrize("wrap", [cached, hpu.wrap_in_hpu_graph])
def test_training_accumulates_gradients_and_statistics_as_eager_does(device, wrap):
    model, eager = pair(Net(), wrap)
    for each in (model, eager):
        each.head.weight.register_hook(lambda grad: grad * 2)
    assert_trains_alike(model, eager, lambda each: each(normal(5, 8)).relu_().square().sum(), steps=4)
    assert model.runs.count == 1


def test_several_forwards_before_a_backward(device):
    model, eager = pair(Net(), cached)

    def loss(each):
        first = each(normal(5, 8))
        first.sum().backward(retain_graph=True)
        return (first * each(normal(5, 8)) * each(normal(5, 8))).sum()

    assert_trains_alike(model, eager, loss)
    assert model.runs.count == 1


def test_outputs_that_the_loss_ignores_change_no_gradient(device):
    def function(module, x):
        hidden = x @ module.weight
        return hidden.sum(), (hidden * 0).sqrt() * module.other, hidden.argmax(), hidden.tanh()

    (model := Lambda(function)).other = nn.Parameter(normal(4))
    model, eager = pair(model, cached)
    assert_trains_alike(model, eager, lambda each: each(normal(3, 4))[0])
    assert_trains_alike(model, eager, lambda each: each(normal(3, 4))[3].sum())
    assert model.other.grad is None
    assert model.runs.count == 1


class KeepsItsGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        ctx.save_for_backward(x.cos())
        return x.sin().sum()

    @staticmethod
    def backward(ctx, grad):
        return ctx.saved_tensors[0]


def _infinite(module, x):
    hidden = x @ module.weight
    return hidden.sin(), hidden.tanh(), (hidden * 0).sqrt()


def _chained(module, x):
    first, second = (hidden := (x @ module.weight).tanh()).chunk(2, 1)
    return hidden, first.exp(), (second * 0).sqrt(), KeepsItsGradient.apply(hidden), (first * second).cos()


def _checkpointed(module, x):
    return checkpoint(lambda y: _infinite(module, y.exp()), x, use_reentrant=False)


def _eigenvectors(module, x):
    values, vectors = torch.linalg.eigh(torch.eye(4, device=DEVICE) * module.weight.sum())
    return values, x @ module.weight, vectors


@pytest.mark.parametrize("function", [_infinite, _chained, _checkpointed, _eigenvectors])
def test_any_choice_of_outputs_gets_eagers_gradient(device, function):
    warnings.filterwarnings("ignore", ".*op by op.*eigh")
    model, eager = pair(Lambda(function), cached)
    finite = [0, 1, 3, 4] if function is _chained else [0, 1]
    for used in [used for count in (2, 1, 3) for used in itertools.combinations(finite, count)] * 2:
        results, x = [], normal(3, 4, requires_grad=True)
        for each in (model, eager):
            outputs = each(x)
            results.append(
                torch.autograd.grad(sum(outputs[n].sum() for n in used), (x, each.weight), allow_unused=True)
            )
        torch.testing.assert_close(*results)
    assert model.runs.count == 1


def test_many_outputs_that_change_each_others_backward_run_uncaptured():
    model, eager = pair(Lambda(lambda m, x: (*_eigenvectors(m, x), *_infinite(m, x))), cached)
    with pytest.warns(UserWarning, match="which of its 6 outputs"):
        assert_trains_alike(model, eager, lambda each: sum(y.sum() for y in each(normal(3, 4))[:2]))


@pytest.mark.parametrize("has_hook", [False, True])
def test_what_feeds_only_an_unused_output_is_not_visited(has_hook):
    model, other = cached(Lambda(lambda m, x, y: (x @ m.weight, y * 2))), normal(4, requires_grad=True)
    if has_hook:
        other.register_hook(torch.neg)
    with pytest.warns(UserWarning, match="only some of its outputs"):
        for _ in range(2):
            model(normal(4), other if has_hook else KeepsItsGradient.apply(other))[0].sum().backward()
    assert other.grad is None


def test_parameters_with_one_gradient_do_not_share_its_memory(device):
    (model := Lambda(lambda module, x: (module.weight + module.other.t().t()) * x)).other = nn.Parameter(normal(4, 4))
    model, eager = pair(model, cached)
    for _ in range(2):
        assert_trains_alike(model, eager, lambda each: each(normal(4, 4)).sum(), steps=2)
        model.zero_grad(), eager.zero_grad()


def _shared_layers():
    layer = nn.TransformerEncoderLayer(8, 2, 16, dropout=0.1, batch_first=True)
    return nn.Sequential(layer, layer), (2, 3, 8)


MODELS = {
    "convolutions": lambda: (nn.Sequential(nn.Conv2d(2, 4, 3), nn.InstanceNorm2d(4), nn.MaxPool2d(2)), (2, 2, 6, 6)),
    "shared layers": _shared_layers,
    "lstm": lambda: (nn.LSTM(4, 4), (3, 2, 4)),
}


@pytest.mark.parametrize("name", MODELS)
def test_torchs_layers_train_alike(name):
    model, shape = MODELS[name]()
    model, eager = pair(model.to(DEVICE), cached)
    assert_trains_alike(model, eager, lambda each: each(normal(*shape))[0].sin().sum())


def test_our_kernels_train_alike(device):
    model = tiny_llama.TinyLlama(tiny_llama.EMULATED_SIZE, 16).to(device)
    (wrapper := Lambda(lambda m, tokens: m.llama.loss(tiny_llama.HPEX_HIDET, tokens))).llama = model
    del wrapper.weight
    model, eager = pair(wrapper, cached)
    assert_trains_alike(model, eager, lambda each: each(torch.randint(256, (2, 9), device=device)))
    assert model.runs.count == 1


def _hooks(module, x):
    (y := x @ module.weight).register_hook(torch.neg)
    return y


class Printing(ThroughNumpy):
    @staticmethod
    def backward(ctx, grad):
        print("backward")
        return grad * 2


UNTRAINABLE = {
    "print": (lambda m, x: Printing.apply(x @ m.weight), "backward pass prints"),
    "hook": (_hooks, "register_hook"),
    "reentrant": (lambda m, x: checkpoint(torch.sin, x @ m.weight, use_reentrant=True), "failed in a trial"),
    "dropout": (
        lambda m, x: checkpoint(lambda y: nn.functional.dropout(y).sin(), x @ m.weight, use_reentrant=False),
        "sets the random generator",
    ),
    "numpy": (lambda m, x: ThroughNumpy.apply(x @ m.weight), "in its backward pass it calls Tensor.numpy"),
    "in place": (lambda m, x: x.relu_() @ m.weight, "changes an argument in place"),
    "entangled": (lambda m, x: x @ m.weight, "computed from another, or from a parameter"),
}


@pytest.mark.parametrize("name", UNTRAINABLE)
def test_a_backward_pass_that_cannot_be_captured_runs_uncaptured(name):
    function, reason = UNTRAINABLE[name]
    model, eager = pair(Lambda(function), cached)

    def loss(each):
        x = normal(3, 4)
        return each(x @ each.weight if name in ("in place", "entangled") else x).square().sum()

    with pytest.warns(UserWarning, match=reason):
        assert_trains_alike(model, eager, loss)


def test_checkpointing_without_dropout_is_captured(device):
    model, eager = pair(Lambda(lambda m, x: checkpoint(torch.sin, x @ m.weight, use_reentrant=False)), cached)
    assert_trains_alike(model, eager, lambda each: each(normal(3, 4)).sum())
    assert model.runs.count == 1


def test_a_graph_with_many_outputs_keeps_no_activations():
    model, x = cached(Lambda(_chained)), normal(3, 4)
    storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in (x, *model(x))]
    del x
    assert all(storage.expired() for storage in storages)


def test_a_backward_pass_that_would_be_wrong_raises(device):
    model = cached(Lambda(lambda module, x: (x @ module.weight).tanh()))
    for spoil in (lambda x, y: y.mul_(2), lambda x, y: x.mul_(2), lambda x, y: model.weight.mul_(2)):
        y = model(x := normal(3, 4, requires_grad=True))
        with torch.no_grad():
            spoil(x, y)
        with pytest.raises(RuntimeError, match="modified by an inplace operation"):
            y.sum().backward()
    with pytest.raises(RuntimeError, match="no second derivative"):
        torch.autograd.grad(model(x).sum(), x, create_graph=True)


def test_unused_parameters_are_an_error_or_get_zeros():
    with pytest.raises(RuntimeError, match="parameter weight requires a gradient but gets none"):
        hpu.make_graphed_callables(model := Lambda(lambda _, x: x * 2), (normal(3, requires_grad=True),))
    assert "forward" not in vars(model)
    cached(model, allow_unused_input=True)
    for _ in range(2):
        model.zero_grad()
        model(normal(3, requires_grad=True)).sum().backward()
        assert_same(model.weight.grad, torch.zeros(4, 4, device=DEVICE))


def test_graphed_callables_leave_no_trace_of_their_samples(device):
    eager, samples = copy.deepcopy(model := Net()), ((normal(5, 8),), (normal(5, 4, requires_grad=True),))
    random_state = hpu.get_rng_state() if HAS_GPU else torch.get_rng_state()
    graphed, function = hpu.make_graphed_callables((model, lambda y: y.sin().sum()), samples, warmup=2)
    assert graphed is model
    assert_same(hpu.get_rng_state() if HAS_GPU else torch.get_rng_state(), random_state)
    assert_same(model.state_dict(), eager.state_dict())
    assert all(grad is None for grad in [*gradients(model), samples[1][0].grad])
    assert_trains_alike(model, eager, lambda each: function(each(normal(5, 8))))
    assert model.runs.count == 2 + 1
    x = normal(5, 8)
    assert_same([model.eval()(x), model(x)], [eager.eval()(x)] * 2)
    assert model.runs.count == 5


def test_module_cacher_keeps_the_first_or_the_most_frequent_graphs(capsys):
    def python_runs(model, sizes):
        before = model.runs.count
        for rows in sizes:
            model(normal(rows, 8))
        return model.runs.count - before

    original = Net()
    model = hpu.ModuleCacher(max_graphs=1)(original, inplace=False, verbose=True, log_frequency=4)
    assert python_runs(model, [2, 3, 2, 3]) == 3
    assert capsys.readouterr().out.endswith("Net: 1 of 1 graphs; calls: 1 captured, 1 replayed, 2 uncaptured\n")
    assert python_runs(original, [2, 2]) == python_runs(model.eval(), [2, 2]) == 2
    assert model.head is original.head

    model = hpu.ModuleCacher(max_graphs=1)(Net(), use_lfu=True)
    model.capture_start()
    assert python_runs(model, [2, 3, 3]) == 3
    model.capture_end()
    assert (python_runs(model, [2, 2]), python_runs(model, [3, 3, 3])) == (2, 1)

    model = cached(Net(), have_grad_accumulation=True)
    for count, runs in [(0, 1), (1, 1), (2, 0), (0, 0)]:
        model.set_iteration_count(count)
        assert python_runs(model, [2]) == runs
    assert not model.is_hpugraph_tracing()
    assert model.orig_forward(normal(2, 8)).shape == (2, 4)


def test_ddp_reduces_the_gradients_of_a_cached_module():
    model, eager = pair(Net(), cached)
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        ddp = nn.parallel.DistributedDataParallel(model)
        ddp.register_comm_hook(None, lambda _, bucket: _done(bucket.buffer() * 2))
        with pytest.raises(TypeError, match="apply ModuleCacher first"):
            cached(ddp)
        for seed in range(3):
            ddp.zero_grad(), eager.zero_grad()
            seeded(ddp, x := normal(5, 8), seed=seed).square().sum().backward()
            (seeded(eager, x, seed=seed).square().sum() * 2).backward()
            torch.testing.assert_close(gradients(model), gradients(eager))
    finally:
        torch.distributed.destroy_process_group()
    assert model.runs.count == 1


def _done(value):
    (future := torch.futures.Future()).set_result(value)
    return future


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: hpu.wrap_in_hpu_graph(len), TypeError, "module must be a torch.nn.Module"),
        (lambda: hpu.wrap_in_hpu_graph(Net(), max_graphs=-1), ValueError, "max_graphs must be at least 0"),
        (lambda: hpu.wrap_in_hpu_graph_func(3), TypeError, "func must be callable"),
        (lambda: hpu.ModuleCacher(1.5), TypeError, "max_graphs must be an int"),
        (lambda: cached(Net(), log_frequency=0), ValueError, "log_frequency must be at least 1"),
        (lambda: cached(Net()).capture_end(), RuntimeError, "needs a capture_start"),
        (lambda: hpu.make_graphed_callables(Net(), normal(2)), TypeError, "sample_args must be a tuple"),
        (lambda: hpu.make_graphed_callables(Net(), (1,)), TypeError, "must hold only tensors"),
        (lambda: hpu.make_graphed_callables((Net(), Net()), ((),)), ValueError, "each of the 2 callables"),
        (lambda: hpu.graph(None).__enter__(), TypeError, "hpu_graph must be an HPUGraph"),
        (lambda: hpu.input_hash([torch.Generator()]), TypeError, "Generator"),
    ],
)
def test_bad_arguments(call, error, message):
    with pytest.raises(error, match=message):
        call()
