"""Rotary position embedding. Backward is the same program with the rotation transposed."""
