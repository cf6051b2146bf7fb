"""What a backend reports."""

from typing import NamedTuple


class Hardware(NamedTuple):
    name: str
    capability: str
    total_memory: int
    processors: int


class Allocations(NamedTuple):
    """Counts since the last reset, and since the start of the process."""

    made: int = 0
    freed: int = 0
    largest: int = 0
    ever_made: int = 0
    ever_freed: int = 0


class Defragmentations(NamedTuple):
    tried: int = 0
    failed: int = 0
