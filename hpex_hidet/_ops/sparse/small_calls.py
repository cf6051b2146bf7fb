"""The sparse ops' small calls. They have enough segments for a scan to cross blocks, and picks that repeat."""

import torch
from torch import Tensor

from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops.sparse.reference import WARNING

_SEGMENTS, _FEATURES, _TABLE_ROWS = 2500, 11, 50


def _offsets(lengths: Tensor) -> Tensor:
    return torch.nn.functional.pad(lengths.cumsum(0), (1, 0))


def _features(call: Named, make: Maker) -> Named:
    name, picks = "grad" if "grad" in call else "input", _FEATURES + 3
    shape = 5, picks if name == "grad" else _FEATURES, make.width(call[name].shape[2], 32)
    values = make.tensor(call[name], shape, None if call[name].is_floating_point() else make.integers(0, 1000))
    small = {name: values, "indices": make.tensor(call["indices"], [picks], make.integers(0, _FEATURES))}
    return small | ({"features": _FEATURES} if name == "grad" else {})


def _segments(call: Named, make: Maker) -> Named:
    shape = [_SEGMENTS] if call["lengths"].dim() == 1 else [83, make.width(call["lengths"].shape[1], 16)]
    lengths = make.tensor(call["lengths"], shape, make.integers(0, 6))
    permute = make.tensor(call["permute"], [shape[0] + 7], make.integers(0, shape[0]))
    count, size, small = int(lengths.sum()), int(lengths[permute].sum()), {"permute": permute, "lengths": lengths}
    if "grad" in call:
        return small | {"grad": make.tensor(call["grad"], [size]), "count": count}
    values = {name: make.tensor(call[name], [count], make.integers(0, 1000)) for name in ("indices", "weights")}
    return small | values | {"output_size": size}


def _expansion(call: Named, make: Maker) -> Named:
    lengths = make.integers(0, 6)([_SEGMENTS])
    permute = make.tensor(call["permute"], [_SEGMENTS], make.integers(0, _SEGMENTS))
    return {
        "permute": permute,
        "input_offsets": make.holding(call["input_offsets"], _offsets(lengths)),
        "output_offsets": make.holding(call["output_offsets"], _offsets(lengths[permute])),
        "output_size": int(lengths[permute].sum()),
    }


def _bounds(call: Named, make: Maker) -> Named:
    """With indices and an offset to repair."""
    offsets = _offsets(make.integers(0, 6)([_SEGMENTS]))
    count, offsets[100] = int(offsets[-1]), -3
    return {
        "rows_per_table": make.holding(call["rows_per_table"], _TABLE_ROWS - torch.arange(4)),
        "indices": make.holding(call["indices"], make.integers(-2, _TABLE_ROWS)([count])),
        "offsets": make.holding(call["offsets"], offsets),
        "warning": torch.zeros(1, dtype=torch.int64),
        "check_mode": WARNING,
    }


def _steers(name: str, dtype: torch.dtype) -> bool:
    """The indices are only copied, and millions of them would take seconds to compress."""
    return not dtype.is_floating_point and name != "indices"


FEATURES, SEGMENTS = Family("sparse", _features), Family("sparse", _segments, keeps_values=_steers, reads_back=True)
EXPANSION, BOUNDS = Family("sparse", _expansion), Family("sparse", _bounds)
