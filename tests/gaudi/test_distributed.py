"""The backend "hccl", the launchers' variables, and torch.distributed in Gaudi mode."""

import os
from contextlib import contextmanager
from datetime import timedelta
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from hypothesis import strategies as st
from torch.nn.parallel import DistributedDataParallel

import launchers
from helpers import property_test, run_python
from hpex_hidet._runtime import card
from hpex_hidet.distributed.hccl import initialize_distributed_hpu
from places import SUPPORT

TORCH = ("WORLD_SIZE", "RANK", "LOCAL_RANK")
OPEN_MPI = ("OMPI_COMM_WORLD_SIZE", "OMPI_COMM_WORLD_RANK", "OMPI_COMM_WORLD_LOCAL_RANK")
PLACES = st.integers(2, 64).flatmap(lambda size: st.tuples(st.just(size), st.integers(0, size - 1), st.integers(0, 7)))


def variables(names, place):
    return dict(zip(names, map(str, place), strict=True))


def environment(**contents):
    return mock.patch.dict(os.environ, contents, clear=True)


def test_with_no_launcher_nothing_is_set():
    with environment(RANK="3"):
        assert initialize_distributed_hpu() == initialize_distributed_hpu(1, -1, -1) == (1, -1, -1)
        assert os.environ == {"RANK": "3"}


@property_test(from_mpi=PLACES, from_torch=st.none() | PLACES, given=st.none() | PLACES)
def test_arguments_win_over_torchrun_which_wins_over_mpirun(from_mpi, from_torch, given):
    place = given or from_torch or from_mpi
    with environment(**variables(OPEN_MPI, from_mpi), **variables(TORCH, from_torch) if from_torch else {}):
        assert initialize_distributed_hpu(*given or ()) == initialize_distributed_hpu() == place
        expected = variables(TORCH, place) | {"ID": str(place[1]), "HLS_MODULE_ID": str(place[2])}
        assert (expected | {"MASTER_ADDR": "localhost", "MASTER_PORT": "12345"}).items() <= os.environ.items()


@pytest.mark.parametrize(("own", "module"), [({"HABANA_VISIBLE_MODULES": "4, 6"}, "6"), ({"HLS_MODULE_ID": "5"}, "5")])
def test_the_users_own_variables_are_heeded(own, module):
    with environment(MASTER_PORT="1234", **own):
        initialize_distributed_hpu(2, 1, 1)
        assert (os.environ["HLS_MODULE_ID"], os.environ["MASTER_PORT"]) == (module, "1234")


def test_workers_do_not_inherit_the_card_of_a_torchrun_under_mpirun():
    with environment(**variables(OPEN_MPI, (2, 1, 0))):
        initialize_distributed_hpu()
        os.environ.update(variables(TORCH, (16, 11, 3)))
        assert (initialize_distributed_hpu(), os.environ["HLS_MODULE_ID"]) == ((16, 11, 3), "3")


@pytest.mark.parametrize(
    ("arguments", "contents", "error", "message"),
    [
        ((0, 0, 0), {}, ValueError, "world_size must be at least 1, got 0"),
        ((2, 2, 0), {}, ValueError, "rank must be from 0 to 1, or -1, got 2"),
        ((2, 0, -2), {}, ValueError, "local_rank must be at least 0"),
        ((2, 0.5, 0), {}, TypeError, "rank must be an integer, got 0.5"),
        ((), variables(OPEN_MPI, (2, "one", 0)), ValueError, "OMPI_COMM_WORLD_RANK must be an integer, got 'one'"),
        ((2, 1, 1), {"HABANA_VISIBLE_MODULES": "0"}, ValueError, "must have an entry for local rank 1"),
    ],
)
def test_a_bad_place_is_refused_and_sets_nothing(arguments, contents, error, message):
    with environment(**contents):
        with pytest.raises(error, match=message):
            initialize_distributed_hpu(*arguments)
        assert os.environ == contents


def test_too_few_arguments_are_not_ignored_in_silence():
    with environment(), pytest.warns(UserWarning, match="unless all three are given"):
        assert initialize_distributed_hpu(world_size=2, rank=1) == (1, -1, -1)


