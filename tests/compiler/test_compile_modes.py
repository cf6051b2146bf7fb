"""The backend's modes and options."""

import copy

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch import nn
from torch._inductor.runtime.cache_dir_utils import cache_dir

from helpers import python_run, recorded
from hpex_hidet import functional
from hpex_hidet._bench.models import WORKLOADS
from hpex_hidet._runtime import card, events
from hpex_hidet.tuning import _store
from tuning_helpers import own_results  # noqa: F401

pytestmark = pytest.mark.filterwarnings("error:.*without replaying")

CALLS = 4  # to see, to record, to bind and to replay
slow = pytest.mark.slow


@pytest.fixture(autouse=True)
def new_compiler():
    torch.compiler.reset()
    torch.manual_seed(0)


def compiled(function, mode="reduce-overhead", **more):
    return torch.compile(function, backend="hpex_hidet", mode=mode, fullgraph=True, **more)


def is_replayed(call):
    """Whether neither Inductor's Python ran, nor a tape's."""
    with python_run() as seen:
        call()
    return not any(file == "<hpu graph>" or (name == "call" and cache_dir() in file) for name, file in seen)


def block(x, weight, total):
    y = functional.rms_norm(x.sin(), (64,)) @ weight + 1
    total.add_(y.sum(0))
    return y, y[1:].T, x[1]


def test_a_replay_runs_no_python_between_kernels_and_its_results_are_the_callers():
    run, weight, totals = compiled(block), torch.randn(64, 8), torch.zeros(2, 8)
    inputs = [torch.randn(n + 5, 64)[n:] for n in range(CALLS + 2)]
    results = [run(x, weight, totals[0]) for x in inputs]
    torch.testing.assert_close(results, [block(x, weight, totals[1]) for x in inputs], rtol=1e-5, atol=1e-4)
    torch.testing.assert_close(totals[0], totals[1])
    y, view_of_y, view_of_x = results[-1]
    assert view_of_y.data_ptr() == y[1].data_ptr() and view_of_x.data_ptr() == inputs[-1][1].data_ptr()

    with python_run() as seen:
        run(inputs[0], weight, totals[0])
    assert not [file for _, file in seen if file.endswith(("_core/op.py", "foreign.py"))]
    assert is_replayed(lambda: run(inputs[0], weight, totals[0]))
    default = compiled(block, mode=None)
    for _ in range(CALLS):
        default(inputs[0], weight, totals[0])
    assert not is_replayed(lambda: default(inputs[0], weight, totals[0]))


@slow
def test_replayed_training_has_the_default_modes_bits():
    model, (tokens, labels) = WORKLOADS["Llama"]("tiny")
    model.embeddings.requires_grad_(False)  # Inductor sums its gradient in any order
    models = model.to(card.device()), copy.deepcopy(model)
    tokens, labels = tokens.to(card.device()), labels.to(card.device())

    def train(forward, optimizer):
        optimizer.zero_grad()
        forward(tokens, labels).backward()  # gradients accumulate, and two passes are under way at once
        losses = [forward(tokens.roll(n), labels) for n in (1, 2)]
        sum(losses).backward()
        optimizer.step()
        return losses

    runs = [
        (compiled(each, mode), torch.optim.SGD(each.parameters(), lr=0.1))
        for each, mode in zip(models, (None, "reduce-overhead"), strict=True)
    ]
    exactly = {} if card.is_gpu() else {"rtol": 0, "atol": 0}  # a GPU adds with atomics
    torch.testing.assert_close(*[[train(*run) for _ in range(CALLS)] for run in runs], **exactly)
    torch.testing.assert_close(*[each.state_dict() for each in models], **exactly)
    assert card.is_gpu() or is_replayed(lambda: train(*runs[1]))


@slow
def test_replays_draw_new_numbers_and_update_statistics():
    models = [model := nn.Sequential(nn.BatchNorm1d(16), nn.Dropout()), copy.deepcopy(model)]
    x, draws = torch.randn(8, 16), []
    for each, mode in zip(models, (None, "reduce-overhead"), strict=True):
        run, _ = compiled(each, mode), torch.manual_seed(1)
        draws.append([(y := run(x), *torch.autograd.grad(y.sum(), each[0].bias)) for _ in range(CALLS + 1)])
    torch.testing.assert_close(*draws, rtol=0, atol=0)
    torch.testing.assert_close(*[each.state_dict() for each in models], rtol=0, atol=0)
    assert not torch.equal(draws[1][-1][0], draws[1][-2][0])


@slow
def test_each_size_has_a_replay_of_its_own():
    def function(x, times):
        return (x.cos() * times + torch.tensor([1.0, 2.0, 3.0])).flatten()[1:], len(x) * times

    run = compiled(function, dynamic=True)
    for rows, times in [(4, 2), (9, 2), (4, 5)] * CALLS:
        torch.testing.assert_close(run(x := torch.randn(rows, 3), times), function(x, times))
    assert is_replayed(lambda: run(x, times))


@slow
def test_a_replay_checks_indices():
    run, table = compiled(lambda table, rows: F.embedding(rows, table) + 1), torch.randn(5, 4)
    for _ in range(CALLS):
        run(table, torch.tensor([1, 2]))
    with pytest.raises(RuntimeError, match="out of bounds"):
        run(table, torch.tensor([1, 5]))
    torch.testing.assert_close(run(table, torch.tensor([4, 0])), table[[4, 0]] + 1)


