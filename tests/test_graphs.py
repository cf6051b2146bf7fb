import copy
import dataclasses
import gc
import inspect
import io
import random
import threading
import warnings
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils.checkpoint import checkpoint

from helpers import property_test
from hpex_hidet import hpu, optimizers
from hpex_hidet._cases.case import Inputs
from hpex_hidet._cli.demo import tiny_llama
from hpex_hidet._cli.gpu_report import shim
from hpex_hidet.hpu.graphs import _cuda, _state
from hpex_hidet.movingavrg import FusedEMA
from hpex_hidet.normalization import FusedClipNorm
from stand_in_graphs import cuda_graphs
from training import MAKERS, give_gradients, parameters, twins

pytestmark = pytest.mark.filterwarnings("error:.*HPU graph")
HAS_GPU = torch.cuda.is_available()
DEVICE = torch.device("cuda" if HAS_GPU else "cpu")
needs_no_gpu = pytest.mark.skipif(HAS_GPU, reason="stands in for a GPU")


@pytest.fixture(params=["real"] if HAS_GPU else ["real", "stand-in"])
def device(request):
    """Runs the test on the card, and without a GPU also through the code for CUDA."""
    torch.manual_seed(0)
    with cuda_graphs() if request.param == "stand-in" else nullcontext():
        yield DEVICE


def normal(*shape, **options):
    return torch.randn(*shape, device=DEVICE, **options)


def assert_same(got, expected):
    torch.testing.assert_close(got, expected, rtol=0, atol=0)


class Runs(_state.Unwatched):
    """Counts how often Python runs a function, where no graph looks for side effects."""

    def __init__(self):
        self.count = 0


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        self.body = nn.Sequential(nn.Linear(8, 16), nn.BatchNorm1d(16), nn.ReLU(inplace=True), nn.Dropout(0.25))
        self.head, self.scale, self.runs = nn.Linear(16, 4), 1.0, Runs()
        self.to(DEVICE)

    def forward(self, x, shift=0):
        self.runs.count += 1
        return self.head(self.body(x)) * self.scale + shift


class Lambda(nn.Module):
    def __init__(self, function):
        super().__init__()
        self.function, self.runs, self.weight = function, Runs(), nn.Parameter(normal(4, 4))

    def forward(self, *args, **kwargs):
        self.runs.count += 1
        return self.function(self, *args, **kwargs)


def pair(model, wrap=hpu.wrap_in_hpu_graph, **options):
    eager = copy.deepcopy(model)
    return wrap(model, **options), eager


def seeded(function, *args, seed=1, **kwargs):
    torch.manual_seed(seed)
    return function(*args, **kwargs)


def gradients(model):
    return [param.grad for param in model.parameters()]


def assert_trains_alike(model, eager, loss, steps=3):
    for step in range(steps):
        for each in (model, eager):
            seeded(loss, each, seed=step).backward()
        for got, expected in zip(gradients(model), gradients(eager), strict=True):
            assert (got is None) == (expected is None)
            if got is not None:
                torch.testing.assert_close(got, expected)
        torch.testing.assert_close(model.state_dict(), eager.state_dict())


# HPUGraph


def test_a_capture_computes_and_a_replay_recomputes(device):
    x, total, graph = normal(3, 4), torch.zeros(4, device=device), hpu.HPUGraph()
    with hpu.graph(graph):
        assert hpu.is_current_stream_capturing()
        y = (x.t() + torch.tensor([1.0, 2.0, 3.0], device=device).mul_(2))[1:]
        total += x[0]
    assert not hpu.is_current_stream_capturing()
    expected_total = x[0].clone()
    for _ in range(3):
        assert_same(y, (x.t() + torch.tensor([2.0, 4.0, 6.0], device=device))[1:])
        assert_same(total, expected_total)
        expected_total += x.normal_()[0]
        graph.replay()


def test_a_capture_on_a_stream():
    graph, stream = hpu.HPUGraph(), hpu.Stream()
    with hpu.graph(graph, stream):
        assert hpu.current_stream() == stream
        b = torch.full((100,), 1, device=DEVICE) + 1
    b.zero_()
    graph.replay(asynchronous=True)
    assert b.tolist() == [2] * 100


