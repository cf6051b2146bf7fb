"""Jagged tensors: items that lengths or offsets cut into segments. Work is shared out by item, never by segment."""
