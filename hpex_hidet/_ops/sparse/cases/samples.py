from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, int32, int64

from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, BadCall, Inputs, Sample
from hpex_hidet._ops.sparse import reference
from hpex_hidet._ops.sparse.cases.jagged import Spread, lengths_for, offsets_of, picks_from
from hpex_hidet.kernels import fbgemm

fp32, bf16, fp16 = DTYPES
Triple = tuple[torch.dtype, torch.dtype, torch.dtype]


def _label(name: str, count: int, shape: tuple[int, ...], spread: Spread, dtype: torch.dtype) -> str:
    return f"{name}, {count:,} {str(dtype).removeprefix('torch.')} in {list(shape)} {spread}"


def plain_permute(permute: Tensor, lengths: Tensor, indices: Tensor, weights: Tensor | None) -> Any:
    sources = reference.sources(permute, lengths)
    picked = [None if items is None else items.index_select(0, sources) for items in (indices, weights)]
    return lengths.index_select(0, permute), *picked


def permute(
    shape: tuple[int, ...],
    count: int,
    spread: Spread = "even",
    weights: torch.dtype | None = None,
    picks: int | None = None,
    dtypes: Triple = (int32, int32, int64),
) -> Sample:
    def arguments(make: Inputs) -> tuple[Tensor | None, ...]:
        return (
            picks_from(make, shape[0], picks, dtypes[0]),
            lengths_for(make, shape, count, spread, dtypes[1]),
            make.integers(count, below=torch.iinfo(dtypes[2]).max).to(dtypes[2]),
            make.normal(count, dtype=weights) if weights else None,
        )

    function = fbgemm.permute_1D_sparse_data if len(shape) == 1 else fbgemm.permute_2D_sparse_data
    label = _label(f"permute {len(shape)}D", count, shape, spread, dtypes[2])
    label += (f", {SHORT_NAMES[weights]} weights" if weights else "") + (f", {picks} picks" if picks else "")
    return Sample(label, function, plain_permute, arguments, gradients=(3,) if weights else (), is_exact=True)


def expansion(segments: int, count: int, spread: Spread = "even", dtypes: Triple = (int32, int32, int32)) -> Sample:
    def arguments(make: Inputs) -> tuple[Any, ...]:
        lengths, picks = (
            lengths_for(make, (segments,), count, spread, int64),
            picks_from(make, segments, None, dtypes[0]),
        )
        return picks, offsets_of(lengths).to(dtypes[1]), offsets_of(lengths[picks]).to(dtypes[2]), count

    label = _label("expand", count, (segments,), spread, dtypes[1])
    return Sample(label, fbgemm.expand_into_jagged_permute, reference.expand_permute, arguments)


def plain_features(input: Tensor, indices: Tensor, batch: int, features: int, dims: int) -> Tensor:
    return input.view(batch, features, dims).index_select(1, indices).flatten(1)


def features(batch: int, count: int, dims: int, dtype: torch.dtype, picks: int | None = None) -> Sample:
    def arguments(make: Inputs) -> tuple[Any, ...]:
        return make.normal(batch, count * dims, dtype=dtype), picks_from(make, count, picks, int64), batch, count, dims

    label = f"split_permute_cat, {[batch, count, dims]} {SHORT_NAMES[dtype]}" + (f", {picks} picks" if picks else "")
    return Sample(label, fbgemm.split_permute_cat, plain_features, arguments, gradients=(0,), is_exact=True)


def plain_bounds(rows: Tensor, indices: Tensor, offsets: Tensor, mode: int, warning: Tensor) -> None:
    reference.bounds_check(rows, indices, offsets, warning, mode)


def giving_results(check: Callable[..., None], on_copies: bool) -> Callable[..., tuple[Tensor, ...]]:
    """A bounds check as a function. Sound data stays as it is, and so needs no copies."""

    def function(rows: Tensor, indices: Tensor, offsets: Tensor, mode: int, warning: Tensor) -> tuple[Tensor, ...]:
        if on_copies:
            indices, offsets = indices.clone(), offsets.clone()
        check(rows, indices, offsets, mode, warning := warning.clone())
        return indices, offsets, warning

    return function


