"""Hand-written models under our `torch.compile` backend, beside eager PyTorch and Inductor."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from hpex_hidet._bench import clocks
from hpex_hidet._bench.models import WORKLOADS, Workload
from hpex_hidet._bench.models.resnet import resnet50
from hpex_hidet._bench.race import Rules, race
from hpex_hidet._bench.result import Result
from hpex_hidet._ops._core.geometry import dtype_name

_RULES = Rules(clocks.wall_time, seconds=5.0)
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


Step = Callable[[], Sequence[Tensor]]


def placed(workload: Workload, device: torch.device) -> Workload:
    model, (inputs, labels) = workload
    return model.to(device), (inputs.to(device), labels.to(device))


def training_step(forward: Callable[..., Tensor], workload: Workload, dtype: torch.dtype) -> Step:
    """It gives the loss and the gradients. A 16-bit dtype is autocast's."""
    (model, batch), is_autocast = workload, dtype is not torch.float32
    parameters = [*model.parameters()]

    def step() -> Sequence[Tensor]:
        with torch.autocast(batch[0].device.type, dtype, enabled=is_autocast):
            loss = forward(*batch)
        return loss.detach(), *torch.autograd.grad(loss, parameters)

    return step


def largest_error(results: Sequence[Tensor], expected: Sequence[Tensor]) -> float:
    """Each tensor's is a share of its own size."""
    pairs = zip(results, expected, strict=True)
    return torch.stack([(got - wanted).float().norm() / wanted.float().norm() for got, wanted in pairs]).max().item()


def _contenders(model: nn.Module) -> dict[str, Callable[..., Tensor]]:
    torch.compiler.reset()  # or models of one class would be taken for one model whose sizes change
    compiled = partial(torch.compile, model, fullgraph=True)
    return {"ours": compiled(backend="hpex_hidet"), "eager": model, "Inductor": compiled(backend="inductor")}


def _time(group: str, label: str, calls: Mapping[str, Step], dtype: torch.dtype) -> Result:
    """Each call gives tensors, which must be eager's."""
    expected, calls, left_out = calls["eager"](), dict(calls), {}
    for name in ("ours", "Inductor"):
        if not (error := largest_error(calls[name](), expected)) <= _TOLERANCE[dtype]:
            left_out[name] = f"a result is off by {error:.1e} of its size"
            del calls[name]
    if "ours" in left_out:
        return Result(group, label, failure=left_out["ours"])
    timings = race({name: [call] for name, call in calls.items()}, _RULES)
    return Result(group, label, timings.pop("ours"), timings, left_out=left_out)


def _time_training(name: str, dtype: torch.dtype, device: torch.device) -> Result:
    torch.manual_seed(0)
    model, batch = workload = placed(WORKLOADS[name]("real" if device.type == "cuda" else "small"), device)
    calls = {contender: training_step(forward, workload, dtype) for contender, forward in _contenders(model).items()}
    precision = "float32" if dtype is torch.float32 else "bfloat16 autocast"
    return _time("Compiled models, forward and backward", f"{name}, {list(batch[0].shape)}, {precision}", calls, dtype)


@torch.no_grad()
def _time_resnet(dtype: torch.dtype, device: torch.device) -> Result:
    torch.manual_seed(0)
    model, image = resnet50().to(device, dtype).eval(), torch.randn(1, 3, 224, 224, device=device, dtype=dtype)
    calls = {name: partial(lambda forward: [forward(image)], forward) for name, forward in _contenders(model).items()}
    return _time("Compiled models, inference", f"ResNet-50, one image, {dtype_name(dtype)}", calls, dtype)


def jobs(device: torch.device) -> Iterator[Callable[[], Result]]:
    is_gpu = device.type == "cuda"
    for dtype in (torch.float32, torch.bfloat16) if is_gpu else (torch.float32,):
        yield from (partial(_time_training, name, dtype, device) for name in WORKLOADS)
    yield partial(_time_resnet, torch.float16 if is_gpu else torch.float32, device)
