"""Pooled lookups in a batch of embedding tables, and their gradients."""
