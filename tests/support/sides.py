"""For tests in Gaudi mode, of what is on the card and what is on the host."""

import torch


def on_card(*shape, **options):
    return torch.ones(shape or (4,), device="hpu", **options)


def are_apart(a, b):
    """Whether a write to either stays out of the other."""
    with torch.no_grad():
        before = b.clone()
        a.add_(1)
        written = a.clone()
        stayed = torch.equal(b, before)
        b.add_(2)
        return stayed and torch.equal(a, written)
