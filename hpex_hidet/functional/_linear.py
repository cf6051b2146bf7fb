"""The linear layer."""

__all__: list[str] = []
