"""`place` on models and their optimizers."""

import copy
import functools
import io
from unittest import mock

import pytest
import torch
from hypothesis import strategies as st
from torch import nn

from helpers import property_test
from hpex_hidet import Accelerator, optimizers, place
from hpex_hidet._placement import crossings
from hpex_hidet._runtime import card
from hpex_hidet.optimizers.distributed import FusedAdamW as DistributedAdamW
from two_devices import (
    CPU,
    other_device,  # noqa: F401
)


class Block(nn.Module):
    """It computes with what its child returns."""

    def __init__(self):
        super().__init__()
        self.inner, self.scale = nn.Linear(4, 4), nn.Parameter(torch.rand(4))
        self.register_buffer("shift", torch.rand(4))

    def forward(self, x):
        return x + self.inner(input=x) * self.scale + self.shift


class Net(nn.Module):
    def __init__(self):
        super().__init__()
        activation = nn.Tanh()
        self.stem = nn.Sequential(nn.Linear(4, 4), activation, nn.Sequential(Block(), activation, nn.Linear(4, 4)))
        self.layers = nn.ModuleList([Block(), Block()])
        self.head = nn.Linear(4, 4)

    def forward(self, x):
        x = x + self.stem(x)
        for layer in self.layers:
            x = x * layer(x)
        return {"out": self.head(x) + x}


def devices(model):
    return {name: tensor.device for name, tensor in model.state_dict().items()}


def hook_count(model):
    return sum(len(module._forward_pre_hooks) + len(module._forward_hooks) for module in model.modules())


def take_step(model, optimizer, x):
    optimizer.zero_grad()
    model(x).square().sum().backward()
    optimizer.step()


# Models

SETTINGS = st.sampled_from(["cpu", "hpu"])
PARTS = st.sampled_from([name for name, _ in Net().named_modules() if name not in ("", "stem.1")])


@property_test(default=SETTINGS, submodules=st.dictionaries(PARTS, SETTINGS, max_size=5))
def test_any_split_computes_what_one_device_does(default, submodules, other):
    model, x = Net(), torch.randn(3, 4, requires_grad=True)
    expected = model(x)["out"]
    expected_grads = torch.autograd.grad(expected.sum(), [x, *model.parameters()])

    assert place(model, accelerator=default, submodules=submodules) is model
    real = {"cpu": CPU, "hpu": other}
    for name, device in devices(model).items():
        nearest = max((part for part in submodules if name.startswith(f"{part}.")), key=len, default=None)
        assert device == real[submodules.get(nearest, default)], name
    result = model(x)["out"]
    assert result.device == real[default]
    result.sum().backward()
    grads = [tensor.grad.cpu() for tensor in (x, *model.parameters())]
    torch.testing.assert_close((result.cpu(), grads), (expected, list(expected_grads)), rtol=1e-4, atol=1e-4)


def test_an_entry_wins_over_an_attribute_which_wins_over_the_default_and_then_the_cpu(other):
    model = nn.Sequential(*(nn.Linear(1, 1) for _ in range(4)))
    model[0].accelerator, model[1].accelerator, model[2].accelerator = Accelerator.cpu(), "hpu", object()

    def placed(**settings):
        return [layer.weight.device for layer in place(model, **settings)]

    assert placed(accelerator="hpu") == [CPU, other, other, other]
    assert placed() == [CPU, other, CPU, CPU]
    assert placed(submodules={"0": "hpu", model[1]: CPU}) == [other, CPU, CPU, CPU]


def test_tensors_go_straight_along_a_sequential(other):
    model, seen = nn.Sequential(nn.Linear(4, 4), nn.ReLU(), nn.Linear(4, 4)), []
    place(model, submodules={"0": "hpu", "2": "hpu"})
    model[1].register_forward_pre_hook(lambda _, args: seen.append(args[0].device))
    assert (model(torch.ones(4)).device, seen) == (CPU, [other])


def test_parameters_stay_the_same_objects_with_their_ties_gradients_and_attributes(other):
    model = nn.Sequential(Block(), Block())
    model[1].scale, model[1].shift, model[0].scale.note = model[0].scale, model[0].shift, "kept"
    model[1].inner.requires_grad_(False)
    model(torch.ones(4)).sum().backward()
    params, grad = list(model.parameters()), model[0].scale.grad.clone()
    with torch.inference_mode():
        place(model, accelerator="hpu")
    assert list(map(id, model.parameters())) == list(map(id, params))
    assert [param.requires_grad for param in params] == [True, True, True, False, False]
    assert model[1].shift is model[0].shift
    assert (model[1].scale.note, model[1].scale.grad.device, model[0].shift.is_inference()) == ("kept", other, False)
    assert torch.equal(model[1].scale.grad.cpu(), grad)


def test_a_loose_parameter_moves_in_place_and_a_models_own_stays_with_it(other):
    model, temperature = Block(), nn.Parameter(torch.ones(()))
    placed = place([temperature, model.scale], {"model": model}, model.inner, accelerator="hpu", submodules={"": "cpu"})
    assert placed[0][0] is temperature
    assert (temperature.device, temperature.is_leaf, set(devices(model).values())) == (other, True, {CPU})


