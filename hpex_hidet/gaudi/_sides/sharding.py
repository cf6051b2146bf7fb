"""FSDP and DTensor move tensors to a mesh of cards. They would take it for a mesh of hosts, and find them there."""

import functools
from collections.abc import Callable
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._runtime.sides import CARD, CARD_NAME
from hpex_hidet.gaudi._patches.replacing import Function, assign, patch_on_import


def _is_on_host(tensor: Tensor) -> bool:
    return type(tensor) in (Tensor, torch.nn.Parameter) and tensor.is_cpu and tensor.device is not CARD


def _default_mesh(original: Function) -> Function:
    return lambda device_type, **options: original(CARD_NAME if device_type == "cpu" else device_type, **options)


def _device_of_mesh(original: Function) -> Function:
    return lambda mesh: CARD if mesh.device_type is CARD_NAME else original(mesh)


def _moving_states(original: Function) -> Function:
    def wrapper(params: list[Tensor], buffers: list[Tensor], device: torch.device) -> None:
        for tensor in filter(_is_on_host, (*params, *buffers) if device is CARD else ()):
            tensor.data = tensor.data.to(CARD)
        original(params, buffers, device)

    return wrapper


def _distributing(original: Function) -> Function:
    def wrapper(tensor: Tensor, device_mesh: Any = None, *arguments: Any, **keywords: Any) -> Any:
        if device_mesh is not None and device_mesh.device_type is CARD_NAME and _is_on_host(tensor) and tensor.is_leaf:
            tensor = tensor.detach().to(CARD).requires_grad_(tensor.requires_grad)
        return original(tensor, device_mesh, *arguments, **keywords)

    return wrapper


def _replace(module: ModuleType, name: str, make_wrapper: Callable[[Function], Function]) -> None:
    """`wrap` needs dynamo, which may be half imported, as it imports these modules."""
    original = getattr(module, name)
    assign(module, name, functools.update_wrapper(make_wrapper(original), original))


def _patch_fsdp(module: ModuleType) -> None:
    _replace(module, "init_device_mesh", _default_mesh)
    _replace(module, "_get_device_from_mesh", _device_of_mesh)
    _replace(module, "_move_states_to_device", _moving_states)


def _patch_dtensor(module: ModuleType) -> None:
    _replace(module, "distribute_tensor", _distributing)


def install() -> None:
    patch_on_import("torch.distributed.fsdp._fully_shard._fsdp_init", _patch_fsdp)
    patch_on_import("torch.distributed.tensor._api", _patch_dtensor)
