"""What `patch` did, as a table."""

from collections import Counter
from typing import NamedTuple

from tabulate import tabulate


class Entry(NamedTuple):
    name: str
    """As in `named_modules`."""
    kind: str
    """The name of its class."""
    op: str
    """Ours for it, if we have one."""
    why_left: str
    """Empty if it was replaced."""


class Report(list[Entry]):
    """An entry for each module that computes something of a kind that `patch` looks for."""

    def __repr__(self) -> str:
        counts = Counter(entry[1:] for entry in self)
        replaced = [(kind, count, op) for (kind, op, why_left), count in counts.items() if not why_left]
        left = [(kind, count, why_left) for (kind, _, why_left), count in counts.items() if why_left]
        tables = {("Replaced", "Modules", "With"): replaced, ("Left", "Modules", "Because"): left}
        return "\n\n".join(tabulate(rows, headers) for headers, rows in tables.items() if rows)
