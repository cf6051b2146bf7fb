"""The name "hpu" wherever torch takes a device."""

import copy
import enum
import io
import pickle
import threading
import warnings
import zipfile
from unittest import mock

import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st
from torch import nn
from torch.profiler import ProfilerActivity
from torch.utils.data import DataLoader

from hpex_hidet._runtime import card
from hpex_hidet.gaudi._patches import host_operands, replacing

CARD = card.device()
NAMES = [
    "hpu",
    "hpu:0",
    enum.Enum("Device", {"CARD": "hpu"}, type=str).CARD,
    torch.device("hpu"),
    torch.device("hpu", 0),
    0,
]
HOST = torch.ones(2)


@torch.jit.script
def scripted_zeros(device: torch.device):
    return torch.zeros(2, device=device) + torch.ones_like(torch.arange(2, device=device))


def under_default(device):
    with torch.device(device):
        return torch.zeros(2)


MAKERS = {
    "to": lambda device: HOST.to(device),
    "to with dtype": lambda device: HOST.to(device, torch.bfloat16, non_blocking=True),
    "to by keyword": lambda device: HOST.to(dtype=torch.int32, device=device),
    "tensor": lambda device: torch.tensor([1.0], device=device),
    "as_tensor": lambda device: torch.as_tensor([1], device=device),
    "randn": lambda device: torch.randn(2, device=device),
    "normal": lambda device: torch.normal(0, 1, (2,), device=device),
    "like": lambda device: torch.full_like(HOST, 2, device=device),
    "new": lambda device: HOST.new_zeros(3, device=device),
    "new_tensor": lambda device: HOST.new_tensor([3], device=device),
    "fft": lambda device: torch.fft.fftfreq(4, device=device),
    "window": lambda device: torch.signal.windows.hann(4, device=device),
    "module": lambda device: nn.Linear(2, 2).to(device).weight,
    "module keyword": lambda device: nn.Linear(2, 2, device=device).weight,
    "lazy module": lambda device: nn.LazyLinear(2).to(device).weight,
    "to_empty": lambda device: nn.Linear(2, 2).to_empty(device=device).weight,
    "packed": lambda device: nn.utils.rnn.pack_sequence([HOST]).to(device).data,
}
UNWRAPPED_MAKERS = {
    "default": under_default,
    "aten": lambda device: torch.ops.aten.ones([2], device=torch.device(device)),
    "aten copy": lambda device: torch.ops.aten._to_copy(HOST, device=torch.device(device)),
    "imported early": lambda device: torch.rand.__self__.__call__.__wrapped__(2, device=device),
    "script": lambda device: scripted_zeros(torch.device(device)),
}


@pytest.fixture
def meta_card(monkeypatch):
    """A card that is not the host, on any machine."""
    monkeypatch.setattr(card, "device", lambda: torch.device("meta"))


@pytest.mark.parametrize("maker", [*MAKERS, *UNWRAPPED_MAKERS])
def test_every_name_leads_to_the_card(maker, monkeypatch):
    make = (MAKERS | UNWRAPPED_MAKERS)[maker]
    names = NAMES if maker in MAKERS else NAMES[:-1]
    assert {make(name).device for name in names} == {CARD}
    monkeypatch.setattr(card, "device", lambda: torch.device("meta"))
    assert all(make(name).is_meta for name in names)
    assert make("cpu").is_cpu


@given(index=st.integers(1, 127), maker=st.sampled_from(list(MAKERS)))
def test_a_card_that_is_not_ours_is_refused(index, maker):
    with pytest.raises(RuntimeError, match=f"one card, got 'hpu:{index}'"):
        MAKERS[maker](f"hpu:{index}")


def test_the_local_rank_names_the_card_too(monkeypatch):
    monkeypatch.setenv("LOCAL_RANK", "3")
    assert HOST.to("hpu:3").device == HOST.to(3).device == CARD


def test_the_gpus_own_number_names_the_card_too(monkeypatch):
    monkeypatch.setattr(card, "device", lambda: torch.device("meta", 5))
    assert HOST.to("hpu:5").is_meta


def test_rarer_constructors():
    made = torch.nested.as_nested_tensor([HOST], device="hpu"), HOST.to("hpu").new(2, device="hpu")
    assert {tensor.device for tensor in (*made, torch.from_dlpack(HOST, device="hpu"))} == {CARD}


