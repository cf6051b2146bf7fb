"""Gaudi's lesser names, and the parts of torch that take the card other than as a tensor's device."""

from collections import OrderedDict, namedtuple

import habana_frameworks.torch as ht
import pytest
import torch
from habana_frameworks.torch.utils import experimental
from torch import nn

from helpers import run_python
from hpex_hidet._runtime import card

NAMES = "hpu", "hpu:0", torch.device("hpu"), 0


def ones():
    return torch.ones(2, device="hpu")


def test_metric_global_is_in_hpu_too():
    assert ht.hpu.metric_global("graph_compilation") is ht.hpu.metrics.metric_global("graph_compilation")


def test_a_stream_knows_its_card_and_its_id():
    stream = ht.hpu.Stream()
    assert stream.device_index == 0 and ht.hpu.get_stream_info(stream) == (0, stream.id()) != (0, 0)
    assert ht.hpu.get_stream_info(ht.hpu.default_stream()) == (0, 0)


def test_the_index_of_a_device_may_lie_beyond_the_cards():
    devices = "hpu", "hpu:0", "hpu:9", torch.device("hpu:3"), 7, ones().device
    assert [ht.hpu._get_device_index(device) for device in devices] == [0, 0, 9, 3, 7, 0]
    assert ht.hpu._get_device_index(None, optional=True) == 0
    for device in (None, "meta"):
        with pytest.raises(ValueError, match="device must be an hpu device"):
            ht.hpu._get_device_index(device)


def test_tensors_are_packed_and_unpacked():
    packer, (a, b, c), Pair = ht.hpu.TensorPacker(), torch.arange(3, device="hpu"), namedtuple("Pair", "x y")
    tensors, skeleton = packer.pack((a, [1, {"b": b}], Pair(c, "text"), None))
    assert tensors == (a, b, c) and str(skeleton) == "(#0, [1, {'b': #1}], Pair(x=#2, y='text'), None)"
    assert packer.unpack([c, a, b], skeleton) == (c, [1, {"b": a}], Pair(b, "text"), None)
    assert type(packer.unpack(*packer.pack(OrderedDict(a=a)))) is OrderedDict
    assert packer.unpack(*packer.pack(a)) is a
    with pytest.raises(ValueError, match="skeleton's #2, got 2"):
        packer.unpack([a, b], skeleton)


def test_the_recompilation_tools_have_a_module_and_a_tensor_an_address():
    from habana_frameworks.torch.utils.experimental.detect_recompilation import data_dynamicity

    assert data_dynamicity([x := ones()]) == {(2,): 1}
    assert experimental._data_ptr(x[1:]) == x.data_ptr() + 4


@pytest.mark.parametrize("arguments", [(), *zip(NAMES)], ids=str)
def test_torchs_streams_and_events(arguments):
    stream, (start, end) = torch.Stream(*arguments), (torch.Event(*arguments, enable_timing=True) for _ in "12")
    assert isinstance(stream, torch.Stream) and isinstance(start, torch.Event) and stream.device == card.device()
    with stream:
        assert torch.accelerator.current_stream().stream_id == stream.stream_id != 0
        start.record()
    stream.wait_event(start)
    stream.wait_stream(torch.hpu.current_stream())
    torch.hpu.current_stream().wait_event(start)
    stream.record_event(end).synchronize()
    assert start.elapsed_time(end) >= 0 and torch.hpu.current_stream().stream_id == 0
    assert type(torch.Stream("cpu")) is torch._C.Stream


def test_the_card_is_the_programs_accelerator():
    accelerator = torch.accelerator
    assert accelerator.is_available() and accelerator.current_accelerator().type == "hpu"
    assert (accelerator.device_count(), accelerator.current_device_index()) == (torch.hpu.device_count(), 0)
    assert torch.get_device_module() is torch.hpu and isinstance(accelerator.current_stream(), torch.Stream)
    accelerator.set_device_index(0)
    with accelerator.device_index(0):
        x = torch.ones(2).to(accelerator.current_accelerator(check_available=True))
    accelerator.synchronize("hpu")
    assert x.device.type == "hpu" and accelerator.memory_allocated() > 0
    library = {"__name__": "torch.library_code", "torch": torch}
    assert eval("torch.accelerator.is_available()", library) == card.is_gpu()
    compiled = torch.compile(lambda x: x + 1 if accelerator.is_available() else x, backend="eager", fullgraph=True)
    assert compiled(x).tolist() == [2, 2]


@pytest.mark.parametrize("name", NAMES, ids=str)
def test_storages(name):
    host = torch.UntypedStorage([1, 2])
    for storage in (torch.UntypedStorage([1, 2], device=name), host.to(device=name), host.hpu()):
        assert storage.tolist() == [1, 2] and storage.is_hpu and not host.is_hpu
        assert storage.to(device=name) is storage
        storage.cpu().fill_(7)
        assert storage.tolist() == [1, 2]
        storage.fill_(7)
        assert host.tolist() == [1, 2]
    assert torch.UntypedStorage(3, device=name).nbytes() == 3 and ones().untyped_storage().is_hpu


@pytest.mark.parametrize("constructor", [torch.Tensor, torch.FloatTensor, torch.LongTensor])
def test_the_legacy_constructors_refuse_the_card_as_they_do_any_device(constructor):
    with pytest.raises(RuntimeError, match="legacy constructor expects device type: cpu"):
        constructor([1, 2], device="hpu")


