"""Hand-written models under our `torch.compile` backend, beside eager PyTorch and Inductor."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from functools import partial

import torch
from torch import Tensor, nn

from hpex_hidet._bench import clocks
from hpex_hidet._bench.models import WORKLOADS
from hpex_hidet._bench.models.resnet import resnet50
from hpex_hidet._bench.race import Rules, race
from hpex_hidet._bench.result import Result
from hpex_hidet._ops._core.geometry import dtype_name

_RULES = Rules(clocks.wall_time, seconds=5.0)
_TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 5e-2}


def _contenders(model: nn.Module) -> dict[str, Callable[..., Tensor]]:
    torch.compiler.reset()  # or models of one class would be taken for one model whose sizes change
    compiled = partial(torch.compile, model, fullgraph=True)
    return {"ours": compiled(backend="hpex_hidet"), "eager": model, "Inductor": compiled(backend="inductor")}


def _time(group: str, label: str, calls: Mapping[str, Callable[[], Sequence[Tensor]]], dtype: torch.dtype) -> Result:
    """Each call gives tensors, which must be eager's."""
    expected, calls, left_out = calls["eager"](), dict(calls), {}
    for name in ("ours", "Inductor"):
        pairs = zip(calls[name](), expected, strict=True)
        errors = torch.stack([(result - wanted).float().norm() / wanted.float().norm() for result, wanted in pairs])
        if not (error := errors.max().item()) <= _TOLERANCE[dtype]:
            left_out[name] = f"a result is off by {error:.1e} of its size"
            del calls[name]
    if "ours" in left_out:
        return Result(group, label, failure=left_out["ours"])
    timings = race({name: [call] for name, call in calls.items()}, _RULES)
    return Result(group, label, timings.pop("ours"), timings, left_out=left_out)


def _time_training(name: str, dtype: torch.dtype, device: torch.device) -> Result:
    torch.manual_seed(0)
    model, batch = WORKLOADS[name]("real" if device.type == "cuda" else "small")
    inputs, parameters = [tensor.to(device) for tensor in batch], [*model.to(device).parameters()]

    def step(forward: Callable[..., Tensor]) -> Sequence[Tensor]:
        with torch.autocast(device.type, dtype, enabled=dtype is not torch.float32):
            loss = forward(*inputs)
        return loss.detach(), *torch.autograd.grad(loss, parameters)

    calls = {contender: partial(step, forward) for contender, forward in _contenders(model).items()}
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
