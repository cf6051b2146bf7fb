"""Embedding lookups on the CPU."""
