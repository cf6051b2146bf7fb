"""The sparse kernels for CUDA."""
