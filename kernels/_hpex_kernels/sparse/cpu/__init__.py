"""The sparse kernels for the CPU."""
