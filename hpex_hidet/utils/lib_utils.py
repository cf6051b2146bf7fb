"""Where Gaudi's C++ extensions find its headers and libraries. There are none here."""

from typing import NoReturn

__all__ = ["get_include_dir", "get_lib_dir"]


def _refuse(what: str) -> NoReturn:
    raise NotImplementedError(
        f"hpex_hidet has no Gaudi {what}: a C++ or TPC extension for Gaudi cannot be built for a GPU or a CPU. "
        "Write the op in PyTorch or as a CUDA extension."
    )


def get_include_dir() -> NoReturn:
    _refuse("headers")


def get_lib_dir() -> NoReturn:
    _refuse("libraries")
