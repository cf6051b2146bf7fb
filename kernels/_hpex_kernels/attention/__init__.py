"""Flash attention: `FORWARD` for many queries, and `DECODE` for few."""
