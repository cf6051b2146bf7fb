import gc
import os
import sys
from pathlib import Path

os.environ["HPEX_HIDET_STRICT"] = "1"
os.environ.setdefault("HPEX_HIDET_CACHE", str(Path(__file__).parents[1] / "build" / "test-cache"))
# With a pytest worker on every core, spinning OpenMP threads would starve each other.
os.environ.setdefault("OMP_WAIT_POLICY", "passive")
# A hundred child processes would each compile our modules again, and full collections would walk all of torch's.
os.environ.pop("PYTHONDONTWRITEBYTECODE", None)
sys.dont_write_bytecode = False
gc.set_threshold(50_000)

import hypothesis
import pytest
import torch

from helpers import BACKENDS
from hpex_hidet._cases.case import Inputs
from hpex_hidet._runtime import plans, verdicts

torch.set_num_threads(2)  # so that work is split the same way on every machine

# Gaudi mode cannot be turned off, so test_gaudi_mode.py runs its tests in a process of their own.
collect_ignore = [] if hasattr(torch, "hpu") else ["gaudi/in_gaudi_mode"]


def pytest_configure(config):
    examples = 10 if config.option.markexpr == "not slow" else 25
    hypothesis.settings.register_profile(
        "seeded", derandomize=True, deadline=None, database=None, max_examples=examples
    )
    hypothesis.settings.load_profile("seeded")


def pytest_collection_finish():
    gc.freeze()


@pytest.fixture(params=BACKENDS)
def backend(request):
    """Runs the test on each target. In the emulator, CPU tensors go to the CUDA programs."""
    with plans.override(host=plans.emulator("sm_90") if request.param == "emulator" else None):
        yield request.param


@pytest.fixture
def make(backend):
    """Makes seeded tensors for `backend`."""
    return Inputs("cuda" if backend == "cuda" else "cpu")


@pytest.fixture
def atomics(monkeypatch):
    """Attention's default backward pass, although `measure` turns deterministic mode on for new tensors of NaN."""
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: False)


@pytest.fixture
def start_process(monkeypatch, tmp_path):
    """A function that makes CPU tensors go to a device, as in a new process. The verdicts on disk stay."""
    monkeypatch.delenv("HPEX_HIDET_STRICT")
    monkeypatch.setattr(verdicts, "folder", lambda: tmp_path / "verdicts")

    def start(device):
        monkeypatch.setattr(plans, "_open", lambda place: device)
        monkeypatch.setattr(verdicts, "_known", {})
        for module in ("_runtime.admission", "_ops._core.fallback", "integrations.transformers._race"):
            monkeypatch.setattr(f"hpex_hidet.{module}._warned", set())
        plans.forget()
        return device

    yield start
    plans.forget()
