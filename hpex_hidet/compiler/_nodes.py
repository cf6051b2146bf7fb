"""Reads a node of Dynamo's. A method, a function, an operator and an in-place form of one op all read the same."""

import inspect
import operator
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch._subclasses.fake_tensor import FakeTensor, unset_fake_temporarily
from torch.fx import Graph, Node
from torch.fx.experimental.symbolic_shapes import free_unbacked_symbols, statically_known_true
from torch.nn import functional

Signature = Callable[..., dict[str, Any]]


def _all(names: str, signature: Signature) -> dict[str, Signature]:
    return dict.fromkeys(names.split(), signature)


def _loss(*arguments: Any, **keywords: Any) -> dict[str, Any]:
    bound = _CROSS_ENTROPY.bind(*arguments, **keywords)
    bound.apply_defaults()
    return bound.arguments


_CROSS_ENTROPY = inspect.signature(functional.cross_entropy)
VIEWS = "getitem chunk split tensor_split unbind narrow select unsqueeze squeeze view reshape flatten unflatten expand"
COMPARISONS = "eq ne lt le gt ge"

# Python binds the arguments. A call that does not fit, such as a division with a `rounding_mode`, stays unknown.
_SIGNATURES: dict[str, Signature] = {
    **_all("neg sqrt rsqrt reciprocal square exp tanh erf sigmoid logical_not", lambda input: locals()),
    **_all("view_as_real view_as_complex contiguous t", lambda input: locals()),
    **_all(f"add sub rsub mul div matmul logical_and logical_or {COMPARISONS}", lambda input, other: locals()),
    **_all(f"{VIEWS} cast size permute transpose", lambda input, *rest, **named: locals()),
    **_all("mean sum", lambda input, dim=None, keepdim=False, dtype=None: locals()),
    **_all("amax max logsumexp", lambda input, dim, keepdim=False: locals()),
    **_all("var var_mean", lambda input, dim, unbiased=True, keepdim=False, correction=None: locals()),
    **_all("softmax log_softmax", lambda input, dim, dtype=None, _stacklevel=3: locals()),
    **_all("silu relu", lambda input, inplace=False: locals()),
    **_all("cat stack", lambda tensors, dim=0: locals()),
    **_all("tril triu", lambda input, diagonal=0: locals()),
    **_all("ones zeros ones_like zeros_like new_ones new_zeros arange", lambda *rest, **named: locals()),
    **_all("full full_like", lambda size, fill_value, **named: locals()),
    **_all("addmm baddbmm", lambda input, left, right, beta=1, alpha=1: locals()),
    "new_full": lambda input, size, fill_value, **named: locals(),
    "detach": lambda input: locals(),
    "pow": lambda input, exponent: locals(),
    "gelu": lambda input, approximate="none": locals(),
    "einsum": lambda equation, left, right: locals(),
    "linear": lambda input, weight, bias=None: locals(),
    "gather": lambda input, dim, index: locals(),
    "where": lambda condition, input, other: locals(),
    "masked_fill": lambda input, mask, value: locals(),
    "repeat_interleave": lambda input, repeats, dim, output_size=None: locals(),
    "dropout": lambda input, p=0.5, training=True, inplace=False: locals(),
    "layer_norm": lambda input, normalized_shape, weight=None, bias=None, eps=1e-5, cudnn_enable=True: locals(),
    "rms_norm": lambda input, normalized_shape, weight=None, eps=None: locals(),
    "scaled_dot_product_attention": (
        lambda query, key, value, attn_mask=None, dropout_p=0.0, is_causal=False, scale=None, enable_gqa=False: locals()
    ),
    **_all("cross_entropy nll_loss", _loss),
}
_SYNONYMS = {
    **dict(multiply="mul", truediv="div", divide="div", true_divide="div", subtract="sub", negative="neg"),
    **dict(mm="matmul", bmm="matmul", concat="cat", concatenate="cat", swapaxes="transpose", expit="sigmoid"),
    **dict(invert="logical_not", and_="logical_and", or_="logical_or", view_as="view", reshape_as="reshape"),
    **dict.fromkeys(["to", "type", "type_as", "float", "half", "bfloat16", "bool", "int", "long"], "cast"),
}
_KEYWORDS = {"axis": "dim", "keepdims": "keepdim", "train": "training"}


