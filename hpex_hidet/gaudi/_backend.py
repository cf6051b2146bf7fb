"""`torch.compile(backend="hpu_backend")`, which is our own backend under Gaudi's name."""

import sys
import time
from collections.abc import Callable, Sequence
from typing import Any

import torch

from hpex_hidet._runtime import ledger
from hpex_hidet.gaudi._alias import real

# These steer Gaudi's graph compiler, and change no result.
_GAUDI_OPTIONS = frozenset(
    ["force_static_compile", "inference", "keep_input_mutations", "use_eager_fallback", "use_graph_freezing"]
)


def _name_the_card(module: torch.fx.GraphModule) -> None:
    """Inductor's own passes read devices from the graph, and key their cache by its text."""
    for graph_module in module.modules():
        if isinstance(graph_module, torch.fx.GraphModule):
            for node in graph_module.graph.nodes:
                if "device" in node.kwargs:
                    node.update_kwarg("device", real(node.kwargs["device"]))
                if node.op == "call_method" and node.target == "to" and len(node.args) > 1:
                    node.update_arg(1, real(node.args[1]))
            graph_module.recompile()


def hpu_backend(
    module: torch.fx.GraphModule, inputs: Sequence[Any], mode: str | None = None, options: dict[str, Any] | None = None
) -> Callable[..., Any]:
    from hpex_hidet.compiler._backend import backend

    _name_the_card(module)
    started = time.perf_counter()
    options = {name: value for name, value in (options or {}).items() if name not in _GAUDI_OPTIONS}
    compiled = backend(module, inputs, mode, options)
    ledger.count_compilation("hpu_backend", time.perf_counter() - started)
    return compiled


def install() -> None:
    # Dynamo finds the backend through an entry point in `_site`, unless it has looked already.
    if "torch._dynamo" in sys.modules and "hpu_backend" not in torch._dynamo.list_backends(exclude_tags=()):
        torch._dynamo.register_backend(hpu_backend, name="hpu_backend")
