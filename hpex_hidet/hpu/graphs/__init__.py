"""Gaudi's HPU graphs: ops are recorded on a tape while they run, and on a GPU the tape becomes a CUDA graph."""

from hpex_hidet.hpu.graphs._by_hand import copy_to, input_hash
from hpex_hidet.hpu.graphs._graph import CachedParams, HPUGraph, graph, is_current_stream_capturing
from hpex_hidet.hpu.graphs._inference import wrap_in_hpu_graph, wrap_in_hpu_graph_func
from hpex_hidet.hpu.graphs._training import ModuleCacher, make_graphed_callables

__all__ = [
    "CachedParams",
    "HPUGraph",
    "ModuleCacher",
    "copy_to",
    "graph",
    "input_hash",
    "is_current_stream_capturing",
    "make_graphed_callables",
    "wrap_in_hpu_graph",
    "wrap_in_hpu_graph_func",
]