def test_torch_function_is_given_the_function_that_was_called():
    class Telling(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return function

    x = HOST.as_subclass(Telling)
    assert torch.zeros_like(x) is torch.zeros_like and torch.eq(x, x) is torch.eq and x.to("hpu") is torch.Tensor.to


def test_export_keeps_a_size_in_torch_tensor_dynamic():
    class Sized(nn.Module):
        def forward(self, x):
            return x + torch.tensor([x.shape[0]], device="hpu")

    example = (torch.zeros(4, device="hpu"),)
    exported = torch.export.export(Sized(), example, dynamic_shapes=[[torch.export.Dim.DYNAMIC]]).module()
    assert exported(torch.zeros(3, device="hpu")).tolist() == [3, 3, 3]


@pytest.mark.parametrize("name", ["hpu:x", "hpu:", "HPU", "hpus", "hpu:-1"])
def test_a_malformed_name_is_refused(name):
    with pytest.raises(RuntimeError, match=name):
        HOST.to(name)


def test_set_default_device(meta_card):
    torch.set_default_device("hpu")
    try:
        assert torch.ones(1).is_meta and nn.Linear(1, 1).weight.is_meta
    finally:
        torch.set_default_device(None)


def test_threads_and_custom_backwards_know_the_name():
    class Doubled(torch.autograd.Function):
        @staticmethod
        def forward(ctx, x):
            return 2 * x

        @staticmethod
        def backward(ctx, grad):
            return grad * torch.tensor(2.0, device="hpu")

    x = torch.ones(2, device="hpu", requires_grad=True)
    thread = threading.Thread(target=lambda: Doubled.apply(x.to("hpu")).sum().backward())
    thread.start()
    thread.join()
    assert x.grad.tolist() == [2, 2]


def test_wrapped_functions_pickle_and_trace_as_torchs_own():
    for function in (torch.zeros, torch.fft.fftfreq, torch.Tensor.to, torch.Tensor.new_ones, torch.Generator):
        assert pickle.loads(pickle.dumps(function)) is function
    traced = torch.fx.symbolic_trace(lambda x: torch.ones_like(x).to("hpu") + x.to("hpu"))
    assert traced(HOST).tolist() == [2, 2]


def test_a_factory_that_a_class_holds_does_not_become_a_method():
    class Maker:
        zeros, like, tensor, frequencies = torch.zeros, torch.ones_like, torch.tensor, torch.fft.fftfreq

    assert Maker().zeros is Maker.zeros is torch.zeros
    made = Maker().zeros(2, device="hpu"), Maker().like(HOST), Maker().tensor([2, 2]), Maker().frequencies(2)
    assert [tensor.tolist() for tensor in made] == [[0, 0], [1, 1], [2, 2], [0, -0.5]]


def test_generators():
    draws = [torch.randn(3, device="hpu", generator=torch.Generator(name).manual_seed(1)) for name in NAMES[:-1]]
    assert all(torch.equal(draw, draws[0]) for draw in draws)
    generator = torch.Generator(device="hpu")
    assert isinstance(generator, torch.Generator) and generator.device == CARD
    assert torch.equal(copy.deepcopy(torch.Generator().manual_seed(3)).get_state(), torch.manual_seed(3).get_state())
    assert not isinstance(HOST, torch.Generator) and issubclass(type(generator), torch.Generator)


def test_seeding_and_forking_cover_the_card():
    torch.manual_seed(5)
    with torch.random.fork_rng(device_type="hpu"):
        first = torch.rand(3, device="hpu")
    assert torch.equal(first, torch.rand(3, device="hpu"))


def test_autocast_is_bfloat16_unless_told():
    x = torch.ones(2, 2, device="hpu")
    assert not torch.is_autocast_enabled("hpu") and torch.get_autocast_dtype("hpu") is torch.bfloat16
    with torch.autocast(device_type=x.device.type):
        assert (x @ x).dtype is torch.bfloat16
        assert torch.is_autocast_enabled("hpu") and torch.hpu.is_autocast_hpu_enabled()
        with torch.amp.autocast("hpu", torch.float16):
            assert (x @ x).dtype is torch.get_autocast_dtype("hpu") is torch.hpu.get_autocast_hpu_dtype()
            assert (x @ x).dtype is torch.float16
        with torch.autocast("hpu", enabled=False):
            assert (x @ x).dtype is torch.float32
    with torch.autocast("hpu:0"):
        assert (x @ x).dtype is torch.bfloat16
    assert (x @ x).dtype is torch.float32


def test_autocast_can_be_switched_without_a_region():
    x = torch.ones(2, 2, device="hpu")
    torch.set_autocast_enabled("hpu", True)
    try:
        assert (x @ x).dtype is torch.bfloat16
    finally:
        torch.set_autocast_enabled("hpu", False)


def test_custom_fwd_casts_and_the_scaler_scales():
    class Squared(torch.autograd.Function):
        @staticmethod
        @torch.amp.custom_fwd(device_type="hpu", cast_inputs=torch.float32)
        def forward(ctx, x):
            return x @ x

    with torch.autocast("hpu"):
        assert Squared.apply(torch.ones(2, 2, device="hpu", dtype=torch.bfloat16)).dtype is torch.float32
    weight = nn.Parameter(torch.ones(1, device="hpu"))
    optimizer, scaler = torch.optim.SGD([weight], lr=1), torch.amp.GradScaler("hpu", init_scale=8)
    scaler.scale(weight.sum()).backward()
    assert weight.grad.item() == 8
    scaler.step(optimizer)
    assert weight.item() == 0


def saved_on(tag):
    """A checkpoint of `HOST` as a Gaudi would tag it."""
    buffer = io.BytesIO()
    with mock.patch("torch.serialization.location_tag", return_value=tag):
        torch.save({"weight": HOST}, buffer)
    assert tag.encode() in zipfile.ZipFile(buffer).read("archive/data.pkl")
    return io.BytesIO(buffer.getvalue())


@pytest.mark.parametrize(
    ("tag", "location"),
    [("hpu:0", None), ("hpu:5", None), ("cpu", "hpu"), ("cpu", torch.device("hpu")), ("cpu", {"cpu": "hpu:0"})],
)
def test_checkpoints_load_on_the_card(tag, location):
    weight = torch.load(saved_on(tag), map_location=location)["weight"]
    assert weight.device == CARD and weight.tolist() == [1, 1]
    assert torch.load(saved_on(tag), map_location="cpu")["weight"].is_cpu


def test_safetensors_and_torchscript_load_on_the_card(tmp_path):
    from safetensors.torch import load_file, save_file

    save_file({"weight": HOST}, tmp_path / "weights")
    assert load_file(tmp_path / "weights", device="hpu")["weight"].device == CARD
    torch.jit.script(nn.Linear(1, 1)).save(tmp_path / "script")
    assert torch.jit.load(tmp_path / "script", map_location="hpu").weight.device == CARD


@pytest.mark.parametrize("activities", [[ProfilerActivity.CPU, ProfilerActivity.HPU], (ProfilerActivity.HPU,)])
def test_the_profiler_sees_the_card(activities):
    x = torch.ones(8, 8, device="hpu")
    with torch.profiler.profile(activities=activities) as profile:
        x @ x
    assert "mm" in profile.key_averages().table(sort_by="self_hpu_time_total")


def test_the_profiler_is_given_cuda_on_a_gpu(monkeypatch):
    monkeypatch.setattr(card, "is_gpu", lambda: True)
    profile = torch.profiler.profile(activities=[ProfilerActivity.CPU, ProfilerActivity.HPU])
    assert set(profile.activities) == {ProfilerActivity.CPU, ProfilerActivity.CUDA}


def test_pinning_works_without_a_warning():
    with warnings.catch_warnings(action="error"):
        loader = DataLoader([HOST, HOST], pin_memory=True, pin_memory_device="hpu")
        pinned = [HOST.pin_memory(), HOST.pin_memory(device="hpu"), torch.ones(2, pin_memory=True), *loader]
        assert [tensor.is_pinned("hpu") for tensor in pinned] == [True] * 5
        assert not HOST.is_pinned("hpu") and not (pinned[0] + 1).is_pinned() and pinned[0].pin_memory() is pinned[0]
    assert all(tensor.sum() == 2 for tensor in pinned)


def test_record_stream():
    stream, x = torch.hpu.Stream(), torch.ones(2, device="hpu")
    stream.wait_stream(torch.hpu.current_stream())
    with torch.hpu.stream(stream):
        x.record_stream(stream)
        y = x + 1
    stream.synchronize()
    assert y.tolist() == [2, 2]


def test_the_cards_tensors_compare_with_the_hosts():
    assert (HOST.to("hpu") == HOST).all() and HOST.eq(HOST.to("hpu")).all() and torch.equal(HOST.to("hpu"), HOST)


def test_comparisons_bring_host_tensors_to_a_card_that_is_elsewhere(meta_card):
    on_card = HOST.to("hpu")
    with (
        pytest.raises(InterruptedError),
        replacing.all_or_nothing(),
        mock.patch("torch.backends.cuda.is_built", return_value=True),
    ):
        host_operands.install()
        assert all(result.is_meta for result in (on_card == HOST, on_card != HOST, HOST.eq(on_card)))
        assert (HOST == 1).all() and (HOST == "text") is False
        with pytest.raises(RuntimeError, match="size"):
            HOST.eq(torch.ones(3))
        raise InterruptedError  # which undoes the patch
