"""The vocabulary that kernels share."""
