"""What is asked of CUDA graphs that share memory: ours with each other, and Inductor's with our ops."""

import copy
import gc
from collections.abc import Sequence

import torch
from torch import Tensor, nn

from hpex_hidet import hpu
from hpex_hidet._cases.case import Inputs, tensors_of
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._runtime.isolation import Finding
from tools.gpu_report.shim import really_captured

OPS_FOR_INDUCTOR = {"embedding": "", "sparse": "bounds check", "ctc_loss": "", "moe": ""}
"""Each with the start of a sample's label. The first three use the host, and the last passes a table of addresses."""

_WORKSPACE_BYTES = 32 << 20  # cuBLAS's on an H100
_MOST_GROWTH = 1.5  # with a pool for each shape it would be 3.25


@really_captured()
@torch.no_grad()
def outlive_each_other(place: torch.device) -> Finding:
    """Each new cache destroys a graph. If that freed the workspace, the other graph would fault or write to others."""
    is_gpu = place.type == "cuda"
    # So deep a product is split along its depth, and summed in the workspace.
    x = torch.randn(64, 65536 if is_gpu else 64, device=place).half() / 16
    prefill = hpu.wrap_in_hpu_graph_func(lambda x: x @ x.flip(1).T)
    decode = hpu.wrap_in_hpu_graph_func(lambda cache, x: cache.add_(x[:, :64] @ x[:, :64]).sum())
    expected = prefill(x)
    for cache in x.new_zeros(40 if is_gpu else 3, 64, 64):  # more than torch has streams
        prefill(x)
        for _ in range(3):
            decode(cache, x)
        torch.cuda.empty_cache()
        bystanders = [x.new_ones(_WORKSPACE_BYTES if is_gpu else 1, dtype=torch.uint8) for _ in range(4)]
        torch.testing.assert_close(prefill(x), expected, rtol=1e-2, atol=1e-2)
        if not all(tensor.eq(1).all() for tensor in bystanders):
            return Finding("failed", "a replay wrote to memory that its graph had given up")
    return Finding("passed")


def _train_on_two_streams(batches: Sequence[int], width: int, place: torch.device) -> int:
    """Checks the gradients, with inference between each forward and backward pass. Returns the bytes that it kept."""
    torch.manual_seed(0)
    eager = nn.Sequential(*(layer for _ in range(4) for layer in (nn.Linear(width, width), nn.Tanh()))).to(place)
    model, side = hpu.wrap_in_hpu_graph(copy.deepcopy(eager), disable_tensor_cache=True), hpu.Stream()

    def step(x: Tensor) -> None:
        losses = [each(x).square().mean() for each in (model, eager)]
        side.wait_stream(hpu.current_stream())
        with hpu.stream(side), torch.no_grad():
            torch.testing.assert_close(model(-x), eager(-x), rtol=1e-3, atol=1e-4)
        for loss in losses:
            loss.backward()

    before = _reserved_bytes(place)
    for batch in [*batches] * 3:
        step(torch.randn(batch, width, device=place))
    gradients = ([param.grad for param in each.parameters()] for each in (model, eager))
    torch.testing.assert_close(*gradients, rtol=1e-3, atol=1e-6)
    return _reserved_bytes(place) - before


def _reserved_bytes(place: torch.device) -> int:
    if place.type != "cuda":
        return 0
    gc.collect()
    torch.cuda.empty_cache()
    return torch.cuda.memory_reserved(place)


@really_captured()
def share_memory(place: torch.device) -> Finding:
    unit, width = (8192, 512) if place.type == "cuda" else (1, 8)
    many, one = (_train_on_two_streams([unit * n for n in sizes], width, place) for sizes in ((5, 6, 7, 8), (8,)))
    if place.type != "cuda":
        return Finding("passed", "rehearsal, no measurement")
    detail = f"{many >> 20} MiB for four shapes, {one >> 20} MiB for the largest alone"
    return Finding("passed" if many <= _MOST_GROWTH * one else "failed", detail)


def survives_reduce_overhead(op: str, place: torch.device) -> Finding:
    """Inductor warms up, records and then replays. It raises if an op has kept a tensor in its graphs' memory."""
    sample = next(each for each in ALL_CASES[op].samples if each.label.startswith(OPS_FOR_INDUCTOR[op]))

    def doubled(*arguments: object) -> list[Tensor]:
        """With work for a graph, even if the op itself must stay outside."""
        return [2 * result for result in tensors_of(sample.function(*arguments))]

    compiled = torch.compile(doubled, mode="reduce-overhead")
    for seed in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        got = compiled(*sample.arguments(Inputs(place, seed)))  # first, so that the op fills its caches in there
        torch.testing.assert_close(got, doubled(*sample.arguments(Inputs(place, seed))))
    return Finding("passed")
