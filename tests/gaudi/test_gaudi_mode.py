"""Turning Gaudi mode on. What it then does is tested in `in_gaudi_mode`."""

import os
import shutil
import signal
import subprocess
import sys
import sysconfig
import textwrap

import pytest

from helpers import run_python
from hpex_hidet._cli import main
from hpex_hidet.gaudi import _paths
from places import ROOT

FINDS_THE_PACKAGE = (
    "import importlib.util, sys; print(bool(importlib.util.find_spec('habana_frameworks')), sys.argv[1:])"
)


def hpex_hidet(*words, python=sys.executable, cwd=None, **variables):
    command = [python, "-m", "hpex_hidet", *map(str, words)]
    return subprocess.run(
        command, env={**os.environ, **variables}, cwd=cwd, capture_output=True, text=True, timeout=900
    )


def output_of(code, **variables):
    result = hpex_hidet("run", sys.executable, "-c", textwrap.dedent(code), **variables)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "Gaudi mode" not in result.stderr, result.stderr
    return result.stdout.strip()


@pytest.mark.parametrize("marks", ["not slow", pytest.param("slow", marks=pytest.mark.slow)])
def test_all_that_is_tested_in_gaudi_mode(marks):
    result = hpex_hidet(
        "run", "-m", "pytest", "-p", "no:cacheprovider", "-m", marks, "tests/gaudi/in_gaudi_mode", cwd=ROOT
    )
    assert result.returncode == 0 and "Gaudi mode" not in result.stderr, result.stdout + result.stderr


def test_without_it_nothing_changes():
    run_python("""
        import importlib.util, torch
        before = dict(vars(torch)), dict(vars(torch.Tensor)), dict(vars(torch.device)), dict(vars(torch.cuda))
        import hpex_hidet
        for name in hpex_hidet.__all__:
            getattr(hpex_hidet, name)
        for owner, attributes in zip((torch, torch.Tensor, torch.device, torch.cuda), before):
            assert all(vars(owner)[name] is value for name, value in attributes.items())
        assert not importlib.util.find_spec("habana_frameworks") and not hasattr(torch, "hpu")

        from transformers.utils import is_torch_hpu_available
        assert not is_torch_hpu_available()
    """)


@pytest.mark.parametrize("form", [["a b.py"], ["--", "a b.py"], ["plain"], ["-m", "module"], ["python", "plain"]])
def test_run_takes_a_script_a_module_or_a_command(form, tmp_path):
    for name in ("a b.py", "plain", "module.py"):
        (tmp_path / name).write_text(FINDS_THE_PACKAGE, encoding="utf-8-sig", newline="\r\n")
    arguments = ["-m", "--help", "$HOME; true", "--", "-h"]
    assert hpex_hidet("run", *form, *arguments, cwd=tmp_path).stdout == f"True {arguments}\n"


def test_run_gives_the_programs_status_or_signal():
    assert hpex_hidet("run", "sh", "-c", "exit 7").returncode == 7
    assert hpex_hidet("run", "sh", "-c", "kill $$").returncode == -signal.SIGTERM


def test_run_says_what_it_cannot_run(tmp_path):
    (tmp_path / "windows.sh").write_text("#!/bin/sh\ntrue\n", newline="\r\n")
    assert "is not executable" in hpex_hidet("run", tmp_path / "windows.sh").stderr
    (tmp_path / "windows.sh").chmod(0o755)
    for words, message in [([], "got none"), (["gone.py"], "'gone.py'"), ([tmp_path / "windows.sh"], "line endings")]:
        result = hpex_hidet("run", *words)
        assert result.returncode == 2 and message in result.stderr and result.stderr.count("\n") == 1


def test_autoload_can_be_forbidden_and_the_allowlist_emptied():
    code = """
        import torch
        from torch import ones
        print(hasattr(torch, "hpu"))
        import habana_frameworks.torch
        print(ones(1, device="hpu").device.type in ("cpu", "cuda"))
    """
    assert output_of(code, PT_HPU_AUTOLOAD="0", HPEX_HIDET_GAUDI_CALLERS="").split() == ["False", "True"]


@pytest.mark.slow
def test_our_own_modules_can_come_first_and_spawned_workers_follow(tmp_path):
    (tmp_path / "spawn.py").write_text(
        textwrap.dedent("""
            from hpex_hidet.kernels import FusedSDPA
            import sys, torch

            def work(rank):
                print(torch.ones(1).to("hpu").device.type, "torch._dynamo" in sys.modules, torch.cuda.is_initialized())

            if __name__ == "__main__":
                print(torch.cuda.is_initialized(), flush=True)
                torch.multiprocessing.spawn(work)
        """)
    )
    assert hpex_hidet("run", tmp_path / "spawn.py").stdout.split()[:3] == ["False", "hpu", "False"]


