"""Beam search's moves within a KV cache. They copy bytes, so one program serves every dtype."""
