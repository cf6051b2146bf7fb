"""Cross entropy on CUDA."""
