"""The casts on the CPU. A task is a tile, which is a piece of one row unless a copy is transposed."""
