"""The environment variables."""

import os
import sys
from pathlib import Path


def choice(variable: str, allowed: tuple[str, ...]) -> str | None:
    """The variable's value in lower case, or None if it is unset or empty."""
    value = os.environ.get(variable, "").strip().lower()
    if value and value not in allowed:
        raise ValueError(f"{variable} must be one of {', '.join(allowed)}, got {os.environ[variable]!r}")
    return value or None


def strict() -> bool:
    return choice("HPEX_HIDET_STRICT", ("0", "1", "false", "true")) in ("1", "true")


def torch_ops() -> str:
    """The ops that the user sends to PyTorch, as they wrote them."""
    return os.environ.get("HPEX_HIDET_TORCH_OPS", "")


def gaudi_flag(variable: str) -> bool:
    """One of Gaudi's variables, where anything but a word for "yes" means no."""
    return os.environ.get(variable, "").strip().lower() in ("1", "y", "yes", "t", "true", "on")


def chosen_arch() -> str | None:
    return choice("HPEX_HIDET_ARCH", ("sm_80", "sm_90", "sm_90a"))


def emulated_arch() -> str | None:
    """The architecture whose CUDA programs run on CPU tensors, if the emulator is on."""
    if choice("HPEX_HIDET_BACKEND", ("auto", "emulator")) != "emulator":
        return None
    return chosen_arch() or "sm_90"


def for_a_child(**variables: str) -> dict[str, str]:
    """The environment of another Python, run with `-P`, that must import what this one does."""
    return {**os.environ, **variables, "PYTHONPATH": os.pathsep.join(filter(None, sys.path))}


def cache_folder() -> Path:
    base = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = Path(os.environ.get("HPEX_HIDET_CACHE") or f"{base}/hpex_hidet")
    try:
        return folder.expanduser()
    except RuntimeError:  # a user with no home, as in a container, who then gets the warning of an unwritable cache
        return Path("/nonexistent", *folder.parts[1:])
