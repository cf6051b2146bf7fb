"""The experts' small calls. Their widths are not compiled in, but their number and their share of tokens are."""

from collections.abc import Sequence

import torch
from torch import Tensor

from _hpex_kernels.moe.schedule import FEW_EXPERTS, FEW_ROWS
from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops.moe.arguments import NOT_MATRICES
from hpex_hidet._ops.moe.reference import by_expert
from hpex_hidet._ops.moe.validation import inner_size
from hpex_hidet._runtime.device import Device

_ROWS_IN_ALL = 450  # several tiles for each of three experts


def _rows(call: Named) -> Tensor:
    return call["grad" if "grad" in call else "x"]


def _small_call(call: Named, make: Maker) -> Named:
    x, experts, permuted = _rows(call), len(by_expert(call["gate"])), call["permuted"]
    top_k = call["ids"].shape[1] if "ids" in call else experts
    has_few_rows = len(x) * top_k <= FEW_ROWS * experts
    experts = 3 if experts <= FEW_EXPERTS else FEW_EXPERTS + 1
    top_k = 2 if "ids" in call else experts
    tokens = 7 if has_few_rows else max(_ROWS_IN_ALL, (FEW_ROWS + 1) * experts) // top_k
    hidden, inner = make.width(x.shape[1], 272), make.width(inner_size(call["gate"], call["up"], permuted), 144)

    def matrices(models: Sequence[Tensor], outputs: int, inputs: int) -> list[Tensor]:
        shape, fill = (outputs, inputs) if permuted else (inputs, outputs), make.between(-0.1, 0.1)
        if models and models[0].dim() == 3:
            return [make.tensor(models[0], (experts, *shape), fill)]
        return [make.tensor(models[number % len(models)], shape, fill) for number in range(experts if models else 0)]

    small = {
        "x": make.tensor(x, (tokens, hidden)),
        "gate": matrices(call["gate"], inner if call["up"] else 2 * inner, hidden),
        "up": matrices(call["up"], inner, hidden),
    }
    if "ids" in call:
        small["ids"] = make.integers(-1, experts)((tokens, top_k))
        small["router_weights"] = make.tensor(call["router_weights"], (tokens, top_k), make.between(0, 1))
        small |= {"down": matrices(call["down"], hidden, inner), "first_expert": 0, "limit": 1.0}

    # One program serves any choice of biases, or of gradients, so it is tried with all of them.
    def bias(name: str, width: int) -> Tensor:
        return (
            make.normal((experts, width)).to(x.dtype)
            if call[name] is None
            else make.tensor(call[name], (experts, width))
        )

    if "grad" in call:
        small |= {"grad": small["x"], "x": make.tensor(x if call["x"] is None else call["x"], (tokens, hidden))}
        small["projections"] = make.tensor(call["projections"], (tokens, top_k, 2 * inner))
        small["down_bias"] = bias("down_bias", hidden)
        small["wanted"] = [True] * (NOT_MATRICES + sum(len(small[name]) for name in ("gate", "up", "down")))
    elif call.get("gating_bias") is not None or call.get("down_bias") is not None:
        small |= {"gating_bias": bias("gating_bias", 2 * inner), "down_bias": bias("down_bias", hidden)}
    return small


def _comparable(call: Named, results: list[Tensor], device: Device | None) -> list[Tensor]:
    """Nothing writes the projections of a pair that names no expert."""
    if "grad" in call or len(results) == 1:
        return results
    (y, projections), expert = results, call["ids"].to(results[0].device) - call["first_expert"]
    return [y, projections[(expert >= 0) & (expert < len(by_expert(call["gate"])))]]


def _slack(call: Named, device: Device) -> float:
    """A peak is a float32 that holds one rounded value."""
    return 0.0 if "ids" in call else torch.finfo(call["x"].dtype).eps


def _experts_shape(call: Named) -> tuple[int, ...]:
    """Of the list of gates, or of the stack that is its only entry."""
    return (len(call["gate"]), *call["gate"][0].shape)[-3:]


def _flops(call: Named) -> int:
    experts, rows, columns = _experts_shape(call)
    passes = 2 if "grad" in call else 1
    return 6 * passes * _rows(call).shape[0] * (call["ids"].shape[1] if "ids" in call else experts) * rows * columns


def _label(call: Named) -> str:
    return "on {} experts of {} x {}".format(*_experts_shape(call))


MOE = Family("moe", _small_call, _slack, _comparable, label=_label, flops=_flops)
