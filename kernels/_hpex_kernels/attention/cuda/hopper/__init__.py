"""Attention on sm_90a."""