def test_a_dry_run_leaves_buffers_and_generators_alone(device):
    model, x, graph = Net(), normal(5, 8), hpu.HPUGraph()
    eager = copy.deepcopy(model)
    torch.manual_seed(1)
    with torch.no_grad(), hpu.graph(graph, dry_run=True):
        y = model(x)
    assert_same(model.state_dict(), eager.state_dict())
    graph.replay()
    assert_same(y, seeded(eager, x))
    assert_same(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("optimizer", [torch.optim.SGD, optimizers.FusedAdamW])
def test_a_cold_training_step_replays(device, optimizer):
    (model, eager), x, graph = pair(Net(), lambda model: model), normal(5, 8), hpu.HPUGraph()
    ours, theirs = (optimizer(each.parameters(), lr=0.01) for each in (model, eager))

    def step(model, optimizer):
        optimizer.zero_grad()
        with torch.autocast(device.type, torch.bfloat16):
            loss = model(x).float().square().mean()
        loss.backward()
        optimizer.step()
        return loss.detach()

    torch.manual_seed(1)
    with hpu.graph(graph):
        loss = step(model, ours)
    assert_same(loss, seeded(step, eager, theirs))
    for seed in (2, 3):
        x.normal_()
        seeded(graph.replay, seed=seed)
        assert_same(loss, seeded(step, eager, theirs, seed=seed))
    assert_same(model.state_dict(), eager.state_dict())


@pytest.mark.parametrize("name", MAKERS)
def test_a_fused_step_replays_with_a_new_count_and_rate(name):
    params = parameters(Inputs(DEVICE))
    expected, graph = twins(params), hpu.HPUGraph()
    ours, eager = MAKERS[name](params), MAKERS[name](expected)
    for each, tensors in ((ours, params), (eager, expected)):
        each.param_groups[0]["lr"] = torch.tensor(0.125, device=DEVICE)
        give_gradients(tensors, 0)
        if name in ("FusedResourceApplyMomentum", "FusedLars"):
            each.step()
    with hpu.graph(graph):
        FusedClipNorm(params, 100.0).clip_norm(params)
        ours.step()
    FusedClipNorm(expected, 100.0).clip_norm(expected)
    eager.step()
    for seed in (1, 2):
        give_gradients(expected, seed)
        hpu.copy_to([param.grad for param in params], [twin.grad for twin in expected])
        for each in (ours, eager):
            each.param_groups[0]["lr"].mul_(0.5)
        graph.replay()
        FusedClipNorm(expected, 100.0).clip_norm(expected)
        eager.step()
    assert_same(params, expected)
    assert ours.state_dict()["param_groups"][0].get("step") == eager.state_dict()["param_groups"][0].get("step")


def test_what_would_freeze_in_an_optimizer_is_reported():
    params, graph = parameters(Inputs(DEVICE)), hpu.HPUGraph()
    give_gradients(params, 0)
    with pytest.warns(UserWarning, match="SGD's first step"), hpu.graph(graph):
        torch.optim.SGD(params, lr=0.1, momentum=0.9).step()
    (adam := torch.optim.Adam(params)).step()
    with pytest.warns(UserWarning, match="reads a tensor's value"), hpu.graph(graph):
        adam.step()
    with pytest.raises(RuntimeError, match="rule of its own"), hpu.graph(graph):
        optimizers.FusedResourceApplyMomentum(params, lr=0.1, momentum=0.9).step()
    ema = FusedEMA(model := Net())
    with pytest.raises(RuntimeError, match="decay is worked out on the host"), hpu.graph(graph):
        ema.update(model)

    with hpu.graph(graph):
        (sgd := optimizers.FusedSGD(params, lr=0.1)).step()
    sgd.param_groups[0]["lr"] = 0.2
    with pytest.raises(RuntimeError, match=r"lr was captured as 0\.1 and is now 0\.2"):
        graph.replay()


class ThroughNumpy(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        return x * 2

    @staticmethod
    def backward(ctx, grad):
        return torch.from_numpy(grad.cpu().numpy() * 2).to(grad.device)


def test_a_graph_reports_what_its_replay_would_get_wrong():
    x, graph = torch.tensor([1.0, 0.0, 2.0], device=DEVICE, requires_grad=True), hpu.HPUGraph()
    with pytest.warns(UserWarning, match="reads a tensor's value"), hpu.graph(graph):
        x * x.sum().item()
    with pytest.warns(UserWarning, match="numpy"), hpu.graph(graph):
        (ThroughNumpy.apply(x) * x).sum().backward()
    with pytest.raises(RuntimeError, match="not a plain dense tensor"), hpu.graph(graph):
        x.detach().to_sparse()

    with hpu.graph(graph):
        places = x.nonzero()
    with warnings.catch_warnings(action="ignore"):  # on a GPU, that it is no CUDA graph
        x.data[:] = torch.tensor([0.0, 1.0, 2.0])
        graph.replay()
    assert places.tolist() == [[1], [2]]
    x.data[0] = 1
    with pytest.raises(RuntimeError, match=r"gave shape \[3, 1\], captured as \[2, 1\]"):
        graph.replay()
    x.data = x.data.clone()
    with pytest.raises(RuntimeError, match="has moved to other memory"):
        graph.replay()


def test_misuse_of_a_graph_raises_and_leaves_no_capture_behind():
    graph = hpu.HPUGraph()
    with pytest.raises(RuntimeError, match="needs a finished capture"):
        graph.replay()
    with pytest.raises(RuntimeError, match="needs a capture_begin"):
        graph.capture_end()
    with pytest.raises(RuntimeError, match="during another capture"), hpu.graph(graph):
        hpu.HPUGraph().capture_begin()
    assert not hpu.is_current_stream_capturing()
    with pytest.raises(RuntimeError, match="needs a finished capture"):
        graph.replay()
    with hpu.graph(graph), ThreadPoolExecutor(1) as pool:
        assert not pool.submit(hpu.is_current_stream_capturing).result()
        assert "on the thread that" in str(pool.submit(graph.capture_end).exception())


def test_replays_on_other_tensors(device):
    a, idle, total, graph = normal(3), normal(2), torch.zeros(3, device=device), hpu.HPUGraph()
    with hpu.graph(graph):
        graph.mark_user_inputs([a, idle, total])
        y, unmarked = a * 2, a * 3
        total += a
        graph.mark_user_outputs([y])
    assert graph.get_user_input_match_indices() == {0, 2}
    before, b, other = unmarked.clone(), normal(3), torch.zeros(3, device=device)
    graph.replayV3([b, other])
    graph.replayV3([b, idle, other])
    assert_same((y, other, unmarked), (b * 2, b * 2, before))
    graph.replayV2([a], [-b])
    assert_same(y, -b * 2)
    with pytest.raises(ValueError, match="tlist must have tensors of shapes"):
        graph.replayV2([a], [idle])


def test_a_replay_can_be_captured(device):
    x, inner, outer = torch.zeros(2, device=device), hpu.HPUGraph(), hpu.HPUGraph()
    with hpu.graph(inner):
        x += 1
    double = hpu.wrap_in_hpu_graph_func(lambda x: x * 2)
    double(x)
    with hpu.graph(outer):
        inner.replay()
        y = double(x)
    outer.replay()
    assert y.tolist() == [6, 6]


def test_a_tape_keeps_no_intermediates():
    x, graph, storages = normal(64), hpu.HPUGraph(), []
    with hpu.graph(graph):
        y = x
        for _ in range(5):
            y = y + 1
            storages.append(StorageWeakRef(y.untyped_storage()))
    graph.replay()
    assert [storage.expired() for storage in storages] == [True] * 4 + [False]


@needs_no_gpu
def test_a_replay_frees_each_intermediate_after_its_last_use():
    x, graph, made, most_alive = normal(64), hpu.HPUGraph(), [], []
    with hpu.graph(graph):
        x.copy_(x.sin().cos().tan().exp().neg())
    graph.replay()

    class Watch(torch.utils._python_dispatch.TorchDispatchMode):
        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            made.append(StorageWeakRef((result := op(*args)).untyped_storage()))
            most_alive.append(sum(not storage.expired() for storage in made))
            return result

    with Watch():
        graph.replay()
    assert (len(made), max(most_alive)) == (6, 2)


def test_a_cache_kept_by_hand(device):
    cache = {}

    def run(inputs):
        if (cached := cache.get(key := hpu.input_hash(inputs))) is None:
            with hpu.graph(graph := hpu.HPUGraph()):
                output = inputs[0] * inputs[1]["scale"] + inputs[2]
            cache[key] = hpu.CachedParams(inputs, output, graph)
            return output
        hpu.copy_to(cached.graph_inputs, inputs)
        cached.graph.replay()
        return cached.graph_outputs

    for size, number in [(3, -1), (3, -1), (3, -2), (4, -1), (3, -2)]:
        x, scale = normal(size), normal(1)
        assert_same(run([x, {"scale": scale}, number]), x * scale + number)
    assert len(cache) == 3
    a, b = torch.zeros(2), torch.ones(2)
    hpu.copy_to([a, b], [b, a])
    assert (a.tolist(), b.tolist()) == ([1, 1], [0, 0])
    with pytest.raises(ValueError, match=r"shape \[1\] for a tensor of shape \[2\]"):
        hpu.copy_to([a, b], [b, torch.ones(1)])
    assert a.tolist() == [1, 1]


# wrap_in_hpu_graph


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode, torch.enable_grad])
def test_a_wrapped_module_runs_its_python_once_for_each_kind_of_call(device, mode):
    model, eager = pair(Net().eval())
    assert inspect.signature(model.forward) == inspect.signature(eager.forward)
    with mode():
        calls = [(normal(rows, 8), shift) for _ in range(3) for rows, shift in [(5, 0), (5, 1), (2, 0)]]
        results = [model(x, shift=shift) for x, shift in calls]
        assert_same(results, [eager(x, shift=shift) for x, shift in calls])  # none was overwritten
    assert model.runs.count == 3


