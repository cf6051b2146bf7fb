"""RoPE on the CPU."""
