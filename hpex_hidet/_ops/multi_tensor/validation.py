"""What a batch must satisfy. A model has hundreds of tensors, so the usual case is decided a column at a time."""

from collections.abc import Sequence
from operator import attrgetter

import torch
from torch import Tensor

from _hpex_kernels.multi_tensor.rules import RULES, Rule
from hpex_hidet._ops._core import checks, memory
from hpex_hidet._ops._core.checks import FP8
from hpex_hidet._ops.multi_tensor.batch import Batch
from hpex_hidet._ops.multi_tensor.remainders import NARROW

NAMES = {**checks.NAMES, torch.int16: "int16"}
_CELL_DTYPES = torch.float32, torch.bfloat16, torch.float64
_dtype = attrgetter("dtype")


def _allowed_dtypes(rule: Rule, column: str) -> tuple[torch.dtype, ...]:
    if column in rule.cells:
        return _CELL_DTYPES
    if column == "remainder":
        return (torch.int16,)
    if rule.widens and column == rule.written[0]:
        return tuple(NARROW)
    return (*checks.FLOATS, *FP8) if f"{column}_scale" in rule.cells else checks.FLOATS


def check_row(batch: Batch, row: int, device: torch.device) -> None:
    rule, shape = RULES[batch.rule], batch.columns[0][row].shape
    for column, tensors in zip(rule.columns, batch.columns, strict=True):
        name, tensor = f"the {column} of tensor {row}", tensors[row]
        if tensor.layout is not torch.strided:
            raise RuntimeError(f"{name} must be dense, got a sparse one ({tensor.layout})")
        if tensor.device != device:
            raise ValueError(f"{name} must be on the device of the first tensor, {device}, got {tensor.device}")
        checks.has_dtype(name, tensor, _allowed_dtypes(rule, column))
        if column not in rule.cells:
            checks.has_shape(name, tensor, shape)
        elif tensor.numel() != 1:
            raise ValueError(f"{name} must have one element, got shape {list(tensor.shape)}")
        if column in (*rule.written, "param"):
            checks.has_own_elements(name, tensor)


def plain_sizes(batch: Batch, device: torch.device) -> list[int] | None:
    """Each row's size, if every column is contiguous, has one dtype and passes the checks. Else ask `check_row`."""
    rule, sizes = RULES[batch.rule], list(map(Tensor.numel, batch.columns[0]))
    index = {-1 if device.index is None else device.index}
    for column, tensors in zip(rule.columns, batch.columns, strict=True):
        dtypes = set(map(_dtype, tensors))
        try:
            contiguous = all(map(Tensor.is_contiguous, tensors))
        except RuntimeError:  # some sparse layouts have no answer
            return None
        if not (
            contiguous
            and len(dtypes) == 1
            and dtypes.pop() in _allowed_dtypes(rule, column)
            and set(map(Tensor.get_device, tensors)) == index
            and list(map(Tensor.numel, tensors)) == ([1] * batch.rows if column in rule.cells else sizes)
        ):
            return None
    return sizes


def check_shared_operands(batch: Batch, device: torch.device) -> None:
    rule = RULES[batch.rule]
    if (batch.given is None) != (rule.given == 0):
        raise ValueError(f"the rule {batch.rule} takes {rule.given} measures a row, got {batch.given}")
    if "scaled_adamw" in (batch.rule, rule.widens) and batch.steps_done is None:
        raise ValueError("stochastic rounding needs the step count, got None")
    for name, tensor, dtypes, shapes in (
        ("the step count", batch.steps_done, (torch.int32,), ((), (1,), (batch.rows,))),
        ("lr", batch.lr, (torch.float32,), None),
        ("given", batch.given, (torch.float32, torch.float64), ((1, rule.given), (batch.rows, rule.given))),
    ):
        if isinstance(tensor, Tensor):
            checks.is_tensor(name, tensor)
            checks.has_dtype(name, tensor, dtypes)
            fits = tensor.shape in shapes if shapes else tensor.numel() == 1
            if not (fits and tensor.device == device and tensor.is_contiguous()):
                raise ValueError(
                    f"{name} must fit its tensors on {device}, got {list(tensor.shape)} on {tensor.device}"
                )


def check_memory(batches: Sequence[Batch]) -> None:
    """Worth asking only if some address is null or is written twice, which is harmless for an empty tensor."""
    written: dict[int, str] = {}
    for batch in batches:
        rule = RULES[batch.rule]
        for column, tensors in zip(rule.columns, batch.columns, strict=True):
            for row, tensor in enumerate(tensors):
                if tensor.is_meta:  # whose index is the CPU's
                    check_row(batch, row, batches[0].device)
                name, address = f"the {column} of tensor {row}", tensor.data_ptr()
                memory.check({name: tensor})
                if tensor.numel() and column in rule.written and written.setdefault(address, name) is not name:
                    raise ValueError(f"{name} must have memory of its own, but shares that of {written[address]}")
