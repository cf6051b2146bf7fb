"""One call's arguments: the key that says which graph serves it, and the tensors that the graph takes."""

import functools
from collections.abc import Hashable
from typing import Any

import torch
from torch import Tensor

from hpex_hidet._runtime import sides
from hpex_hidet.hpu.graphs._native.library import library
from hpex_hidet.hpu.graphs._tape import Layout, NotCapturableError, is_plain, storage_key
from hpex_hidet.hpu.graphs._trees import Tree, role_of

_has_fast_attention, _count_function_modes = torch.backends.mha.get_fastpath_enabled, torch._C._len_torch_function_stack


def _function_modes() -> tuple[tuple[type, str], ...]:
    """The default device is one."""
    modes = torch.overrides._get_current_function_mode_stack()
    return tuple((type(mode), str(getattr(mode, "device", ""))) for mode in modes)


def _native_modes() -> Hashable:
    """`key.h` reads the same."""
    return (
        torch.is_grad_enabled(),
        torch.is_inference_mode_enabled(),
        torch.is_autocast_enabled("cpu") and torch.get_autocast_dtype("cpu"),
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
    )


class Arguments:
    """`objects` are the tensors and the containers among them, in the order in which a result's outline counts them."""

    tensors: list[Tensor]
    objects: list[object]

    def __init__(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> None:
        self.args, self.kwargs = args, kwargs
        native = library()
        taken_apart = native and native.take_apart((args, kwargs, role_of))
        key, self.tensors, self.objects = taken_apart or self._taken_apart_in_python()
        self.key: Hashable = (
            key,
            sides.are_apart and (sides.autocast.dtypes, *[tensor.device for tensor in self.tensors]),
            _has_fast_attention(),
            _count_function_modes() and _function_modes(),
        )

    @functools.cached_property
    def tree(self) -> Tree:
        return Tree((self.args, tuple(self.kwargs.values())))

    def _taken_apart_in_python(self) -> tuple[Hashable, list[Tensor], list[object]]:
        tree, self._first_on_storage = self.tree, dict[int, Tensor]()
        key = tree.outline, tuple(self.kwargs), tuple(map(self._describe, tree.tensors)), _native_modes()
        return key, tree.tensors, tree.objects

    def _describe(self, t: Tensor) -> Hashable:
        if not is_plain(t) or t.is_conj() or t.is_neg():
            raise NotCapturableError(f"it is given a {type(t).__name__} that is not a plain dense tensor")
        first, overlap = self._first_on_storage.setdefault(storage_key(t), t), None
        if first is not t:
            number = next(number for number, other in enumerate(self.tree.tensors) if other is first)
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
        return now.key == self.key and list(map(id, now.objects)) == list(map(id, self.tree.objects))