def test_the_wrappers_own_arguments(monkeypatch):
    model, x = hpu.wrap_in_hpu_graph(Net().eval().requires_grad_(False), max_graphs=1), normal(5, 8)
    first = model(x, cache_tensors_list=[x])
    assert model(x + 1, warmup_mode=True) is first
    model(x, bypass_hpu_graphs=True), model(x[:2]), model(x[:2]), model(x)
    assert model.runs.count == 4
    model.clear_cache()
    model(x[:2]), model(x[:2])
    assert model.runs.count == 5

    result = weakref.ref(model(x[:2]))
    assert result() is not None
    model.clear_inputs()
    assert result() is None
    result = weakref.ref(hpu.wrap_in_hpu_graph(model, disable_tensor_cache=True)(x))
    assert result() is None
    monkeypatch.setenv("PT_HPUGRAPH_DISABLE_TENSOR_CACHE", "0")
    result = weakref.ref(hpu.wrap_in_hpu_graph(model, disable_tensor_cache=True)(x))
    assert result() is not None


def _set_data(model):
    model.head.weight.data = model.head.weight.data * 2


CHANGES = {
    "in place": lambda model: model.head.weight.data.mul_(2),
    "data": _set_data,
    "assign": lambda model: model.load_state_dict({k: v * 2 for k, v in model.state_dict().items()}, assign=True),
    "to": lambda model: model.half().float(),
    "train": lambda model: model.train(),
    "train a part": lambda model: model.body[1].train(),
    "attribute": lambda model: setattr(model, "scale", 3.0),
    "submodule": lambda model: model.body.__setitem__(2, nn.Tanh()),
    "hook": lambda model: model.head.register_forward_hook(lambda module, args, output: -output),
}


