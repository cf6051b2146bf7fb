"""From a permutation of segments to one of their items."""

from torch import Tensor

from _hpex_kernels.sparse.schedule import EXPAND, Expansion
from hpex_hidet._ops._core import checks
from hpex_hidet._ops._core.arguments import Arguments, Size
from hpex_hidet._ops._core.op import Op
from hpex_hidet._ops._core.shortcuts import Shortcut
from hpex_hidet._ops.sparse import reference, small_calls
from hpex_hidet._ops.sparse.common import INDEX_NAMES, fits, is_vector
from hpex_hidet._runtime.device import Device, Fault
from hpex_hidet._runtime.plans import plan


class Expand(Arguments):
    permute: Tensor
    input_offsets: Tensor
    output_offsets: Tensor
    output_size: Size


def _allocate(call: Expand) -> Tensor:
    permute, input_offsets, output_offsets, output_size = call
    for name, tensor in (("permute", permute), ("input_offsets", input_offsets), ("output_offsets", output_offsets)):
        is_vector(name, tensor, permute)
        fits(name, tensor.numel())
    checks.has_shape("output_offsets", output_offsets, (permute.numel() + 1,))
    if not input_offsets.numel():
        raise ValueError("input_offsets must have one element more than there are segments, got none")
    fits("the result, by output_size,", output_size)
    return input_offsets.new_empty(output_size)


def _run(device: Device, result: Tensor, call: Expand) -> Shortcut:
    permute, input_offsets, output_offsets, output_size = call
    problem = Expansion(*(INDEX_NAMES[tensor.dtype] for tensor in (permute, input_offsets, output_offsets)))
    rows, picks, is_cpu = input_offsets.numel() - 1, permute.numel(), device.target.is_cpu
    is_dense = permute.is_contiguous() and input_offsets.is_contiguous() and output_offsets.is_contiguous()

    def expand(permute: Tensor, starts: Tensor, offsets: Tensor, size: int, result: Tensor | None = None) -> Tensor:
        if not 0 <= size <= checks.MAX_EXTENT:
            _allocate(Expand(permute, starts, offsets, size))  # which raises
        if not is_dense:
            permute, starts, offsets = permute.contiguous(), starts.contiguous(), offsets.contiguous()
        result, fault = starts.new_empty(size) if result is None else result, Fault() if is_cpu else None
        plan(EXPAND, problem, device, (picks, size)).launch(
            permute=permute,
            starts=starts,
            offsets=offsets,
            result=result,
            is_bad=fault,
            rows=rows,
            picks=picks,
            size=size,
        )
        if fault:
            reference.check_expansion(permute, starts, offsets, size)
        return result

    expand(permute, input_offsets, output_offsets, output_size, result)
    return expand


op = Op(
    "expand_permute", Expand, _allocate, _run, reference.expand_permute, small_calls.EXPANSION, jagged=["output_size"]
)
