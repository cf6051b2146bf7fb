"""The matrix product of operands in memory, for any dtypes, transpositions and sizes.

`product.Product` is the way in. `tiling` is its part of a schedule, and imports no Hidet.
"""
