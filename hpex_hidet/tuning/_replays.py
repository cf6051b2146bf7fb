"""A recorded call on scratch tensors. It runs with whichever schedule the runtime chooses."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from _hpex_kernels.gemm.problem import SHORT_SUM_ERROR
from _hpex_kernels.kernel import ceil_div
from _hpex_kernels.multi_tensor.rules import RULES
from hpex_hidet._cases.case import tensors_of  # its package imports, and so defines, every op
from hpex_hidet._ops import multi_tensor
from hpex_hidet._ops.attention import forward, fp8
from hpex_hidet._ops.op import definitions
from hpex_hidet._reference import multi_tensor as rule_reference
from hpex_hidet._runtime import plans
from hpex_hidet.tuning import _shrinking
from hpex_hidet.tuning._calls import MULTI_TENSOR, Call, Noise, dtype_name, without_broadcast

_FAST_SOFTMAX_SLACK = 0.01  # as its samples allow
_MEASURE_SLACK = 1e-5  # a kernel sums each chunk in order, where torch sums in pairs
_FLOPS_A_BYTE = 16  # about what a CPU or a GPU computes in the time that it moves one
_MOST_RULE_ELEMENTS = 1 << 28  # a second copy of a larger model may not fit beside the first
_UNWRITTEN = 113  # integers have no NaN
_NEVER_NEGATIVE = ("exp_avg_sq", "max_exp_avg_sq", "sum", "terms")
_ONLY_SCALING = ("clip", "lars_skipped")


class Expected(NamedTuple):
    """One result of the reference, in the call's own dtypes and in float64."""

    plain: Tensor
    exact: Tensor
    slack: float = 0.0


def _in_float64(value: Any) -> Any:
    if isinstance(value, Tensor) and value.is_floating_point():
        return value.double()
    if isinstance(value, list):
        return [*map(_in_float64, value)]
    return torch.float64 if isinstance(value, torch.dtype) else value


def _experts_shape(listed: Sequence[Any]) -> tuple[int, ...]:
    """Of a list of matrices, or of the stack that is its only entry."""
    return (len(listed), *listed[0].shape)[-3:]


class OpReplay:
    """For the ops that `define` makes. The results are their outputs, and then the arguments that they change."""

    is_in_place = False

    def __init__(self, call: Call, place: torch.device, is_small: bool = False) -> None:
        self._op, self._definition, self._place = call.op, definitions[call.op], place
        self._arguments = call.named(call.scratch_arguments(place, Noise(place)))
        if is_small:
            self._arguments = _shrinking.smaller_arguments(call.op, self._arguments)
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
            output.fill_(math.nan if output.is_floating_point() else _UNWRITTEN)
        changed = [self._arguments[name].copy_(original) for name, original in self._originals.items()]
        self.start()
        return [*map(self._comparable, tensors_of(self._outputs)), *changed]

    def _by_reference(self, convert: Callable[[Any], Any]) -> list[Tensor]:
        arguments = self._arguments | {name: original.clone() for name, original in self._originals.items()}
        arguments = {name: convert(value) for name, value in arguments.items()}
        outputs = self._definition.reference(*arguments.values())
        return tensors_of(outputs) + [arguments[name] for name in self._originals]

    def expected(self) -> list[Expected]:
        """Attention's statistics are left out, as each target keeps them in a unit of its own."""
        slack = _FAST_SOFTMAX_SLACK if self._arguments.get("fast") else 0.0
        if self._op == "fp8_gemm" and self._place.type == "cuda":
            slack = SHORT_SUM_ERROR
        plain, exact = self._by_reference(lambda value: value), self._by_reference(_in_float64)
        results = zip([*tensors_of(self._outputs), *self._originals.values()], plain, exact, strict=True)
        expected = [
            Expected(self._comparable(plain.to(output.dtype)), exact, slack) for output, plain, exact in results
        ]
        return expected[:-1] if self._op in ("attention_with_statistics", "attention_fp8_measured") else expected


class RuleReplay:
    """For a multi-tensor rule. Its rate, step and scales are made up, so that every element visibly changes."""

    is_in_place = True

    def __init__(self, call: Call, place: torch.device, is_small: bool = False) -> None:
        self._name, dtypes, sizes, settings = call.arguments
        self._rule, self._noise, self._place = RULES[self._name], Noise(place), place
        share = self._share(sizes)
        sizes = _shrinking.smaller_sizes(sizes) if is_small else [ceil_div(size, share) for size in sizes]
        columns = [self._column(name, dtype, sizes) for name, dtype in zip(self._rule.columns, dtypes, strict=True)]
        # Scaled down at every timed call, gradients would soon be subnormal, and slow.
        lr = 0.999 if self._name in _ONLY_SCALING and not is_small else 0.1
        given = torch.full((1, self._rule.given), 1.0 if self._name == "clip" else 16.0, device=place)
        steps_done = torch.tensor(3, dtype=torch.int32, device=place)
        settings = dict(zip(self._rule.settings, settings, strict=True))
        self._batch = multi_tensor.Batch(
            self._name, columns, settings, lr, steps_done, given if given.numel() else None
        )

    def _column(self, name: str, dtype: torch.dtype, sizes: Sequence[int]) -> list[Tensor]:
        if name in self._rule.cells:
            return [torch.ones((), dtype=dtype, device=self._place) for _ in sizes]
        return [self._noise.take(size, dtype, name in _NEVER_NEGATIVE) for size in sizes]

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

    def _on_copies(self, apply: Any, copy: Any) -> list[Tensor]:
        """Each written column, and then each measure."""
        columns = [[copy(tensor) for tensor in column] for column in self._batch.columns]
        measures = apply(self._batch._replace(columns=columns))
        return [*map(torch.cat, columns[: len(self._rule.written)]), *measures.unbind(1)]

    def results(self) -> list[Tensor]:
        return self._on_copies(lambda batch: multi_tensor.measure([batch])[0], Tensor.clone)

    def expected(self) -> list[Expected]:
        on_copies = functools.partial(self._on_copies, lambda batch: rule_reference.apply(*batch))
        slacks = [0.0] * len(self._rule.written) + [_MEASURE_SLACK] * self._rule.measures
        return [*map(Expected, on_copies(Tensor.clone), on_copies(Tensor.double), slacks)]


def replay_type(call: Call) -> type[OpReplay | RuleReplay]:
    return RuleReplay if call.op == MULTI_TENSOR else OpReplay
