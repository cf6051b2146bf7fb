"""Mistakes in users' kernels, on a real GPU: the report through mapped memory, and `check`'s search for races."""

from collections.abc import Callable
from typing import Any

import torch

from hpex_hidet._runtime.isolation import Finding


def _message(*steps: Callable[[], object]) -> str:
    """Of the error that the last step raises."""
    from hpex_hidet import script

    for step in steps[:-1]:
        step()
    try:
        steps[-1]()
    except script.KernelError as error:
        return str(error).partition("\n")[0]
    raise AssertionError("no mistake was reported")


def reports_later(place: torch.device) -> Finding:
    """The kernel's first call is inside a capture, and its bad index comes in a replay."""
    from hpex_hidet import script

    @script.kernel
    def gather(x: Any, places: Any, out: Any) -> None:
        for i in script.parallel(len(out)):
            out[i] = x[places[i]]

    @script.kernel
    def search(x: Any, out: Any) -> None:
        for i in script.parallel(len(out)):
            j = i
            while x[j] >= 0:
                j += 1
            out[i] = sum(j for _ in script.parallel(64))

    @script.kernel
    def count_up(out: Any) -> None:
        """A block's first thread makes its stores, so the others would wait for ever once that one had stopped."""
        for i in script.parallel(len(out)):
            while sum(out[i] for _ in script.parallel(64)) < 640:
                out[i + len(out)] = 0
                out[i] += 1

    x, places, out = torch.rand(1000, device=place), torch.arange(1000, device=place), torch.ones(1000, device=place)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        gather(x, places, out)
    graph.replay()
    script.synchronize()
    places[5] = 2**40
    in_replay = _message(graph.replay, torch.cuda.synchronize, lambda: gather(x, places, out))
    assert f"index {2**40} " in in_replay, in_replay
    assert torch.equal(out, x.index_fill(0, torch.tensor([5], device=place), 0)), "the access was not just skipped"
    endless = _message(lambda: search(x, out), script.synchronize)
    assert "index 1000 " in endless, endless
    assert "index 1 " in _message(lambda: count_up(out.new_zeros(1)), script.synchronize)
    return Finding("passed", in_replay)


def finds_races(place: torch.device) -> Finding:
    from hpex_hidet import script

    @script.kernel
    def count(x: Any, out: Any, *, is_right: bool) -> None:
        for block, thread in script.blocks(len(x), 64):
            row = script.shared_tensor(int, [64])
            row[thread] = x[block, thread]
            if is_right:
                script.syncthreads()
            script.atomic_add(out, row[63 - thread], 1)

    @script.kernel
    def count_plainly(x: Any, out: Any) -> None:
        for index in script.parallel(x.shape):
            out[x[index]] += 1

    def reference(x: Any, out: Any) -> Any:
        return out + x.flatten().bincount(minlength=len(out))

    x, out = torch.randint(50, [2000, 64], device=place), torch.zeros(50, dtype=torch.int64, device=place)
    count.check(reference, x, out, is_right=True)
    found = (
        _message(lambda: count.check(reference, x, out, is_right=False)),
        _message(lambda: count_plainly.check(reference, x, out)),
    )
    assert found[1].startswith("race: worker"), found
    assert found[0].startswith(("race: thread", "index")), found  # what nothing wrote may be a bad index first
    return Finding("passed", " | ".join(found))
