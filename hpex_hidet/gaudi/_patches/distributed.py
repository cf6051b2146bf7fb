"""Process groups, barriers, DDP and device meshes take "hpu", and the card's number as a Gaudi script knows it."""

import inspect
from typing import Any

import torch.distributed as dist
from torch.nn.parallel import DistributedDataParallel

import hpex_hidet.distributed  # noqa: F401  # registers the backend
from hpex_hidet._runtime import card
from hpex_hidet.gaudi._alias import is_the_card, names, real_type
from hpex_hidet.gaudi._patches.replacing import Function, assign, check, translate, wrap


def _real_backend(backend: Any) -> Any:
    """Torch would file the second half of "cpu:gloo,hpu:hccl" under a device that no tensor has."""
    if not isinstance(backend, str):
        return backend
    pairs = [pair.partition(":") for pair in backend.lower().split(",")]
    if not any(device in names and name in ("hccl", "nccl") for device, _, name in pairs):
        return backend
    if len(pairs) == 1 or not card.is_gpu():
        return "hccl"
    return ",".join("cuda:nccl" if device in names else f"{device}:{name}" for device, _, name in pairs)


def _creating_a_group(default_backend: str | None) -> Function:
    def translating(original: Function) -> Function:
        signature = inspect.signature(original)

        def wrapper(*arguments: Any, **keywords: Any) -> Any:
            call = signature.bind(*arguments, **keywords)
            backend = call.arguments["backend"] = _real_backend(call.arguments.get("backend")) or default_backend
            if is_the_card(call.arguments.get("device_id")):
                call.arguments["device_id"] = card.device() if backend == "hccl" and card.is_gpu() else None
            return original(*call.args, **call.kwargs)

        return wrapper

    return translating


def _is_just_the_card(device_ids: Any) -> bool:
    """None is what `torch.cuda.current_device()` returns once a Gaudi script has overwritten it."""
    is_list = isinstance(device_ids, list | tuple)
    return is_list and len(device_ids) == 1 and (device_ids[0] is None or is_the_card(device_ids[0]))


def _real_ids(device_ids: Any) -> Any:
    if not _is_just_the_card(device_ids):
        return device_ids
    return [card.device().index] if card.is_gpu() else None


def _real_id(device: Any) -> Any:
    return card.device().index if is_the_card(device) else device


def _barrier(original: Function) -> Function:
    def wrapper(group: Any = None, async_op: bool = False, device_ids: Any = None, *more: Any, **keywords: Any) -> Any:
        is_member = isinstance(group or dist.group.WORLD, dist.ProcessGroup)
        if device_ids is None and is_member and dist.get_backend(group) == "hccl":
            device_ids = [0]  # or torch warns that it is guessing the GPU
        return original(group, async_op, _real_ids(device_ids), *more, **keywords)

    return wrapper


def _wrap_everywhere(name: str, make_wrapper: Function) -> None:
    wrap(dist.distributed_c10d, name, make_wrapper)
    wrapper = getattr(dist.distributed_c10d, name)
    for module in (dist, dist.device_mesh):
        if hasattr(module, name):
            assign(module, name, wrapper)


def install() -> None:
    if not dist.is_available():
        return
    barrier_parameters = list(inspect.signature(dist.barrier).parameters)
    check(barrier_parameters[:3] == ["group", "async_op", "device_ids"], "`barrier` takes `device_ids` third")
    _wrap_everywhere("init_process_group", _creating_a_group(default_backend="hccl"))
    _wrap_everywhere("new_group", _creating_a_group(default_backend=None))
    _wrap_everywhere("barrier", _barrier)
    translate(DistributedDataParallel, "__init__", "device_ids", _real_ids)
    translate(DistributedDataParallel, "__init__", "output_device", _real_id)
    translate(dist.device_mesh.DeviceMesh, "__init__", "device_type", real_type)
