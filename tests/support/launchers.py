"""Starts programs with `hpex-hidet run`, alone or as two ranks that talk over the loopback interface."""

import os
import socket
import subprocess
import sys

import torch


def run(*words, **variables):
    command = [sys.executable, "-m", "hpex_hidet", "run", *map(str, words)]
    environment = os.environ | {"OMP_NUM_THREADS": "1"} | variables
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600)
    assert result.returncode == 0, result.stdout + result.stderr
    assert "goes without its patch" not in result.stderr
    return result.stdout


def _two_ranks():
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    variables = {"MASTER_ADDR": "127.0.0.1", "MASTER_PORT": str(port), "GLOO_SOCKET_IFNAME": "lo"}
    # Each rank needs a GPU of its own, or none.
    return variables | ({"NCCL_SOCKET_IFNAME": "lo"} if torch.cuda.device_count() > 1 else {"CUDA_VISIBLE_DEVICES": ""})


def torchrun(script):
    variables = _two_ranks()
    meeting = f"--master-addr={variables['MASTER_ADDR']}", f"--master-port={variables['MASTER_PORT']}"
    return run("torchrun", *meeting, "--nproc-per-node=2", script, **variables)


def mpirun(script):
    options = "--oversubscribe", "--bind-to", "none", "--mca", "oob_tcp_if_include", "lo"
    as_root = {"OMPI_ALLOW_RUN_AS_ROOT": "1", "OMPI_ALLOW_RUN_AS_ROOT_CONFIRM": "1"}
    return run("mpirun", *options, "-n", 2, "python", script, **_two_ranks(), **as_root)
