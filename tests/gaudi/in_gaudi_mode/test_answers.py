"""The program is told that it is on a Gaudi, in eager and in compiled code. Libraries are told the truth."""

import copy
import operator
import pickle
import sysconfig

import pytest
import torch

from hpex_hidet._runtime import card, sides

TRUTH = "cuda" if card.is_gpu() else "cpu"
SOURCE = """
def kind(x):
    return x.device.type

def branch(x):
    return x + 1 if x.device.type == "hpu" else x - 1
"""


def library(name, folder=sysconfig.get_path("purelib")):  # noqa: B008
    namespace = {"__name__": name, "__file__": f"{folder}/{name.replace('.', '/')}.py"}
    exec(SOURCE, namespace)
    return namespace


@pytest.mark.parametrize(
    ("module", "answer"),
    [
        (library("__main__"), "hpu"),
        (library("models.resnet", "/home/user/project"), "hpu"),
        (library("optimum.habana.models"), "hpu"),
        (library("optimum.habanas"), TRUTH),
        (library("timm.layers"), TRUTH),
        (library("transformers.trainer", "/home/user/checkout"), TRUTH),
    ],
    ids=lambda value: value["__name__"] if isinstance(value, dict) else value,
)
def test_who_sees_a_gaudi(module, answer):
    x = torch.zeros(1, device="hpu")
    assert module["kind"](x) == answer
    branch = module["branch"]
    compiled = torch.compile(lambda x: branch(x), backend="eager", fullgraph=True)
    assert compiled(x).item() == branch(x).item() == (1 if answer == "hpu" else -1)


def test_a_host_tensor_is_on_the_cpu_even_where_the_host_is_the_card():
    x = torch.zeros(1, device="hpu")
    assert x.cpu().device.type == "cpu" and x.cpu().device.type in ("cpu", "mps")
    assert x.device.type == torch.device("hpu").type and x.device.type in {"cuda", "hpu"}
    assert torch.device("meta").type == "meta"


def spellings(x):
    device, gaudi, host = x.device, torch.device("hpu:0"), torch.device("cpu")
    as_gaudi = [device == gaudi, gaudi == device, device in [gaudi], device == torch.device("hpu", 0), device != host]
    as_gaudi += [device.type == "hpu", device.type != "cpu", device.index == 0, str(device) == "hpu:0"]
    as_gaudi += [f"{device}" == "hpu:0", "hpu" in repr(device), x.is_hpu, not x.is_cpu, torch.device(device) == gaudi]
    return as_gaudi, [device == torch.device("hpu"), device == torch.device("hpu:1"), device == "hpu:0", x.is_cuda]


@pytest.mark.parametrize("is_compiled", [False, True])
def test_every_spelling_of_a_device_compares_as_on_a_gaudi(is_compiled):
    torch.compiler.reset()
    ask = torch.compile(lambda x: spellings(x + 1), backend="eager", fullgraph=True) if is_compiled else spellings
    for device in ("hpu", "cpu", "hpu"):
        as_gaudi, never = ask(torch.zeros(1, device=device))
        assert as_gaudi == [device == "hpu"] * len(as_gaudi) and not any(never)


def test_the_cards_device_is_a_key_and_survives_copies():
    x, gaudi = torch.zeros(1, device="hpu"), torch.device("hpu:0")
    assert {gaudi: 1, torch.device("cpu"): 2}[x.device] == 1 and len({x.device, x.cpu().device, gaudi}) == 2
    assert torch.device(0) == gaudi == x.device and torch.device(0).type == "hpu" and x.get_device() == 0
    for device in (copy.deepcopy(x.device), pickle.loads(pickle.dumps(x.device)), str(x.device), x.device.index):
        assert x.to(device) is x and torch.ones(1, device=device).is_hpu
    by_a_library = eval(
        "[str(x.device), x.device.type, torch.device(x.device)]", library("timm") | {"x": x, "torch": torch}
    )
    assert all(x.to(device) is x for device in by_a_library)
    assert (x.type(), x.cpu().type()) == ("torch.hpu.FloatTensor", "torch.FloatTensor")


def test_on_a_gpu_the_host_is_not_the_card(monkeypatch):
    gpu, host = torch.device("cuda", 3), torch.device("cpu")
    monkeypatch.setattr(sides, "are_apart", False)
    monkeypatch.setattr(card, "is_open", True)
    monkeypatch.setattr(card, "device", lambda: gpu)
    assert (str(gpu), gpu.index) == ("hpu:0", 0) and gpu in {torch.device("hpu:0")} and gpu == torch.device(0)
    assert torch.device("cuda", 1) != torch.device("hpu:0") != host
    assert eval("torch.device(0)", library("accelerate.hooks") | {"torch": torch}) is gpu
    assert [gpu.type, host.type] == ["hpu", "cpu"]
    assert gpu.type != "cuda" and host.type != "hpu"


