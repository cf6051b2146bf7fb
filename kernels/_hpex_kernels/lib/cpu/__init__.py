"""Vocabulary for x86-64: vectors, conversions and loops."""
