"""Patterns for Inductor's matcher that know some algebra, so that one of them covers many spellings.

An `Operand` that appears twice must be one node, and a `KeywordArg` captures a number. Casts between floats are passed
over. A match's `nodes` are those that a replacement would make needless.
"""

import itertools
import math
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from typing import Any, Literal, NamedTuple

from torch import Tensor
from torch._inductor.pattern_matcher import (
    FailedMatch,
    Ignored,
    KeywordArg,
    Match,
    MatchContext,
    MatchResult,
    PatternExpr,
)
from torch.fx import Node

from hpex_hidet.compiler import _nodes as nodes

_MOST_PARTS, _MOST_DEPTH, _MOST_POWER = 4, 4, 4
_TOLERANCE = 5e-6  # models write sqrt(2) as 1.41421
_POWERS = {"sqrt": 0.5, "rsqrt": -0.5, "reciprocal": -1.0, "square": 2.0}
_FAILED = FailedMatch("differs")

Attempt = Callable[[], MatchResult]


def _operand(pattern: PatternExpr, node: Any, ctx: MatchContext) -> MatchResult:
    if isinstance(pattern, KeywordArg):
        return ctx.match(pattern, nodes.unwidened(node)) if nodes.is_tensor(node) else _FAILED
    if isinstance(pattern, Half):  # a view costs nothing, so others may use it too
        return pattern._match(nodes.unwidened(node), ctx)
    casts: list[Node] = []
    if isinstance(found := pattern._match(nodes.uncast(node, casts), ctx), Match):
        found.nodes += casts
    return found


def _every(pattern: PatternExpr, ctx: MatchContext, passed: Iterable[Node], attempts: Iterable[Attempt]) -> MatchResult:
    """A failure leaves nothing captured, so that another way can be tried."""
    captured, whole = dict(ctx.pattern_to_node), Match(ctx, pattern)
    for attempt in attempts:
        if not isinstance(found := attempt(), Match):
            ctx.pattern_to_node = captured
            return _FAILED
        whole.extend(found)
    whole.nodes += passed
    return whole


def match(pattern: PatternExpr, node: Node) -> Match | None:
    found = _operand(pattern, node, MatchContext([pattern], graph=node.graph))
    return found if isinstance(found, Match) else None


class Operand(KeywordArg):
    """Captures only a tensor that passes the test."""

    def __init__(self, name: str, where: Callable[[Node], bool] = nodes.is_float) -> None:
        super().__init__(name)
        self.where = where

    def _match(self, node: Any, ctx: MatchContext) -> MatchResult:
        return super()._match(node, ctx) if self.where(node) else _FAILED


class AnyOf(PatternExpr):
    def __init__(self, *patterns: PatternExpr) -> None:
        self.patterns = patterns

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        tries = (_every(self, ctx, (), [partial(_operand, pattern, node, ctx)]) for pattern in self.patterns)
        return next(filter(None, tries), _FAILED)


class Op(PatternExpr):
    """A call of one of `names`. Each keyword is a pattern, a list of them, or the value that the argument must have.

    `where(node)` is a further test.
    """

    def __init__(self, names: str, where: Callable[[Node], bool] = lambda node: True, **arguments: Any) -> None:
        self.names, self.where, self.arguments = names.split(), where, arguments

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        if (call := nodes.read(node)).name not in self.names or not self.where(node):
            return _FAILED
        attempts: list[Attempt] = []
        for name, wanted in self.arguments.items():
            given = call.arguments[name]
            if isinstance(wanted, PatternExpr):
                attempts.append(partial(_operand, wanted, given, ctx))
            elif isinstance(wanted, list) and isinstance(given, (list, tuple)) and len(given) == len(wanted):
                attempts += [partial(_operand, *pair, ctx) for pair in zip(wanted, given, strict=True)]
            elif given != wanted:
                return _FAILED
        return _every(self, ctx, [node], attempts)


class Reshaped(PatternExpr):
    """The pattern under any number of reshapes. Whoever uses it must check the shape."""

    def __init__(self, pattern: PatternExpr) -> None:
        self.pattern = pattern

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        passed: list[Node] = []
        while nodes.is_reshape(node):
            passed.append(node)
            node = nodes.uncast(nodes.read(node).input, passed)
        return _every(self, ctx, passed, [partial(_operand, self.pattern, node, ctx)])


