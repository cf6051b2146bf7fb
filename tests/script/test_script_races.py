"""`check` finds races, and a plain call refuses arguments whose overlap would make one."""

import itertools
import random

import pytest
import torch

from hpex_hidet import hpu, script, tuning
from hpex_hidet.script import parallel
from kernel_files import assert_reported

LOOP = "for i in parallel(n):\n  "
INNER = "for i in parallel(2):\n  for j in parallel(n // 2):\n    "
BLOCKS = "for block, thread in blocks(2, 32):\n  s = shared_tensor(float, [32])\n  "
slow = pytest.mark.slow
both_targets = pytest.mark.parametrize("emulator", [False, True], ids=["cpu", "emulator"])


@both_targets
@pytest.mark.parametrize(
    ("body", "message"),
    [
        (LOOP + "out[x[i] % 7] += 1  # here", r"worker 7 reads out\[0\], which worker 0 writes at line"),
        (INNER + "out[i] = j  # here", r"inner worker 1 of worker 0 writes out\[0\], which inner worker 0 writes"),
        (LOOP + "atomic_add(out, 0, 1)  # here\n  x[i] = int(out[0])", "worker 1 atomically changes .* worker 0 reads"),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                (LOOP + "out[i] = out[min(i + 1, n - 1)]  # here", r"worker 1 writes out\[1\], which worker 0 reads"),
                ("for i, j in parallel(2, 3):\n  out[j] = i  # here", r"worker \(1, 0\) .* worker \(0, 0\) writes"),
                (LOOP + "out[i // 2 * 2 : i // 2 * 2 + lanes()] = 1.0  # here", r"worker 1 writes out\[0\]"),
                (LOOP + "out[None, i : i + 2] = full(1, 2, 1.0)  # here", r"worker 1 writes out\[1\], which worker 0"),
                (
                    LOOP
                    + "s = register_tensor(int, [1], 0)\n  for j in parallel(n):\n    s[0] += j  # here\n  x[i] = 0",
                    r"inner worker 1 of worker 0 reads s\[0\], which inner worker 0 writes",
                ),
                (LOOP + "for j, t in scan(x[j] for j in parallel(n)):\n    out[i] = t  # here", "inner worker 1 of"),
            ]
        ),
    ],
)
def test_check_names_both_workers_and_the_element(kernel_of, emulator, body, message):
    kernel, place = kernel_of(body)
    with tuning.force(emulator=emulator), pytest.raises(script.KernelError, match=f"race: .*{message}") as caught:
        kernel.check(torch.clone, torch.arange(8), torch.zeros(8))
    assert_reported(caught, place)


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (
            "s[thread] = x[thread]\n  out[block, thread] = s[31 - thread]",
            r"thread 16 of block 0 writes s\[16\], which thread 15 reads",
        ),
        pytest.param(
            "for k in range(2):\n    s[thread] = x[thread]\n    syncthreads()\n    out[block, thread] = s[31 - thread]",
            r"thread \d+ of block 0 reads s\[\d+\], which thread \d+ writes .* syncthreads",
            marks=slow,
        ),
        pytest.param("out[0, thread] = 1\n  syncthreads()", r"block 1 writes out\[0, 0\], which block 0", marks=slow),
    ],
)
def test_check_finds_a_missing_barrier(kernel_of, body, message):
    kernel, _ = kernel_of(BLOCKS + body)
    with tuning.force(emulator=True), pytest.raises(script.KernelError, match=message):
        kernel.check(torch.clone, torch.rand(32), torch.zeros(2, 32))


def test_barriers_order_a_blocks_threads(kernel_of):
    turn = "s[thread] = out[block, thread]\n    syncthreads()\n    out[block, 31 - thread] = s[thread - 1 & 31]"
    kernel, _ = kernel_of(BLOCKS + f"for k in range(2):\n    {turn}\n    syncthreads()")
    with tuning.force(emulator=True):
        kernel.check(lambda x, out: out.roll(1, 1).flip(1).roll(1, 1).flip(1), torch.rand(1), torch.rand(2, 32))


@script.kernel
def centre(x, sums, total, out):
    """Loops, inner loops and atomics all keep their workers apart."""
    for i in parallel(len(x)):
        for j in parallel(x.shape[1]):
            out[i, j] = x[i, j]
        sums[i] = sum(out[i, -1 + x.shape[1] - j] for j in parallel(x.shape[1]))
        script.atomic_add(total, 0, sums[i])
    for j in parallel(x.shape[1]):
        for i in parallel(len(x)):
            out[i, j] -= total[0] + sums[len(x) - 1 - i]


@both_targets
def test_check_passes_what_is_ordered_and_ignores_scratch(emulator):
    arguments = (
        torch.randint(9, [5, 40]),
        torch.empty(5, dtype=torch.int64),
        torch.tensor([0]),
        torch.empty(5, 40).long(),
    )

    def reference(x):
        return x - x.sum() - x.sum(1, keepdim=True).flip(0)

    with tuning.force(emulator=emulator):
        assert centre.check(reference, *arguments, ignore=["sums", "total"]).errors == {"out": 0}
        with pytest.raises(TypeError, match=r"a tensor for each that is written, \(total, out\)"):
            centre.check(reference, *arguments, ignore="sums")
        with pytest.raises(
            ValueError, match=r"ignore must name tensors that are written, \(sums, total, out\), got 'x'"
        ):
            centre.check(reference, *arguments, ignore="x")


