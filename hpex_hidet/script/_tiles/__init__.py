"""Tiles: matrices of a constant shape, on which a worker does arithmetic as a whole.

`tile.py` and `windows.py` say what a tile stands for, and `operations.py` what a kernel can do with one. Arithmetic is
lazy, so that it joins the loop that needs its result. A `Machine` emits those loops for the CPU or for a GPU.
"""

from hpex_hidet.script._tiles.operations import (
    Method,
    assign,
    attribute,
    call,
    has_tile,
    load,
    operate,
    read_early,
    settled,
    store,
    unary,
    variable,
)
from hpex_hidet.script._tiles.tile import Tile
from hpex_hidet.script._tiles.windows import Cut, constant_difference

__all__ = [
    "Cut",
    "Method",
    "Tile",
    "assign",
    "attribute",
    "call",
    "constant_difference",
    "has_tile",
    "load",
    "operate",
    "read_early",
    "settled",
    "store",
    "unary",
    "variable",
]
