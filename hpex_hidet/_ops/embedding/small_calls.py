"""The lookups' small calls: a short table of each width, with bags of every kind."""

import itertools
import math

import torch

from hpex_hidet._ops._core.family import Family, Maker, Named
from hpex_hidet._ops.embedding.tables import integers_of

_ROWS, _BATCH = 29, 13
_LONG_BAG = 1100  # so that it is pooled in tiles


def _small_call(call: Named, make: Maker) -> Named:
    widths = [*dict.fromkeys(b - a for a, b in itertools.pairwise(integers_of(call["D_offsets"])))] * 2
    # The first table starts as far out of line as any real one does.
    first = math.gcd(8, *integers_of(call["weights_offsets"])[: len(call["D_offsets"]) - 1]) % 8
    *starts, size = itertools.accumulate([_ROWS * width for width in widths], initial=first)
    columns = [*itertools.accumulate(widths, initial=0)]
    lengths = make.integers(0, 9)([len(widths) * _BATCH]).index_fill_(0, torch.tensor(1), _LONG_BAG)
    offsets = torch.nn.functional.pad(lengths.cumsum(0), (1, 0))
    count = int(offsets[-1])
    small = {
        "host_weights": make.tensor(call.get("host_weights"), [size]),
        "indice_weights": make.tensor(call.get("indice_weights"), [count]),
        "grad": make.tensor(call.get("grad"), [_BATCH, columns[-1]]),
        "indices": make.tensor(call["indices"], [count], make.integers(-1, _ROWS)),
        "offsets": make.holding(call["offsets"], offsets),
        "weights_offsets": torch.tensor(starts),
        "D_offsets": torch.tensor(columns),
        "kernel_mode": None,
        "total_D": columns[-1],
        "size": size,
    }
    return {name: value for name, value in small.items() if name in call}


EMBEDDING = Family("embedding", _small_call)
