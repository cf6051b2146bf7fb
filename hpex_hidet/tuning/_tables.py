"""Results that show themselves as a table, in a terminal and in Jupyter."""

from abc import ABC, abstractmethod
from collections.abc import Sequence
from typing import Any

from tabulate import tabulate


class Table(ABC):
    @abstractmethod
    def _table(self) -> tuple[Sequence[str], Sequence[Sequence[str]]]:
        """The headers, and the rows."""

    def __repr__(self) -> str:
        headers, rows = self._table()
        return tabulate(rows, headers, disable_numparse=True)

    def _repr_html_(self) -> str:
        headers, rows = self._table()
        return str(tabulate(rows, headers, tablefmt="html", disable_numparse=True))  # which escapes each cell


def time_unit(seconds: float) -> tuple[float, str]:
    """How many of a readable unit make a second, and its name."""
    return next(((scale, unit) for scale, unit in ((1e6, "µs"), (1e3, "ms")) if seconds * scale < 999.5), (1, "s"))


def time_text(seconds: float) -> str:
    scale, unit = time_unit(seconds)
    return f"{f'{seconds * scale:#.3g}'.rstrip('.')} {unit}"


def fields_text(schedule: Any) -> str:
    fields = getattr(schedule, "_asdict", dict)()
    return ", ".join(f"{name}={value}" for name, value in fields.items()) or "-"
