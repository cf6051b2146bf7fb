"""Embedding lookups on CUDA."""
