import torch
from torch import Tensor
from torch.nn.functional import grouped_mm, linear, silu

from _hpex_kernels.moe.problem import Sizes
from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, Benchmark, Inputs, Sample
from hpex_hidet._ops.moe import reference

fp32, bf16, _ = DTYPES

_COMPUTE_BOUND_ROWS = 32
_TRAINED = 0, 2, 3, 4, 5


def _loop(x: Tensor, ids: Tensor, router_weights: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    """Over the experts that have tokens, after one sort and one synchronisation."""
    y, order = torch.zeros_like(x), ids.flatten().argsort()
    counts = torch.bincount(ids.flatten(), minlength=len(gate)).tolist()
    tokens, weights = (order // ids.shape[1]).split(counts), router_weights.flatten()[order, None].split(counts)
    # Autograd gives each indexed matrix a whole stack of zeros, and joins unbound ones only once.
    gates, ups, downs = (stack.unbind() if stack.requires_grad else stack for stack in (gate, up, down))
    for expert, count in enumerate(counts):
        if count:
            rows = x[tokens[expert]]
            outputs = linear(silu(linear(rows, gates[expert])) * linear(rows, ups[expert]), downs[expert])
            y.index_add_(0, tokens[expert], outputs * weights[expert])
    return y


def _grouped(x: Tensor, ids: Tensor, router_weights: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    experts, order = ids.flatten().sort()
    ends = torch.searchsorted(experts, torch.arange(len(gate), device=x.device), right=True, out_int32=True)
    rows = x[order // ids.shape[1]]
    gated = silu(grouped_mm(rows, gate.mT, offs=ends)) * grouped_mm(rows, up.mT, offs=ends)
    outputs = torch.empty_like(rows).index_copy_(0, order, grouped_mm(gated, down.mT, offs=ends))
    return (outputs.view(*ids.shape, -1) * router_weights[..., None]).sum(1)


def _plain(x: Tensor, ids: Tensor, router_weights: Tensor, gate: Tensor, up: Tensor, down: Tensor) -> Tensor:
    return reference.mixture(x, ids, router_weights, list(gate), list(up), list(down), True, "silu", 0)


def _routing(sizes: Sizes) -> tuple[Tensor, Tensor]:
    logits = torch.randn(sizes.tokens, sizes.experts, generator=torch.Generator().manual_seed(0))
    weights, ids = logits.softmax(-1).topk(sizes.top_k)
    return ids, weights


def _benchmark(name: str, sizes: Sizes, dtype: torch.dtype, trained: bool = False) -> Benchmark:
    tokens, top_k, experts, hidden, inner = sizes
    ids, weights = _routing(sizes)

    def arguments(make: Inputs) -> tuple[Tensor, ...]:
        def stack(outputs: int, terms: int) -> Tensor:
            # Drawing every expert would take longer than timing them. Each is a window on one longer matrix.
            drawn = make.normal(outputs + experts - 1, terms, dtype=dtype, scale=terms**-0.5)
            return drawn.unfold(0, outputs, 1).mT.contiguous()

        x, stacks = make.normal(tokens, hidden, dtype=dtype), [(inner, hidden), (inner, hidden), (hidden, inner)]
        return x, ids.to(make.device), weights.to(make.device, dtype), *(stack(*shape) for shape in stacks)

    label = f"{name}, {tokens} tokens to {top_k} of {experts} experts of {hidden} x {inner}, {SHORT_NAMES[dtype]}"
    is_prompt, expert_size = tokens * top_k >= _COMPUTE_BOUND_ROWS * experts, 3 * hidden * inner
    return Benchmark(
        f"Mixture of experts, {'backward' if trained else 'prompts' if is_prompt else 'decoding'}",
        Sample(label + ", backward" * trained, functional.mixture_of_experts, _plain, arguments, _TRAINED * trained),
        lambda device: {"a loop over experts": _loop, "grouped_mm": _grouped},
        bytes_moved=(len(ids.unique()) * expert_size + 2 * tokens * hidden) * dtype.itemsize,
        flops=(4 if trained else 2) * tokens * top_k * expert_size if is_prompt else 0,
    )


def benchmarks(device: torch.device) -> list[Benchmark]:
    """The CPU takes the models' proportions, at a fraction of their widths."""
    if device.type == "cpu":
        models = {"Mixtral / 8": (2, 8, 512, 1792), "OLMoE / 4": (8, 64, 512, 256)}
        runs = (1, fp32), (1, bf16), (16, fp32), (16, bf16), (256, fp32), (256, bf16)
        trained = [(256, fp32), (256, bf16)]
    else:
        models = {"Mixtral": (2, 8, 4096, 14336), "OLMoE": (8, 64, 2048, 1024)}
        runs = (1, bf16), (16, bf16), (16, fp32), (512, bf16), (512, fp32), (4096, bf16)
        trained = [(4096, bf16)]
    return [
        _benchmark(name, Sizes(tokens, *shape), dtype, is_trained)
        for is_trained, listed in ((False, runs), (True, trained))
        for tokens, dtype in listed
        for name, shape in models.items()
    ]
