"""The package works outside the checkout."""

import os
import subprocess
import sys
import sysconfig

import pytest

from places import ROOT


def run(*command, **options):
    result = subprocess.run(command, capture_output=True, text=True, **options)
    assert result.returncode == 0, result.stdout + result.stderr
    return result.stdout


@pytest.mark.slow
@pytest.mark.parametrize("origin", ["wheel", "git"])
def test_the_installed_demo_runs(origin, tmp_path):
    requirement = f"git+{ROOT.as_uri()}"
    if origin == "wheel":
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", tmp_path, ROOT)
        (requirement,) = tmp_path.glob("*.whl")
    run(sys.executable, "-m", "venv", tmp_path / "venv")
    scripts = tmp_path / "venv" / "bin"
    run(scripts / "pip", "install", "--no-deps", requirement)
    # Borrows torch and Hidet. A folder named in a .pth file has its own .pth files ignored, so the checkout is too.
    (packages,) = (tmp_path / "venv").glob("lib/python*/site-packages")
    (packages / "dependencies.pth").write_text(sysconfig.get_path("purelib"))

    outside = {"cwd": tmp_path, "env": {**os.environ, "HPEX_HIDET_CACHE": str(tmp_path / "cache")}}
    assert str(packages) in run(scripts / "python", "-c", "import _hpex_kernels as k; print(k.__file__)", **outside)
    assert "PyTorch" in run(scripts / "hpex-hidet", "demo", **outside)
    assert list((tmp_path / "cache").rglob("attention*.zip"))
    assert "loss" in run(scripts / "hpex-hidet", "run", ROOT / "examples/gaudi/mnist.py", **outside).lower()
    assert "habana-torch-plugin" in run(scripts / "hpex-hidet", "run", "pip", "list", **outside)
    assert os.access(packages / "hpex_hidet/gaudi/_bin/pip", os.X_OK)
    run(scripts / "python", ROOT / "examples/kernels/add.py", **outside)
