from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Benchmark, Cases, Inputs, Sample, Stepper
from hpex_hidet._cases.peers import compiled
from hpex_hidet._ops.kv_cache import reference
from hpex_hidet.gaudi._operators.kv_cache import in_place_interleave_, kv_reorder, kv_reorder_

fp32, bf16, fp16 = DTYPES
fp8 = torch.float8_e4m3fn
_NAMES = {**SHORT_NAMES, fp8: "fp8"}

Function = Callable[..., Any]
Shape = tuple[int, ...]


def _on_a_copy(function: Function) -> Function:
    def call(cache: Tensor, *others: Tensor) -> Tensor:
        function(copy := cache.clone(), *others)
        return copy

    return call


def _cache(make: Inputs, shape: Shape, dtype: torch.dtype, swapped: tuple[int, int]) -> Tensor:
    stored = torch.empty(shape, device="meta").transpose(*swapped).shape
    return make.normal(*stored, dtype=dtype).transpose(*swapped)


def _choices(make: Inputs, batch: int, positions: int) -> tuple[Tensor, Tensor, Tensor]:
    start, end = (
        make.integers(batch, below=positions // 3 + 1),
        positions - make.integers(batch, below=positions // 3 + 1),
    )
    return start.int(), end.int(), make.integers(batch, below=256).byte()


def reorder_sample(
    shape: Shape, dtype: torch.dtype, in_place: bool = True, swapped: tuple[int, int] = (0, 0), name: str = ""
) -> Sample:
    def arguments(make: Inputs) -> tuple[Tensor, ...]:
        return _cache(make, shape, dtype, swapped), *_choices(make, shape[0], shape[3])

    label = f"{'kv_reorder_' if in_place else 'kv_reorder'} {list(shape)} {_NAMES[dtype]} {name}".strip()
    function = _on_a_copy(kv_reorder_) if in_place else kv_reorder
    return Sample(label, function, reference.reorder, arguments, is_exact=True)


def interleave_sample(shape: Shape, dtype: torch.dtype) -> Sample:
    functions = _on_a_copy(in_place_interleave_), _on_a_copy(reference.interleave_)
    label = f"in_place_interleave_ {list(shape)} {_NAMES[dtype]}"
    return Sample(label, *functions, lambda make: (make.normal(*shape, dtype=dtype),), is_exact=True)


SAMPLES = [
    reorder_sample((3, 4, 2, 9, 16), bf16),
    reorder_sample((5, 4, 3, 150, 64), fp32),
    reorder_sample((7, 4, 3, 21, 48), fp8, swapped=(2, 3), name="positions before heads"),
    reorder_sample((7, 4, 3, 101, 5), fp16, swapped=(3, 4), name="positions last"),
    reorder_sample((5, 4, 3, 150, 64), bf16, in_place=False),
    interleave_sample((24, 3, 70, 64), bf16),
    interleave_sample((4, 1, 7, 11), fp8),
]


def _reorder_with(**changes: Callable[[Tensor], Any]) -> Callable[[Inputs], list[Any]]:
    def arguments(make: Inputs) -> list[Any]:
        good = zip(("self", "start", "end", "beam_idx"), SAMPLES[0].arguments(make), strict=True)
        return [changes[name](value) if name in changes else value for name, value in good]

    return arguments


BAD_CALLS = [
    BadCall("rank", kv_reorder, _reorder_with(self=lambda x: x[0]), ValueError, r"self must have shape \[batch, 4,"),
    BadCall("beams", kv_reorder_, _reorder_with(self=lambda x: x[:, :3]), ValueError, "self must have 4 beams"),
    BadCall("complex", kv_reorder_, _reorder_with(self=lambda x: x.to(torch.complex64)), TypeError, "self.*complex64"),
    BadCall(
        "expanded", kv_reorder_, _reorder_with(self=lambda x: x[:, :1].expand_as(x)), ValueError, "self.*not overlap"
    ),
    BadCall("gradient", kv_reorder, _reorder_with(self=Tensor.requires_grad_), RuntimeError, "self requires a grad"),
    BadCall("start's dtype", kv_reorder_, _reorder_with(start=Tensor.float), TypeError, "start must have dtype"),
    BadCall("end's shape", kv_reorder_, _reorder_with(end=lambda x: x[1:]), ValueError, r"end.*\[3\], got \[2\]"),
    BadCall("a list", kv_reorder_, _reorder_with(end=Tensor.tolist), TypeError, "end must be a tensor, got list"),
    BadCall("beam_idx", kv_reorder_, _reorder_with(beam_idx=Tensor.int), TypeError, "beam_idx.*uint8, got torch.int32"),
    BadCall("batch", in_place_interleave_, lambda m: (m.normal(6, 1, 2, 8),), ValueError, "self.*multiple of 4"),
    BadCall("three axes", in_place_interleave_, lambda m: (m.normal(4, 2, 8),), ValueError, "self must have shape"),
    BadCall(
        "windows", in_place_interleave_, lambda m: (m.normal(4, 2, 9).unfold(2, 4, 2),), ValueError, "self.*not overlap"
    ),
]


def _stepping(function: Function) -> Function:
    def stepper(cache: Tensor, *others: Tensor) -> Stepper:
        copy = cache.clone()
        return Stepper(lambda: function(copy, *others), [copy])

    return stepper


def _compiled(function: Function) -> Function:
    """Inductor cannot select among FP8 values, so it is given their bytes."""
    fast = compiled(function)

    def call(cache: Tensor, *others: Tensor) -> Tensor | None:
        result = fast(cache.view(torch.uint8) if cache.dtype is fp8 else cache, *others)
        return None if result is None else result.view(cache.dtype)

    return call


def _parents(beam_idx: Tensor) -> Tensor:
    return beam_idx.long()[:, None] >> torch.arange(6, -1, -2, device=beam_idx.device) & 3


def _select_slices(cache: Tensor, start: Tensor, end: Tensor, beam_idx: Tensor) -> None:
    """Touches only the given positions, but must read their bounds on the host."""
    for entry, first, last, parents in zip(cache, start.tolist(), end.tolist(), _parents(beam_idx), strict=True):
        entry[:, :, first:last] = entry[:, :, first:last].index_select(0, parents)


def _select_whole_beams(cache: Tensor, start: Tensor, end: Tensor, beam_idx: Tensor) -> Tensor:
    """What transformers does. It is right only where the beams agree outside the given positions."""
    rows = _parents(beam_idx) + 4 * torch.arange(len(cache), device=cache.device)[:, None]
    return cache.flatten(0, 1).index_select(0, rows.flatten()).view_as(cache)


def _repeat_interleave(cache: Tensor) -> None:
    cache.unflatten(0, (-1, 4)).copy_(cache[: len(cache) // 4, None].clone())


def _reorder_benchmarks(name: str, shape: Shape, dtype: torch.dtype, prompt: int) -> list[Benchmark]:
    """The beams share a prompt, and differ in what they have generated since."""
    batch, _, heads, positions, channels = shape

    def arguments(make: Inputs) -> tuple[Tensor, ...]:
        cache = make.normal(*shape, dtype=dtype)
        cache[:, 1:, :, :prompt] = cache[:, :1, :, :prompt].clone()
        start = torch.full((batch,), prompt, dtype=torch.int32, device=make.device)
        # Every beam takes another's place, which is the most that can move.
        return cache, start, torch.full_like(start, positions), torch.full_like(start, 0b01_10_11_00).byte()

    def copying_peers(device: torch.device) -> dict[str, Function]:
        return {"index_select": _select_whole_beams, "torch.compile": _compiled(reference.reorder)}

    def in_place_peers(device: torch.device) -> dict[str, Function]:
        return {"index_select": _stepping(_select_slices), "torch.compile": _stepping(_compiled(reference.reorder_))}

    label = f"{name} {list(shape)} {_NAMES[dtype]}, from position {prompt}"
    copying = Sample(label, kv_reorder, reference.reorder, arguments, is_exact=True)
    in_place = replace(copying, function=_stepping(kv_reorder_), reference=_stepping(reference.reorder_))
    position_bytes = 2 * batch * 4 * heads * channels * dtype.itemsize
    return [
        Benchmark("kv_reorder_", in_place, in_place_peers, position_bytes * (positions - prompt), in_place=True),
        Benchmark("kv_reorder", copying, copying_peers, position_bytes * positions),
    ]


def _interleave_benchmark(name: str, shape: Shape, dtype: torch.dtype) -> Benchmark:
    def peers(device: torch.device) -> dict[str, Function]:
        return {
            "clone and copy_": _stepping(_repeat_interleave),
            "torch.compile": _stepping(_compiled(reference.interleave_)),
        }

    sample = replace(
        interleave_sample(shape, dtype),
        label=f"{name} {list(shape)} {_NAMES[dtype]}",
        function=_stepping(in_place_interleave_),
        reference=_stepping(reference.interleave_),
    )
    return Benchmark(
        "in_place_interleave_", sample, peers, torch.Size(shape).numel() * dtype.itemsize * 5 // 4, 0, True
    )


def _benchmarks(device: torch.device) -> list[Benchmark]:
    batch = 16 if device.type == "cuda" else 2
    caches = [
        ("GPT-J", 16, 1024, 256, bf16, 896),
        ("Llama-3", 8, 2048, 128, bf16, 128),
        ("Llama-2", 32, 512, 128, fp8, 256),
    ]
    benchmarks = []
    for name, heads, positions, channels, dtype, prompt in caches:
        benchmarks += _reorder_benchmarks(name, (batch, 4, heads, positions, channels), dtype, prompt)
        benchmarks.append(_interleave_benchmark(name, (4 * batch, heads, positions, channels), dtype))
    return benchmarks


CASES = Cases("kv_cache", SAMPLES, BAD_CALLS, _benchmarks)
