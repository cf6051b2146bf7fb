"""Chooses a schedule, compiles it, caches it and launches it. `plans` is the way in.

The compile worker imports this package too, and must not load torch, so this file stays empty.
"""
