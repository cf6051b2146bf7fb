"""A parameter that holds 8-bit or 4-bit codes, and reads as the float matrix that they stand for.

So a model's own code may ask for its dtype, tie it or multiply by it. Linear layers and embeddings use the codes as
they are, and any other op gets a wide copy for that call.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_leaves, tree_map_only

from hpex_hidet._ops._core.autocast import autocast_dtype
from hpex_hidet._ops._core.checks import FLOATS
from hpex_hidet._ops.quantized_linear import quantized_linear_op
from hpex_hidet.functional import QuantizedWeight, dequantize_weight, quantize_weight
from hpex_hidet.integrations.transformers import _blocks
from hpex_hidet.integrations.transformers._modules import is_plain

_aten = torch.ops.aten
_LEAVE_TORCH = Tensor.numpy, Tensor.tolist, Tensor.__array__  # they reach no op


class SmallWeight(Tensor):
    codes: Tensor
    scales: Tensor
    features: tuple[int, int]
    """The outputs and the inputs."""
    is_transposed: bool
    """Whether it reads as `[inputs, outputs]`, as a `Conv1D` has it."""

    def __new__(cls, packed: QuantizedWeight, is_transposed: bool, dtype: torch.dtype) -> "SmallWeight":
        shape = packed[2:][::-1] if is_transposed else packed[2:]
        return Tensor._make_wrapper_subclass(cls, shape, dtype=dtype, device=packed.codes.device)

    def __init__(self, packed: QuantizedWeight, is_transposed: bool, dtype: torch.dtype) -> None:
        self.codes, self.scales, self.is_transposed = packed.codes, packed.scales, is_transposed
        self.features = packed.out_features, packed.in_features

    def packed(self) -> QuantizedWeight:
        return QuantizedWeight(self.codes, self.scales, *self.features)

    def width(self) -> str:
        return f"int{self.codes.shape[2]}"

    def widened(self) -> Tensor:
        matrix = dequantize_weight(self.packed(), dtype=self.dtype if self.dtype in FLOATS else torch.float32)
        return (matrix.mT if self.is_transposed else matrix).contiguous().to(self.dtype)

    def _with(self, codes: Tensor, scales: Tensor, dtype: torch.dtype | None = None) -> "SmallWeight":
        return SmallWeight(QuantizedWeight(codes, scales, *self.features), self.is_transposed, dtype or self.dtype)

    def _is_like(self, other: object) -> bool:
        if not isinstance(other, SmallWeight):
            return False
        return (other.features, other.is_transposed, other.width()) == (self.features, self.is_transposed, self.width())

    @classmethod
    def __torch_function__(cls, function: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        """Calls that are served here reach a graph's tape as ops on plain tensors."""
        kwargs = kwargs or {}
        if function is Tensor.__setitem__ and isinstance(args[0], SmallWeight):
            _refuse_change()
        if function in _LEAVE_TORCH and isinstance(args[0], SmallWeight):
            args = args[0].widened(), *args[1:]
        serve = _linear if function is nn.functional.linear else _rows if function is nn.functional.embedding else None
        if serve and (result := serve(*args, **kwargs)) is not None:
            return result
        with torch._C.DisableTorchFunctionSubclass():
            return function(*args, **kwargs)

    @classmethod
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs, first = kwargs or {}, args[0]
        if op is _aten.copy_.default and isinstance(first, SmallWeight) and first._is_like(args[1]):
            first.codes.copy_(args[1].codes)
            first.scales.copy_(args[1].scales)
            return first
        if _writes_a_small_weight(op, args, kwargs):
            _refuse_change()
        # Torch gives a view its base's version counter, which a tensor made in inference mode cannot take.
        with torch.inference_mode(first.is_inference() if op.is_view else torch.is_inference_mode_enabled()):
            if op is _aten.detach.default:
                return first._with(first.codes, first.scales)
            if op is _aten._to_copy.default and (kwargs.get("dtype") or first.dtype).is_floating_point:
                device = kwargs.get("device") or first.codes.device
                codes, scales = (part.to(device, copy=True) for part in (first.codes, first.scales))
                return first._with(codes, scales, kwargs.get("dtype"))
            with torch.no_grad():
                if (parts := op.decompose(*args, **kwargs)) is not NotImplemented:  # as `to` comes in inference mode
                    return parts
                args, kwargs = tree_map_only(SmallWeight, SmallWeight.widened, (args, kwargs))
                return op(*args, **kwargs)

    def __tensor_flatten__(self) -> tuple[list[str], Any]:
        return ["codes", "scales"], (self.features, self.is_transposed, self.dtype)

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], form: Any, size: object, stride: object) -> "SmallWeight":
        return SmallWeight(QuantizedWeight(parts["codes"], parts["scales"], *form[0]), *form[1:])

    def _stable_hash_for_caching(self) -> str:
        """All that a compiled graph depends on. Without it the compiler warns."""
        return repr((self, self.is_transposed, self.requires_grad, self.codes.stride(), self.scales.stride()))

    # Torch would do the rest on the wrapper's own storage, which is empty.

    @property
    def data(self) -> Tensor:
        return self.detach()

    @data.setter
    def data(self, other: Any) -> None:
        if not self._is_like(other):
            _refuse_change()
        vars(torch._C.TensorBase)["data"].__set__(self, other)
        self.codes, self.scales = other.codes, other.scales

    @property
    def nbytes(self) -> int:  # type: ignore[override]
        return self.codes.nbytes + self.scales.nbytes

    def element_size(self) -> float:  # type: ignore[override]
        """A fraction, so that `get_memory_footprint` is right."""
        return self.nbytes / max(self.numel(), 1)

    def share_memory_(self) -> "SmallWeight":
        self.codes.share_memory_()
        self.scales.share_memory_()
        return self

    def __deepcopy__(self, memo: dict[int, Any]) -> Tensor:
        copy = self._with(self.codes.clone(), self.scales.clone())
        return nn.Parameter(copy, self.requires_grad) if isinstance(self, nn.Parameter) else copy

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        form = self.features, self.is_transposed, self.dtype, self.requires_grad
        return arrival, (_blocks.VERSION, _blocks.to_blocks(self.packed()), *form)

    def __repr__(self) -> str:  # type: ignore[override]
        return f"SmallWeight({self.width()}, shape={list(self.shape)}, dtype={self.dtype}, device='{self.device}')"


