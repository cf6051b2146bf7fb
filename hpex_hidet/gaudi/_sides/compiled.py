"""The sides under `torch.compile`, whose tensors have no memory to mark.

As dynamo adds each node, its side is worked out from its operands', and a transfer becomes a copy or nothing. So every
backend gets a graph for one CPU, and the results are marked after it has run.
"""

import re
from collections.abc import Callable, Iterable, Sequence
from functools import reduce
from types import ModuleType
from typing import Any

import torch
from torch import Tensor, fx
from torch._ops import OpOverload
from torch.utils._pytree import tree_leaves

from hpex_hidet._runtime import sides
from hpex_hidet._runtime.sides import CARD, HOST
from hpex_hidet.gaudi._alias import is_the_card, names, real, side_named
from hpex_hidet.gaudi._patches.replacing import Function, assign, patch_on_import
from hpex_hidet.gaudi._sides import marks
from hpex_hidet.gaudi._sides.transfers import CPU, is_made_beside, keep_gradient_beside, recorded_on, side_recorded

Origin = torch.device | frozenset[fx.Node]
"""The card, or the graph's inputs of which one on the card would put the node there. With none, it is on the host."""

Call = tuple[str, Any, tuple[Any, ...], dict[str, Any]]
"""A node's kind, target, arguments and keywords."""

_ORIGIN = "hpex_hidet_origin"
_PRODUCTS = "__matmul__", "einsum", "multi_head_attention_forward", "tensordot"


def _example(node: fx.Node) -> Any:
    return node.meta.get("example_value")


def _is_tensor(value: Any) -> bool:
    return isinstance(value, fx.Proxy) and isinstance(_example(value.node), Tensor)


def _storage(value: Any) -> int | None:
    return torch._C._storage_id(value) if isinstance(value, Tensor) and torch._C._has_storage(value) else None  # type: ignore[attr-defined]


def _origin_of_operation(node: fx.Node) -> Origin:
    operands = [operand for operand in node.all_input_nodes if isinstance(_example(operand), Tensor | tuple | list)]
    if operands and (storage := _storage(_example(node))) and storage == _storage(_example(operands[0])):
        return _origin_of(operands[0])  # a view, or a write
    inputs = [origin for origin in map(_origin_of, operands) if isinstance(origin, frozenset)]
    return CARD if len(inputs) < len(operands) else inputs[0] if len(inputs) == 1 else frozenset().union(*inputs)


def _origin_of_input(node: fx.Node) -> Origin:
    """One of a subgraph's, as under checkpointing, has the example of the node that it stands for."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    if "grapharg" in node.meta:
        return frozenset([node])
    graphs = [tracer.graph for tracer in InstructionTranslator.current_tx().output.tracers]
    outer = (other for graph in graphs if graph is not node.graph for other in graph.nodes)
    return next((_origin_of(other) for other in outer if _example(other) is _example(node)), CARD)


def _origin_of_constant(node: fx.Node) -> Origin:
    """Export and freezing keep parameters in the graph."""
    from torch._dynamo.symbolic_convert import InstructionTranslator

    name, *attributes = str(node.target).split(".")
    held = (InstructionTranslator.current_tx().output.nn_modules or {}).get(name)
    return CARD if held is not None and marks.is_on_card(reduce(getattr, attributes, held)) else frozenset()


def _origin_of(node: fx.Node) -> Origin:
    if _ORIGIN not in node.meta:
        find = {"placeholder": _origin_of_input, "get_attr": _origin_of_constant}.get(node.op, _origin_of_operation)
        node.meta[_ORIGIN] = find(node)
    return node.meta[_ORIGIN]


def side_of(node: fx.Node) -> torch.device:
    """The graph then serves only inputs for which this holds."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    if not isinstance(inputs := _origin_of(node), frozenset):
        return CARD
    arguments = (node.meta["grapharg"] for node in sorted(inputs))
    tensors = [argument for argument in arguments if argument.is_tensor and not argument.pass_arg_as_tensor]
    on_card = [argument for argument in tensors if marks.is_on_card(argument.example)]
    for argument in on_card[:1] or tensors:
        install_guard(AttrSource(argument.source, "is_hpu").make_guard(GuardBuilder.CONSTANT_MATCH))
    return CARD if on_card else HOST