@pytest.mark.slow
def test_enabling_after_the_compiler_has_run():
    run_python("""
        import subprocess, sys, torch
        torch.compile(lambda x: x + torch.zeros(1), backend="eager")(torch.ones(1))
        import hpex_hidet
        hpex_hidet.gaudi.enable()
        hpex_hidet.gaudi.enable()

        def function(x):
            x = x + torch.tensor([1.0], device="hpu") + torch.full((1,), 2, device="hpu")
            return x if x.device.type == "hpu" and not torch.cuda.is_available() else -x

        assert torch.compile(function, backend="aot_eager", fullgraph=True)(torch.ones(1, device="hpu")) == 4
        assert "hpu_backend" in torch.compiler.list_backends()
        subprocess.run([sys.executable, "-c", "import habana_frameworks"], check=True)
    """)


def test_what_was_made_before_it_is_on_the_host_and_a_gpu_may_be_hidden_later():
    run_python("""
        import torch, hpex_hidet._runtime.card
        host, early = torch.device("cpu"), torch.ones(1)
        torch.cuda.device_count, hpex_hidet._runtime.card._cuda_is_available = (lambda: 1), (lambda: False)
        hpex_hidet.gaudi.enable()
        on_card = early.to("hpu").add_(1)
        on_card.to(host).add_(1)
        assert (early.item(), on_card.item()) == (1, 2) and host.type != "hpu"
    """)


def test_gpu_migration_runs_a_cuda_program():
    code = """
        import torch
        assert torch.cuda.is_available() and torch.cuda.device_count() >= 1
        torch.cuda.set_device(0)
        model, start, end = torch.nn.Linear(2, 2).cuda(), torch.cuda.Event(True), torch.cuda.Event(True)
        start.record()
        with torch.cuda.stream(torch.cuda.current_stream()), torch.autocast("cuda", torch.bfloat16):
            y = model(torch.ones(2, device="cuda:0"))
        y.sum().backward()
        end.record()
        torch.cuda.synchronize()
        assert start.elapsed_time(end) > 0 and torch.cuda.memory_allocated() > 0
        assert y.device.type == "cuda" and y.device.type == "hpu"
        draws = [(torch.cuda.manual_seed_all(1), torch.rand(1, device="cuda"))[1] for _ in range(2)]
        assert draws[0] == draws[1] and torch.cuda.FloatTensor(2).device == y.device
        compiled = torch.compile(lambda x: x.cuda() + torch.cuda.is_available(), backend="aot_eager")
        print(y.dtype, compiled(torch.ones(())).item())
    """
    assert output_of(code, PT_HPU_GPU_MIGRATION="1") == "torch.bfloat16 2.0"


def test_a_patch_that_does_not_fit_is_left_out_whole():
    result = run_python("""
        import torch, hpex_hidet
        original = torch.profiler.profile.__init__
        del torch.autograd.profiler_util.EventList.table
        hpex_hidet.gaudi.enable()
        assert torch.profiler.profile.__init__ is original and torch.ones(1, device="hpu").device.type == "hpu"
    """)
    assert "goes without its patch profiler" in result.stderr


def test_intels_package_is_refused_and_import_torch_survives(tmp_path):
    (tmp_path / "habana_frameworks" / "torch").mkdir(parents=True)
    result = hpex_hidet("run", "true", PYTHONPATH=str(tmp_path))
    assert result.returncode == 2 and "Intel's own habana_frameworks is installed" in result.stderr
    path = os.pathsep.join([_paths.SITE, str(tmp_path)])
    result = run_python("import torch; print(hasattr(torch, 'hpu'))", PYTHONPATH=path)
    assert result.stdout == "False\n" and "Gaudi mode did not start" in result.stderr


def test_libraries_find_the_version_with_or_without_pip(tmp_path, monkeypatch):
    ask = ["sh", "-c", "pip list | grep habana-torch-plugin"]
    assert hpex_hidet("run", *ask).stdout.split() == ["habana-torch-plugin", "1.19.0.561"]
    for tool in ("sh", "sed", "grep"):
        (tmp_path / tool).symlink_to(shutil.which(tool))
    monkeypatch.setenv("PATH", str(tmp_path))
    answer = subprocess.check_output(ask, env=_paths.child_variables(), text=True)
    assert answer.split() == ["habana-torch-plugin", "1.19.0.561"]


@pytest.mark.slow
def test_enable_and_disable_switch_an_environment(tmp_path):
    subprocess.run([sys.executable, "-m", "venv", "--without-pip", tmp_path], check=True)
    (packages,) = tmp_path.glob("lib/python*/site-packages")
    (packages / "borrowed.pth").write_text(f"{sysconfig.get_path('purelib')}\n{ROOT}\n{ROOT / 'kernels'}\n")
    python = tmp_path / "bin" / "python"

    assert "is on" in hpex_hidet("enable", python=python).stdout
    subprocess.run([python, "-c", "import torch; torch.ones(1).to('hpu')"], check=True)
    for _ in range(2):
        assert "is off" in hpex_hidet("disable", python=python).stdout
    assert subprocess.check_output([python, "-c", FINDS_THE_PACKAGE], text=True).startswith("False")


def test_enable_refuses_the_systems_python(monkeypatch, tmp_path, capsys):
    monkeypatch.setattr(sys, "prefix", str(tmp_path))
    monkeypatch.setattr(sys, "base_prefix", str(tmp_path))
    assert main(["enable"]) == 2
    assert "expected a virtual or conda environment" in capsys.readouterr().err
