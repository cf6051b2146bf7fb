"""One call's arguments: the key that says which graph serves it, and the tensors that the graph takes."""

from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._runtime import sides
from hpex_hidet.hpu.graphs._tape import Layout, NotCapturableError, is_plain, storage_key
from hpex_hidet.hpu.graphs._trees import Tree


def _function_modes() -> tuple[tuple[type, str], ...]:
    """The default device is one."""
    modes = torch.overrides._get_current_function_mode_stack()
    return tuple((type(mode), str(getattr(mode, "device", ""))) for mode in modes)


def _modes() -> Hashable:
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
        sides.autocast.dtypes,
        torch.is_autocast_enabled("cuda") and torch.get_autocast_dtype("cuda"),
        torch.get_default_dtype(),
        torch._C._get_deterministic_algorithms(),
        torch._C._get_fp32_precision_getter("cuda", "matmul"),
        torch._C._get_fp32_precision_getter("cuda", "conv"),
        torch._C._get_fp32_precision_getter("mkldnn", "matmul"),
        torch._C._get_math_sdp_enabled(),
        torch._C._get_flash_sdp_enabled(),
        torch._C._get_mem_efficient_sdp_enabled(),
        torch._C._get_cudnn_sdp_enabled(),
        torch._C._get_cudnn_enabled(),
        torch._C._get_mkldnn_enabled(),
        torch.backends.mha.get_fastpath_enabled(),
        torch._C._len_torch_function_stack() and _function_modes(),
    )


class Arguments:
    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        self.tree = Tree((args, tuple(kwargs.values())))
        self.tensors = self.tree.tensors
        self._first_on_storage: dict[int, Tensor] = {}
        self.key: Hashable = self.tree.outline, tuple(kwargs), tuple(map(self._describe, self.tensors)), _modes()

    def _describe(self, t: Tensor) -> Hashable:
        if not is_plain(t) or t.is_conj() or t.is_neg():
            raise NotCapturableError(f"it is given a {type(t).__name__} that is not a plain dense tensor")
        first, overlap = self._first_on_storage.setdefault(storage_key(t), t), None
        if first is not t:
            number = next(number for number, other in enumerate(self.tensors) if other is first)
            overlap = number, Layout.of(t).first_byte - Layout.of(first).first_byte
        return t.shape, t.stride(), t.dtype, t.device, t.requires_grad, overlap

    def by_storage(self) -> list[list[int]]:
        """The tensors' numbers, grouped by storage, each group from its lowest address up."""
        groups: dict[int, list[int]] = {}
        for number in sorted(range(len(self.tensors)), key=lambda n: Layout.of(self.tensors[n]).first_byte):
            groups.setdefault(storage_key(self.tensors[number]), []).append(number)
        return list(groups.values())

    def are_unchanged(self) -> bool:
        """Whether each container and tensor is as it was. The tensors' values may differ."""
        now = Arguments(self.args, self.kwargs)
        return now.key == self.key and list(map(id, now.tree.objects)) == list(map(id, self.tree.objects))
