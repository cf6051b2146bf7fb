"""A recorded call on scratch tensors. It runs with whichever schedule the runtime chooses."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.multi_tensor.rules import RULES
from hpex_hidet._cases.case import tensors_of  # its package imports, and so defines, every op
from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops.attention import forward, fp8
from hpex_hidet._ops.family import Named, without_broadcast
from hpex_hidet._ops.multi_tensor.op import ANY_RULE
from hpex_hidet._ops.multi_tensor.small_calls import is_never_negative, made_up_batch
from hpex_hidet._ops.op import definitions
from hpex_hidet._ops.trial import Checkable, poison
from hpex_hidet._reference import multi_tensor as rule_reference
from hpex_hidet._runtime import plans
from hpex_hidet.tuning._calls import MULTI_TENSOR, Call, Noise, dtype_name

_FLOPS_A_BYTE = 16  # about what a CPU or a GPU computes in the time that it moves one
_MOST_RULE_ELEMENTS = 1 << 28  # a second copy of a larger model may not fit beside the first
_ONLY_SCALING = ("clip", "lars_skipped")


def _experts_shape(listed: Sequence[Any]) -> tuple[int, ...]:
    """Of a list of matrices, or of the stack that is its only entry."""
    return (len(listed), *listed[0].shape)[-3:]


class OpReplay:
    """For the ops that `define` makes. The results are their outputs, and then the arguments that they change."""

    def __init__(self, call: Call, place: torch.device) -> None:
        self._op, self._definition, self._place = call.op, definitions[call.op], place
        self._arguments = call.named(call.scratch_arguments(place, Noise(place)))
        if call.op in ("attention_backward", "attention_fp8_backward"):
            self._run_forward()
        elif call.op.endswith("softmax_backward"):  # it must be given probabilities
            output = without_broadcast(self._arguments["output"])
            output.copy_(output.softmax(-1))
        # Every schedule gets the same outputs, since where they lie in memory can change a time.
        self._outputs = self._definition.allocate(*self._arguments.values())
        self._originals = {name: self._arguments[name].clone() for name in call.written}

    def _run_forward(self) -> None:
        arguments, values = self._arguments, list(self._arguments.values())
        with plans.override(chooser=lambda kernel, space: space[0]):
            if self._op == "attention_backward":
                arguments["output"], arguments["statistics"] = forward.statistics_op(*values[:6], *values[9:12])
            else:  # the last scale is the gradient's here, and would be the output's there
                scaled = *values[9:14], None, *values[15:23], 1.0, values[0].dtype
                arguments["output"], _, arguments["statistics"] = fp8.measured_op(*values[:6], *scaled, True)

    def _comparable(self, result: Tensor) -> Tensor:
        """Attention's amaxes and FP8 outputs are only as precise as its 16-bit weights."""
        is_coarse = self._op.startswith("attention_fp8") and (result.dim() == 1 or result.itemsize == 1)
        return result.bfloat16() if is_coarse else result

    @staticmethod
    def label(call: Call) -> str:
        named = call.named()
        first = call.arguments[0]
        if not first.dtype.is_floating_point:  # a permutation, say, which tells little of the call's size
            first = max(call.geometries, key=lambda one: one.nbytes)
        words = [str(list(first.shape)), dtype_name(first.dtype)]
        if "query" in named:
            words.insert(1, f"on {list(named['key'].shape)}")
        elif "gate" in named:
            words.insert(1, "on {} experts of {} x {}".format(*_experts_shape(named["gate"])))
        elif call.op == "fp8_gemm":
            words.insert(1, f"x {list(named['b'].shape)}")
        flags = "causal", "attn_mask", "spans", "dropout_p", "position_ids", "backward", "fast"
        return ", ".join([" ".join(words), *(flag for flag in flags if named.get(flag))])

    @staticmethod
    def nbytes(call: Call) -> int:
        return sum(value.nbytes for value in call.geometries)

    @classmethod
    def work(cls, call: Call) -> float:
        named, flops = call.named(), 0
        if "query" in named:
            products = (5 if "grad" in named else 2) / (2 if named["causal"] else 1)
            flops = 2 * products * math.prod(named["query"].shape) * named["key"].shape[2]
        elif "gate" in named:
            experts, *matrix = _experts_shape(named["gate"])
            top_k = named["ids"].shape[1] if "ids" in named else experts
            flops = 6 * named["x"].shape[0] * top_k * math.prod(matrix)
        elif call.op == "fp8_gemm":
            flops = 2 * math.prod(named["a"].shape) * named["b"].shape[-1]
        return cls.nbytes(call) + call.arguments[0].nbytes + flops / _FLOPS_A_BYTE

    def start(self) -> None:
        device = plans.device_for(self._place)
        assert not isinstance(device, str)
        self._definition.fill(device, self._outputs, *self._arguments.values())

    def results(self) -> list[Tensor]:
        for output in tensors_of(self._outputs):
            poison(output)
        changed = [self._arguments[name].copy_(original) for name, original in self._originals.items()]
        self.start()
        return [*map(self._comparable, tensors_of(self._outputs)), *changed]

    def as_checkable(self) -> tuple[Checkable, Named]:
        return self._definition, self._arguments

    def in_torch(self) -> Callable[[], object]:
        rival = self._definition.family.rival
        return (rival and rival(self._arguments)) or functools.partial(
            self._definition.stock, *self._arguments.values()
        )


