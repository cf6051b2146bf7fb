"""From a permutation of segments to one of their items."""

from functools import partial

from torch import Tensor

from _hpex_kernels.sparse.schedule import EXPAND, Expansion
from hpex_hidet._ops import checks
from hpex_hidet._ops.op import Launch, define
from hpex_hidet._ops.sparse.common import INDEX_NAMES, fits, is_vector, scratch
from hpex_hidet._reference import sparse as reference
from hpex_hidet._runtime.device import Device
from hpex_hidet._runtime.plans import plan


def _allocate(permute: Tensor, input_offsets: Tensor, output_offsets: Tensor, output_size: int) -> Tensor:
    for name, tensor in (("permute", permute), ("input_offsets", input_offsets), ("output_offsets", output_offsets)):
        is_vector(name, tensor, permute)
        fits(name, tensor.numel())
    checks.has_shape("output_offsets", output_offsets, (permute.numel() + 1,))
    if not input_offsets.numel():
        raise ValueError("input_offsets must have one element more than there are segments, got none")
    fits("the result, by output_size,", output_size)
    return input_offsets.new_empty(output_size)


def _run(
    device: Device, result: Tensor, permute: Tensor, input_offsets: Tensor, output_offsets: Tensor, output_size: int
) -> Launch:
    tensors, is_bad = (permute, input_offsets, output_offsets), scratch(result, 1)
    problem = Expansion(*(INDEX_NAMES[tensor.dtype] for tensor in tensors))
    chosen = plan(EXPAND, problem, device, (permute.numel(), output_size))
    sizes = input_offsets.numel() - 1, permute.numel(), output_size
    explain = partial(reference.check_expansion, output_size=output_size) if device.target.is_cpu else None
    return Launch(chosen, (*map(Tensor.contiguous, tensors), result, is_bad), sizes, is_bad, on_fault=explain)


op = define(
    "expand_permute(Tensor permute, Tensor input_offsets, Tensor output_offsets, SymInt output_size) -> Tensor",
    _allocate,
    _run,
    reference.expand_permute,
)
