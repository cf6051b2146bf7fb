from collections.abc import Callable
from dataclasses import replace
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._cases.case import DTYPES, BadCall, Inputs
from hpex_hidet._ops.embedding.cases.model import Lengths, Model
from hpex_hidet.kernels import fbgemm

fp32, bf16, fp16 = DTYPES
int32, int64 = torch.int32, torch.int64

EVEN = Model(rows=(50, 7, 300), widths=(16, 16, 16))
RAGGED = Model(rows=(40, 9, 300, 5), widths=(3, 20, 1, 275))


def short(model: Model, batch: int, below: int = 6) -> Lengths:
    return lambda make: make.integers(len(model.rows), batch, below=below)


def with_long(model: Model, *lengths: int) -> Lengths:
    """The second bag of each table is long."""

    def draw(make: Inputs) -> Tensor:
        drawn = short(model, 5)(make)
        drawn[:, 1] = torch.tensor(lengths)
        return drawn

    return draw


SAMPLES = [
    EVEN.sample("3 tables of width 16 fp32", short(EVEN, 9)),
    replace(EVEN, kernel_mode=(1, 2, 0)).sample("one index a bag in one table", lambda m: short(EVEN, 9)(m) + 1),
    EVEN.sample("long bags and popular rows", with_long(EVEN, 129, 2500, 700), skew=8),
    replace(RAGGED, mean=True).sample(
        "any widths, mean, weighted, int32, bf16", with_long(RAGGED, 9, 2100, 0, 140), bf16, (int32, int32), True
    ),
    replace(EVEN, mean=True).sample("mean, int32 indices, fp16", short(EVEN, 9), fp16, (int32, int64)),
]


def _arguments(make: Inputs) -> dict[str, Any]:
    return {
        "host_weights": make.normal(160),
        "weights_offsets": [0, 80],
        "D_offsets": [0, 16, 32],
        "total_D": 32,
        "indices": make.integers(4, below=5),
        "offsets": torch.arange(5, device=make.device),
        "pooling_mode": 0,
    }


def _wrapper(**arguments: Any) -> Tensor:
    unused = "weights_placements", "max_D", "hash_size_cumsum", "total_hash_size_bits", "max_gradient"
    others = "indice_weights", "feature_requires_grad", "gradient_clipping", "stochastic_rounding"
    defaults: dict[str, Any] = dict.fromkeys(unused + others)
    return fbgemm.split_embedding_codegen_lookup_sgd_function_hpu(**defaults | arguments)


def _bad(
    label: str,
    error: type[Exception],
    message: str,
    function: Callable[..., Tensor] = fbgemm.split_embedding_codegen_lookup_function,
    **changes: Any,
) -> BadCall:
    def arguments(make: Inputs) -> list[dict[str, Any]]:
        return [_arguments(make) | {name: new(make) if callable(new) else new for name, new in changes.items()}]

    return BadCall(label, lambda named: function(**named), arguments, error, message)


BAD_CALLS = [
    _bad("table of integers", TypeError, "host_weights.*int64", host_weights=lambda m: m.integers(160, below=2)),
    _bad("table not flat", ValueError, "host_weights must have one axis", host_weights=lambda m: m.normal(10, 16)),
    _bad("float indices", TypeError, "indices must have dtype.*float32", indices=lambda m: m.normal(4)),
    _bad("list of offsets", TypeError, "offsets must be a tensor, got list", offsets=[0, 1, 2, 3, 4]),
    _bad("no offsets", ValueError, "offsets must have one entry more", offsets=lambda m: m.integers(0, below=1)),
    _bad("no pooling", ValueError, "pooling_mode must be 0.*got 2", pooling_mode=2),
    _bad("total_D", ValueError, "total_D must be the last of D_offsets, 32, got 16", total_D=16),
    _bad("vast total_D", ValueError, "total_D must be the last of D_offsets", total_D=1 << 50),
    _bad("no tables", ValueError, "D_offsets must have at least 2 entries", D_offsets=[0]),
    _bad("fractions", TypeError, "D_offsets must be a tensor or a list of", D_offsets=[0, 16.0, 32]),
    _bad("first column", ValueError, "D_offsets must start at 0, got 8", D_offsets=[8, 16, 32]),
    _bad("no width", ValueError, "D_offsets must increase.*got 32 after 32", D_offsets=[0, 32, 32]),
    _bad("too few starts", ValueError, "weights_offsets must have an entry for each", weights_offsets=[0]),
    _bad("negative start", ValueError, "weights_offsets must lie inside.*got -16", weights_offsets=[-16, 80]),
    _bad("start past the end", ValueError, "weights_offsets must lie inside.*got 160", weights_offsets=[0, 160]),
    _bad("no room", ValueError, "weights_offsets must leave room for a row", weights_offsets=[0, 150]),
    _bad("shared table", ValueError, "one width, got 8 and 24", weights_offsets=[0, 0], D_offsets=[0, 8, 32]),
    _bad("kernel_mode", ValueError, "kernel_mode must hold 0, 1 or 2.*got 3", kernel_mode=[1, 3]),
    _bad("too few modes", ValueError, r"kernel_mode must have shape \[2\]", kernel_mode=[1]),
    _bad("too few singles", ValueError, "at least 4", kernel_mode=[1, 0], indices=lambda m: m.integers(3, below=5)),
    _bad("int8 output", ValueError, "output_dtype must be.*got 2", _wrapper, output_dtype=2),
    _bad("few weights", ValueError, "indice_weights must have shape", _wrapper, indice_weights=lambda m: m.normal(3)),
    _bad(
        "clipping",
        ValueError,
        "gradient_clipping must be False",
        _wrapper,
        host_weights=lambda make: make.normal(160).requires_grad_(),
        gradient_clipping=True,
    ),
    _bad(
        "some weights' gradients",
        ValueError,
        "feature_requires_grad must be None",
        _wrapper,
        indice_weights=lambda make: make.normal(4).requires_grad_(),
        feature_requires_grad=lambda make: make.integers(2, below=2),
    ),
]
