"""Vocabulary for CUDA: wide accesses, conversions and reductions."""