def test_there_is_no_cuda_for_the_program_alone():
    asked_by_library = eval("lambda: torch.cuda.is_available()", {"__name__": "torch.somewhere", "torch": torch})
    assert not torch.cuda.is_available()
    assert asked_by_library() == card.is_gpu()


def test_overwriting_current_device_changes_it_for_the_program_alone():
    original = vars(torch.cuda)["current_device"]
    torch.cuda.current_device = lambda: None
    assert torch.cuda.current_device() is None
    assert eval("torch.cuda.current_device", {"__name__": "torch.somewhere", "torch": torch}) is original
    assert torch.hpu.current_stream().query()


class Gaudi(torch.nn.Module):
    def __init__(self):
        super().__init__()
        self.linear, self.device = torch.nn.Linear(4, 4, device="hpu"), torch.device("hpu")

    def forward(self, x):
        x = x.to("hpu") + torch.ones(4, device="hpu") + torch.zeros_like(x, device=self.device)
        x = x * torch.tensor(2.0, device="hpu") + x.new_ones(4, device="hpu").to(self.device)
        if x.device.type == "hpu" and not torch.cuda.is_available():
            x = x * 3
        if x.cpu().device.type != "cpu" or getattr(x.device, "type") != self.device.type:  # noqa: B009
            x = x * 5
        if operator.attrgetter("device.type")(x) == "hpu":
            x = x * 7
        with torch.autocast("hpu"):
            y = self.linear(x)
            return y + 1 if torch.is_autocast_enabled("hpu") else y


def assert_compiles_alike(**options):
    torch.compiler.reset()
    model, x = Gaudi(), torch.randn(2, 4)
    results = []
    for run in (model, torch.compile(model, fullgraph=True, **options)):
        y = run(x)
        results.append((y, *torch.autograd.grad(y.sum(), model.parameters())))
    assert results[0][0].dtype is torch.bfloat16
    torch.testing.assert_close(*results)


def test_compiled_code_takes_the_branches_of_eager_code():
    assert_compiles_alike(backend="aot_eager")


def test_compiled_code_follows_a_graph_break_and_a_default_device():
    def function(x):
        torch._dynamo.graph_break()
        with torch.device("hpu"):
            return x + torch.ones(1) if x.device.type == "hpu" else x

    assert torch.compile(function, backend="aot_eager")(torch.zeros(1, device="hpu")).item() == 1


def test_compiled_code_may_use_what_dynamo_cannot_trace():
    def function(x):
        generator = torch.Generator("hpu").manual_seed(1)
        x = torch.Tensor.to(x, torch.device("hpu")) + torch.rand(1, generator=generator, device="hpu")
        print(x.device.type, torch.get_autocast_dtype("hpu"))
        return x.pin_memory() if x.cpu().device.type == "cpu" and x.is_cpu else x

    assert torch.compile(function, backend="aot_eager")(torch.zeros(1)) == function(torch.zeros(1))


def test_a_subclass_is_asked_in_compiled_code_too():
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            return super().__torch_function__(function, types, args, kwargs or {})

    def function(x):
        return x + torch.ones(1, device=x.device) + x.is_cpu + x.is_cuda

    x = torch.ones(1, device="hpu").as_subclass(Watched)
    assert torch.compile(function, backend="eager", fullgraph=True)(x).item() == function(x).item() == 2


def test_hpu_backend():
    assert_compiles_alike(backend="hpu_backend")  # which may compile kernels, and those count too
    with torch.hpu.metrics.metric_localcontext("graph_compilation") as compilations:
        assert_compiles_alike(backend="hpu_backend", options={"keep_input_mutations": True, "epilogue_fusion": False})
    assert dict(compilations.stats())["TotalNumber"] == 1


def test_hpu_backend_names_an_unknown_option():
    with pytest.raises(Exception, match=r"options must be among .* got \['fast'\]"):
        torch.compile(lambda x: x + 1, backend="hpu_backend", options={"fast": True})(torch.ones(1))


@pytest.mark.slow
def test_hpu_backend_takes_a_mode_and_our_kernels():
    from habana_frameworks.torch.hpex.normalization import FusedRMSNorm

    def function(x):
        return FusedRMSNorm.apply(x * 2, torch.ones(64, device="hpu"), 1e-6) + 1

    x = torch.randn(3, 64, device="hpu")
    compiled = torch.compile(function, backend="hpu_backend", mode="max-autotune-no-cudagraphs", fullgraph=True)
    torch.testing.assert_close(compiled(x), function(x))
