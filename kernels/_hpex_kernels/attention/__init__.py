"""Flash attention: `FORWARD` for many queries, and `DECODE`, which splits the keys, for few."""
