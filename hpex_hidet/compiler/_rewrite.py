"""Puts our ops in a graph of Dynamo's.

This comes before AOTAutograd, which then traces our backward passes as it does any other. The graph is read as it is,
since tracing it to ATen once more would slow down each compile that Inductor's cache serves.
"""

import functools
import hashlib
import math
import os
import re
import warnings
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch._inductor import config
from torch.fx import Graph, GraphModule, Node

from hpex_hidet._runtime import settings
from hpex_hidet._runtime.isolation import one_line
from hpex_hidet.compiler import _nodes as nodes
from hpex_hidet.compiler._attention import attentions
from hpex_hidet.compiler._choice import reason_to_leave, size_of
from hpex_hidet.compiler._editing import keep_layout, put_in, tidy
from hpex_hidet.compiler._gates import gates
from hpex_hidet.compiler._losses import losses
from hpex_hidet.compiler._multi_head import multi_head_attentions
from hpex_hidet.compiler._norms import norms, residuals
from hpex_hidet.compiler._products import linear_layers
from hpex_hidet.compiler._replacement import STAND_INS, Recogniser, Replacement
from hpex_hidet.compiler._report import Entry, record
from hpex_hidet.compiler._rope import rotations
from hpex_hidet.compiler._safety import obstacle

_SWEEPS: list[Sequence[Recogniser]] = [
    (attentions, multi_head_attentions, losses, linear_layers, norms, gates, rotations),
    (residuals,),
]
_WRAPPERS = {"tag_activation_checkpoint", "invoke_subgraph", "wrap", "cond"}
"""The ops whose graphs are parts of the model, unlike FlexAttention's."""
_DIFFERENTIATORS = re.compile(r"_(grad|jvp|vmap)_increment_nesting|_enter_dual_level|grad")
"""A graph that calls one of these may need second derivatives, which our ops do not have."""


class _Options(NamedTuple):
    keeps_random: bool
    is_replayed: bool
    """Then a call costs no Python, and none is too small."""


def _name(node: Node) -> str:
    return getattr(node.target, "__name__", "")


def _graphs(module: GraphModule) -> Iterator[GraphModule]:
    if any(_DIFFERENTIATORS.fullmatch(_name(node)) for node in module.graph.nodes):
        return
    yield module
    for target in {node.target: None for node in module.graph.find_nodes(op="get_attr") if _is_wrapped(node)}:
        if isinstance(part := getattr(module, target, None), GraphModule):
            yield from _graphs(part)


def _is_wrapped(node: Node) -> bool:
    return all(_name(user) in _WRAPPERS for user in node.users)


def _place(node: Node) -> str:
    """The innermost line that is not torch's."""
    frames = re.findall(r'File "(.*)", line (\d+)', node.meta.get("stack_trace") or "")
    frames = [frame for frame in frames if not frame[0].startswith(torch.__path__[0] + os.sep)] or frames
    return f"{Path(frames[-1][0]).name}:{frames[-1][1]}" if frames else ""


def _reason_to_leave(root: Node, replacement: Replacement, options: _Options) -> str:
    if replacement.draws and options.keeps_random:
        return "fallback_random asks for torch's random numbers"
    if reason := obstacle(root, replacement):
        return reason
    held, size = nodes.value(root), math.inf if options.is_replayed else size_of(root, replacement)
    return reason_to_leave(replacement.kind, held.device, held.dtype, size)


def _offers(root: Node, recognisers: Sequence[Recogniser], options: _Options) -> Iterator[tuple[Replacement, Entry]]:
    for recognise in recognisers:
        try:
            for one in recognise(root):
                yield one, Entry(one.kind, _place(root), _reason_to_leave(root, one, options))
        except Exception as error:  # it has only read the graph, which Inductor can still compile
            if settings.strict():
                raise
            warnings.warn(
                f"hpex_hidet leaves {_place(root)} to Inductor, as reading it raised {one_line(error)}", stacklevel=1
            )


def _still_left(offers: list[tuple[Entry, set[Node]]]) -> Iterator[Entry]:
    """Those of which no part was replaced later. Of any that overlap, the first speaks for all."""
    reported: set[Node] = set()
    for entry, own in offers:
        if not (own & reported or any(node._erased for node in own)):
            reported |= own
            yield entry


def _rewrite_graph(graph: Graph, options: _Options) -> list[Entry]:
    nodes.mark_unusual(graph)
    nodes.mark_unseen_writes(graph)
    tidy(graph)
    entries, results, left = list[Entry](), list[Node](), list[tuple[Entry, set[Node]]]()
    for recognisers in _SWEEPS:
        for root in reversed(list(graph.nodes)):  # so that the largest pattern is met first
            if root._erased or not nodes.is_float(root):
                continue
            for replacement, entry in _offers(root, recognisers, options):
                if not entry.reason:
                    entries.append(entry)
                    results += put_in(root, replacement)
                    break
                left.append((entry, set(replacement.nodes)))
    for node in results:
        if not node._erased:
            keep_layout(node)
    return [*entries, *_still_left(left)]


@functools.cache
def _version() -> str:
    """Covers all that AOTAutograd traces: the stand-ins, and the ops' fakes and backward passes."""
    package, digest = Path(__file__).parents[1], hashlib.sha256()
    for folder in "compiler", "functional", "_ops":
        for file in sorted((package / folder).rglob("*.py")):
            digest.update(file.read_bytes())
    return digest.hexdigest()


def rewrite(module: GraphModule, options: dict[str, Any]) -> dict[str, Any]:
    """Changes the module in place. From the options that are meant for Inductor, it gives those that it must get."""
    entries, is_replayed = [], options.get("triton.cudagraphs", config.triton.cudagraphs)
    chosen = _Options(options.get("fallback_random", config.fallback_random), is_replayed)
    for part in _graphs(module):
        entries += _rewrite_graph(part.graph, chosen)
        part.recompile()
    record(entries)
    # Inductor's caches pass over a graph that calls a function which is not listed here, and they hash this list.
    marked = options.get("unsafe_marked_cacheable_functions", config.unsafe_marked_cacheable_functions)
    ours = sorted(f"{function.__module__}.{function.__name__}" for function in STAND_INS)
    return {**options, "unsafe_marked_cacheable_functions": {**marked, **dict.fromkeys(ours, _version())}}
