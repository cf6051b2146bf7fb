"""Keeps a kernel inside its tensors, and finds its races.

The builder tests every index. `proofs` then removes each test that cannot fail, or that the host or a loop can make
once for all. `faults` reports those that do fail. `races` is what `check` adds, and `overlaps` looks at the arguments.
"""
