"""Casts to and from the 8-bit floats. One pass over the input gives up to two scaled copies, their transposes and amax."""
