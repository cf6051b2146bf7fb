import functools
import warnings
from collections.abc import Iterator
from dataclasses import replace

import torch
from torch import Tensor

from hpex_hidet._cases.case import DTYPES, SHORT_NAMES, Benchmark, Inputs
from hpex_hidet._ops.embedding.cases.model import Lengths, Model
from hpex_hidet._ops.embedding.cases.peers import peers

fp32, bf16, fp16 = DTYPES

# Like a click model's 26 features: a few vast tables (None), many small ones, and a few long histories.
_ROWS: tuple[int | None, ...] = (None, 39000, 17000, 7400, 20000, 3, 7100, 1500, 63, None, None, None, 10)
_ROWS += (2200, 12000, 155, 4, 976, 14, None, None, None, None, 13000, 108, 36)
_HOT = 3, 2, 1, 2, 6, 1, 1, 1, 1, 7, 3, 8, 1, 6, 9, 5, 1, 1, 1, 12, 100, 27, 10, 3, 1, 1
_GROWING_BAG = 25


def _fixed(lengths: tuple[int, ...], batch: int) -> Lengths:
    return lambda make: torch.tensor(lengths)[:, None].expand(-1, batch)


def _skewed(tables: int, batch: int) -> Lengths:
    """As many indices as even bags would have, but one bag holds half of them."""

    def draw(make: Inputs) -> Tensor:
        lengths = make.integers(tables, batch, below=_GROWING_BAG + 1)
        lengths[0, 1] += tables * batch * _GROWING_BAG - lengths.sum()
        return lengths

    return draw


def _both_ways(
    group: str, label: str, model: Model, lengths: Lengths, dtype: torch.dtype = fp32, skew: int = 1
) -> tuple[Benchmark, Benchmark]:
    sample = model.sample(f"{label} {SHORT_NAMES[dtype]}", lengths, dtype, skew=skew)
    drawn, rivals = lengths(Inputs("cpu")), functools.partial(peers, model)
    index_bytes, pooled = 8 * (int(drawn.sum()) + drawn.numel()), drawn.shape[1] * sum(model.widths)
    # The least that must move: a row that is used again may come from the cache.
    used = sum(min(int(n), rows) * width for n, rows, width in zip(drawn.sum(1), model.rows, model.widths, strict=True))
    forward, backward = (index_bytes + (pooled + elements) * dtype.itemsize for elements in (used, sum(model.sizes)))
    return (
        Benchmark(f"{group} forward", replace(sample, gradients=()), rivals, forward),
        Benchmark(f"{group} backward", sample, rivals, backward),
    )


def _models(scale: int) -> Iterator[Benchmark]:
    rows, batch = [count or 40_000 * scale**2 for count in _ROWS], 2048 * scale
    narrow, wide = Model(rows, [64] * len(rows)), Model(rows, [128] * len(rows))
    mixed = Model([30_000 * scale] * 8, [8, 16, 24, 32, 64, 100, 128, 192], mean=True)
    case = functools.partial(_both_ways, "Embedding")
    yield from case(f"one-hot, 26 x 64, batch {batch}", narrow, _fixed((1,) * len(rows), batch))
    yield from case(f"multi-hot, 26 x 128, batch {batch}", wide, _fixed(_HOT, batch), skew=3)
    yield from case(f"multi-hot, 26 x 64, batch {batch}", narrow, _fixed(_HOT, batch), fp16, skew=3)
    yield case(f"multi-hot, 26 x 128, batch {batch}", wide, _fixed(_HOT, batch), bf16, skew=3)[0]
    yield from case(f"mean, 8 widths, batch {batch}", mixed, lambda make: make.integers(8, batch, below=40))
    yield case("multi-hot, 26 x 64, batch 64", narrow, _fixed(_HOT, 64), skew=3)[0]


def _growth(device: torch.device) -> Iterator[Benchmark]:
    model = Model([50_000] * 8, [32] * 8)
    for millions in (1, 10):
        batch = millions * 1_000_000 // (8 * _GROWING_BAG)
        for name, lengths in {"even": _fixed((_GROWING_BAG,) * 8, batch), "skewed": _skewed(8, batch)}.items():
            forward, backward = _both_ways("Embedding growth", f"{millions}M indices, {name}, 8 x 32", model, lengths)
            if millions > 1 and device.type == "cpu":  # torch's backward takes seconds, and is behind at 1M already
                backward = replace(backward, peers=lambda device: {"FBGEMM": peers(model, device)["FBGEMM"]})
            yield from (forward, backward)


def benchmarks(device: torch.device) -> list[Benchmark]:
    warnings.filterwarnings("ignore", "fbgemm::.*autograd kernel")  # its gradient is checked all the same
    return sorted([*_models(4 if device.type == "cuda" else 1), *_growth(device)], key=lambda case: case.group)
