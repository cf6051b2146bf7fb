"""Shapes after DLRM on Criteo: 26 features, and about ten indices in a bag."""

import importlib
from collections.abc import Callable
from dataclasses import replace
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._cases.case import DTYPES, Benchmark
from hpex_hidet._ops.sparse.cases import samples
from hpex_hidet._ops.sparse.cases.jagged import Spread

fp32, bf16, _ = DTYPES
Peers = dict[str, Callable[..., Any]]

_FEATURES, _BAG = 26, 10
_SPREADS: tuple[Spread, ...] = "even", "skewed"


@cache
def _fbgemm(name: str) -> Callable[..., Any]:
    """Asked for at each call, so that where FBGEMM is missing it is left out with the reason."""
    importlib.import_module("fbgemm_gpu")
    return getattr(torch.ops.fbgemm, name).default


def _permute_peers(device: torch.device) -> Peers:
    def theirs(permute: Tensor, lengths: Tensor, *values: Tensor | None) -> Any:
        return _fbgemm(f"permute_{lengths.dim()}D_sparse_data")(permute, lengths, *values)

    return {"FBGEMM": theirs, "PyTorch": samples.plain_permute}


def _slices(permute: Tensor, lengths: Tensor, *values: Tensor | None) -> Any:
    """With few features, this is PyTorch's quick way."""
    sizes, picks = lengths.sum(1).tolist(), permute.tolist()
    parts = [None if items is None else items.split(sizes) for items in values]
    return lengths.index_select(0, permute), *(of and torch.cat([of[pick] for pick in picks]) for of in parts)


def _row_peers(device: torch.device) -> Peers:
    return _permute_peers(device) | {"PyTorch": _slices}


def _expansion_peers(device: torch.device) -> Peers:
    def plain(permute: Tensor, starts: Tensor, offsets: Tensor, size: int) -> Tensor:
        shifts = (starts.index_select(0, permute) - offsets[:-1]).repeat_interleave(offsets.diff(), output_size=size)
        return shifts.add_(torch.arange(size, dtype=starts.dtype, device=device))

    return {"FBGEMM": lambda *arguments: _fbgemm("expand_into_jagged_permute")(*arguments), "PyTorch": plain}


def _feature_peers(device: torch.device) -> Peers:
    tables: list[Tensor] = []  # a module would make them once

    def theirs(input: Tensor, indices: Tensor, batch: int, features: int, dims: int) -> Tensor:
        if not tables:
            columns = torch.arange(features + 1, device=device) * dims
            tables.extend([columns, indices, columns, indices.argsort()])
        return _fbgemm("permute_pooled_embs_auto_grad")(input, *tables)

    return {"FBGEMM": theirs, "PyTorch": samples.plain_features}


def _bounds_peers(device: torch.device) -> Peers:
    checks: Peers = {
        "FBGEMM": lambda *arguments: _fbgemm("bounds_check_indices")(*arguments),
        "PyTorch": samples.plain_bounds,
    }
    return {name: samples.giving_results(check, on_copies=False) for name, check in checks.items()}


def _jagged(count: int, spread: Spread) -> list[Benchmark]:
    bags = count // _BAG
    shape = _FEATURES, bags // _FEATURES
    return [
        Benchmark("Permute 1D", samples.permute((bags,), count, spread), _permute_peers, 16 * count + 12 * bags),
        Benchmark("Permute 2D", samples.permute(shape, count, spread), _row_peers, 16 * count + 8 * bags),
        Benchmark(
            "Expand a permutation", samples.expansion(bags, count, spread), _expansion_peers, 4 * count + 12 * bags
        ),
        Benchmark("Bounds check", samples.bounds(shape, count, spread), _bounds_peers, 8 * count + 8 * bags),
    ]


def _gradients(count: int) -> list[Benchmark]:
    bags, sample = count // _BAG, partial(samples.permute, count=count, weights=fp32)
    flat, rows = sample((bags,)), sample((_FEATURES, bags // _FEATURES))
    return [
        # FBGEMM has no gradient in one dimension.
        Benchmark("Permute backward", flat, lambda device: {"PyTorch": samples.plain_permute}, 8 * count + 8 * bags),
        Benchmark("Permute backward", rows, _row_peers, 8 * count + 4 * bags),
    ]


def _pooled(batch: int, dims: int, dtype: torch.dtype) -> list[Benchmark]:
    sample, size = samples.features(batch, _FEATURES, dims, dtype), 2 * batch * _FEATURES * dims * dtype.itemsize
    return [
        Benchmark("Permute pooled features", replace(sample, gradients=()), _feature_peers, size),
        Benchmark("Permute pooled features backward", sample, _feature_peers, size),
    ]


def benchmarks(device: torch.device) -> list[Benchmark]:
    batch = 8192 if device.type == "cuda" else 2048
    cases = _jagged(_FEATURES * 128 * _BAG, "even")[:3]  # a small batch, in which the host's time shows
    cases += [case for spread in _SPREADS for count in (10**6, 10**7) for case in _jagged(count, spread)]
    cases += [*_gradients(10**6), *_pooled(batch, 128, bf16), _pooled(batch, 16, fp32)[0]]
    groups = list(dict.fromkeys(case.group for case in cases))
    return sorted(cases, key=lambda case: groups.index(case.group))