@pytest.mark.parametrize("change", CHANGES)
@torch.no_grad()
def test_a_graph_follows_changes_to_its_module(change):
    (model, eager), x = pair(Net().eval()), normal(5, 8)
    model(x), model(x)
    for each in (model, eager):
        CHANGES[change](each)
    for _ in range(2):
        assert_same(seeded(model, x), seeded(eager, x))
    assert model.runs.count == (1 if change == "in place" else 2)


FAR_PROGRAM = """
import dataclasses, functools, numpy, types, torch

SCALE = OUTER_SCALE = 1
settings = types.ModuleType("__main__")
settings.scale = 1

def scaling(function):
    @functools.wraps(function)
    def wrapper(x):
        return function(x) * OUTER_SCALE
    return wrapper

@scaling
def helper(x, table={"scale": 1}):
    return x * SCALE * table["scale"]

@dataclasses.dataclass(slots=True)
class Slotted:
    scale: int = 1

class Scaled(torch.autograd.Function):
    scale = 1

    @staticmethod
    def forward(ctx, x):
        return x * Scaled.scale

class Base(torch.nn.Module):
    scale = 1

    def forward(self, x):
        return self.method(x) * self.scale

    def method(self, x):
        return Scaled.apply(x) * settings.scale

class Model(Base):
    def __init__(self):
        super().__init__()
        self.config = types.SimpleNamespace(inner=types.SimpleNamespace(scale=1, steps=0))
        self.function, self.slotted, self.table = functools.partial(helper), Slotted(), {"on": 1}
        self.array, self.weight, self.inner = numpy.ones(1), torch.ones(()), torch.nn.Identity()
        self.weight.scale = 1

    def forward(self, x):
        x = self.function(super().forward(self.inner(x))) * self.config.inner.scale * self.slotted.scale
        return x * self.table.get("on", 2) * float(self.array[0]) * self.weight.scale
"""
FAR_CHANGES = [
    "SCALE = 2",
    "settings.scale = 2",
    "OUTER_SCALE = 2",
    "helper.__wrapped__.__defaults__[0]['scale'] = 2",
    "Base.scale = 2",
    "Base.method = lambda self, x: x * 2",
    "Scaled.scale = 2",
    "model.config.inner.scale = 2",
    "model.slotted.scale = 2",
    "model.table['off'] = model.table.pop('on')",
    "model.array[0] = 2",
    "model.weight.scale = 2",
    "hook = torch.nn.modules.module.register_module_forward_pre_hook(lambda m, a: a[0] * (1 + (m is model.inner)))",
]


