"""What a tape must know of an op, and what its schema and tags leave unsaid."""

import functools
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor
from torch._ops import OpOverload

from hpex_hidet.hpu.graphs._tape import leaves

Arguments = Mapping[str, Any]

_UNTAGGED_DYNAMIC_SHAPES = {"_pack_padded_sequence", "_unique", "unique_dim_consecutive"}
_ALLOCATIONS = {"empty", "empty_like", "empty_strided", "empty_permuted", "new_empty", "new_empty_strided"}
_HOST_READS = {"tolist", "numpy", "__array__", "__repr__", "__format__", "__reduce_ex__"}
_ADDRESS_READS = {"data_ptr", "__dlpack__"}
_CONSTRUCTORS = {"tensor", "as_tensor", "asarray", "new_tensor"}


def name_of(op: OpOverload) -> str:
    return op._schema.name.partition("::")[2]


def named(op: OpOverload, args: tuple[Any, ...], kwargs: Arguments) -> Arguments:
    return {**dict(zip(_argument_names(op), args, strict=False)), **kwargs}


@functools.cache
def _argument_names(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments]


@functools.cache
def _declared_writes(op: OpOverload) -> list[str]:
    return [argument.name for argument in op._schema.arguments if argument.alias_info and argument.alias_info.is_write]


def written(op: OpOverload, arguments: Arguments) -> list[Tensor]:
    names = _declared_writes(op)
    if "running_mean" in arguments and arguments.get("training", "backward" not in name_of(op)):
        names = [*names, "running_mean", "running_var"]  # batch norm's schemas do not admit to this
    return list(leaves(Tensor, [arguments.get(name) for name in names]))


@functools.cache
def is_composite(op: OpOverload) -> bool:
    """Whether it is only made of other ops. Such an op reaches a tape whole in inference mode."""
    has_kernel = functools.partial(torch._C._dispatch_has_kernel_for_dispatch_key, op.name())
    if not torch._C._dispatch_has_kernel(op.name()) or not has_kernel("CompositeImplicitAutograd"):
        return False
    return not any(map(has_kernel, ("CPU", "CUDA", "CompositeExplicitAutograd")))


def is_bookkeeping(op: OpOverload) -> bool:
    return op.namespace == "profiler" or name_of(op) == "record_stream"


def only_allocates(op: OpOverload) -> bool:
    return name_of(op) in _ALLOCATIONS


def reads_only_shapes(op: OpOverload) -> bool:
    name = name_of(op)
    return op.namespace == "aten" and (name.endswith("_like") or name.startswith(("new_", "is_same_size", "is_set_to")))


def is_random(op: OpOverload, arguments: Arguments) -> bool:
    if torch.Tag.nondeterministic_seeded not in op.tags:
        return False
    return "dropout_p" not in _argument_names(op) or bool(arguments.get("dropout_p"))


def indexes_by_mask(arguments: Arguments) -> bool:
    return any(index.dtype in (torch.bool, torch.uint8) for index in leaves(Tensor, arguments.get("indices")))


def has_dynamic_shape(op: OpOverload, arguments: Arguments) -> bool:
    if name_of(op) == "index":
        return indexes_by_mask(arguments)
    is_dynamic = torch.Tag.dynamic_output_shape in op.tags or name_of(op) in _UNTAGGED_DYNAMIC_SHAPES
    return is_dynamic and arguments.get("output_size") is None


def waits_for_the_gpu(op: OpOverload, arguments: Arguments) -> bool:
    name = name_of(op)
    if "index_put" in name:
        return indexes_by_mask(arguments) and not (arguments["values"].is_cpu and arguments["values"].numel() == 1)
    return name in ("_linalg_check_errors", "_linalg_eigh", "_linalg_svd") or has_dynamic_shape(op, arguments)


def read_by_python(name: str, args: tuple[Any, ...]) -> tuple[list[Tensor], str]:
    """The tensors whose values a function of torch's takes without any op, and how to say so."""
    if name in _HOST_READS:
        return [args[0]], "it prints a tensor" if name in ("__repr__", "__format__") else f"it calls Tensor.{name}()"
    if name in _ADDRESS_READS:
        return [args[0]], f"it calls Tensor.{name}(), and a kernel that is not a torch op cannot be recorded"
    if name in _CONSTRUCTORS:
        lists = [argument for argument in args if isinstance(argument, list | tuple)]
        return list(leaves(Tensor, lists)), f"it gives a list of tensors to {name}()"
    if name == "tensor_split":
        return list(leaves(Tensor, args[1:])), "the shapes from tensor_split depend on a tensor's values"
    return [], ""