def _transfer(kind: str, target: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Call] | None:
    """If the call may move its first argument: where to, and the call as `to` with the device left out."""
    if not (arguments and _is_tensor(arguments[0])):
        return None
    tensor, *rest = arguments
    keywords = dict(keywords)
    if kind == "call_function" and target in (torch.as_tensor, torch.asarray):
        kept = {name: keywords[name] for name in ("dtype", "copy") if keywords.get(name) is not None}
        return (keywords.get("device"), ("call_method", "to", (tensor,), kept)) if not rest else None
    if kind != "call_method":
        return None
    if target == "cpu" or target in names:
        keywords.pop("device", None)
        return target, (kind, "to", (tensor,), keywords)
    if target == "type" and rest and (named := re.fullmatch(r"torch\.(hpu\.)?(\w+Tensor)", str(rest[0]))):
        return "hpu" if named[1] else "cpu", (kind, "to", (tensor,), {"dtype": getattr(torch, named[2]).dtype})
    if target not in ("to", "type_as"):
        return None
    destination = rest.pop(0) if rest else keywords.pop("device", None) or keywords.pop("other", None)
    if _is_tensor(destination):
        rest.insert(0, (example := _example(destination.node)).dtype)
        destination = side_of(destination.node) if example.is_cpu else None
    return destination, (
        kind,
        "to",
        (tensor,),
        dict(zip(("dtype", "non_blocking", "copy"), rest, strict=False)) | keywords,
    )


