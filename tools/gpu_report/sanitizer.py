"""Runs samples under NVIDIA's compute-sanitizer, which watches only our kernels."""

import faulthandler
import os
import re
import shutil
import sys
from pathlib import Path

import torch

from hpex_hidet._cases.case import Inputs
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._runtime import plans
from hpex_hidet._runtime.isolation import Finding
from tools.gpu_report import hopper, launches, ops, programs
from tools.gpu_report.hopper import FAMILIES

TOOLS = ("memcheck", "racecheck", "synccheck")  # initcheck would have to watch torch's kernels too
PLANTED = "a planted write out of bounds"

_OPTIONS = (
    *("--kernel-name", "kns=hidet_"),
    *("--error-exitcode", "86"),
    *("--target-processes", "application-only"),  # and not the compilers
    *("--report-api-errors", "no"),  # libraries probe the driver with calls that are meant to fail
    *("--launch-timeout", "120"),  # to import torch
    *("--print-limit", "20"),
)
_FINISHED = "every sample has run"


def executable() -> str | None:
    toolkit = Path(os.environ.get("CUDA_HOME") or "/usr/local/cuda", "bin")
    return shutil.which("compute-sanitizer") or shutil.which("compute-sanitizer", path=toolkit)


def _launch(subject: str, place: torch.device) -> None:
    if subject == PLANTED:
        launches.write_past_the_end(place)
    elif family := FAMILIES.get(subject):
        with plans.override(chooser=hopper.Chooser(family.kernel, turn=0)):
            for sample in family.small:
                ops.results(sample, sample.arguments(Inputs(place)))
    else:
        for sample in ALL_CASES[subject].samples:
            ops.results(sample, sample.arguments(Inputs(place)))


def serve(subject: str, device: str, seconds: str) -> None:
    """The side of the program that is watched."""
    faulthandler.dump_traceback_later(float(seconds), exit=True)
    _launch(subject, place := torch.device(device))
    if place.type == "cuda":
        torch.cuda.synchronize()
    print(_FINISHED)


def _verdict(subject: str, run: Finding) -> Finding:
    if "Device not supported" in run.data:
        return Finding("skipped", "compute-sanitizer does not support this device")
    if run.status == "hung":
        return Finding("hung", run.detail)
    if subject == PLANTED:
        is_found = "Invalid __global__ write" in run.data
        return Finding("passed") if is_found else Finding("failed", "it went unnoticed, so a clean run proves nothing")
    said = re.findall(r"^=+ (\S.*)", run.data, re.MULTILINE)[1:]  # after the banner
    detail = "; ".join(dict.fromkeys([*said[:2], *said[-1:]]))
    if run.status == "passed" and _FINISHED in run.data:
        return Finding("passed", detail)
    return Finding("failed", "; ".join(filter(None, [detail, run.detail])))


def watches(tool: str, subject: str, seconds: float, place: torch.device) -> Finding:
    """`subject` is an op, a family of sm_90a's schedules, or `PLANTED`."""
    program = sys.executable, "-P", "-c", f"import sys; from {__name__} import serve; serve(*sys.argv[1:])"
    command = [str(executable()), "--tool", tool, *_OPTIONS, *program, subject, str(place), str(seconds)]
    # torch's allocator would put every tensor in one large block, within which no access is out of bounds.
    return _verdict(subject, programs.run(command, seconds, {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1"}))
