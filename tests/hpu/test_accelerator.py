"""`Accelerator`: its names for devices, and its moves."""

import functools
import json
import sys
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
from torch import nn

from hpex_hidet import Accelerator
from hpex_hidet._runtime import card
from two_devices import (
    CPU,
    HAS_GPU,
    other_device,  # noqa: F401
)


@pytest.fixture
def two_gpus(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", mock.create_autospec(torch.cuda.is_available, return_value=True))
    monkeypatch.setattr(torch.cuda, "device_count", mock.create_autospec(torch.cuda.device_count, return_value=2))
    monkeypatch.setattr(card, "is_gpu", lambda: True)
    monkeypatch.setattr(card, "device", lambda: torch.device("cuda", 1))


@pytest.mark.parametrize(
    ("device", "for_torch", "for_tensorflow"),
    [
        ("cpu", "cpu", "/CPU:0"),
        ("cuda", "cuda", "/GPU:0"),
        ("cuda:1", "cuda:1", "/GPU:1"),
        ("gpu", "cuda", "/GPU:0"),
        ("GPU:12", "cuda:12", "/GPU:12"),
        ("mps", "mps", "/CPU:0"),
        ("hpu", "cuda:1", "/GPU:1"),
        (torch.device("cuda", 3), "cuda:3", "/GPU:3"),
    ],
)
def test_device_strings(device, for_torch, for_tensorflow, two_gpus):
    accelerator = Accelerator(device, pin_memory=True)
    assert (accelerator.torch_device_str(), accelerator.tf_device_str()) == (for_torch, for_tensorflow)
    assert Accelerator.from_config(json.loads(json.dumps(accelerator.get_config()))) == accelerator
    assert accelerator != Accelerator(device)


def test_the_constructors_agree():
    made = Accelerator.cpu(), Accelerator.cuda(1, True), Accelerator.gpu(), Accelerator.mps(), Accelerator.hpu()
    assert made == (Accelerator(), Accelerator("cuda:1", pin_memory=True), *map(Accelerator, ["gpu:0", "mps", "hpu"]))


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        *[
            (functools.partial(Accelerator, name), ValueError, f"device must be .* got '{name}'")
            for name in ("", "tpu", "cuda:", "cuda:-1", "cuda:01", "gpu:x", "cpu:1", "hpu:1")
        ],
        (lambda: Accelerator(0), TypeError, "device must be a str"),
        (lambda: Accelerator(pin_memory="no"), TypeError, "pin_memory must be a bool"),
        (lambda: Accelerator.cuda(-1), ValueError, "index must be at least 0"),
        (lambda: Accelerator.gpu("1"), TypeError, "index must be an int"),
        (lambda: Accelerator.from_config({"devise": "cpu"}), ValueError, "got \\['devise'\\]"),
        (lambda: Accelerator.from_config("cpu"), TypeError, "config must be a dict"),
        (lambda: Accelerator().move_torch_tensor([1]), TypeError, "tensor must be"),
        (lambda: Accelerator().setup_torch_model(None), TypeError, "module must be"),
        (lambda: Accelerator.cuda(99).move_torch_tensor(torch.ones(1)), RuntimeError, "'cuda:99' is not available"),
    ],
)
def test_a_bad_accelerator_is_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_the_best_is_the_processes_own_gpu(two_gpus):
    assert Accelerator.best(pin_memory=True) == Accelerator("gpu:1", pin_memory=True)
    assert [Accelerator.cuda(index).is_available() for index in range(3)] == [True, True, False]


@pytest.mark.parametrize(("has_mps", "best"), [(True, "mps"), (False, "cpu")])
def test_the_best_without_a_gpu(has_mps, best, monkeypatch):
    monkeypatch.setattr(card, "is_gpu", lambda: False)
    monkeypatch.setattr(torch.backends.mps, "is_available", lambda: has_mps)
    assert Accelerator.best() == Accelerator(best)


def test_an_accelerator_moves_models_and_tensors(other):
    model, accelerator = nn.Linear(2, 2), Accelerator("hpu")
    assert accelerator.setup_torch_model(model) is None
    moved = accelerator.move_torch_tensor(torch.ones(2))
    assert model(moved).device == other
    assert accelerator.move_torch_tensor(moved) is moved


def test_only_a_copy_to_cuda_is_pinned(two_gpus):
    calls = []

    class Watched(torch.overrides.TorchFunctionMode):
        def __torch_function__(self, function, types, args=(), kwargs=None):
            if function.__name__ not in ("pin_memory", "to"):
                return function(*args, **kwargs or {})
            calls.append((function.__name__, *args[1:], kwargs or {}))
            return args[0]

    tensor, gpu = torch.ones(2), torch.device("cuda:1")
    with Watched():
        for device, pin_memory in [("gpu:1", True), ("gpu:1", False), ("cpu", True)]:
            Accelerator(device, pin_memory=pin_memory).move_torch_tensor(tensor)
    assert calls == [("pin_memory", {}), ("to", gpu, {"non_blocking": True}), ("to", gpu, {}), ("to", CPU, {})]


@pytest.mark.skipif(not HAS_GPU, reason="needs a GPU")
def test_pinned_copies_keep_values_and_gradients():
    row = torch.arange(3.0, requires_grad=True)
    moved = Accelerator.cuda(pin_memory=True).move_torch_tensor(row.expand(2, 3))
    moved.sum().backward()
    assert (moved.tolist(), row.grad.tolist()) == ([[0, 1, 2]] * 2, [2, 2, 2])


def test_tensorflow_is_imported_only_for_a_scope(monkeypatch):
    monkeypatch.setitem(sys.modules, "tensorflow", None)
    assert Accelerator("gpu:2").tf_device_str() == "/GPU:2"
    with pytest.raises(ModuleNotFoundError, match="pip install tensorflow"):
        Accelerator("gpu:2").tf_device_scope()
    monkeypatch.setitem(sys.modules, "tensorflow", SimpleNamespace(device=lambda name: f"scope of {name}"))
    assert Accelerator("gpu:2").tf_device_scope() == "scope of /GPU:2"