def _spellings() -> dict[Any, tuple[str, Signature, bool]]:
    """By a node's target, which for a method is its name."""
    found: dict[Any, tuple[str, Signature, bool]] = {}
    for spelling in *_SIGNATURES, *_SYNONYMS:
        name = _SYNONYMS.get(spelling, spelling)
        for word, in_place in (spelling, False), (f"{spelling}_", True):
            functions = (vars(home).get(word) for home in (torch, functional, torch.special, operator))
            for target in word, *filter(callable, functions):
                found[target] = name, _SIGNATURES[name], in_place
        found[f"__{spelling.rstrip('_')}__"] = found[spelling]
    for name, word in dict(add="iadd", sub="isub", mul="imul", div="itruediv").items():
        found[getattr(operator, word)] = found[f"__{word}__"] = name, _SIGNATURES[name], True
    found["where"] = "where", lambda input, condition, other: locals(), False
    found[getattr] = "attribute", lambda input, name: locals(), False
    found[torch.ops.aten.mT] = "attribute", lambda input, name="mT": locals(), False  # from torch 2.14
    found[torch.ops.aten.numpy_T] = "attribute", lambda input, name="T": locals(), False
    for name in "softmax", "log_softmax":
        found[getattr(functional, name)] = name, lambda input, dim, _stacklevel=3, dtype=None: locals(), False
    return found


_SPELLINGS = _spellings()


class Call(NamedTuple):
    name: str
    arguments: dict[str, Any]
    in_place: bool = False

    @property
    def input(self) -> Any:
        return self.arguments.get("input")


UNKNOWN = Call("", {})


_UNUSUAL, _WRITTEN_UNSEEN = "hpex_hidet_unusual", "hpex_hidet_written_unseen"
_ALTERING = {
    *("t_", "transpose_", "swapaxes_", "swapdims_", "squeeze_", "unsqueeze_", "as_strided_"),
    *("resize_", "resize_as_", "set_", "detach_", "requires_grad_"),
}


def _is_unusual(held: Any) -> bool:
    if isinstance(held, Tensor):
        is_plain = type(held) is FakeTensor and held.layout is torch.strided and not held.is_nested
        return not is_plain or held.is_inference() or any(map(_is_unusual, held.shape))
    return isinstance(held, (torch.SymInt, torch.SymFloat, torch.SymBool)) and bool(free_unbacked_symbols(held))


def mark_unusual(graph: Graph) -> None:
    """No pattern sees a subclass, a sparse tensor, a size that depends on data, or a call that has one of those."""
    # An op such as `unsqueeze_` has changed the fake tensor that earlier nodes hold too.
    altered = {id(value(node)) for node in graph.nodes if getattr(node.target, "__name__", node.target) in _ALTERING}
    for node in graph.nodes:
        if _is_unusual(value(node)) or (isinstance(value(node), Tensor) and id(value(node)) in altered):
            node.meta[_UNUSUAL] = True


def _writes_without_counting(node: Node) -> bool:
    """A library's op or a Triton kernel need not raise the version of what it changes."""
    if isinstance(node.target, torch._ops.HigherOrderOperator):
        return "mutation" in node.target.__name__
    if isinstance(node.target, torch._ops.OpOverloadPacket):
        return any(schema.is_mutable and not schema.name.startswith("aten") for schema in node.target._schemas.values())
    return isinstance(node.target, torch._ops.OpOverload) and node.target._schema.is_mutable


def mark_unseen_writes(graph: Graph) -> None:
    """Those that a tensor's version does not show. A tensor's `data` counts its own."""
    tensors, versions, written = [*filter(is_tensor, graph.nodes)], dict[int, int](), set[int]()
    for node in tensors:
        if versions.setdefault(storage(node), value(node)._version) != value(node)._version:
            written.add(storage(node))
    for node in filter(_writes_without_counting, graph.nodes):
        written.update(map(storage, filter(is_tensor, node.all_input_nodes)))
    for node in tensors:
        if storage(node) in written:
            node.meta[_WRITTEN_UNSEEN] = True


def is_usual(node: Node) -> bool:
    return not any(_UNUSUAL in one.meta for one in (node, *node.all_input_nodes))


def read(node: Any) -> Call:
    if not isinstance(node, Node) or node.op not in ("call_function", "call_method") or "out" in node.kwargs:
        return UNKNOWN
    if not (spelling := _SPELLINGS.get(node.target)) or not is_usual(node):
        return UNKNOWN
    name, signature, in_place = spelling
    try:
        arguments = signature(*node.args, **{_KEYWORDS.get(key, key): one for key, one in node.kwargs.items()})
    except TypeError:
        return UNKNOWN
    if name == "dropout" and (arguments["p"] == 0 or arguments["training"] is False):
        return Call("cast", arguments)
    return Call(name, arguments, in_place or bool(arguments.get("inplace")))


def value(node: Any) -> Any:
    """A fake tensor or a symbolic number. A constant is its own value."""
    return node.meta.get("example_value") if isinstance(node, Node) else node


def is_tensor(node: Any) -> bool:
    return isinstance(value(node), Tensor) and _UNUSUAL not in node.meta


def is_float(node: Any) -> bool:
    return is_tensor(node) and value(node).is_floating_point()


def storage(node: Node) -> int:
    return value(node).untyped_storage()._cdata


def writes(node: Node) -> int | None:
    """How often it changes in place anywhere in the graph, earlier or later. None if there is no telling."""
    return None if _WRITTEN_UNSEEN in node.meta else value(node)._version


