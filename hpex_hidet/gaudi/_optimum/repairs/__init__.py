"""Every repair of optimum-habana, one module for each. The edits are made in this order."""

from hpex_hidet.gaudi._optimum.repairs import (
    alibi,
    caches,
    flash_attention,
    fp8_resuming,
    lengths,
    masks,
    positions,
    precision,
    recomputation,
    residuals,
    stale_names,
    windows,
)

ALL = (
    alibi,
    caches,
    flash_attention,
    fp8_resuming,
    lengths,
    masks,
    positions,
    precision,
    recomputation,
    residuals,
    stale_names,
    windows,
)