def quantized(name: str, wide: Tensor, is_transposed: bool, width: str) -> QuantizedWeight:
    try:
        return quantize_weight(wide.mT if is_transposed else wide, int(width.removeprefix("int")))
    except ValueError as error:
        raise ValueError(str(error).replace("weight", name, 1)) from None


def arrival(version: int, *saved: Any) -> Tensor:
    """Pickles of small weights name this function."""
    _blocks.check_version(version)
    blocks, features, is_transposed, dtype, requires_grad = saved
    weight = SmallWeight(_blocks.from_blocks("a pickled weight", blocks, *features), is_transposed, dtype)
    return nn.Parameter(weight, requires_grad)


def _refuse_change() -> NoReturn:
    raise RuntimeError(
        "small weights cannot be trained, resized, merged into or otherwise changed. Make the change before "
        "patch(model, weights=...), or after unpatch(model)"
    )


def _writes_a_small_weight(op: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> bool:
    declared = op._schema.arguments
    given = dict(zip((one.name for one in declared), args, strict=False)) | kwargs
    written = [given.get(one.name) for one in declared if one.alias_info and one.alias_info.is_write]
    return any(isinstance(leaf, SmallWeight) for leaf in tree_leaves(written))


class _Product(torch.autograd.Function):
    """A gradient passes through a frozen weight, so that adapters can be trained."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: SmallWeight, bias: Tensor | None) -> Tensor:
        ctx.save_for_backward(weight.codes, weight.scales)
        ctx.features = weight.features
        return quantized_linear_op(x, weight.codes, weight.scales, bias, weight.features[0])

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor | None, ...]:
        needs_dx, needs_dweight, needs_dbias = ctx.needs_input_grad
        if needs_dweight:
            raise RuntimeError(
                "small weights are for inference and cannot be trained. Train before patch(model, weights=...), or "
                "freeze them with model.requires_grad_(False) and train adapters"
            )
        weight = QuantizedWeight(*ctx.saved_tensors, *ctx.features)
        dx = grad @ dequantize_weight(weight, dtype=grad.dtype) if needs_dx else None
        return dx, None, grad.reshape(-1, grad.shape[-1]).sum(0) if needs_dbias else None


def product(x: Any, weight: SmallWeight, bias: Any) -> Tensor | None:
    """The layer's result. None for a call that is torch's to make, or to refuse."""
    if not (is_plain(x) and (bias is None or is_plain(bias)) and x.shape[-1:] == weight.features[1:]):
        return None
    if dtype := autocast_dtype(x):
        x, bias = x.to(dtype), None if bias is None else bias.to(dtype)
    if torch.is_grad_enabled() and (
        x.requires_grad or weight.requires_grad or (bias is not None and bias.requires_grad)
    ):
        return _Product.apply(x, weight, bias)
    return quantized_linear_op(x, weight.codes, weight.scales, bias, weight.features[0])


def _is_upright(weight: Any) -> bool:
    return isinstance(weight, SmallWeight) and not weight.is_transposed


def _linear(input: Tensor, weight: Any, bias: Tensor | None = None) -> Tensor | None:
    return product(input, weight, bias) if _is_upright(weight) else None


def _rows(input: Tensor, weight: Any, padding_idx: Any = None, max_norm: Any = None, **others: Any) -> Tensor | None:
    """The padding and the other arguments bear only on the weight's gradient."""
    if not _is_upright(weight) or max_norm is not None or weight.dtype not in FLOATS:
        return None
    return dequantize_weight(weight.packed(), input, weight.dtype)