@script.kernel
def replay(steps, out):
    """Each inner worker takes its steps, which are an element and what to do with it."""
    for i in parallel(len(steps)):
        for phase in range(steps.shape[1]):
            for j in parallel(steps.shape[2]):
                element, use = steps[i, phase, j, 0], steps[i, phase, j, 1]
                if use == 0:
                    assert out[element] == 0
                elif use == 1:
                    script.atomic_add(out, element, 0)
                elif use == 2:
                    out[element] = 0


@both_targets
def test_a_race_is_found_just_where_there_is_one(emulator):
    draw, verdicts = random.Random(0), set()
    with tuning.force(emulator=emulator):
        for _ in range(150):
            uses, shape = draw.choice([(0, 0, 0, 2, 3), (1, 1, 1, 0, 3), (0, 1, 2, 3, 3)]), (draw.randint(1, 2), 2, 2)
            steps = {who: (draw.randrange(3), draw.choice(uses)) for who in itertools.product(*map(range, shape))}
            has_race = any(
                first[0] == second[0] and 3 not in (first[1], second[1]) and (first[1] != second[1] or first[1] == 2)
                for (a, first), (b, second) in itertools.combinations(steps.items(), 2)
                if a[0] != b[0] or a[1] == b[1]
            )
            arguments = torch.tensor(list(steps.values())).view(*shape, 2), torch.zeros(3, dtype=torch.int64)
            verdicts.add(has_race)
            if has_race:
                with pytest.raises(script.KernelError, match="race"):
                    replay.check(lambda steps, out: out, *arguments)
            else:
                replay.check(lambda steps, out: out, *arguments)
    assert verdicts == {False, True}


@script.kernel
def increment(x, out):
    for index in parallel(out.shape):
        out[index] = x[index] + 1


@script.kernel
def transpose(x, out):
    for i, j in parallel(out.shape):
        out[i, j] = x[j, i]


def test_an_output_is_refused_just_if_it_overlaps_itself():
    draw = random.Random(0)
    for _ in range(200):
        shape, strides = (
            [draw.randint(1, 4) for _ in range(3)],
            [draw.randint(0, 9) for _ in range(2)] + [draw.randint(2, 9)],
        )
        shape[-1] += 1
        out = torch.zeros(200).as_strided(shape, strides)
        if torch.arange(200).as_strided(shape, strides).unique().numel() < out.numel():
            with pytest.raises(script.KernelError, match=r"(?s)memory of its own.*out\[index\] = "):
                increment(torch.ones(shape), out)
        else:
            increment(torch.ones(shape), out)
        assert out.eq(out.flatten()[0]).all()


@both_targets
def test_arguments_may_overlap_unless_that_races(emulator):
    x = torch.arange(16.0).view(4, 4)
    before = x.clone()
    with tuning.force(emulator=emulator):
        for kernel, source, out in [
            (increment, x[:, :-1], x[:, 1:]),
            (increment, x[0].expand(4, 4), x),
            (transpose, x, x),
        ]:
            with pytest.raises(script.KernelError, match=r"race: .* in the same memory") as caught:
                kernel(source, out)
            assert caught.value.filename == __file__ and torch.equal(x, before)
        increment(x, x)
        increment(x[:, :2], x[:, 2:])
        transpose(x[:1, :1], x[:1, :1])
    assert torch.equal(x, torch.cat([before[:, :2] + 1, before[:, :2] + 2], 1))


@pytest.mark.parametrize(
    "body",
    [
        "j = i\n  v = x[j]\n  j = (i + 1) % n\n  out[j] = v",
        "for j in range(n):\n    v = x[j]\n    if j == i:\n      out[j] = v",
        pytest.param("v = x[0]\n  if i:\n    continue\n  out[0] = v + 1", marks=slow),
    ],
)
def test_indices_that_only_look_alike_do_not_excuse_an_overlap(kernel_of, body):
    with pytest.raises(script.KernelError, match="in the same memory"):
        kernel_of(LOOP + body)[0](x := torch.arange(5), x)


def test_a_workers_own_tasks_are_done_in_place_with_no_search(kernel_of):
    helper = "def relu(v):\n  if v < 0:\n    return 0.0\n  return v"
    body = "for i in parallel(spatial(ceil_div(n, 4)) * repeat(4)):\n  if i < n:\n    out[i] = relu(x[i])"
    kernel, x = kernel_of(body, helpers=helper)[0], torch.randn(9)
    (info,) = tuning.inspect(kernel, x, x)
    assert "script::touch" not in info.source


def test_overlaps_are_found_between_dtypes_and_storages():
    x = torch.zeros(8)
    for source, out in [
        (x.view(torch.int16)[:8], x),
        (torch.from_numpy(x.numpy()[1:]), torch.from_numpy(x.numpy()[:-1])),
    ]:
        with pytest.raises(script.KernelError, match="in the same memory"):
            increment(source, out)
    assert not x.any()


@pytest.mark.filterwarnings("error:replays of this HPU graph")
def test_a_graph_does_not_replay_the_search_for_a_race():
    x = torch.arange(9.0).view(3, 3)
    with hpu.graph(graph := hpu.HPUGraph()):
        transpose(x[:1, :1], x[:1, :1])
        increment(x[:, :1], x[:, 1:2])
    x[:, 0] = 5
    graph.replay()
    assert x[:, 1].eq(6).all()


@slow
def test_the_search_compiles_for_a_gpu():
    """Nothing runs there, so the comparison that follows it fails."""
    arguments = torch.ones(2, 2, 2, 2, dtype=torch.int64), torch.zeros(3, dtype=torch.int64)
    with pytest.raises(AssertionError, match="differs from its reference on cuda"):
        tuning.inspect(replay.check, lambda steps, out: out + 1, *arguments, arch="sm_80")
