"""The casts on CUDA. A thread moves groups of eight neighbours, which are 16 bytes of a 16-bit input."""
