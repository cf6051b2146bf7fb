"""Scenarios for `hccl_ranks.py`, in which nobody waits for a handle. Rank 1 is late, so an early read would show."""

import copy
import os
import time
import warnings
import weakref

import torch
import torch.distributed as dist
from torch.distributed import all_gather_into_tensor

RANK = int(os.environ["RANK"])
PEER = 1 - RANK
LATER = {"async_op": True}


def own(size=2):
    return torch.full((size,), RANK + 1.0, device="hpu")


def late():
    dist.barrier()
    time.sleep(0.02 * RANK)


def coalesced(x):
    with dist._coalescing_manager(async_ops=True) as manager:
        dist.all_reduce(x)
    return manager


def in_a_library(x):
    return eval("dist.broadcast(x, 1, async_op=True)", {"__name__": "deepspeed.comm", "dist": dist, "x": x})


def exchange(x):
    return dist.batch_isend_irecv([dist.P2POp(dist.irecv, x, PEER), dist.P2POp(dist.isend, own(), PEER)])


# Each call, and what it leaves in rank 0's `x`.
CALLS = [
    (lambda x: dist.all_reduce(x, **LATER), [3, 3]),
    (lambda x: dist.broadcast(x, 1, None, True), [2, 2]),
    (lambda x: dist.reduce(x, 0, **LATER), [3, 3]),
    (lambda x: dist.all_gather(list(x.chunk(2)), own(1), **LATER), [1, 2]),
    (lambda x: all_gather_into_tensor(x, own(1), **LATER), [1, 2]),
    (lambda x: dist.gather(own(1), None if RANK else list(x.chunk(2)), 0, **LATER), [1, 2]),
    (lambda x: dist.scatter(x, [own(), own()] if RANK else None, 1, **LATER), [2, 2]),
    (lambda x: dist.reduce_scatter(x, [own(), own()], **LATER), [3, 3]),
    (lambda x: dist.reduce_scatter_tensor(x, own(4), **LATER), [3, 3]),
    (lambda x: dist.all_to_all_single(x, own(), **LATER), [1, 2]),
    (lambda x: dist.all_reduce_coalesced([x, own()], **LATER), [3, 3]),
    (lambda x: dist.group.WORLD.allreduce([x]), [3, 3]),
    (lambda x: dist.group.WORLD.broadcast(x, 1), [2, 2]),
    (lambda x: dist.all_reduce(x.data, **LATER), [3, 3]),
    (lambda x: dist.all_reduce(x, **LATER).get_future().then(lambda done: done.value()[0].sum()), [3, 3]),
    (lambda x: dist.isend(x, 0) if RANK else dist.irecv(x, 1), [2, 2]),
    (coalesced, [3, 3]),
    (in_a_library, [2, 2]),
    (exchange, [2, 2]),
]


def a_read_follows_every_call_whether_its_handle_is_dropped_or_kept():
    for number, (call, expected) in enumerate(CALLS):
        for keeps in (False, True):
            x = own()
            late()
            with warnings.catch_warnings(action="ignore", category=FutureWarning):
                handle = call(x) if keeps else call(x) and None
            assert x.tolist() == expected or RANK == 1, (number, keeps)
            assert type(x) is torch.Tensor
            del handle


def every_way_of_reading_waits():
    reads = (
        lambda x: (x + 0)[0],
        lambda x: x.view(1, 2).T[0].item(),
        lambda x: torch.cat([x, x])[0],
        lambda x: x.cpu().numpy()[0],
        lambda x: x.to(torch.float64)[0],
        lambda x: x[[0]],
        lambda x: copy.deepcopy(x)[0],
        lambda x: next(iter(x)),
        lambda x: torch.jit.CompilationUnit("def f(x):\n return x * 1\n").f(x)[0],
        lambda x: torch.ops.aten.mul(x, 1)[0],
        lambda x: torch.compile(lambda x: x * 1, backend="eager")(x)[0],
        lambda x: 3 * ("3." in repr(x)),
    )
    for number, read in enumerate(reads):
        late()
        handle = dist.all_reduce(x := own(), **LATER)
        assert read(x) == 3, number
        handle.wait()


def a_write_to_an_input_comes_after_the_call():
    late()
    handle = all_gather_into_tensor(gathered := own(), x := own(1), **LATER)
    x.zero_()
    assert gathered.tolist() == [1, 2] and handle.wait()
    late()
    if RANK == 0:
        dist.isend(x := own(), 1)
        x.zero_()
    else:
        dist.recv(x := own(), 0)
        assert x.tolist() == [1, 1]


def a_collective_in_backward_is_ordered():
    weight, handles = own().requires_grad_(), []
    weight.register_post_accumulate_grad_hook(lambda p: handles.append(dist.all_reduce(p.grad, **LATER)))
    late()
    (weight * own()).sum().backward()
    assert weight.grad.tolist() == [3, 3]


def a_dropped_barrier_holds_the_rank():
    store = dist.distributed_c10d._get_default_store()
    late()
    store.set(f"arrived {RANK}", "")
    dist.barrier(**LATER)
    torch.hpu.synchronize()
    assert store.check([f"arrived {PEER}"])


def both_ranks_may_receive_first():
    if dist.group.WORLD.name() == "nccl":  # which runs a pair's messages in order
        return
    late()
    older_view = (x := own())[1:]
    dist.irecv(x.data, PEER)
    dist.isend(own(), PEER)
    assert older_view.tolist() == [PEER + 1]
    for _ in range(2):  # the second time, the views are known
        x.zero_()
        late()
        kept = dist.irecv(x, PEER), dist.isend(own(), PEER)
        assert older_view.tolist() == [PEER + 1] and all(handle.wait() for handle in kept)
    late()
    leaf, gradient = own().requires_grad_(), own()
    kept = dist.irecv(gradient, PEER), dist.isend(own(), PEER)
    (2 * leaf).backward(gradient)
    assert leaf.grad.tolist() == [2 * (PEER + 1)] * 2


def the_rest_of_a_buffer_can_be_used_while_a_part_is_awaited():
    if dist.group.WORLD.name() == "nccl":
        return
    rows = own(6).view(3, 2).clone()
    late()
    received = dist.irecv(rows[0], PEER)
    rows[1] = 10 * rows[2]
    sent = dist.isend(rows[[1]][0] + torch.zeros_like(rows)[0], PEER)
    assert rows[:, 0].tolist() == [10 * (PEER + 1), 10 * (RANK + 1), RANK + 1]
    assert received.wait() and sent.wait()


def calls_on_one_tensor_keep_their_order():
    late()
    x = own()
    handles = [dist.group.WORLD.allreduce([x]) for _ in range(4)]
    assert x.tolist() == [24, 24] and all(handle.wait() for handle in handles)


def a_finished_call_keeps_no_tensor():
    dist.all_reduce(x := own(), **LATER).wait()
    reference = weakref.ref(x)
    del x
    late()
    assert reference() is None


SCENARIOS = (
    a_read_follows_every_call_whether_its_handle_is_dropped_or_kept,
    every_way_of_reading_waits,
    a_write_to_an_input_comes_after_the_call,
    a_collective_in_backward_is_ordered,
    a_dropped_barrier_holds_the_rank,
    both_ranks_may_receive_first,
    the_rest_of_a_buffer_can_be_used_while_a_part_is_awaited,
    calls_on_one_tensor_keep_their_order,
    a_finished_call_keeps_no_tensor,
)
