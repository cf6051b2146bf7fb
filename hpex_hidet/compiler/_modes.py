"""What the modes add to each graph that Inductor compiles: a forward pass, a backward pass, or one for inference."""

from collections.abc import Hashable, Sequence
from typing import Any

import torch
from torch import Tensor
from torch._guards import TracingContext
from torch._inductor import config
from torch._inductor.compile_fx import compile_fx_inner
from torch._inductor.output_code import CompiledFxGraph
from torch.fx import GraphModule

from _hpex_kernels.kernel import next_power_of_two
from hpex_hidet._ops._core import capture
from hpex_hidet.compiler._replay import Boxed, Replayed
from hpex_hidet.hpu.graphs._cuda import copies_of
from hpex_hidet.hpu.graphs._tape import Layout, storage_key, untracked


def _is_symbolic(example: Any) -> bool:
    return isinstance(example.numel() if isinstance(example, Tensor) else example, torch.SymInt)


def _bucket(value: Tensor | int) -> int:
    return next_power_of_two(value.numel() if isinstance(value, Tensor) else value)


def _tuned(code: Boxed, examples: Sequence[Any]) -> Boxed:
    """The first call shows the tuner real layouts and masks, and so does one whose sizes pass a power of two."""
    from hpex_hidet import tuning

    symbolic = [position for position, example in enumerate(examples) if _is_symbolic(example)]
    seen: set[Hashable] = set()

    def run(inputs: list[Any]) -> Sequence[Any]:
        buckets = tuple([_bucket(inputs[position]) for position in symbolic])
        if buckets in seen or capture.is_under_way():
            return code(inputs)
        seen.add(buckets)
        with tuning.autotune():
            return code(inputs)

    return run


def _copied_out(code: Boxed, count: int | None) -> Boxed:
    """A CUDA graph writes over its last results. So the caller gets copies of the first `count`, or of all.

    The rest are saved for backward, whose own graph expects them where they are.
    """

    def run(inputs: list[Any]) -> Sequence[Any]:
        given = {storage_key(value) for value in inputs if isinstance(value, Tensor)}
        results = list(code(inputs))
        sharing: dict[int, list[int]] = {}
        for position, result in enumerate(results[:count]):
            if isinstance(result, Tensor) and (key := storage_key(result)) not in given:
                sharing.setdefault(key, []).append(position)
        with untracked():  # autograd would let no one write to a view that was made in here
            copies = copies_of([results[first] for first, *_ in sharing.values()])
        for (first, *others), copy in zip(sharing.values(), copies, strict=True):
            results[first] = copy
            for position in others:
                results[position] = Layout.of(results[position]).over(copy.untyped_storage())
        return results

    return run


def _count_of_returns(**kind: Any) -> int | None:
    """How many of a training pass's results come before those that it saves."""
    if kind.get("is_backward") or kind.get("is_inference"):
        return None
    return TracingContext.get().fw_metadata.num_forward_returns  # type: ignore[union-attr]


def _is_on_gpu(compiled: CompiledFxGraph) -> bool:
    return "cuda" in compiled.device_types


def compile_graph(graph: GraphModule, examples: Sequence[Any], **kind: Any) -> Any:
    """Inductor's `inner_compile`. It runs under the chosen options."""
    compiled = compile_fx_inner(graph, examples, **kind)
    if not (isinstance(compiled, CompiledFxGraph) and (code := compiled.current_callable)):
        return compiled  # there was nothing to compile
    if config.triton.cudagraphs:
        code = _copied_out(code, _count_of_returns(**kind)) if _is_on_gpu(compiled) else Replayed(code, graph)
    compiled.current_callable = _tuned(code, examples) if config.max_autotune else code
    return compiled
