"""Gaudi marks weights as constant so that its compiler may build them into a graph.

Our kernels read weights where they lie, so marking has no meaning here, and a marked weight may still change.
"""

from typing import Any

from torch import nn

from hpex_hidet.hpu._arguments import check_module

__all__ = ["hpu_inference_initialize", "hpu_initialize"]


def _mark_params_as_const(
    model: nn.Module | None = None,
    mark_scales: bool = False,
    mark_non_scales: bool = False,
    console_prints: bool = False,
    *,
    only_scales: bool = False,
) -> None:
    check_module("model", model, optional=True)


def _check_params_as_const(
    model: nn.Module | None = None,
    mark_scales: bool = False,
    mark_non_scales: bool = False,
    *,
    only_scales: bool = False,
) -> None:
    check_module("model", model, optional=True)


def hpu_initialize(
    model: nn.Module | None = None,
    mark_only_scales_as_const: bool = False,
    optimizer: Any = None,
    args: Any = None,
    *,
    mark_scales: bool = True,
    mark_non_scales: bool = True,
) -> None:
    """Leaves the model as it is. The two keywords come from later Gaudi releases, and optimum-habana passes them."""
    check_module("model", model, optional=True)


hpu_inference_initialize = hpu_initialize
