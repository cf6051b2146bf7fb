"""Gaudi's `hpex.kernels`. Where a class and its module share a name, the attribute is the class, as on Gaudi."""

from hpex_hidet.kernels.CTCLoss import CTCLoss
from hpex_hidet.kernels.CustomSoftmax import CustomSoftmax
from hpex_hidet.kernels.Fp8FusedSDPA import fp8_fused_sdpa, fp8_sdpa_bwd_wrapper, fp8_sdpa_fwd_wrapper
from hpex_hidet.kernels.FusedSDPA import FusedSDPA, gqa_output_reshape
from hpex_hidet.kernels.PySDPA import PySDPA, PySDPAHinted
from hpex_hidet.kernels.RotaryPosEmbeddingHelper import (
    RotaryPosEmbeddingHelperV1,
    RotaryPosEmbeddingHelperV2,
    RotaryPosEmbeddingHelperV3,
    RotaryPosEmbeddingMode,
    apply_rotary_pos_emb,
)

__all__ = [
    "CTCLoss",
    "CustomSoftmax",
    "FusedSDPA",
    "PySDPA",
    "PySDPAHinted",
    "RotaryPosEmbeddingHelperV1",
    "RotaryPosEmbeddingHelperV2",
    "RotaryPosEmbeddingHelperV3",
    "RotaryPosEmbeddingMode",
    "apply_rotary_pos_emb",
    "fp8_fused_sdpa",
    "fp8_sdpa_bwd_wrapper",
    "fp8_sdpa_fwd_wrapper",
    "gqa_output_reshape",
]