class _Expansion(NamedTuple):
    """A product's coefficient and its factors with their powers, or a sum's constant and its terms with their signs."""

    constant: float
    parts: tuple[tuple[Any, float], ...]
    passed: tuple[Node, ...] = ()


def _factors_of(call: nodes.Call) -> _Expansion | None:
    if call.name in ("mul", "div"):
        return _Expansion(1.0, ((call.input, 1.0), (call.arguments["other"], 1.0 if call.name == "mul" else -1.0)))
    if call.name == "neg":
        return _Expansion(-1.0, ((call.input, 1.0),))
    power = nodes.number(call.arguments["exponent"]) if call.name == "pow" else _POWERS.get(call.name)
    return None if power is None else _Expansion(1.0, ((call.input, power),))


def _terms_of(call: nodes.Call) -> _Expansion | None:
    signs = {"add": (1.0, 1.0), "sub": (1.0, -1.0), "rsub": (-1.0, 1.0)}.get(call.name)
    return signs and _Expansion(0.0, tuple(zip((call.input, call.arguments["other"]), signs, strict=True)))


def _expansions(is_sum: bool, node: Any, weight: float, depth: int = 0) -> Iterator[_Expansion]:
    """Each way to read the node, from the shallowest. One that has other users is an operand, and stays whole."""
    if (constant := nodes.number(node)) is not None:
        if is_sum:
            yield _Expansion(constant * weight, ())
        elif abs(weight) <= _MOST_POWER and 1e-30 < abs(constant) < 1e30 and (constant > 0 or weight.is_integer()):
            yield _Expansion(constant**weight, ())
        return
    yield _Expansion(0.0 if is_sum else 1.0, ((node, weight),))
    passed: list[Node] = []
    inner = nodes.uncast(node, passed)
    own = (_terms_of if is_sum else _factors_of)(nodes.read(inner))
    # A fractional power does not distribute: the root of a square has lost its sign.
    if not (own and nodes.is_float(inner) and weight.is_integer()) or depth == _MOST_DEPTH:
        return
    is_shared = any(len(one.users) > 1 for one in (*passed, inner))
    if depth and is_shared and nodes.read(inner).name not in ("sqrt", "rsqrt"):  # a norm to report, if not to replace
        return
    ways = [list(_expansions(is_sum, part, weight * share, depth + 1)) for part, share in own.parts]
    for way in itertools.product(*ways):
        if len(parts := tuple(part for one in way for part in one.parts)) <= _MOST_PARTS:
            constants = [one.constant for one in way]
            constant = sum(constants) if is_sum else own.constant**weight * math.prod(constants)
            yield _Expansion(constant, parts, (*passed, inner, *(node for one in way for node in one.passed)))


def _constant(wanted: float | KeywordArg, given: float, ctx: MatchContext) -> MatchResult:
    if isinstance(wanted, KeywordArg):
        return ctx.match(wanted, given)
    return Match(ctx, Ignored()) if math.isclose(given, wanted, rel_tol=_TOLERANCE) else _FAILED


class Product(PatternExpr):
    """`coefficient` times the factors, each a pattern or `(pattern, power)`, in any order and grouping.

    They are tried as they are listed, so put first the one that leaves no doubt about an operand.
    """

    def __init__(self, *factors: PatternExpr | tuple[PatternExpr, float], coefficient: float | KeywordArg = 1) -> None:
        self.factors = [factor if isinstance(factor, tuple) else (factor, 1) for factor in factors]
        self.coefficient = coefficient

    def _match(self, node: Node, ctx: MatchContext, sign: float = 1.0) -> MatchResult:
        for constant, parts, passed in _expansions(False, node, 1.0):
            powers: dict[Any, float] = {}
            for part, power in parts:
                powers[nodes.unwidened(part)] = powers.get(nodes.unwidened(part), 0) + power
            if sorted(powers.values()) != sorted(power for _, power in self.factors):
                continue
            for order in itertools.permutations(powers):
                if all(powers[part] == power for part, (_, power) in zip(order, self.factors, strict=True)):
                    pairs = zip(order, self.factors, strict=True)
                    attempts = [partial(_operand, pattern, part, ctx) for part, (pattern, _) in pairs]
                    scaled = partial(_constant, self.coefficient, sign * constant, ctx)
                    if found := _every(self, ctx, passed, [scaled, *attempts]):
                        return found
        return _FAILED