@pytest.mark.parametrize("change", FAR_CHANGES)
@torch.no_grad()
def test_a_graph_follows_whatever_the_programs_code_names(change):
    program, x = {"__name__": "__main__"}, normal(3)
    exec(FAR_PROGRAM, program)
    model = program["model"] = hpu.wrap_in_hpu_graph(program["Model"]())
    for model.config.inner.steps in range(3):  # which no code names
        assert_same(model(x), x)
    assert model.forward.counts["captured"] == 1
    exec(change, program)
    with program.get("hook", nullcontext()):
        assert_same(model(x), x * 2)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
@torch.no_grad()
def test_a_graph_follows_a_scripted_submodules_mode():
    model, x = hpu.wrap_in_hpu_graph(nn.Sequential(torch.jit.script(nn.Dropout(1.0)))), normal(3)
    assert not model(x).any()
    model[0].eval()
    assert_same(model(x), x)


@torch.no_grad()
def test_a_graph_follows_a_functions_variables():
    weight, x = normal(3), normal(3)
    function = hpu.wrap_in_hpu_graph_func(lambda x: x * weight)
    assert_same(function(weight), weight * weight)
    assert_same(function(x), x * weight)
    weight = normal(3)
    assert_same(function(x), x * weight)


def test_autocast_is_in_the_key_and_its_cache_is_not_frozen(device):
    (model, eager), x = pair(Net().eval()), normal(5, 8)
    for _ in range(2):
        with torch.no_grad(), torch.autocast(device.type, torch.bfloat16):
            model(x, bypass_hpu_graphs=True)  # which fills the cache
            assert_same(model(x), eager(x))
        with torch.no_grad():
            assert_same(model(x), eager(x))
            for each in (model, eager):
                each.head.weight.mul_(2)
    assert model.runs.count == 2 + 2


Parts = namedtuple("Parts", "first rest")


@dataclasses.dataclass
class Box:
    values: list


def test_aliasing_and_nesting_survive_a_replay(device):
    def function(_, box, other):
        (x,) = box.values
        x.add_(1)
        y = x + other
        return {"box": box, "x": x, "new": Box([y, y]), "parts": Parts(y[0], x[1:]), "bits": y.view(torch.int32)}

    model = hpu.wrap_in_hpu_graph(Lambda(function))
    for start in (0, 1, 2):
        for is_aliased in (False, True):
            data = normal(8, 3)
            twin = data.clone()
            got, expected = (
                run(Box([d[start : start + 3]]), d[start + 1 : start + 4] if is_aliased else d[4:7].clone())
                for run, d in ((model, data), (lambda *args: function(None, *args), twin))
            )
            assert_same((data, got["parts"], got["bits"]), (twin, expected["parts"], expected["bits"]))
            assert got["x"] is got["box"].values[0]
            assert got["new"].values[0] is got["new"].values[1]
            assert got["parts"].first.data_ptr() == got["bits"].data_ptr()
            assert got["parts"].rest.data_ptr() == data[start + 1].data_ptr()
            assert data._version > 0
    assert model.runs.count == 2