@slow
@pytest.mark.parametrize(
    ("function", "reason"),
    [
        (lambda x: x[x > 0] * 2, "depends on a tensor's values"),
        (lambda x: torch.cond(x.sum() > 0, torch.sin, torch.cos, (x,)), "reads a tensor's value"),
    ],
)
def test_a_graph_that_depends_on_values_is_not_replayed(function, reason):
    run = compiled(function)
    with pytest.warns(match=f"without replaying it, as .*{reason}") as caught:
        for x in torch.randn(3 * CALLS, 8).unbind():
            torch.testing.assert_close(run(x.clone()), function(x))
    assert len([warning for warning in caught if "replaying" in str(warning.message)]) == 1


def test_the_results_of_a_graph_that_reuses_its_memory_are_copied():
    """As a CUDA graph does."""
    from hpex_hidet.compiler._modes import _copied_out

    memory, saved = torch.zeros(6), torch.zeros(1)

    def graph(inputs):
        x = inputs.pop()
        return memory.fill_(x[0])[1:], memory.view(2, 3).T, None, x[:1], saved

    run = _copied_out(graph, 4)
    tail, transposed, nothing, view, kept = run([x := torch.ones(2)])
    run([x + 1])
    assert tail.tolist() == [1] * 5 and transposed.stride() == (1, 3) and tail.data_ptr() == transposed[1].data_ptr()
    assert nothing is None and view.data_ptr() == x.data_ptr() and kept is saved


@slow
def test_copied_results_can_be_changed_and_leave_what_is_saved_alone(monkeypatch):
    from hpex_hidet.compiler import _modes

    def function(x):
        return (y := x.exp() @ x)[1:], y[:, 1:], y.sigmoid() * 2

    monkeypatch.setattr(_modes, "_is_on_gpu", lambda compiled: True)
    x, gradients = torch.randn(4, 4, requires_grad=True), []
    for run in (function, compiled(function)):
        rows, columns, other = run(x)
        assert rows[0, 1].data_ptr() == columns[1].data_ptr()
        gradients += torch.autograd.grad(rows.sum() + columns.square().sum() + other.mul_(3).sum(), x)
    torch.testing.assert_close(*gradients)


@slow
def test_each_bucket_of_ddp_is_replayed():
    model = nn.Sequential(*(layer for _ in range(3) for layer in (nn.Linear(512, 512), nn.LayerNorm(512))))
    dist.init_process_group("gloo", rank=0, world_size=1, store=dist.HashStore())
    try:
        wrapped = nn.parallel.DistributedDataParallel(copy.deepcopy(model), bucket_cap_mb=1)
        run = torch.compile(wrapped, backend="hpex_hidet", mode="reduce-overhead")
        for x in torch.randn(CALLS, 4, 512):
            for each in (model, run):
                each(x)[:, 0].mean().backward()
        torch.testing.assert_close(*[[each.grad for each in one.parameters()] for one in (wrapped, model)])
        assert is_replayed(lambda: run(x)[:, 0].mean().backward())
    finally:
        dist.destroy_process_group()


@slow
def test_max_autotune_tunes_both_passes_once_for_each_power_of_two(own_results):  # noqa: F811
    def norm(x):
        return functional.rms_norm(x.sin(), (64,))

    run, counts = compiled(norm, "max-autotune", dynamic=True), []
    for rows in (*[100] * CALLS, 120, 200):
        x, state = torch.randn(rows, 64, device=card.device(), requires_grad=True), torch.get_rng_state()
        torch.testing.assert_close(*[(y := each(x), torch.autograd.grad(y[:, 0].sum(), x)) for each in (run, norm)])
        assert torch.equal(state, torch.get_rng_state())
        counts.append(len(_store.everything()))
    assert counts == [2] * (CALLS + 1) + [4]
    assert {result.key.kernel for result in _store.everything()} == {"rms_norm", "rms_norm_backward"}


@slow
@pytest.mark.parametrize("choice", [{"mode": "lite"}, {"mode": None, "options": {"epilogue-fusion": False}}])
def test_inductors_other_modes_and_options_keep_our_ops(choice):
    norm, x = nn.RMSNorm(64), torch.randn(5, 64)
    with recorded(events.Launched) as launches:
        torch.testing.assert_close(compiled(norm, **choice)(x), norm(x))
    assert launches


def test_an_option_reaches_inductor():
    graphs = []
    compiled(lambda x: x @ x, mode=None, options={"post_grad_custom_post_pass": graphs.append})(torch.ones(2, 2))
    assert len(graphs) == 1


@pytest.mark.parametrize(
    ("choice", "message"),
    [
        ({"mode": "fastest"}, "mode must be one of default, .*max-autotune, got 'fastest'"),
        ({"mode": None, "options": {"fast": True}}, r"options must be among .*, got \['fast'\]"),
        ({"mode": None, "options": {"freezing": "yes"}}, "freezing, got str should be bool"),
    ],
)
def test_a_bad_mode_or_option_is_named(choice, message):
    with pytest.raises(RuntimeError, match=message):
        compiled(lambda x: x + 1, **choice)(torch.ones(1))