@torch.no_grad()
def test_placing_again_replaces_the_hooks_also_in_a_copy(other):
    model, x = place(Net(), submodules={"head": "hpu"}), torch.ones(4)
    model.head.register_forward_hook(lambda *_: None)
    expected, count = model(x)["out"], hook_count(model)
    assert hook_count(place(model, submodules={"head": "hpu"})) == count
    twin = place(copy.deepcopy(model))
    assert (hook_count(twin), set(devices(twin).values())) == (1, {CPU})
    torch.testing.assert_close(twin(x)["out"], expected)
    assert model.head.weight.device == other
    assert hook_count(place(model, accelerator="hpu", hooks=False)) == 1


@torch.no_grad()
def test_hooks_follow_a_model_that_is_loaded_elsewhere(other):
    model, file = place(Net(), accelerator="hpu", submodules={"head": "cpu"}), io.BytesIO()
    expected = model(torch.ones(4))["out"].cpu()
    # torch cannot save lazy tensors, and its `to` would replace the parameters. From a GPU it does the same as this.
    for param in model.parameters():
        place(param)
    torch.save(model.cpu(), file)
    loaded = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    torch.testing.assert_close(loaded(torch.ones(4))["out"], expected)


class Accumulator(nn.Linear):
    def forward(self, x, totals):
        totals["sum"].add_(super().forward(x))


@pytest.mark.parametrize("mode", [torch.enable_grad, torch.no_grad, torch.inference_mode])
def test_a_change_in_place_reaches_the_callers_tensor(monkeypatch, mode):
    monkeypatch.setattr(card, "device", lambda: torch.device("meta"))
    model = place(Accumulator(4, 4), accelerator="hpu").to_empty(device="cpu")
    model.reset_parameters()
    monkeypatch.setattr(crossings, "move", lambda tensor, *_: tensor.clone())  # lazy tensors have no inference mode
    with mode():
        model(x := torch.ones(4), totals={"sum": (total := torch.zeros(4))})
        torch.testing.assert_close(total, nn.Linear.forward(model, x))
    assert total.requires_grad == (mode is torch.enable_grad)


def test_a_split_model_compiles_as_one_graph(monkeypatch):
    monkeypatch.setattr(card, "device", lambda: torch.device("meta"))  # dynamo cannot trace lazy tensors
    model = place(nn.Sequential(nn.Linear(4, 4), Net()), accelerator="hpu", submodules={"0": "cpu"})
    assert torch.compile(model, backend="eager", fullgraph=True)(torch.ones(4))["out"].is_meta
    model = place(Block(), accelerator="hpu")
    assert torch.compile(model, backend="eager", fullgraph=True)(x=torch.ones(4)).is_meta


def test_modules_that_move_themselves_specially_do_so(other):
    class Metric(nn.Module):
        total = torch.zeros(1)

        def _apply(self, function):
            self.total = function(self.total)

    model = nn.ModuleDict({"rnn": nn.GRU(2, 2), "metric": Metric(), "lazy": nn.LazyLinear(2), "rest": nn.Linear(1, 1)})
    place(model, accelerator="hpu", submodules={"rest": "cpu", "lazy": "cpu"})
    assert {weight.device for weight in model.rnn._flat_weights} == {model.metric.total.device} == {other}


def test_tied_weights_cannot_be_split(other):
    model = Net()
    model.head.weight = model.stem[0].weight
    with pytest.raises(ValueError, match=r"'stem\.0\.weight' and 'head\.weight' are one tensor"):
        place(model, submodules={"head": "hpu"})
    assert set(devices(model).values()) == {CPU}


def test_a_shared_module_cannot_answer_to_two_devices(other):
    model = nn.Sequential(Block(), Block())
    model[1].inner = model[0].inner
    with pytest.raises(ValueError, match=r"'0\.inner' and '1\.inner' are one module"):
        place(model, submodules={"0": "hpu", "0.inner": "hpu"})


@pytest.mark.filterwarnings("ignore::DeprecationWarning", "ignore::FutureWarning")
def test_a_script_module_needs_no_hooks_or_a_wrapper(other):
    scripted = torch.jit.script(nn.Linear(2, 2))
    with pytest.raises(TypeError, match="the model is a ScriptModule"):
        place(scripted, accelerator="hpu")
    assert place(nn.Sequential(scripted))(torch.ones(2)).shape == (2,)


@pytest.mark.parametrize(
    ("objects", "settings", "error", "message"),
    [
        ((), {}, TypeError, "at least one"),
        ((Block(), "cpu"), {}, TypeError, "by keyword, as accelerator='cpu'"),
        ((torch.utils.data.DataLoader([1]),), {}, TypeError, r"got DataLoader; for its batches, pass list"),
        ((Block(),), {"accelerator": 0}, TypeError, "accelerator must be an Accelerator"),
        ((Block(),), {"submodules": ["inner"]}, TypeError, "submodules must be a dict"),
        ((Block(),), {"submodules": {"iner": "cpu"}}, ValueError, "got 'iner'"),
        ((Block(),), {"submodules": {nn.ReLU(): "cpu"}}, ValueError, "got <ReLU>"),
        ((Block(),), {"submodules": {"inner": "tpu"}}, ValueError, r"submodules\['inner'\]: device must be"),
        ((Block(),), {"accelerator": "gpu:99"}, RuntimeError, "accelerator: device 'gpu:99' is not available"),
    ],
)
def test_a_bad_call_is_refused(objects, settings, error, message):
    with pytest.raises(error, match=message):
        place(*objects, **settings)