OPS = [
    lambda a, b: a + b,
    lambda a, b: a.t(),
    lambda a, b: a.mul_(0.5),
    lambda a, b: a @ b,
    lambda a, b: a[1:].copy_(b[:-1].clone()).new_ones(4, 4),
    lambda a, b: a.flip(0).t_(),
    lambda a, b: a[:, :1].expand(4, 4).contiguous(),
    lambda a, b: torch.add(a, b, out=a.new_empty(0)),
    lambda a, b: torch.cat(a.chunk(2)[::-1]),
    lambda a, b: nn.functional.dropout(a, 0.5),
    lambda a, b: a.sort(0).values,
    lambda a, b: torch.complex(a, b).conj().imag.clone(),
    lambda a, b: a.view(torch.int32).bitwise_and(-256).view(torch.float32),
    lambda a, b: a * torch.arange(4.0)[-1].item(),
]


@property_test(program=st.lists(st.tuples(st.sampled_from(OPS), st.integers(0, 99), st.integers(0, 99)), max_size=8))
def test_any_program_replays_as_it_runs(device, program):
    def function(*values):
        values = list(values)
        for op, a, b in program:
            values.append(op(values[a % len(values)], values[b % len(values)]))
        return values

    wrapped = hpu.wrap_in_hpu_graph_func(function)
    for offset in range(3):
        twin = (data := normal(2, 6, 8)).clone()
        got, expected = (seeded(f, *d[:, offset : offset + 4, ::2]) for f, d in ((wrapped, data), (function, twin)))
        assert_same((got, data), (expected, twin))


def _on_a_thread(module, x):
    with ThreadPoolExecutor(1) as pool:
        return pool.submit(torch.neg, x).result() + 1


def _counts(module, x):
    module.step = getattr(module, "step", 0) + 1
    return x * module.step


def _seeds(module, x):
    torch.manual_seed(7)
    return x + torch.rand_like(x)


def _fills_unseen(module, x):
    y = torch.empty_like(x)
    with torch._C._DisableTorchDispatch():
        y.copy_(x)
    return y + 1


UNCAPTURABLE = {
    "item": (lambda _, x: x * x.sum().item(), "reads a tensor's value"),
    "bool": (lambda _, x: x if x.sum() > 0 else -x, "reads a tensor's value"),
    "slice": (lambda _, x: x[: x.argmax()] + 1, "reads a tensor's value"),
    "tolist": (lambda _, x: x * x.tolist()[0], "tolist"),
    "numpy": (lambda _, x: x * float(x.cpu().numpy()[0]), "numpy"),
    "print": (lambda _, x: x * len(str(x)), "prints a tensor"),
    "tensor": (lambda _, x: torch.tensor([x[0], x[1]]), "list of tensors"),
    "nonzero": (lambda _, x: (x > 0).nonzero(), "depends on a tensor's values"),
    "mask": (lambda _, x: x[x > 0], "depends on a tensor's values"),
    "split": (lambda _, x: x.tensor_split(x.argmax()[None].cpu())[0], "tensor_split"),
    "random": (lambda _, x: x * random.random(), "Python's or NumPy's"),
    "seed": (_seeds, "sets the random generator"),
    "generator": (lambda _, x: torch.rand(3, generator=torch.Generator()), "Generator of its own"),
    "thread": (_on_a_thread, "another thread"),
    "extension": (_fills_unseen, "not a torch op"),
    "attribute": (_counts, "sets an attribute"),
    "reshapes": (lambda _, x: x.unsqueeze_(0) + 1, "changes an object among its arguments"),
    "sparse": (lambda _, x: x.to_sparse().to_dense(), "not a plain dense tensor"),
}


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("name", UNCAPTURABLE)
def test_what_cannot_be_captured_runs_uncaptured_with_one_warning(name, mode):
    function, reason = UNCAPTURABLE[name]
    model, eager = pair(Lambda(function))
    with mode(), pytest.warns(UserWarning, match=f"Lambda runs without an HPU graph, as .*{reason}") as caught:
        for seed in range(4):
            x, results = seeded(normal, 6, seed=seed), []
            for each in (model, eager):
                random.seed(seed)
                results.append(seeded(each, x.clone(), seed=seed))
            assert_same(*results)
    assert (len(caught), model.runs.count) == (1, 4)