@pytest.mark.filterwarnings("ignore:(?s).*Overriding a previously registered kernel")
@pytest.mark.parametrize("keys", ["HPU CPU", "CPU HPU", "HPU CUDA CPU", "HPU CompositeExplicitAutograd"])
def test_a_kernel_for_hpu_serves_the_card_alone(keys):
    with torch.library._scoped_library("surface", "FRAGMENT") as library:
        library.define("step(Tensor x) -> Tensor")
        for key in keys.split():
            library.impl("step", (lambda x: x + 1) if key == "HPU" else (lambda x: x - 1), key)
        assert torch.ops.surface.step(ones()).tolist() == [2, 2]
        assert torch.ops.surface.step(torch.ones(2)).tolist() == [0, 0]


def test_a_custom_op_for_hpu():
    @torch.library.custom_op("surface::double", mutates_args=(), device_types="hpu")
    def double(x: torch.Tensor) -> torch.Tensor:
        return x * 2

    double.register_fake(torch.empty_like)
    double.register_autograd(lambda context, gradient: gradient * 2)
    double(x := ones().requires_grad_()).sum().backward()
    assert x.grad.tolist() == torch.compile(double, backend="aot_eager")(ones()).tolist() == [2, 2]


def branches(x: torch.Tensor, device: torch.device, name: str):
    kind = x.device.type
    moved = torch.ones(1).to("hpu") + torch.ones(1).to(device) + torch.ones(1).to(name) + torch.ones(1, device="hpu:0")
    return [
        x.device.type == "hpu",
        x.device.type != "hpu",
        kind in ["hpu", "xla"],
        kind == name,
        device.type == kind,
        x.device == torch.device("hpu:0"),
        x.device == device and x.device != torch.device("meta"),
        x.device != device,
        x.type(torch.int32).to(device=torch.device("hpu")).device.type == "hpu",
        moved.item() == 4 and x.dtype == moved.dtype and x.shape != moved.shape,
    ]


class Scripted(nn.Module):
    def __init__(self):
        super().__init__()
        self.device = torch.device("hpu")

    def forward(self, x):
        return x.to(self.device) + 1 if x.device.type == self.device.type else x - 1


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_follows_eager_code():
    expected = [True, False, True, True, True, True, True, False, True, True]
    assert torch.jit.script(branches)(ones(), torch.device("hpu:0"), "hpu") == expected
    assert torch.jit.script(Scripted())(ones()).tolist() == [2, 2]


def across(host: torch.Tensor, x: torch.Tensor, device: torch.device):
    host.to("hpu").mul_(2), host.to(device=device).mul_(2), x.cpu().mul_(2), x.to("cpu").mul_(2)
    x.to("hpu").add_(1)
    queue = [host, x, x.to(torch.float16)]
    kinds = [queue.pop().device.type, queue.pop().cpu().device.type, host.device.type, host.to(device).device.type]
    return kinds, len(queue), [host.device == device, host.device == x.device, x.device == torch.device("cpu")]


@pytest.mark.filterwarnings("ignore:.*torch.jit.script")
def test_torchscript_tells_the_card_from_the_host():
    scripted = torch.jit.script(across)
    for _ in range(3):  # it optimises after two calls
        host, x = torch.ones(2), ones()
        assert scripted(host, x, torch.device("hpu")) == (["hpu", "cpu", "cpu", "hpu"], 1, [False] * 3)
        assert (host.tolist(), x.tolist()) == ([1, 1], [2, 2])


class Following(nn.Module):
    def __init__(self):
        super().__init__()
        self.card, self.host = ones().device, torch.device("cpu")

    def forward(self, host: torch.Tensor, x: torch.Tensor, given: torch.device):
        here, there = host.device, x.device
        host.to(there).mul_(2), host.to(x).mul_(2), host.type_as(x).mul_(2), x.to(here).mul_(2), x.to(host).mul_(2)
        x.to(there).to(given).to(self.card).add_(1)
        kinds = [here.type, there.type, given.type, self.card.type, self.host.type, str(there)]
        return kinds, [here == there, there == given, x.is_cpu, host.is_cpu], torch.zeros(1, device=there)


@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_device_in_torchscript_knows_its_side():
    for module in (Following(), torch.jit.script(Following())):
        host, x = torch.ones(2), ones()
        kinds, answers, made = module(host, x, x.device)
        assert (kinds, answers) == (["cpu", "hpu", "hpu", "hpu", "cpu", "hpu:0"], [False, True, False, True])
        assert (host.tolist(), x.tolist()) == ([1, 1], [2, 2]) and made.is_hpu


@pytest.mark.slow
@pytest.mark.filterwarnings("ignore:.*torch.jit")
def test_a_scripted_file_runs_without_gaudi_mode(tmp_path):
    torch.jit.script(Following()).save(file := tmp_path / "following.pt")
    code = "import sys, torch; x = torch.ones(2); print(torch.jit.load(sys.argv[1])(x, x, x.device)[0][1])"
    assert run_python(code.replace("sys.argv[1]", repr(str(file))), PT_HPU_AUTOLOAD="0").stdout == "cpu\n"


@pytest.mark.slow
def test_what_transformers_puts_in_torchs_place_is_right_or_raises():
    run_python("""
        import pytest, torch
        from transformers.utils import is_torch_hpu_available
        assert is_torch_hpu_available()
        x, first = torch.tensor([2**40 + 1, 5], device="hpu"), torch.tensor([0], device="hpu")
        assert x.gather(0, first).item() == torch.take_along_dim(x, first).item() == 2**40 + 1
        assert x.scatter(0, first + 1, x).tolist() == [2**40 + 1] * 2
        for narrowed in (lambda: torch.gather(x, 0, first, out=first), lambda: x.scatter(0, first, value=1)):
            with pytest.raises(TypeError):
                narrowed()
    """)