def _for_one_cpu(kind: str, target: Any, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> tuple[Any, Call]:
    """The side that the call names, if it names one, and the call to make in its place."""
    if isinstance(target, OpOverload) and not is_the_card(keywords.get("device")):
        return side_recorded(arguments, keywords), (kind, target, arguments, keywords)
    destination, call = _transfer(kind, target, arguments, keywords) or (None, None)
    if call and (side := side_named(real(destination))):
        copies = {"copy": True} if side_of(arguments[0].node) is not side else {}
        return side, (*call[:3], call[3] | copies | {"device": CPU})
    if side := side_named(real(keywords.get("device"))):
        return side, (kind, target, arguments, keywords | {"device": CPU})
    return None, (kind, target, arguments, keywords)


def _for_export(side: torch.device | None, call: Call) -> Call:
    """Nothing marks an exported program's results afterwards, so its graph must name the side."""
    kind, target, arguments, keywords = call
    name = target if kind == "call_method" else getattr(target, "__name__", "")
    is_beside = is_made_beside(name) and keywords.get("device") is None
    if isinstance(target, OpOverload) or not (side or is_beside) or "out" in keywords:
        return call
    operands = [operand.node for operand in tree_leaves((arguments, keywords)) if _is_tensor(operand)]
    usual = CARD if any(side_of(operand) is CARD for operand in operands) else HOST
    named = side or usual
    if named is usual and (usual is HOST or name == "to"):
        return call

    def on_own_side(*arguments: Any, **keywords: Any) -> Tensor:
        return recorded_on(named, getattr(Tensor, target) if kind == "call_method" else target, *arguments, **keywords)

    return "call_function", on_own_side, arguments, keywords


def _heeds_autocast(name: str) -> bool:
    operator = f"aten::{'matmul' if name in _PRODUCTS else name}"
    is_atens = name.isidentifier() and torch._C._dispatch_has_kernel(operator)
    return is_atens and torch._C._dispatch_has_kernel_for_dispatch_key(operator, "AutocastCPU")


def _with_own_autocast(tracer: Any, call: Call) -> Call:
    """Fake tensors all get torch's one autocast. A call whose side has another gets a region to itself."""
    from torch._dynamo.guards import GuardBuilder, install_guard
    from torch._dynamo.source import AttrSource

    kind, target, arguments, keywords = call
    name = target if kind == "call_method" else getattr(target, "__name__", "") if kind == "call_function" else ""
    if not ((common := sides.autocast_dtype(CPU)) and _heeds_autocast(name)):
        return call
    module = tracer.output_graph.root_tx.import_source(sides.__name__)
    install_guard(AttrSource(AttrSource(module, "autocast"), "dtypes").make_guard(GuardBuilder.EQUALS_MATCH))
    operands = [operand.node for operand in tree_leaves((arguments, keywords)) if _is_tensor(operand)]
    dtype = sides.autocast_dtype(CARD if any(side_of(operand) is CARD for operand in operands) else HOST)
    if dtype is common:
        return call

    def in_own_region(*arguments: Any, **keywords: Any) -> Any:
        with torch.autocast("cpu", dtype, enabled=dtype is not None):
            function = getattr(Tensor, target) if kind == "call_method" else target
            return function(*arguments, **keywords)

    return "call_function", in_own_region, arguments, keywords


def _adding_a_node(original: Function) -> Function:
    def wrapper(self: Any, kind: str, target: Any, args: Any, kwargs: Any, *more: Any, **options: Any) -> fx.Proxy:
        side, call = _for_one_cpu(kind, target, tuple(args), dict(kwargs))
        if torch.compiler.is_exporting():
            call = _for_export(side, call)
        proxy = original(self, *_with_own_autocast(self, call), *more, **options)
        for operand in proxy.node.all_input_nodes:  # now, or the first question would recurse through the whole graph
            _origin_of(operand)
        if side:
            proxy.node.meta[_ORIGIN] = CARD if side is CARD else frozenset()
        return proxy

    return wrapper


def _all_nodes(module: fx.GraphModule) -> list[fx.Node]:
    """Its subgraphs' too."""
    return [node for inner in module.modules() if isinstance(inner, fx.GraphModule) for node in inner.graph.nodes]


def _take_origins(module: fx.GraphModule) -> tuple[list[list[int] | None], bool]:
    """For each result, None for the card or else its inputs' positions. Also whether any node is sent to the card."""
    positions = {node: position for position, node in enumerate(module.graph.find_nodes(op="placeholder"))}
    results = tree_leaves(module.graph.output_node().args)
    origins = [_origin_of(node) if isinstance(node, fx.Node) else frozenset() for node in results]
    taken = [node.meta.pop(_ORIGIN, None) for node in _all_nodes(module)]
    inputs = [
        [positions[node] for node in origin if node in positions] if isinstance(origin, frozenset) else None
        for origin in origins
    ]
    return inputs, any(origin is CARD for origin in taken)


def _has_transfers(module: fx.GraphModule) -> bool:
    return any(node.target == "to" and node.kwargs.get("copy") for node in _all_nodes(module))


def _any_on_card(values: Iterable[Any]) -> bool:
    return any(isinstance(value, Tensor) and marks.is_on_card(value) for value in values)


def _compiling_a_graph(original: Function) -> Function:
    def wrapper(self: Any, module: fx.GraphModule, *arguments: Any, **keywords: Any) -> Callable[..., Any]:
        origins, names_the_card = _take_origins(module)
        has_transfers = _has_transfers(module)
        compiled = original(self, module, *arguments, **keywords)

        def run(*inputs: Any) -> Any:
            if not (names_the_card or _any_on_card(inputs)):
                return compiled(*inputs)
            for value in inputs if has_transfers else ():
                keep_gradient_beside(value)
            with marks.in_card_graph():
                results = compiled(*inputs)
            for result, origin in zip(tree_leaves(results), origins, strict=False):
                if isinstance(result, Tensor):
                    marks.put(result, CARD if origin is None or _any_on_card(inputs[n] for n in origin) else HOST)
            return results

        return run

    return wrapper


def _running_inductors_code(original: Function) -> Function:
    """For backward passes, whose graphs dynamo never sees."""

    def wrapper(self: Any, inputs: Sequence[Any]) -> Any:
        if not _any_on_card(inputs):
            return original(self, inputs)
        # Inductor frees its inputs as it goes. Holding the host's keeps their addresses from being used again.
        on_host = {
            _storage(value): value for value in inputs if isinstance(value, Tensor) and not marks.is_on_card(value)
        }
        with marks.in_card_graph():
            results = original(self, inputs)
        for result in results:
            if isinstance(result, Tensor) and _storage(result) not in on_host:
                marks.put(result, CARD)
        return results

    return wrapper


def _patch_dynamo(module: ModuleType) -> None:
    assign(module.SubgraphTracer, "create_proxy", _adding_a_node(module.SubgraphTracer.create_proxy))
    assign(module.OutputGraph, "call_user_compiler", _compiling_a_graph(module.OutputGraph.call_user_compiler))


def _patch_inductor(module: ModuleType) -> None:
    assign(module.CompiledFxGraph, "__call__", _running_inductors_code(module.CompiledFxGraph.__call__))


def install() -> None:
    patch_on_import("torch._dynamo.output_graph", _patch_dynamo)
    patch_on_import("torch._inductor.output_code", _patch_inductor)
