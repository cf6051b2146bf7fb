"""Cross entropy on the CPU."""
