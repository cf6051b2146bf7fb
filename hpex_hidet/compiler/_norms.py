"""RMSNorm and LayerNorm, and the residual that is added before one."""

from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor
from torch._inductor.pattern_matcher import KeywordArg, PatternExpr
from torch.fx import Node

from hpex_hidet._ops import layer_norm, rms_norm
from hpex_hidet.compiler import _nodes as nodes
from hpex_hidet.compiler._patterns import AnyOf, Op, Operand, Product, RowMean, Sum, is_over_rows, match
from hpex_hidet.compiler._replacement import Kind, Replacement, Step, stand_in

_NORMS = {"layer_norm": layer_norm.general, "rms_norm": rms_norm.general}


def _flat(parameter: Tensor | None) -> Tensor | None:
    return None if parameter is None else parameter.flatten()


@stand_in
def norm(x: Tensor, kind: Kind, axes: int, weight: Any, bias: Any, eps: float, dtype: torch.dtype) -> Tensor:
    y = _NORMS[kind](x.flatten(-axes), _flat(weight), _flat(bias), eps, dtype)
    return y if axes == 1 else y.view(x.shape)


@stand_in
def norm_of_sum(
    x: Tensor, residual: Tensor, kind: Kind, weight: Any, bias: Any, eps: float, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    return _NORMS[kind].with_residual(x, residual, _flat(weight), _flat(bias), eps, dtype)


def _is_one_row(node: Node) -> bool:
    return (
        nodes.is_float(node) and nodes.value(node).dim() > 0 and set(nodes.hints(nodes.value(node).shape[:-1])) <= {1}
    )


def _is_biased(node: Node) -> bool:
    """Whether a variance divides by the width."""
    given = nodes.read(node).arguments
    return is_over_rows(node) and (given["unbiased"] if given["correction"] is None else given["correction"]) == 0


def _is_bare(node: Node) -> bool:
    given = nodes.read(node).arguments
    return given["weight"] is None and given.get("bias") is None and _axes(node) == 1


def _axes(node: Node) -> int:
    return len(nodes.value(nodes.read(node).arguments["normalized_shape"]))


X, WEIGHT, BIAS, EPS = Operand("x"), Operand("weight", _is_one_row), Operand("bias", _is_one_row), KeywordArg("eps")
_BOTH = Op("var_mean", _is_biased, input=X)
_MEAN = AnyOf(RowMean(X), Op("getitem", input=_BOTH, rest=(1,)))
_CENTRED = Sum(Product(_MEAN, coefficient=-1), X)
_MEAN_SQUARE = RowMean(Product((X, 2)))
_VARIANCE = AnyOf(
    RowMean(Product((_CENTRED, 2))), Op("var", _is_biased, input=X), Op("getitem", input=_BOTH, rest=(0,))
)
_SPREAD = AnyOf(Sum(_VARIANCE, constant=EPS), Sum(_MEAN_SQUARE, Product((_MEAN, 2), coefficient=-1), constant=EPS))


def _with_parameters(*factors: Any) -> list[PatternExpr]:
    scaled = Product(*factors, WEIGHT), Product(*factors)
    return [*(Sum(one, BIAS) for one in scaled), *scaled]


_WRITTEN_OUT: dict[Kind, PatternExpr] = {
    "layer_norm": AnyOf(*_with_parameters((_SPREAD, -0.5), _CENTRED)),
    "rms_norm": AnyOf(*_with_parameters((Sum(_MEAN_SQUARE, constant=EPS), -0.5), X)),
}
_AROUND_A_CALL = AnyOf(*_with_parameters(Op("layer_norm rms_norm", _is_bare, input=X)))
_CALL = Op("layer_norm rms_norm", input=X)


def _written_out(root: Node, kind: Kind, passed: list[Node], eps: float, **found: Node) -> Iterator[Replacement]:
    x, parameters = nodes.value(found["x"]), [found.get("weight"), found.get("bias")]
    widths = (nodes.value(one).shape[-1] for one in parameters if one)
    if x.dim() == nodes.value(root).dim() and all(width == x.shape[-1] for width in widths):
        yield Replacement(kind, Step(norm, found["x"], kind, 1, *parameters, eps, nodes.value(root).dtype), passed)


def _settings(call: nodes.Call) -> tuple[Any, float | None]:
    eps = call.arguments["eps"]
    return call.name, torch.finfo(torch.float32).eps if eps is None else nodes.number(eps)


def norms(root: Node) -> Iterator[Replacement]:
    if found := match(_CALL, root):
        kind, eps = _settings(call := nodes.read(called := nodes.uncast(root, [])))
        parameters = [nodes.unwidened(call.arguments.get(name)) for name in ("weight", "bias")]
        if eps is not None:
            step = Step(norm, found.kwargs["x"], kind, _axes(called), *parameters, eps, nodes.value(root).dtype)
            yield Replacement(kind, step, found.nodes)
        return
    if not (nearby := nodes.names_before(root)) & {"layer_norm", "rms_norm", "rsqrt", "sqrt", "pow"}:
        return
    if nearby & _NORMS.keys() and (found := match(_AROUND_A_CALL, root)):
        kind, eps = _settings(next(call for call in map(nodes.read, found.nodes) if call.name in _NORMS))
        if eps is not None:
            yield from _written_out(root, kind, found.nodes, eps, **found.kwargs)
    for kind, pattern in _WRITTEN_OUT.items():
        if found := match(pattern, root):
            yield from _written_out(root, kind, found.nodes, **found.kwargs)


def residuals(root: Node) -> Iterator[Replacement]:
    """For a norm that is ours already."""
    if root.target is not norm:
        return
    total, kind, axes, *rest = root.args
    if axes != 1 or (call := nodes.read(total)).name != "add" or call.in_place:
        return
    assert isinstance(total, Node)
    terms = call.input, call.arguments["other"]
    if all(nodes.is_float(term) and nodes.value(term).shape == nodes.value(total).shape for term in terms):
        yield Replacement("residual", Step(norm_of_sum, *terms, kind, *rest), [total, root], second=total)
