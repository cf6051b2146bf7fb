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


def fields_text(schedule: Any) -> str:
    fields: dict[str, Any] = getattr(schedule, "_asdict", dict)()
    return ", ".join(f"{name}={value}" for name, value in fields.items()) or "-"
