"""Gaudi's switches. Most steer its graph compiler, and change no result there; here they have nothing to steer."""

import os
import warnings

import torch

from hpex_hidet._runtime import settings

_dynamic_shapes: bool | None = None


def enable_dynamic_shape() -> None:
    """Only sets what `get_dynamic_shape_status` says: our kernels always take sizes at run time."""
    global _dynamic_shapes
    _dynamic_shapes = True


def disable_dynamic_shape() -> None:
    global _dynamic_shapes
    _dynamic_shapes = False


def get_dynamic_shape_status() -> bool:
    """What was last set, or else what `PT_HPU_ENABLE_REFINE_DYNAMIC_SHAPES` says."""
    return settings.gaudi_flag("PT_HPU_ENABLE_REFINE_DYNAMIC_SHAPES") if _dynamic_shapes is None else _dynamic_shapes


def setDeterministic(val: bool) -> None:
    """Turns on torch's deterministic algorithms. An op that has none warns, and does not raise."""
    warnings.warn("setDeterministic is deprecated: use torch.use_deterministic_algorithms", FutureWarning, stacklevel=2)
    torch.use_deterministic_algorithms(bool(val), warn_only=bool(val))


def getDeterministic() -> bool:
    message = "getDeterministic is deprecated: use torch.are_deterministic_algorithms_enabled"
    warnings.warn(message, FutureWarning, stacklevel=2)
    return torch.are_deterministic_algorithms_enabled()


def enable_inference_mode() -> None:
    """Has no meaning here. It is not `torch.inference_mode`: gradients still flow, as on a Gaudi."""


def disable_inference_mode() -> None:
    """Has no meaning here."""


def enable_quantization() -> None:
    """Has no meaning here, and quantizes nothing."""


def disable_quantization() -> None:
    """Has no meaning here."""


def enable_matmul3d_2d_reshape() -> None:
    """Has no meaning here: torch folds a batch into one matmul by itself."""


def disable_matmul3d_2d_reshape() -> None:
    """Has no meaning here."""


def enable_optim_output_sif() -> None:
    """Has no meaning here: no pass infers the shapes of a graph."""


def disable_optim_output_sif() -> None:
    """Has no meaning here."""


def enable_const_section_serialization(path: str | os.PathLike[str], clear_path: bool, use_compression: bool) -> None:
    """Has no meaning here: weights are never compiled into a program. `path` is neither written nor cleared."""


def disable_const_section_serialization() -> None:
    """Has no meaning here."""