class Sum(PatternExpr):
    """`constant` plus the terms, in any order and grouping. A term that is subtracted has a negative coefficient."""

    def __init__(self, *terms: PatternExpr, constant: float | KeywordArg = 0) -> None:
        self.terms = [term if isinstance(term, Product) else Product(term) for term in terms]
        self.constant = constant

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        for constant, parts, passed in _expansions(True, node, 1.0):
            if len(parts) != len(self.terms):
                continue
            for order in itertools.permutations(parts):
                pairs = zip(order, self.terms, strict=True)
                attempts = [partial(term._match, part, ctx, sign) for (part, sign), term in pairs]
                if found := _every(self, ctx, passed, [partial(_constant, self.constant, constant, ctx), *attempts]):
                    return found
        return _FAILED


def is_over_rows(node: Node) -> bool:
    """Whether a reduction is over the last axis, which it keeps."""
    call = nodes.read(node)
    return nodes.is_float(call.input) and nodes.is_axis(call.arguments["dim"], call.input) and call.arguments["keepdim"]


class RowMean(PatternExpr):
    """Or a row's sum over its width."""

    def __init__(self, pattern: PatternExpr) -> None:
        self.mean, self.sum = (Op(name, is_over_rows, input=pattern) for name in ("mean", "sum"))

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        if nodes.read(node).name == "mean":
            return self.mean._match(node, ctx)
        for _, parts, _ in _expansions(False, node, 1.0):
            if len(parts) == 1 and (total := nodes.read(nodes.uncast(parts[0][0], []))).name == "sum":
                width = nodes.hints(nodes.value(total.input).shape[-1:])
                return Product(self.sum, coefficient=1 / width[0])._match(node, ctx) if any(width) else _FAILED
        return _FAILED


Share = Literal["first", "second", "even", "odd"]


def _share_of(whole: Tensor, part: Tensor) -> Share | None:
    half, step, offset = part.shape[-1], whole.stride(-1), part.storage_offset() - whole.storage_offset()
    if not nodes.are_same(whole.shape[:-1], part.shape[:-1]) or whole.shape[-1] != 2 * half or step == 0:
        return None
    steps = zip(part.shape[:-1], part.stride(), whole.stride(), strict=False)
    if whole.dtype is not part.dtype or any(size != 1 and own != other for size, own, other in steps):
        return None
    places: dict[Share, Any] = dict(
        first=(0, step), second=(half * step, step), even=(0, 2 * step), odd=(step, 2 * step)
    )
    return next((share for share, place in places.items() if place == (offset, part.stride(-1))), None)


def half_of(node: Any) -> tuple[Node, Share] | None:
    """The tensor of whose channels this is a view of half. Its place in memory tells which, however it was cut."""
    if not nodes.is_float(node) or not (part := nodes.value(node)).dim() or nodes.is_written(node):
        return None
    view = source = node
    while (call := nodes.read(source)).name in nodes.VIEWS.split() and isinstance(source := call.input, Node):
        if not nodes.is_tensor(source):  # the pieces of a split
            continue
        if nodes.storage(source) != nodes.storage(node) or not nodes.may_bypass(view, source):
            return None
        view, whole = source, nodes.value(source)
        if nodes.hints(whole.shape) == nodes.hints([*part.shape[:-1], 2 * part.shape[-1]]):
            return (source, share) if (share := _share_of(whole, part)) else None
    return None


class Half(PatternExpr):
    """A share of a tensor's channels."""

    def __init__(self, whole: KeywordArg, share: Share) -> None:
        self.whole, self.share = whole, share

    def _match(self, node: Node, ctx: MatchContext) -> MatchResult:
        found = half_of(node)
        return _operand(self.whole, found[0], ctx) if found and found[1] == self.share else _FAILED