@torch.no_grad()
def test_side_effects_on_tensors_and_arguments_are_not_lost():
    model, seen = hpu.wrap_in_hpu_graph(Net().eval()), []
    keep = seen.append
    model.body.register_forward_hook(lambda module, args, output: keep(output))
    with pytest.warns(UserWarning, match="keeps a tensor"):
        for _ in range(4):
            model(normal(2, 8))
    assert len(seen) == 4

    grow = hpu.wrap_in_hpu_graph_func(lambda box, x: box.values.append(x * 2))
    with pytest.warns(UserWarning, match="growing cache"):
        for _ in range(3):
            grow(box := Box([]), normal(2))
            assert len(box.values) == 1


@torch.no_grad()
def test_a_lazy_first_call_only_delays_the_capture():
    model = hpu.wrap_in_hpu_graph(Lambda(lambda m, x: x + vars(m).setdefault("table", x.new_ones(3))))
    for _ in range(4):
        assert_same(model(x := normal(3)), x + 1)
    assert model.runs.count == 2


@torch.no_grad()
def test_a_module_that_changes_before_every_call_stops_recording():
    model, x = hpu.wrap_in_hpu_graph(Lambda(lambda module, x: x * module.step)), normal(3)
    with pytest.warns(UserWarning, match="replaced between calls"):
        for model.step in range(12):
            assert_same(model(x), x * model.step)


@torch.no_grad()
def test_moving_the_weights_renews_any_number_of_graphs():
    model = hpu.wrap_in_hpu_graph(Lambda(lambda module, x: x @ module.weight))
    for _ in range(2):
        for rows in [*range(1, 11)] * 2:
            model(normal(rows, 4))
        model.half().float()
    assert model.runs.count == 20


def test_an_exception_passes_through_and_leaves_no_capture_behind():
    model = hpu.wrap_in_hpu_graph(Net().eval())
    with pytest.raises(RuntimeError, match="shapes cannot be multiplied"):
        model(normal(5, 7))
    assert not hpu.is_current_stream_capturing()
    model(normal(5, 8)), model(normal(5, 8))
    assert model.runs.count == 2


@torch.no_grad()
def test_copies_of_a_wrapped_module_use_their_own_weights():
    (model, eager), x, file = pair(Net().eval()), normal(5, 8), io.BytesIO()
    model(x)
    torch.save(model, file)
    copies = copy.deepcopy(model), torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    model.head.weight.zero_()
    for each in copies:
        assert_same([each(x), each(x)], [eager(x)] * 2)
        assert each.runs.count == 2
        each.clear_cache()


def test_a_graph_keeps_no_argument_and_dies_with_its_module():
    model, x = hpu.wrap_in_hpu_graph(Net()), normal(5, 8)
    model(x).sum().backward()
    argument, weight = StorageWeakRef(x.untyped_storage()), StorageWeakRef(model.head.weight.untyped_storage())
    del x
    assert argument.expired()
    del model
    gc.collect()
    assert weight.expired()


def test_threads_share_a_wrapped_module():
    (model, eager), start = pair(Net().eval().requires_grad_(False)), threading.Barrier(3)

    def serve(x):
        start.wait()
        return [model(x) for _ in range(20)]

    with ThreadPoolExecutor(3) as pool:
        for x, results in zip(batches := list(normal(3, 5, 8)), pool.map(serve, batches), strict=True):
            assert_same(results, [eager(x)] * 20)


@torch.no_grad()
def test_a_wrapped_module_can_be_exported():
    (model, eager), x = pair(nn.Linear(3, 2, device=DEVICE)), normal(4, 3)
    model(x)
    assert_same(torch.export.export(model, (normal(4, 3),)).module()(x), eager(x))


def test_torch_compile_inside_and_outside_a_wrapper():
    (model, eager), x = pair(Net().eval()), normal(5, 8)
    assert_same(torch.compile(model, backend="eager", fullgraph=True)(x), eager(x))
    graphs = []
    compiled = torch.compile(lambda x: x.sin() * 2, backend=lambda graph, _: graphs.append(graph) or graph)
    wrapped = hpu.wrap_in_hpu_graph_func(compiled)
    for _ in range(2):
        assert_same(wrapped(x.normal_()), x.sin() * 2)
    assert_same(compiled(x), x.sin() * 2)
    assert len(graphs) == 1  # the capture did not switch the compiler off for good


# Training


def cached(model, **options):
    return hpu.ModuleCacher()(model, **options)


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