def is_written(node: Node) -> bool:
    return writes(node) != 0


def hint(number: Any) -> Any:
    """What a symbolic number is in this call. It adds no guard, so whatever relies on it must."""
    return number.node.hint if isinstance(number, (torch.SymInt, torch.SymFloat)) else number


def static(number: Any) -> Any:
    """None if it may differ in another call."""
    is_symbolic = isinstance(number, (torch.SymInt, torch.SymFloat))
    return None if is_symbolic and not number.node.expr.is_number else hint(number)


def hints(sizes: Sequence[Any]) -> list[Any]:
    return [hint(size) for size in sizes]


def are_same(sizes: Sequence[Any], others: Sequence[Any]) -> bool:
    """In every call, with no guard. Equal hints are enough only where the graph broadcasts one against the other."""
    pairs = zip(sizes, others, strict=True)
    return len(sizes) == len(others) and all(statically_known_true(size == other) for size, other in pairs)


def number(node: Any) -> float | None:
    """Of a Python number, a symbolic one, or a scalar tensor that the graph makes from constants."""
    held = value(node)
    if isinstance(held, Tensor):
        if held.dim() or held.requires_grad or is_written(node):
            return None
        call = read(node)
        if (constant := getattr(held, "constant", None)) is not None:
            with unset_fake_temporarily():
                held = constant.item()
        else:
            is_filled = call.name == "full" and held.is_floating_point()
            held = static(value(call.arguments["fill_value"])) if is_filled else None
    return float(held) if isinstance(held := hint(held), (int, float)) else None


def is_axis(dim: Any, node: Node, axis: int = -1) -> bool:
    """Whether an argument names just this axis of the tensor."""
    dim = dim[0] if isinstance(dim, (list, tuple)) and len(dim) == 1 else dim
    return type(dim) is int and (rank := value(node).dim()) > 0 and dim % rank == axis % rank


def is_copy(node: Any) -> bool:
    """Whether it has its input's values, but for rounding."""
    call = read(node)
    is_between_floats = call.name in ("cast", "contiguous") and is_float(node) and is_float(call.input)
    return is_between_floats and value(node).device == value(call.input).device


def may_bypass(node: Node, source: Node) -> bool:
    """Whether the source, read at any later time, still gives the node's values and gradient."""
    if value(node) is value(source):
        return True
    # A view that was made under `no_grad` still says that it requires one.
    return not (is_written(node) or is_written(source)) and value(node).is_leaf != value(source).requires_grad


def unwidened(node: Any) -> Any:
    """Our kernels widen as they read."""
    while is_copy(node) and may_bypass(node, source := read(node).input):
        is_widened = value(node).dtype is torch.float32 and value(source).itemsize == 2
        if not (is_widened or value(node) is value(source)):
            break
        node = source
    return node


def uncast(node: Any, passed: list[Node]) -> Any:
    """The value before any copies, which join `passed`."""
    while is_copy(node):
        passed.append(node)
        node = read(node).input
    return node


def permutation(node: Any) -> list[int] | None:
    """If it only reorders its input's axes."""
    call = read(node)
    if call.name not in ("transpose", "permute", "t", "attribute") or not is_tensor(call.input):
        return None
    order = list(range(rank := value(call.input).dim()))
    given = [*call.arguments.get("rest", ()), *call.arguments.get("named", {}).values()]
    if call.name == "t" or call.arguments.get("name") == "T":
        return order[::-1]
    if call.name == "attribute":
        given = [-2, -1] if call.arguments["name"] == "mT" else []
    given = list(given[0]) if given and isinstance(given[0], (list, tuple)) else given
    if not (rank and given and all(type(axis) is int for axis in given)):
        return None
    if call.name == "permute":
        return [axis % rank for axis in given]
    order[given[0]], order[given[1]] = order[given[1]], order[given[0]]
    return order


def is_reshape(node: Any) -> bool:
    """Whether it has its input's elements in their order."""
    call = read(node)
    if call.name == "getitem" and is_tensor(call.input):
        (index,) = call.arguments["rest"]
        parts = index if isinstance(index, tuple) else (index,)
        return all(part is None or part is Ellipsis or part == slice(None) for part in parts)
    names = "view", "reshape", "flatten", "unflatten", "squeeze", "unsqueeze"
    return call.name in names and is_tensor(call.input) and value(node).dtype is value(call.input).dtype


_ARITHMETIC = {"add", "sub", "rsub", "mul", "div", "neg", "cast", "contiguous", "reciprocal"}


def names_before(root: Node, depth: int = 6) -> set[str]:
    """The ops that plain arithmetic leads back to. A recogniser looks here first, as trying its patterns is slow."""
    names = {name := read(root).name}
    if name in _ARITHMETIC and depth:
        for node in root.all_input_nodes:
            if len(node.users) == 1 or read(node).name not in _ARITHMETIC:
                names |= names_before(node, depth - 1)
    return names
