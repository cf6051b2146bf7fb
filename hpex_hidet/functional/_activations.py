"""Activations and gates."""

__all__: list[str] = []
