"""Runs the CUDA programs on the CPU, to test and debug them without a GPU."""
