import torch
from torch import Tensor

from _hpex_kernels.rope.schedule import Pairing
from hpex_hidet._ops._core import checks


def _check_table(name: str, table: Tensor, p: Tensor, rotary: int, indexed: bool) -> None:
    checks.has_rows(name, table)
    checks.is_beside(name, table, p)
    if table.shape[-1] != rotary:
        raise ValueError(f"{name} must have {rotary} elements on its last axis, as p has, got {list(table.shape)}")
    if not indexed:
        checks.broadcasts_to(name, table.shape, (*p.shape[:-1], rotary))


def check_operands(p: Tensor, cos: Tensor, sin: Tensor, ids: Tensor | None, pairing: Pairing) -> None:
    checks.has_rows("p", p)
    rotary = cos.shape[-1] if pairing == "cached" else p.shape[-1]
    if rotary % 2 or rotary > p.shape[-1]:
        wanted = f"at least {rotary}" if pairing == "cached" else "an even number of"
        raise ValueError(f"p must have {wanted} elements on its last axis, got {list(p.shape)}")
    _check_table("rope_cache" if pairing == "cached" else "cos", cos, p, rotary, ids is not None)
    _check_table("sin", sin, p, rotary, ids is not None)
    if ids is not None:
        checks.has_shape("cos", cos, (cos.shape[0], rotary))
        checks.has_shape("sin", sin, cos.shape)
        checks.has_dtype("position_ids", ids, (torch.int64, torch.int32))
        checks.is_beside("position_ids", ids, p)
        checks.broadcasts_to("position_ids", ids.shape, p.shape[:-1])
