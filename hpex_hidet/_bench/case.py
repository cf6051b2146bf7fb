"""Runs one benchmark: checks every contender's result, then times those that are right."""

import functools
import warnings
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._bench import limits
from hpex_hidet._bench.clocks import Call, copies_past_l2
from hpex_hidet._bench.race import Rules, race
from hpex_hidet._bench.result import Result
from hpex_hidet._cases.case import Benchmark, Inputs, Sample, Stepper, differentiable_part, tensors_of
from hpex_hidet._ops._core.comparison import PEER_TOLERANCE, compare_codes, compare_exactly
from hpex_hidet._runtime import events
from hpex_hidet._runtime.isolation import one_line
from hpex_hidet._runtime.program import CompileError

_TOLERANCE = PEER_TOLERANCE | {torch.float32: 1e-3}  # tighter than for a user's contenders, which may use TF32
_CHECKED_EVERY = 101


def _copies_of(arguments: Sequence[Any], device: torch.device) -> list[Sequence[Any]]:
    if device.type != "cuda":
        return [arguments]
    count = copies_past_l2(sum(value.nbytes for value in arguments if isinstance(value, Tensor)), device)
    return [[value.clone() if isinstance(value, Tensor) else value for value in arguments] for _ in range(count)]


class _Workload:
    """A sample's inputs, and the results that any contender must give on them."""

    def __init__(self, sample: Sample, device: torch.device) -> None:
        self._sample = sample
        self.copies = _copies_of(sample.arguments(Inputs(device)), device)
        self._grads: dict[int, Tensor] = {}
        self.expected = tensors_of(self._call(sample.reference, 0)())

    def _call(self, function: Callable[..., Any], copy: int) -> Call:
        """The forward pass, or the backward pass alone if the sample names gradients."""
        arguments, gradients = self.copies[copy], self._sample.gradients
        if not gradients:
            return functools.partial(function, *arguments)
        arguments = [value.detach().requires_grad_() if i in gradients else value for i, value in enumerate(arguments)]
        output = differentiable_part(function(*arguments))
        if copy not in self._grads:
            self._grads[copy] = torch.randn_like(output)
        leaves = [arguments[position] for position in gradients]
        return functools.partial(torch.autograd.grad, output, leaves, self._grads[copy], retain_graph=True)

    def _check(self, result: Tensor, expected: Tensor) -> None:
        if (result.shape, result.dtype) != (expected.shape, expected.dtype):
            raise ArithmeticError(f"the result is {result.dtype} {list(result.shape)}")
        if not expected.is_floating_point() or (self._sample.is_exact and not self._sample.gradients):
            if wrong := compare_exactly("the result", result, expected).error:
                raise ArithmeticError(f"the result is off in {wrong} elements")
            return
        if expected.itemsize == 1:
            if not (comparison := compare_codes("the result", result, expected)).passed:
                raise ArithmeticError(f"the result is off by {comparison.error} steps")
            return
        difference, values = result.float() - expected, expected.float()
        # The largest error shows a few wrong elements, and the mean shows many wrong small ones.
        for size in (torch.max, torch.mean):
            error = (size(difference.abs()) / size(values.abs())).item()
            if not error <= _TOLERANCE[expected.dtype] + self._sample.slack:
                raise ArithmeticError(f"the result is off by {error:.1e} of its size")

    def checked_calls(self, function: Callable[..., Any]) -> Sequence[Call]:
        calls = [self._call(function, copy) for copy in range(len(self.copies))]
        for result, expected in zip(tensors_of(calls[0]()), self.expected, strict=True):
            self._check(result, expected)
        return calls


class _InPlaceWorkload(_Workload):
    """Each contender steps its own copy of a model's tensors, which no cache can hold."""

    def __init__(self, sample: Sample, device: torch.device) -> None:
        self._sample, self.copies = sample, [sample.arguments(Inputs(device))]
        self.expected = [self._after_one_step(sample.reference(*self.copies[0]))]

    @staticmethod
    def _after_one_step(stepper: Stepper) -> Tensor:
        """Some of every tensor: comparing all of a model would take longer than timing it."""
        stepper.step()
        return torch.cat([tensor.detach().flatten()[::_CHECKED_EVERY] for tensor in stepper.changed])

    def checked_calls(self, function: Callable[..., Any]) -> Sequence[Call]:
        stepper: Stepper = function(*self.copies[0])
        self._check(self._after_one_step(stepper), self.expected[0])
        return [stepper.step]


def _refuse_fallback(event: events.Event) -> None:
    if isinstance(event, events.FellBack):
        raise RuntimeError(f"{event.op} would run in plain PyTorch, as {event.reason}")


def _run(benchmark: Benchmark, device: torch.device, rules: Rules) -> Result:
    workload = (_InPlaceWorkload if benchmark.in_place else _Workload)(benchmark.sample, device)
    with events.subscribe(_refuse_fallback):
        ours = workload.checked_calls(benchmark.sample.function)

    peers, left_out = {}, {}
    with warnings.catch_warnings(action="ignore"):  # an SDPA backend warns at length before it refuses
        for name, function in benchmark.peers(device).items():
            try:
                peers[name] = workload.checked_calls(function)
            except Exception as error:
                left_out[name] = one_line(error)

    yardstick = limits.yardstick(benchmark, workload.expected[0].dtype, device, len(workload.copies))
    timings = race({"ours": ours, **peers, **({"limit": yardstick.calls} if yardstick else {})}, rules, peers)
    limit = yardstick.limit(timings.pop("limit")) if yardstick else None
    return Result(benchmark.group, benchmark.sample.label, timings.pop("ours"), timings, limit, left_out)


def run(benchmark: Benchmark, device: torch.device, rules: Rules) -> Result:
    from torch._functorch import config

    try:
        # A compiled backward may otherwise overwrite what forward saved, and then cannot run twice.
        with config.patch(donated_buffer=False):
            return _run(benchmark, device, rules)
    except CompileError:
        raise
    except Exception as error:
        return Result(benchmark.group, benchmark.sample.label, failure=one_line(error))
