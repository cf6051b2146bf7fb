"""What `wrap_in_hpu_graph` saves or costs small modules, whose time is mostly the host's."""

import copy
from collections.abc import Callable, Iterator
from functools import partial

import torch
from torch import Tensor, nn

from hpex_hidet import functional, hpu
from hpex_hidet._bench import clocks
from hpex_hidet._bench.race import Rules, race
from hpex_hidet._bench.result import Result

_GROUP, _RULES = "Wrapped modules", Rules(clocks.wall_time, seconds=1.0)


class _Block(nn.Module):
    """A transformer's second half, on our kernels."""

    def __init__(self, width: int = 256, inner: int = 704) -> None:
        super().__init__()
        self.norm, self.up, self.down = nn.RMSNorm(width), nn.Linear(width, inner), nn.Linear(inner, width)

    def forward(self, x: Tensor) -> Tensor:
        normed = functional.rms_norm(x, x.shape[-1:], self.norm.weight)
        up = functional.linear(normed, self.up.weight, self.up.bias)
        return x + functional.linear(up.relu(), self.down.weight, self.down.bias)


_MODULES: dict[str, tuple[Callable[[], nn.Module], tuple[int, ...]]] = {
    "two linear layers": (lambda: nn.Sequential(nn.Linear(64, 64), nn.ReLU(), nn.Linear(64, 8)), (16, 64)),
    "a convolution block": (lambda: nn.Sequential(nn.Conv2d(3, 8, 3), nn.BatchNorm2d(8), nn.ReLU()), (1, 3, 16, 16)),
    "a block of our kernels": (_Block, (1, 256)),
    "a transformer layer": (partial(nn.TransformerEncoderLayer, 64, 4, 128, 0.0, batch_first=True), (1, 16, 64)),
}


def _step(module: nn.Module, x: Tensor, parameters: list[nn.Parameter]) -> tuple[Tensor, ...]:
    return torch.autograd.grad(module(x).sum(), parameters)


def _time(name: str, trains: bool, device: torch.device) -> Result:
    make, shape = _MODULES[name]
    label, x = f"{name}, {'forward and backward' if trains else 'inference'}", torch.randn(shape, device=device)
    plain = make().to(device).train(trains)
    modules = {"ours": hpu.wrap_in_hpu_graph(copy.deepcopy(plain)), "unwrapped": plain}
    calls = {
        contender: partial(_step, module, x, [*module.parameters()]) if trains else partial(module, x)
        for contender, module in modules.items()
    }
    with torch.set_grad_enabled(trains):
        for _ in range(3):  # to record, to bind and to replay
            results = [call() for call in calls.values()]
        try:
            torch.testing.assert_close(*results)
        except AssertionError:
            return Result(_GROUP, label, failure="a replay differs from the unwrapped module")
        timings = race({contender: [call] for contender, call in calls.items()}, _RULES)
    return Result(_GROUP, label, timings.pop("ours"), timings)


def jobs(device: torch.device) -> Iterator[Callable[[], Result]]:
    return (partial(_time, name, trains, device) for trains in (False, True) for name in _MODULES)
