"""Pictures of task mappings."""

import math
from typing import Any

_MOST_TASKS = 4096
_CELL_PIXELS = 34
_GOLDEN_ANGLE = 137.508  # hues that stay far apart for neighbouring workers


class Drawing:
    """`grid[row][column]` is a task's worker, and its place in that worker's order. Jupyter shows it in colour."""

    def __init__(self, grid: list[list[tuple[int, int]]]) -> None:
        self.grid = grid

    def __repr__(self) -> str:
        width = len(str(max(worker for row in self.grid for worker, _ in row)))
        return "\n".join(" ".join(f"{worker:>{width}}" for worker, _ in row) for row in self.grid)

    def _repr_svg_(self) -> str:
        shows_turns = any(turn for row in self.grid for _, turn in row)
        cells = [
            _cell(row, column, worker, turn if shows_turns else None)
            for row, tasks in enumerate(self.grid)
            for column, (worker, turn) in enumerate(tasks)
        ]
        width, height = len(self.grid[0]) * _CELL_PIXELS, len(self.grid) * _CELL_PIXELS
        return (
            f'<svg xmlns="http://www.w3.org/2000/svg" width="{width}" height="{height}" viewBox="0 0 {width} {height}" '
            f'font-family="sans-serif" text-anchor="middle">{"".join(cells)}</svg>'
        )


def _cell(row: int, column: int, worker: int, turn: int | None) -> str:
    size, colour = _CELL_PIXELS, f"hsl({worker * _GOLDEN_ANGLE % 360:.0f}, 65%, 80%)"
    small = "" if turn is None else f'<text x="{size // 2}" y="{size - 4}" font-size="9" fill="#555">{turn}</text>'
    return (
        f'<g transform="translate({column * size} {row * size})">'
        f'<rect width="{size}" height="{size}" fill="{colour}" stroke="white"/>'
        f'<text x="{size // 2}" y="{size // 2 + (5 if turn is None else 0)}" font-size="14">{worker}</text>{small}</g>'
    )


def draw(mapping: Any) -> Drawing:
    """Shows which worker does each task of a mapping with one or two axes, and below that in which turn."""
    if not hasattr(mapping, "worker2task"):
        raise TypeError(f"mapping must be a task mapping, such as spatial(4, 8), got {type(mapping).__name__}")
    shape = [int(size) for size in mapping.task_shape]
    if len(shape) not in (1, 2) or not 0 < math.prod(shape) <= _MOST_TASKS:
        raise ValueError(f"mapping must have one or two axes and 1 to {_MOST_TASKS} tasks, got the shape {shape}")
    rows, columns = [1, *shape][-2:]
    owners = {
        (0, *map(int, task))[-2:]: (worker, turn)
        for worker in range(int(mapping.num_workers))
        for turn, task in enumerate(mapping.worker2task(worker))
    }
    return Drawing([[owners[row, column] for column in range(columns)] for row in range(rows)])
