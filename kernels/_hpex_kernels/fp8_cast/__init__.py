"""Casts to and from the 8-bit floats. One pass gives up to two scaled copies, their transposes and amax."""
