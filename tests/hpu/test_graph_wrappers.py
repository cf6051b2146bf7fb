"""`wrap_in_hpu_graph`."""

import copy
import dataclasses
import gc
import inspect
import io
import pickle
import random
import threading
import weakref
from collections import namedtuple
from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch
from hypothesis import strategies as st
from torch import nn
from torch.multiprocessing.reductions import StorageWeakRef

import graphs
from graphs import (
    DEVICE,
    Lambda,
    Net,
    assert_same,
    normal,
    pair,
    seeded,
)
from helpers import property_test
from hpex_hidet import hpu

pytestmark = pytest.mark.filterwarnings("error:.*HPU graph")
device = graphs.device  # the fixture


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
    "class": lambda model: setattr(model.body[2], "__class__", nn.Tanh),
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
LONG = [1] * 5000

class Defaults:
    scale = 1

class Doubling:
    scale = 2

defaults = Defaults()

def scaling(function):
    @functools.wraps(function)
    def wrapper(x):
        return function(x) * OUTER_SCALE
    return wrapper

@scaling
def helper(x, table={"scale": 1}):
    return x * SCALE * table["scale"] * LONG[4500] * defaults.scale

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
        self.long, self.config.long = {"array": numpy.ones(5000)}, dict.fromkeys(range(5000), 1)
        self.vocabulary = [0] * 100_000

    def forward(self, x):
        x = self.function(super().forward(self.inner(x))) * self.config.inner.scale * self.slotted.scale
        x = x * float(self.long["array"][7]) * self.config.long[7]
        return x * self.table.get("on", 2) * float(self.array[0]) * self.weight.scale
"""
FAR_CHANGES = [
    "SCALE = 2",
    "settings.scale = 2",
    "OUTER_SCALE = 2",
    "helper.__wrapped__.__defaults__[0]['scale'] = 2",
    "LONG[4500] = 2",
    "model.long['array'][7] = 2",
    "model.config.long[7] = 2",
    "defaults.scale = 2",
    "defaults.__class__ = Doubling",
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
        model.vocabulary[0] += 1
        assert_same(model(x), x)
    assert model.forward.counts["captured"] == 1
    exec(change, program)
    with program.get("hook", nullcontext()):
        assert_same(model(x), x * 2)


@torch.no_grad()
def test_a_graph_follows_a_new_forward_in_a_librarys_class(monkeypatch):
    model, x = hpu.wrap_in_hpu_graph(nn.Sequential(nn.ReLU())), normal(3)
    assert_same(model(x), x.relu())
    monkeypatch.setattr(nn.ReLU, "forward", lambda self, x: -x)
    assert_same(model(x), -x)


@torch.no_grad()
def test_a_function_that_names_too_much_to_watch_runs_uncaptured():
    table, x = [1] * 100_000, normal(3)
    function = hpu.wrap_in_hpu_graph_func(lambda x: x * table[7])
    with pytest.warns(UserWarning, match="a list of 100000 items"):
        assert_same(function(x), x)
    table[7] = 2
    assert_same(function(x), x * 2)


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
    model, hidden = hpu.wrap_in_hpu_graph(Net().eval()), graphs.Runs()
    seen = hidden.seen = []
    model.body.register_forward_hook(lambda module, args, output: hidden.seen.append(output))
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


def _by_a_method(model):
    model.forward = hpu.wrap_in_hpu_graph_func(model.forward)
    return model


WRAPPERS = {
    "inference": hpu.wrap_in_hpu_graph,
    "cacher": graphs.cached,
    "shallow": lambda model: graphs.cached(hpu.wrap_in_hpu_graph(model), inplace=False),
    "callable": lambda model: hpu.make_graphed_callables(model, (normal(5, 8),)),
    "method": _by_a_method,
    "stacked": lambda model: hpu.wrap_in_hpu_graph(graphs.cached(model)),
}


@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_copies_train_their_own_weights_under_every_wrapper(wrapper):
    model, eager = pair(nn.Linear(8, 2, device=DEVICE), WRAPPERS[wrapper])
    model(normal(5, 8))
    copies = copy.deepcopy(model), pickle.loads(pickle.dumps(model)), copy.deepcopy(nn.Sequential(model))[0]
    nn.init.zeros_(model.weight)
    for each in copies:
        graphs.assert_trains_alike(each, copy.deepcopy(eager), lambda m: m(normal(5, 8)).square().sum(), steps=2)
    assert model.weight.grad is None


@pytest.mark.parametrize("wrapper", ["inference", "cacher", "callable", "stacked"])
def test_a_data_parallel_replica_runs_its_own_weights(wrapper):
    replica = WRAPPERS[wrapper](nn.Linear(8, 2, device=DEVICE))._replicate_for_data_parallel()
    replica.weight, replica.bias = normal(2, 8), None
    assert_same(replica(x := normal(5, 8)), x @ replica.weight.T)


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


def _holding_itself(x):
    batch = {"x": x}
    batch["rest"] = [batch]
    return batch


@torch.no_grad()
def test_arguments_and_results_may_hold_themselves():
    model = hpu.wrap_in_hpu_graph(Lambda(lambda _, batch: _holding_itself(batch["rest"][0]["x"] * 2)))
    for x in normal(3, 4):
        result = model(_holding_itself(x))
        assert result["rest"][0] is result
        assert_same(result["x"], x * 2)
    assert model.runs.count == 1
    hpu.copy_to(result, _holding_itself(x))
    assert_same(result["x"], x)
