"""Tiny CUDA programs with which `make gpu-report` tests the launcher, and the emulator's model of a GPU."""
