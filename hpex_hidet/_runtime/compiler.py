"""From a kernel to its binary: the cache first, else Hidet and then the target's compiler."""

import dataclasses
import functools
import glob
import hashlib
import platform
import re
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import _hpex_kernels
from _hpex_kernels.kernel import Kernel, Target
from hpex_hidet._runtime import cache, cxx, events, nvrtc
from hpex_hidet._runtime.events import Build
from hpex_hidet._runtime.lowering import client
from hpex_hidet._runtime.program import Program

_AVX2 = ("-O2", "-fopenmp", "-ffp-contract=fast", "-fno-trapping-math", "-march=haswell", "-mtune=skylake")
_AVX512 = (*_AVX2, "-mavx512f", "-mavx512bw", "-mavx512vl", "-mavx512dq", "-mprefer-vector-width=512")
_CPU_FLAGS = {"avx2": _AVX2, "avx512": _AVX512, "avx512_bf16": (*_AVX512, "-mavx512bf16")}
_EMULATOR_FLAGS = ("-O0", "-fsanitize=bounds,alignment", "-fsanitize-undefined-trap-on-error")
# Each access to memory becomes a call, which the emulator answers. That is slow, so only sm_90a's programs are watched.
_WATCHED_FLAGS = (*_EMULATOR_FLAGS, "-fsanitize=kernel-address", "--param=asan-instrumentation-with-call-threshold=0")

# Users write loops over single elements, for g++ to vectorise. It cannot once it has sunk a load into a branch, and
# a call to memcpy would slow the short loops. Their hashes overflow, and their tensors may be views as other dtypes.
_USERS_CPU_FLAGS = ("-O3", "-fno-tree-sink", "-fno-tree-loop-distribute-patterns", "-fwrapv", "-fno-strict-aliasing")


@dataclasses.dataclass(frozen=True, eq=False)
class UserKernel(Kernel[Any, Any]):
    """A user's kernel, for one problem and target. It closes over their state, so it is lowered in their process."""

    lower: Callable[[Any, Any], Program]
    """From a problem and a schedule to the source."""
    version: str


def flags(target: Target) -> tuple[str, ...]:
    if target.kind == "cuda":
        # A cubin for the exact device runs on any driver of NVRTC's major version, which PTX would not.
        return (f"--gpu-architecture={target.arch}", "--std=c++17", "--ptxas-options=-v", "-w")
    if target.kind == "emulator":
        return _WATCHED_FLAGS if target.is_hopper else _EMULATOR_FLAGS
    return _CPU_FLAGS[target.arch]


@functools.cache
def _sources_in(folder: Path, pattern: str, for_others: tuple[str, ...]) -> list[tuple[tuple[str, ...], bytes]]:
    """By path. They are read once for all families, as this comes before a process's first result."""
    names = (name for name in glob.glob(pattern, root_dir=folder, recursive=True) if name.endswith((".py", ".h")))  # noqa: PTH207
    ours = (name for name in names if not any(part.startswith(for_others) for part in name.split("/")))
    return [((file := folder / name).parts, file.read_bytes()) for name in ours]


@functools.cache
def sources_digest(family: str, target: Target) -> str:
    """Covers every file that can shape the family's programs. `worker.py` pins Hidet's version."""
    kernels, runtime = Path(_hpex_kernels.__file__).parent, Path(__file__).parent
    for_others = ("cuda", "hopper") if target.is_cpu else ("cpu",) if target.is_hopper else ("cpu", "hopper")
    emulator = [runtime / "emulator"] if target.kind == "emulator" else []
    folders = kernels / "lib", kernels / family, runtime / "lowering", *emulator
    files = [file for folder in folders for file in _sources_in(folder, "**/*.*", for_others)]
    files += _sources_in(kernels, "*.py", ())
    return hashlib.sha256(b"\0".join(source for _, source in sorted(files))).hexdigest()


def cache_key(name: str, family: str, target: Target, description: str) -> str:
    # A library from any g++ loads beside the same libc, so a warm cache needs no compiler.
    compiler = nvrtc.version() if target.kind == "cuda" else (cxx.command(), platform.libc_ver())
    ingredients = repr((sources_digest(family, target), compiler, flags(target), description))
    return f"{name}-{target.kind}-{target.arch}-{hashlib.sha256(ingredients.encode()).hexdigest()[:24]}"


def _with_binary(program: Program, target: Target, options: tuple[str, ...]) -> Program:
    if target.kind != "cuda":
        binary, log = cxx.compile_library(program.source, options, cxx.KERNEL_LIBRARIES)
        return dataclasses.replace(program, binary=binary, log=log)
    binary, log = nvrtc.compile_source(source := program.source, options)
    if re.search(r"[1-9]\d* bytes spill", log):
        # Unless it is told how many blocks must fit, ptxas may spill a few bytes to make room for one more.
        binary, log = nvrtc.compile_source(source := re.sub(r"(__launch_bounds__\(\d+)\)", r"\1, 1)", source), options)
    return dataclasses.replace(program, source=source, binary=binary, log=log)


def from_source(name: str, program: Program, target: Target) -> tuple[Program, bool]:
    """Compiles a user's program, which is cached under its own text. Also says whether the cache lacked it."""
    options = (*flags(target), *(_USERS_CPU_FLAGS if target.is_cpu else ()))
    key = cache_key(name, "lib", target, repr((program, options)))
    if found := cache.read(key):
        return found, False
    program = _with_binary(program, target, options)
    cache.write(key, program, f"the user's kernel {name}")
    return program, True


def key_of(build: Build) -> str:
    """For one of our own programs."""
    return cache_key(build.kernel.name, build.kernel.family, build.target, build.description)


def _from_builder(build: Build) -> tuple[Program, bool]:
    target, key = build.target, key_of(build)
    if program := cache.read(key):
        return program, False
    program = client.lower(build.kernel.builder(target), build.problem, build.schedule, target)
    program = _with_binary(program, target, flags(target))
    cache.write(key, program, build.description)
    return program, True


def compiled(build: Build) -> Program:
    kernel, started = build.kernel, time.perf_counter()
    if isinstance(kernel, UserKernel):
        program, is_new = from_source(kernel.name, kernel.lower(build.problem, build.schedule), build.target)
    else:
        program, is_new = _from_builder(build)
    if is_new:
        events.publish(events.Compiled(build, time.perf_counter() - started))
    return program
