"""Unlike Gaudi's Python wrappers, these take sin before cos, and the result has the first tensor's dtype."""

from torch import Tensor

from hpex_hidet._ops._core import checks
from hpex_hidet._ops.rope import call as rope_call
from hpex_hidet._ops.rope import rotate_op

_BLOCKWISE, _PAIRWISE = 0, 1


def _rotate(
    name: str, p: Tensor, sin: Tensor, cos: Tensor, ids: Tensor | None, offset: int, mode: int, backward: bool
) -> Tensor:
    checks.is_tensor(name, p)
    checks.has_rows(name, p)
    if mode == _BLOCKWISE:
        *operands, _, _ = rope_call.from_tables(p, cos, sin, ids, offset, "halves", "channels")
    elif mode == _PAIRWISE:
        *operands, _, _ = rope_call.from_tables(p, cos, sin, ids, 0, "neighbours", "nothing")
    else:
        raise ValueError(f"mode must be 0 (BLOCKWISE) or 1 (PAIRWISE), got {mode}")
    return rotate_op(p, *operands, backward, p.dtype)


def rotary_pos_embedding(
    input: Tensor, sin: Tensor, cos: Tensor, position_ids: Tensor | None, offset: int, mode: int
) -> Tensor:
    return _rotate("input", input, sin, cos, position_ids, offset, mode, backward=False)


def rotary_pos_embedding_backward(
    grad_in: Tensor, sin: Tensor, cos: Tensor, position_ids: Tensor | None, offset: int, mode: int
) -> Tensor:
    return _rotate("grad_in", grad_in, sin, cos, position_ids, offset, mode, backward=True)
