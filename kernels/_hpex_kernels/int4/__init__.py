"""Dequantises 4-bit weights: (value - zero point) * scale, where a group of rows shares the last two."""
