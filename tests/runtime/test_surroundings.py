"""Small stacks, freed storage, a cache out of reach and a missing compiler."""

import os
import subprocess
import sys

import pytest
import torch

from helpers import run_python
from hpex_hidet import functional, script
from hpex_hidet._runtime import cache
from hpex_hidet.optimizers import FusedSGD

SOFTMAX = """
import torch
from hpex_hidet.functional import softmax
x = torch.randn(3, 200)
torch.testing.assert_close(softmax(x, -1), x.softmax(-1))
"""


def test_kernels_run_on_small_stacks():
    code = """
        import threading, torch
        from concurrent.futures import ThreadPoolExecutor
        from hpex_hidet import functional

        def attend(attention):
            q = torch.linspace(-1, 1, 2 * 300 * 64).view(1, 2, 300, 64).requires_grad_()
            out = attention(q, q, q, is_causal=True)
            return out, torch.autograd.grad(out.sum(), q)[0]

        torch.set_num_threads(2)
        expected, wide = attend(torch.nn.functional.scaled_dot_product_attention), torch.randn(2, 60_000)
        threading.stack_size(256 << 10)
        with ThreadPoolExecutor(1) as thread:
            found = thread.submit(attend, functional.scaled_dot_product_attention).result()
            torch.testing.assert_close(found, expected, atol=1e-4, rtol=1e-4)
            torch.testing.assert_close(thread.submit(functional.softmax, wide, -1).result(), wide.softmax(-1))
    """
    run_python(code, OMP_STACKSIZE="128K")


CALLS = {
    "softmax": lambda x: functional.softmax(x, -1),
    "rms_norm": lambda x: functional.rms_norm(x, (64,)),
    "a growing key": lambda x: functional.scaled_dot_product_attention(x.new_ones(1, 2, 1, 64), x, x.new_ones(x.shape)),
}


@pytest.mark.parametrize("left", [0, 2048], ids=["freed", "cut"])
@pytest.mark.parametrize("earlier_calls", [0, 1, 3])
@pytest.mark.parametrize("name", CALLS)
def test_a_tensor_without_its_memory_is_refused(name, earlier_calls, left, make):
    x = make.normal(2, 2, 8, 64)[1:]
    for _ in range(earlier_calls):
        CALLS[name](x)
    x.untyped_storage().resize_(left)
    with pytest.raises(ValueError, match=r"(input|key) must have memory for its shape \[1, 2, 8, 64\]"):
        CALLS[name](x)


def test_a_weight_that_is_freed_before_backward_is_refused(make):
    weight = make.normal(64)
    y = functional.rms_norm(make.normal(3, 64).requires_grad_(), (64,), weight)
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="weight must have memory"):
        y.sum().backward()


def test_an_optimizer_refuses_a_view_of_freed_storage(make):
    weight = make.normal(64)[32:].requires_grad_()
    weight.grad, optimizer = make.normal(32), FusedSGD([weight], lr=0.1)
    optimizer.step()
    weight.untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="must have memory"):
        optimizer.step()


def test_a_users_kernel_refuses_it_too():
    @script.kernel
    def clear(x):
        x[0] = 0.0

    (x := torch.ones(8)).untyped_storage().resize_(4)
    with pytest.raises(ValueError, match="x must have memory"):
        clear(x)


def test_ops_and_commands_run_where_the_cache_cannot_be_reached(tmp_path):
    (tmp_path / "closed").mkdir(mode=0)
    code = SOFTMAX + "from hpex_hidet._cli import main\n"
    code += "assert [main(words.split()) for words in ('info', 'cache', 'tune --list')] == [0, 0, 0]"
    as_a_user = ["setpriv", "--bounding-set=-dac_override,-dac_read_search"] if os.getuid() == 0 else []
    variables = {**os.environ, "HPEX_HIDET_CACHE": str(tmp_path / "closed" / "cache")}
    result = subprocess.run([*as_a_user, sys.executable, "-c", code], env=variables, capture_output=True, text=True)
    (tmp_path / "closed").chmod(0o700)
    assert result.returncode == 0, result.stderr
    assert "cannot write to its cache" in result.stderr and "not writable" in result.stdout


@pytest.mark.slow
def test_ops_run_for_a_user_with_no_home():
    code = "import os, pwd; os.environ.pop('HOME', 0); pwd.getpwuid = {}.__getitem__\n"
    code += "from hpex_hidet._runtime import settings; print(settings.cache_folder())"
    assert run_python(code, HPEX_HIDET_CACHE="", XDG_CACHE_HOME="").stdout == "/nonexistent/.cache/hpex_hidet\n"


def test_a_warm_cache_needs_no_compiler():
    exec(SOFTMAX)
    assert cache.entries()
    run_python(SOFTMAX, PATH=os.devnull)
