"""NVRTC, which builds the CUDA kernels. CUDA builds of torch bring it, and the kernels need no headers."""

import functools
from collections.abc import Sequence
from typing import Any

from hpex_hidet._runtime.program import CompileError

HOW_TO_INSTALL = "CUDA builds of torch bring it; otherwise run `pip install nvidia-cuda-nvrtc`."


class Rejected(CompileError):
    """NVRTC works, and will not have this source."""


def _call(name: str, *arguments: Any) -> Any:
    from cuda.bindings import nvrtc

    status, *results = getattr(nvrtc, name)(*arguments)
    if status:
        raise CompileError(f"{name} failed with {status.name}")
    return results[0] if len(results) == 1 else results


@functools.cache
def release() -> tuple[int, int]:
    try:
        major, minor = _call("nvrtcVersion")
    except (ImportError, OSError, RuntimeError) as error:
        raise CompileError(f"Cannot load NVRTC, the CUDA compiler. {HOW_TO_INSTALL}") from error
    return major, minor


def version() -> str:
    return "NVRTC {}.{}".format(*release())


def generation_for(gpu: int) -> int | None:
    """What to compile for. A cubin also runs on the later GPUs of its major version: 120's on 121."""
    return max((own for own in _call("nvrtcGetSupportedArchs") if own // 10 == gpu // 10 and own <= gpu), default=None)


def _fetch(program: Any, what: str) -> bytes:
    buffer = bytearray(_call(f"nvrtcGet{what}Size", program))
    _call(f"nvrtcGet{what}", program, buffer)
    return bytes(buffer)


def _log(program: Any) -> str:
    return _fetch(program, "ProgramLog").rstrip(b"\0").decode(errors="replace")


def compile_source(source: str, flags: Sequence[str], output: str = "CUBIN") -> tuple[bytes, str]:
    """The cubin (or with `output="PTX"` the PTX), and the log."""
    compiler = version()
    program = _call("nvrtcCreateProgram", source.encode(), b"kernel.cu", 0, [], [])
    try:
        _call("nvrtcCompileProgram", program, len(flags), [flag.encode() for flag in flags])
        return _fetch(program, output), _log(program)
    except CompileError as error:
        failure = Rejected if str(error).endswith("NVRTC_ERROR_COMPILATION") else CompileError
        raise failure(f"{compiler}: {error}\n{_log(program)[:4000]}") from None
    finally:
        _call("nvrtcDestroyProgram", program)