def test_the_import_reads_the_launcher_and_leaves_the_card_and_torchs_defaults_alone():
    code = """
        import os, sys, torch
        defaults = dict(torch.distributed.Backend.default_device_backend_map)
        torch.cuda.is_available = torch.cuda.device_count = torch.cuda.current_device = None
        import hpex_hidet.distributed.hccl
        assert os.environ["RANK"] == "1" and not torch.distributed.is_initialized()
        assert torch.distributed.Backend.default_device_backend_map == defaults | {"hpu": "hccl"}
        assert "torch._dynamo" not in sys.modules and "hpex_hidet.gaudi" not in sys.modules
    """
    run_python(code, **variables(OPEN_MPI, (2, 1, 1)))


@contextmanager
def group_of_one(backend="hccl", **keywords):
    with mock.patch.dict(os.environ, GLOO_SOCKET_IFNAME="lo"), mock.patch("sys.excepthook"):
        dist.init_process_group(backend, store=dist.HashStore(), rank=0, world_size=1, **keywords)
        try:
            yield dist.group.WORLD
        finally:
            dist.destroy_process_group()


def test_hccl_works_without_gaudi_mode():
    with group_of_one() as group:
        gathered = torch.zeros(2, device=card.device())
        dist.all_gather([gathered], torch.ones_like(gathered))
        assert (dist.get_backend(), gathered.tolist()) == ("hccl", [1, 1])
        assert group.name() == ("nccl" if card.is_gpu() else "gloo")
    with pytest.raises(TypeError, match="pg_options must be"), group_of_one(pg_options="fast"):
        pass


@pytest.fixture
def second_gpu(monkeypatch):
    monkeypatch.setattr(card, "is_gpu", lambda: True)
    monkeypatch.setattr(card, "device", lambda: torch.device("cuda", 1))
    return card.device()


def test_on_a_gpu_hccl_is_nccl_on_the_ranks_own_card(second_gpu, monkeypatch):
    class StandIn(dist.ProcessGroupGloo):
        Options = dist.ProcessGroupNCCL.Options if dist.is_nccl_available() else SimpleNamespace
        bound_device_id = None

        def __init__(self, store, rank, size, options):
            super().__init__(store, rank, size)
            made.append((self, rank, size, options._timeout))

    made = []
    monkeypatch.setattr(dist, "ProcessGroupNCCL", StandIn, raising=False)
    monkeypatch.setattr(dist, "is_nccl_available", lambda: True)
    with group_of_one(timeout=timedelta(seconds=7)) as group:
        ((backend, *arguments),) = made
        assert arguments == [0, 1, timedelta(seconds=7)]
        assert (group.name(), group._device_types) == ("nccl", [torch.device("cuda")])
        assert (backend.bound_device_id, group.bound_device_id) == (second_gpu, None)


def test_on_a_gpu_gaudi_mode_passes_torch_the_ranks_own_card(second_gpu, monkeypatch):
    from hpex_hidet.gaudi._patches import distributed, replacing

    def spy(owner, name):
        monkeypatch.setattr(owner, name, mock.create_autospec(getattr(owner, name)))
        return getattr(owner, name)

    init, barrier = spy(dist.distributed_c10d, "init_process_group"), spy(dist.distributed_c10d, "barrier")
    ddp, mesh = spy(DistributedDataParallel, "__init__"), spy(dist.DeviceMesh, "__init__")
    ddp.return_value = mesh.return_value = None
    with pytest.raises(InterruptedError), replacing.all_or_nothing():
        distributed.install()
        dist.init_process_group(device_id=torch.device("hpu"))
        dist.init_process_group("cpu:gloo,hpu:hccl", device_id=0)
        dist.barrier(device_ids=[0])
        DistributedDataParallel("model", device_ids=[0], output_device="hpu")
        dist.DeviceMesh("hpu", [0])
        raise InterruptedError  # which takes the patches out again
    expected = [mock.call("hccl", device_id=second_gpu), mock.call("cpu:gloo,cuda:nccl", device_id=None)]
    init.assert_has_calls(expected)
    barrier.assert_called_once_with(None, False, [1])
    ddp.assert_called_once_with(mock.ANY, "model", device_ids=[1], output_device=1)
    mesh.assert_called_once_with(mock.ANY, "cuda", [0])


def test_two_ranks_in_gaudi_mode():
    output = launchers.torchrun(SUPPORT / "hccl_ranks.py")
    assert sorted(output.splitlines())[:2] == [f"16 scenarios passed on rank {rank}" for rank in (0, 1)]
