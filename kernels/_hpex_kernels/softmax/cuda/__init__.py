"""Softmax on CUDA. A row that fits its threads' registers is read once, and a wider one twice.

When wide rows are too few to fill the GPU, `workers` blocks share each. A first stage then sums up each block's part,
and every block of the second combines its row's sums in the same order. So no block waits for another.
"""
