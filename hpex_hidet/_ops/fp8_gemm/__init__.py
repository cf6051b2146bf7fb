"""Products of 8-bit float matrices, with scales, a bias and an addend in the same pass."""

from hpex_hidet._ops.fp8_gemm.product import fp8_gemm

__all__ = ["fp8_gemm"]
