"""What the `torch_dynamo_backends` entry point names."""

import sys
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch._functorch import config as autograd_config
from torch._inductor import config, list_mode_options, list_options
from torch._inductor.compile_fx import compile_fx
from torch.fx import GraphModule

from hpex_hidet.compiler._direct_calls import call_ops_directly
from hpex_hidet.compiler._rewrite import rewrite


def _inductors_options(mode: str | None, options: Mapping[str, Any]) -> dict[str, Any]:
    if mode not in (None, *(modes := list_mode_options())):
        raise ValueError(f"mode must be one of {', '.join(modes)}, got {mode!r}")
    if unknown := sorted({name.replace("-", "_") for name in options}.difference(list_options())):
        raise ValueError(f"options must be among torch._inductor.list_options(), got {unknown}")
    return torch._TorchCompileInductorWrapper(mode, options, None).config  # which checks the values' types


def backend(
    module: GraphModule, inputs: Sequence[Any], mode: str | None = None, options: Mapping[str, Any] | None = None
) -> Callable[..., Any]:
    chosen = rewrite(module, _inductors_options(mode, options or {}))
    call_ops_directly()
    compiled: Any
    if chosen.get("max_autotune", config.max_autotune) or chosen.get("triton.cudagraphs", config.triton.cudagraphs):
        from hpex_hidet.compiler._modes import compile_graph

        # A hit in AOTAutograd's cache would pass `compile_graph` by. Inductor's own cache lies below it, and stays.
        with autograd_config.patch(enable_autograd_cache=False, enable_remote_autograd_cache=False):
            compiled = compile_fx(module, inputs, compile_graph, chosen)
    else:
        compiled = compile_fx(module, inputs, config_patches=chosen)
    return compiled


def _free_cuda_graphs() -> None:
    if trees := sys.modules.get("torch._inductor.cudagraph_trees"):
        trees.reset_cudagraph_trees()


backend.reset = _free_cuda_graphs  # type: ignore[attr-defined]  # `torch.compiler.reset` calls it
