"""A mixture of experts on the CPU: sort the pairs by expert, multiply twice, and add up each token's products."""

from _hpex_kernels.moe.cpu.gradients import backward
from _hpex_kernels.moe.cpu.matrix_gradients import matrix_gradient
from _hpex_kernels.moe.cpu.measuring import peaks
from _hpex_kernels.moe.cpu.mixing import mixture

__all__ = ["backward", "matrix_gradient", "mixture", "peaks"]
