"""Gaudi's `hpex.kernels.fbgemm`: the sparse path of a recommendation model."""

__all__: list[str] = []