def bounds(
    shape: tuple[int, int],
    count: int,
    spread: Spread = "even",
    mode: int = reference.WARNING,
    is_faulty: bool = False,
    dtypes: Triple = (int64, int64, int64),
) -> Sample:
    def arguments(make: Inputs) -> tuple[Any, ...]:
        rows = make.integers(shape[0], below=1000) + 1000
        indices = make.integers(count, below=2000 if is_faulty else 1000) - (9 if is_faulty else 1)
        offsets = offsets_of(lengths_for(make, shape, count, spread, dtypes[2]))
        if is_faulty:
            offsets[::7] += make.integers(len(offsets[::7]), below=40) - 20
        return rows.to(dtypes[0]), indices.to(dtypes[1]), offsets, mode, rows.new_full((1,), 7)

    label = (
        _label("bounds check", count, shape, spread, dtypes[1]) + f", mode {mode}" + (", faulty" if is_faulty else "")
    )
    functions = (giving_results(check, on_copies=is_faulty) for check in (fbgemm.bounds_check_indices, plain_bounds))
    return Sample(label, next(functions), next(functions), arguments)


SAMPLES = [
    permute((5,), 23),
    permute((3000,), 9000, "skewed", fp32),
    permute((700,), 2000, weights=fp32, picks=2500),
    permute((7, 501), 40001, "skewed", fp32),
    permute((9, 64), 700, weights=bf16, picks=20, dtypes=(int64, int64, int32)),
    permute((9, 64), 700, picks=2),
    expansion(3000, 40001, "skewed"),
    expansion(3000, 1000, dtypes=(int32, int64, int64)),
    features(37, 26, 32, fp32),
    features(37, 5, 7, bf16, picks=12),
    bounds((3, 900), 20001, "skewed", reference.FATAL),
    bounds((3, 900), 20001, "skewed", reference.WARNING, is_faulty=True),
    bounds((40, 3), 500, mode=reference.IGNORE, is_faulty=True, dtypes=(int64, int32, int32)),
]


def _bad(
    label: str, sample: Sample, at: int, change: Callable[[Any], Any], error: type[Exception], message: str
) -> BadCall:
    def arguments(make: Inputs) -> list[Any]:
        values = [*sample.arguments(make), None][: max(at + 1, len(sample.arguments(make)))]
        values[at] = change(values[at])
        return values

    return BadCall(label, sample.function, arguments, error, message)


_FLAT, _ROWS, _EXPANSION = SAMPLES[0], permute((3, 4), 23, weights=fp32), expansion(5, 23)
_FEATURES, _BOUNDS = features(2, 3, 4, fp32), bounds((2, 3), 23, mode=reference.FATAL)

BAD_CALLS = [
    _bad("a list of picks", _FLAT, 0, Tensor.tolist, TypeError, "permute must be a tensor, got list"),
    _bad("a pick out of range", _FLAT, 0, lambda picks: picks + 1, IndexError, "permute.*below 5, got 5"),
    _bad("float lengths", _FLAT, 1, Tensor.float, TypeError, "lengths must have dtype.*float32"),
    _bad("negative lengths", _FLAT, 1, Tensor.neg, ValueError, "lengths must not be negative"),
    _bad("too few indices", _FLAT, 2, lambda indices: indices[1:], ValueError, "sum to the 22 indices, got 23"),
    _bad("a negative size", _FLAT, 4, lambda _: -1, ValueError, "permuted_lengths_sum must be from 0"),
    _bad("flat lengths", _ROWS, 1, Tensor.flatten, ValueError, r"lengths must have shape \[features, batch\]"),
    _bad("too few weights", _ROWS, 3, lambda weights: weights[1:], ValueError, r"weights must have shape \[23\]"),
    _bad("too few offsets", _EXPANSION, 2, lambda ends: ends[1:], ValueError, r"output_offsets must have shape \[6\]"),
    _bad("a float size", _EXPANSION, 3, float, TypeError, "output_size must be an integer, got float"),
    _bad("the wrong width", _FEATURES, 4, lambda dims: dims + 1, ValueError, r"input must have .*\[2, 3, 5\]"),
    _bad("an index out of range", _BOUNDS, 1, lambda indices: indices + 5000, RuntimeError, "indices .* table 0"),
    _bad("an incomplete batch", _BOUNDS, 2, lambda ends: ends[1:], ValueError, r"offsets must have T \* B \+ 1"),
    _bad("an unknown mode", _BOUNDS, 3, lambda _: 4, ValueError, "bounds_check_mode must be 0, 1, 2 or 3, got 4"),
]