UNTRAINABLE = {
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


# The CUDA graph under the tape


@needs_no_gpu
@torch.no_grad()
def test_a_cache_that_stays_in_place_is_not_copied_and_one_that_moves_is_not_recaptured_for_ever():
    step = hpu.wrap_in_hpu_graph_func(lambda cache, x: cache.add_(x).sum())
    with cuda_graphs() as graphs:
        for cache in (first := torch.zeros(3), second := torch.zeros(3)):
            assert [step(cache, torch.ones(3)).item() for _ in range(4)] == [3, 6, 9, 12]
        assert [graph.replay.call_count for graph in graphs] == [3, 4]
        for cache in (first, second) * 3:
            step(cache, torch.ones(3))
        assert first.tolist() == second.tolist() == [7] * 3
        assert [graph.replay.call_count for graph in graphs] == [3, 4, 1, 5]


@needs_no_gpu
def test_training_replays_two_cuda_graphs():
    with cuda_graphs() as graphs:
        model = cached(Net())
        for _ in range(4):
            loss = model(normal(5, 8)).sum()  # while the last step's is still alive
            loss.backward()
    assert [graph.replay.call_count for graph in graphs] == [3, 3]


@needs_no_gpu
@pytest.mark.parametrize(("fails", "reason"), [(True, "capture failed: CUDA error"), (False, "needs the host")])
def test_without_a_cuda_graph_the_tape_is_replayed(fails, reason):
    def function(x):
        return x + 1 if fails else x.index_put((x == x,), x + 1)

    with cuda_graphs(fails) as graphs, pytest.warns(UserWarning, match=f"op by op.*{reason}") as caught:
        wrapped = hpu.wrap_in_hpu_graph_func(function)
        for _ in range(3):
            assert_same(wrapped(x := normal(3)), x + 1)
    assert len(caught) == 1
    # A capture that succeeds must follow one that fails, or torch's generator stays in capture mode.
    assert [graph.capture_end.call_count for graph in graphs] == [1, 1] * fails


@needs_no_gpu
def test_a_backward_pass_outside_a_cuda_graph_gets_its_seed_on_the_host():
    host, seed, other = torch.device("cpu"), mock.Mock(), mock.Mock()
    program = mock.Mock(written=[], devices={host}, input_devices=[torch.device("cuda", 0), host])
    with cuda_graphs(), pytest.warns(UserWarning, match="op by op"):
        _cuda.Runner(program, [1, 1], ["it needs the host"], borrowed=2).run([other, seed])
    program.assert_called_once_with([other, seed.cpu()])


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_a_copy_from_the_host_is_replayed_op_by_op():
    wrapped = hpu.wrap_in_hpu_graph_func(lambda x: x.cuda() + 1)
    with pytest.warns(UserWarning, match="op by op.*uses a tensor on cpu"):
        for _ in range(3):
            assert_same(wrapped(x := torch.randn(3)), x.cuda() + 1)


@pytest.mark.slow
def test_transformers_outputs_and_caches(device):
    import transformers

    config = transformers.LlamaConfig(
        vocab_size=64, hidden_size=32, intermediate_size=32, num_hidden_layers=2, num_attention_heads=2
    )
    config._attn_implementation = "eager"
    model, eager = pair(transformers.LlamaForCausalLM(config).to(device).eval())
    mask = torch.full((5, 5), -1e9, device=device).triu(1)[None, None]
    with torch.no_grad():
        for _ in range(3):
            tokens = torch.randint(64, (1, 5), device=device)
            got, expected = (each(tokens, attention_mask=mask) for each in (model, eager))
            assert type(got) is type(expected)
            assert_same(got.logits, expected.logits)
            assert_same(got.past_key_values.layers[1].keys, expected["past_key_values"].layers[1].keys)
        with pytest.warns(UserWarning, match="runs without an HPU graph"):
            assert_same(*(each.generate(tokens, max_new_tokens=12, do_sample=False) for each in (model, eager)))


@pytest.mark.parametrize("check", ["cold_training_step", "cached_module"])
def test_the_gpu_reports_graphs(device, check):
    assert getattr(shim, check)(device).status == "passed"


@pytest.mark.parametrize("check", ["streams_and_events", "memory_statistics"])
def test_the_gpu_reports_streams_and_memory(check):
    assert getattr(shim, check)(DEVICE).status == "passed"


@needs_no_gpu
def test_the_gpu_reports_decode_step_is_one_cuda_graph():
    with cuda_graphs() as graphs:
        assert shim.decode_step(DEVICE).status == "passed"
    assert len(graphs) == 1
