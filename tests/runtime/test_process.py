"""The library leaves the user's process as it found it."""

import pytest

from helpers import run_python


def test_importing_the_package_imports_nothing_else():
    run_python("""
        import sys
        before = set(sys.modules)
        import hpex_hidet
        added = {name for name in set(sys.modules) - before if name.partition(".")[0] not in sys.stdlib_module_names}
        assert added == {"hpex_hidet"}, added
        assert hpex_hidet.kernels.FusedSDPA and hpex_hidet.functional.softmax
    """)


def test_compiling_changes_nothing_and_a_warm_process_starts_no_worker(tmp_path):
    code = """
        import multiprocessing, os, random, resource, signal, sys, torch

        def state():
            return (
                dict(os.environ), list(sys.path), sys.getrecursionlimit(), resource.getrlimit(resource.RLIMIT_STACK),
                multiprocessing.get_start_method(allow_none=True), random.getstate(), torch.get_rng_state().tolist(),
                torch.get_num_threads(), signal.getsignal(signal.SIGINT), (torch.tensor([1e-40]) * 1).item() > 0,
            )

        before, modules = state(), set(sys.modules)
        from hpex_hidet._runtime.lowering import client
        from hpex_hidet.functional import softmax
        assert softmax(torch.zeros(4), 0).tolist() == [0.25] * 4
        assert state() == before
        assert not {"hidet", "torch._dynamo", "cuda.bindings.driver"} & set(sys.modules) - modules
        print(client._worker is not None)
    """
    assert [run_python(code, HPEX_HIDET_CACHE=tmp_path).stdout for _ in range(2)] == ["True\n", "False\n"]


@pytest.mark.slow
def test_compiling_survives_a_fork_a_dead_worker_and_ctrl_c(tmp_path):
    code = """
        import os, signal, torch
        from hpex_hidet._runtime.lowering import client
        from hpex_hidet.functional import rms_norm

        def check(width):
            assert torch.allclose(rms_norm(torch.full((width,), 3.0), (width,)), torch.ones(width))

        signal.signal(signal.SIGALRM, signal.default_int_handler)
        signal.setitimer(signal.ITIMER_REAL, 0.2)
        try:
            check(1)
            raise AssertionError("the first compile was not interrupted")
        except KeyboardInterrupt:
            check(2)

        if (child := os.fork()) == 0:
            check(3)
            os._exit(0)
        check(4)
        assert os.waitpid(child, 0)[1] == 0

        client._worker.kill()
        client._worker.wait()
        check(5)
    """
    run_python(code, HPEX_HIDET_CACHE=tmp_path)