@property_test(copies=st.integers(0, 34))
def test_nothing_has_moved_after_memory_runs_out(copies, other):
    model, x = nn.Sequential(Block(), nn.RNNCell(4, 4)), torch.ones(4)
    optimizer = torch.optim.Adam(model.parameters(), amsgrad=True)
    take_step(model, optimizer, x)
    model.append(nn.RNN(1, 1))

    def everything():
        grads = [param.grad for param in model.parameters()]
        tensors = [
            *model.parameters(),
            *model.buffers(),
            *grads,
            *(t for s in optimizer.state.values() for t in s.values()),
        ]
        return [(id(tensor), tensor.device, tensor.tolist()) for tensor in tensors if tensor is not None]

    before, left, to = everything(), iter(range(copies)), torch.Tensor.to

    def scarce(*arguments, **keywords):
        if next(left, None) is None:
            raise torch.OutOfMemoryError
        return to(*arguments, **keywords)

    with mock.patch.object(torch.Tensor, "to", scarce), pytest.raises(torch.OutOfMemoryError):
        place(model, optimizer, x, accelerator="hpu")
    assert (everything(), hook_count(model)) == (before, 0)


# Optimizers

OPTIMIZERS = {
    "Adam": (torch.optim.Adam, {"step"}),
    "fused Adam": (functools.partial(torch.optim.Adam, fused=True), set()),
    "NAdam": (torch.optim.NAdam, {"step", "mu_product"}),
    "ASGD": (torch.optim.ASGD, set()),
    "Adagrad": (torch.optim.Adagrad, {"step"}),
    "SGD": (functools.partial(torch.optim.SGD, lr=torch.tensor(0.01), momentum=0.9), {"lr"}),
    "our AdamW": (optimizers.AdamW, set()),
    "FusedAdamW": (optimizers.FusedAdamW, set()),
    "FusedAdagrad": (optimizers.FusedAdagrad, set()),
    "FusedLars": (
        lambda params: optimizers.FusedLars(optimizers.FusedResourceApplyMomentum(params, 0.1, 0.9), [True] * 3),
        set(),
    ),
}


def keys_on_host(optimizer):
    mappings = [*optimizer.state.values(), *getattr(optimizer, "param_groups", [])]
    tensors = [(key, value) for mapping in mappings for key, value in mapping.items() if torch.is_tensor(value)]
    assert tensors
    return {key for key, tensor in tensors if tensor.is_cpu}


@pytest.mark.parametrize(("make_optimizer", "on_host"), OPTIMIZERS.values(), ids=OPTIMIZERS)
def test_state_follows_its_parameters_there_and_back(make_optimizer, on_host, other):
    model, x = Block(), torch.randn(2, 4)
    twin = copy.deepcopy(model)
    optimizer, twins_optimizer = make_optimizer(model.parameters()), make_optimizer(twin.parameters())
    for _ in range(2):
        take_step(twin, twins_optimizer, x)
    take_step(model, optimizer, x)
    assert place(optimizer, model, accelerator="hpu") == (optimizer, model)
    assert keys_on_host(optimizer) == on_host
    take_step(*place(model, optimizer, x))
    torch.testing.assert_close(model.state_dict(), twin.state_dict(), rtol=0, atol=0)


def test_the_distributed_adamw_keeps_counting_on_the_host(other):
    model = Block()
    optimizer = DistributedAdamW(list(model.parameters()))
    optimizer.step([torch.ones_like(param) for param in model.parameters()])
    place(model, optimizer, accelerator="hpu")
    assert keys_on_host(optimizer) == {"step"}


def test_training_goes_on_after_a_model_is_split(other):
    model, x = nn.Sequential(Block(), Block()), torch.randn(2, 4)
    twin = copy.deepcopy(model)
    optimizer, twins_optimizer = torch.optim.Adam(model.parameters()), torch.optim.Adam(twin.parameters())
    for _ in range(3):
        take_step(model, optimizer, x)
        take_step(twin, twins_optimizer, x)
        place(model, optimizer, submodules={"1.inner": "hpu"})
    torch.testing.assert_close(place(model.state_dict()), twin.state_dict())


def test_lists_in_the_state_move_too(other):
    model, x = nn.Linear(4, 1), torch.randn(8, 4)
    optimizer = torch.optim.LBFGS(model.parameters(), max_iter=3)

    def closure():
        optimizer.zero_grad()
        (loss := model(x).square().sum()).backward()
        return loss

    optimizer.step(closure)
    place(model, optimizer, accelerator="hpu")
    assert {direction.device for direction in optimizer.state[model.weight]["old_dirs"]} == {other}
