"""Gaudi's additions to `torch.compile`."""
