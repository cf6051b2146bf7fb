"""RoPE on CUDA."""