class RuleReplay:
    """For a multi-tensor rule. It works in place, so it has no results to compare."""

    def __init__(self, call: Call, place: torch.device) -> None:
        name, dtypes, sizes, settings = call.arguments
        self._rule, self._noise, self._place = RULES[name], Noise(place), place
        share = self._share(sizes)
        sizes = [ceil_div(size, share) for size in sizes]
        columns = [self._column(name, dtype, sizes) for name, dtype in zip(self._rule.columns, dtypes, strict=True)]
        self._call = {
            "rule": name,
            "columns": columns,
            "settings": dict(zip(self._rule.settings, settings, strict=True)),
        }
        # Scaled down at every timed call, gradients would soon be subnormal, and slow.
        self._batch = made_up_batch(self._call, lr=0.999) if name in _ONLY_SCALING else made_up_batch(self._call)

    def _column(self, name: str, dtype: torch.dtype, sizes: Sequence[int]) -> list[Tensor]:
        if name in self._rule.cells:
            return [torch.ones((), dtype=dtype, device=self._place) for _ in sizes]
        return [self._noise.take(size, dtype, is_never_negative(name)) for size in sizes]

    @staticmethod
    def _share(sizes: Sequence[int]) -> int:
        return max(ceil_div(sum(sizes), _MOST_RULE_ELEMENTS), 1)

    @classmethod
    def label(cls, call: Call) -> str:
        rule, dtypes, sizes, _ = call.arguments
        names = "/".join(dict.fromkeys(map(dtype_name, dtypes)))
        note = f", timed on 1/{share} of each" if (share := cls._share(sizes)) > 1 else ""
        return f"{rule}, {sum(sizes):,} {names} in {len(sizes)} {'tensor' if len(sizes) == 1 else 'tensors'}{note}"

    @classmethod
    def nbytes(cls, call: Call) -> int:
        rule, dtypes, sizes, _ = call.arguments
        return sum(sizes) * sum(dtype.itemsize for dtype in dtypes[: len(RULES[rule].streams)])

    @classmethod
    def work(cls, call: Call) -> float:
        rule = RULES[call.arguments[0]]
        return cls.nbytes(call) * (1 + len(rule.written) / len(rule.streams))

    def start(self) -> None:
        multi_tensor.apply([self._batch])

    def as_checkable(self) -> tuple[Checkable, Named]:
        return ANY_RULE, self._call

    def in_torch(self) -> Callable[[], object]:
        return functools.partial(rule_reference.apply, *self._batch)


def replay_type(call: Call) -> type[OpReplay | RuleReplay]:
    return RuleReplay if call.op == MULTI_TENSOR else OpReplay
