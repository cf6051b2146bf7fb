"""Mistakes in a user's kernel, and where they are."""

import ast
import linecache
from collections.abc import Iterator
from contextlib import contextmanager
from types import TracebackType
from typing import NamedTuple


class KernelError(RuntimeError):
    """A mistake in a kernel, found while it was compiled or while it ran. `filename` and `lineno` say where."""

    filename: str
    lineno: int


def without_our_frames(error: KernelError) -> KernelError:
    """The reader's own calls, which nest as deeply as the kernel's syntax, would bury the user's."""
    frames = error.__traceback__
    while frames and frames.tb_frame.f_globals.get("__name__", "").startswith(("hpex_hidet.", "contextlib")):
        frames = frames.tb_next
    return error.with_traceback(frames)


class Mistake(Exception):
    """Raised by code that does not know the user's line. `Location.blamed` adds it."""


class Location(NamedTuple):
    filename: str
    function: str
    lineno: int
    columns: tuple[int, int] | None = None
    caller: "Location | None" = None

    def at(self, node: ast.expr | ast.stmt) -> "Location":
        is_one_line = node.end_lineno == node.lineno and node.end_col_offset
        columns = (node.col_offset, node.end_col_offset or 0) if is_one_line else None
        return self._replace(lineno=node.lineno, columns=columns)

    def __str__(self) -> str:
        line = linecache.getline(self.filename, self.lineno).rstrip()
        lines = [f'  File "{self.filename}", line {self.lineno}, in {self.function}', f"    {line.lstrip()}"]
        if line and self.columns:
            start, end = (len(line.encode()[:offset].decode(errors="ignore")) for offset in self.columns)
            lines.append(" " * (4 + start - len(line) + len(line.lstrip())) + "^" * (end - start))
        return "\n".join(lines)

    def error(self, message: str) -> KernelError:
        """Its traceback ends in the kernel, so that Jupyter shows the cell as it would for a mistake in Python."""
        error = KernelError(f"{message}\n{self}")
        error.filename, error.lineno = self.filename, self.lineno
        return error.with_traceback(self._traceback(None))

    @contextmanager
    def blamed(self) -> Iterator[None]:
        """Reports here whatever goes wrong in the block, unless it has a place already."""
        try:
            yield
        except KernelError:
            raise
        except Mistake as mistake:
            raise self.error(str(mistake)) from None
        except Exception as error:
            raise self.error(f"{type(error).__name__}: {error}") from error

    def _traceback(self, deeper: TracebackType | None) -> TracebackType:
        """Python makes frames only by running code, so this raises from a statement that claims the user's place."""
        statement = ast.parse("raise Exception")
        start, end = self.columns or (0, len(linecache.getline(self.filename, self.lineno).rstrip().encode()))
        for node in ast.walk(statement):
            vars(node).update(lineno=self.lineno, end_lineno=self.lineno, col_offset=start, end_col_offset=end)
        try:
            exec(compile(statement, self.filename, "exec").replace(co_name=self.function), {})
        except Exception as stand_in:
            raised = stand_in.__traceback__ and stand_in.__traceback__.tb_next
            assert raised
            here = TracebackType(deeper, raised.tb_frame, raised.tb_lasti, self.lineno)
        return self.caller._traceback(here) if self.caller else here
