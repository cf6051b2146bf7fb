"""Folding each batch norm into the convolution before it, for inference."""

import copy
import inspect
import itertools
import warnings
from collections import Counter
from collections.abc import Iterator

import torch
from torch import fx, nn
from torch.nn.utils.fusion import fuse_conv_bn_weights

_NORM_AFTER: dict[type, type] = {nn.Conv1d: nn.BatchNorm1d, nn.Conv2d: nn.BatchNorm2d, nn.Conv3d: nn.BatchNorm3d}
_TYPE_TESTS = {"isinstance", "is_tensor", "hasattr"}


def _has_hooks(module: nn.Module) -> bool:
    return bool(module._forward_hooks or module._forward_pre_hooks)


def _trace(model: nn.Module) -> fx.Graph:
    for parameter in inspect.signature(model.forward).parameters.values():
        # A trace follows one path, and does not notice a test such as `mask is None`.
        if parameter.default is not parameter.empty or parameter.kind is parameter.VAR_KEYWORD:
            raise TypeError(f"its forward has an optional argument, {parameter.name}")
    if "forward" in vars(model):
        raise TypeError("its forward has been replaced")
    for name, module in model.named_modules():
        if _has_hooks(module) and module._modules:  # the trace would call them with its proxies
            raise TypeError(f"{name or 'it'} has hooks")
        # A proxy is no tensor, so the trace would take the other branch and not say so.
        code = getattr(inspect.unwrap(module.forward), "__code__", None)
        if code and not fx.Tracer().is_leaf_module(module, name) and not _TYPE_TESTS.isdisjoint(code.co_names):
            raise TypeError(f"the forward of {name or 'the model'} tests a type")
    # Tracing runs `forward`, which may write to the modules. The copy shares their tensors.
    tensors = {id(tensor): tensor for tensor in itertools.chain(model.parameters(), model.buffers())}
    return fx.Tracer().trace(copy.deepcopy(model, tensors))


def _single_calls(model: nn.Module, graph: fx.Graph) -> dict[fx.Node, nn.Module]:
    """The calls of those modules that have one name, no hooks, and no other use."""
    names = Counter(id(module) for _, module in model.named_modules(remove_duplicate=False))
    calls = {node: str(node.target) for node in graph.nodes if node.op == "call_module"}
    uses = Counter(calls.values())
    uses.update(str(node.target).rpartition(".")[0] for node in graph.nodes if node.op == "get_attr")
    modules = {node: model.get_submodule(name) for node, name in calls.items() if uses[name] == 1}
    return {node: module for node, module in modules.items() if names[id(module)] == 1 and not _has_hooks(module)}


def _pairs(model: nn.Module, graph: fx.Graph) -> Iterator[tuple[nn.Module, str]]:
    """Each convolution whose result goes only to a batch norm with fixed statistics, and that norm's name."""
    calls = _single_calls(model, graph)
    for node, conv in calls.items():
        if type(conv) in _NORM_AFTER and len(node.users) == 1:
            (user,) = node.users
            norm = calls.get(user)
            if norm is None or type(norm) is not _NORM_AFTER[type(conv)]:
                continue
            if not norm.training and norm.running_var is not None and norm.num_features == conv.out_channels:
                yield conv, str(user.target)


@torch.no_grad()
def _fold(conv: nn.Module, norm: nn.Module) -> None:
    """Gives the convolution new parameters, since the old may be tied to others. They are rounded once."""
    weight: torch.Tensor = conv.weight  # type: ignore[assignment]
    wide = torch.promote_types(weight.dtype, torch.float32)
    tensors = weight, conv.bias, norm.running_mean, norm.running_var, norm.weight, norm.bias
    *first, scale, shift = (None if tensor is None else tensor.to(wide) for tensor in tensors)
    folded = fuse_conv_bn_weights(*first, norm.eps, scale, shift)  # type: ignore
    conv.weight, conv.bias = (nn.Parameter(tensor.to(weight.dtype), weight.requires_grad) for tensor in folded)


def fold_batch_norms(model: nn.Module) -> None:
    """Works in place, so the model keeps its class and its methods. A folded norm becomes `nn.Identity`."""
    kinds = {type(module) for module in model.modules()}
    if not any(conv in kinds and norm in kinds for conv, norm in _NORM_AFTER.items()):
        return
    try:
        if model.training:
            raise ValueError("it is in training mode")
        graph = _trace(model)
    except Exception as error:  # a `forward` that is given proxies can raise anything
        warnings.warn(f"the batch norms of {type(model).__name__} are not folded: {error}", stacklevel=3)
        return
    for conv, norm_name in list(_pairs(model, graph)):
        _fold(conv, model.get_submodule(norm_name))
        model.set_submodule(norm_name, nn.Identity().eval())
