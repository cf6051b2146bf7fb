"""The check that a CUDA program gets at its first use, with faults planted in the emulator."""

import copy
import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from hypothesis import strategies as st

from helpers import assert_accurate, property_test, recorded, run_python, views
from hpex_hidet import functional, hpu, tuning
from hpex_hidet._cases.case import Inputs
from hpex_hidet._cases.catalog import ALL_CASES
from hpex_hidet._ops._core import catalog, first_use, hopper_trial, layout
from hpex_hidet._ops._core.family import Maker
from hpex_hidet._ops.attention.cases import forward as attention
from hpex_hidet._ops.attention.cases import training as attention_training
from hpex_hidet._ops.multi_tensor.cases import samples as optimizer_samples
from hpex_hidet._runtime import cache, compiler, events, nvrtc, plans, verdicts
from hpex_hidet._runtime.device import DriverError
from hpex_hidet._runtime.program import CompileError
from hpex_hidet.integrations.transformers import patch
from hpex_hidet.optimizers import FusedSGD
from stand_in_card import Card, our_warnings
from tiny_models import TOKENS, build

X = Inputs("cpu").normal(5, 64)
TRAINING = attention_training.sample(attention.Shape(1, 2, 2, 40, 40, 64), torch.bfloat16, causal=True)
slow = pytest.mark.slow


def norm_is_right():
    torch.testing.assert_close(functional.rms_norm(X, (64,), X[0]), torch.rms_norm(X, (64,), X[0]))


def schedules_of(launches):
    return [launch.build.schedule for launch in launches]


def test_a_program_is_checked_once_for_all_processes(start_process):
    for checks in (1, 0):
        start_process(Card())
        with recorded(events.Checked) as checked, recorded(events.Launched) as launches, our_warnings() as said:
            norm_is_right()
            norm_is_right()
        assert (len(checked), len(launches), said) == (checks, 2, [])


def test_another_driver_checks_again(start_process):
    for driver in ("CUDA 12.8", "CUDA 13.0"):
        start_process(Card()).driver = driver
        with recorded(events.Checked) as checked:
            norm_is_right()
        assert len(checked) == 1


@pytest.mark.parametrize("text", [b"", b"{", b'{"format": "hpex-hidet verdict", "version": 1}', b"\xff"])
def test_a_damaged_verdict_is_found_again(text, start_process):
    start_process(Card())
    norm_is_right()
    (file,) = verdicts.folder().glob("*/*.json")
    file.write_bytes(text)
    start_process(Card())
    with recorded(events.Checked) as checked:
        norm_is_right()
    assert len(checked) == 1


FAULTS = {"wrong": "disagrees", "idle": "disagrees", "unloadable": "does not load", "faulting": "fails to run"}


@pytest.mark.parametrize("fault", FAULTS)
def test_a_failed_program_gives_way_to_the_next_schedule(fault, start_process):
    for checks in (1, 0):
        card = start_process(Card(fault=fault, count=checks))  # the verdict stands, though the fault is gone
        with recorded(events.Checked) as checked, recorded(events.Launched) as launches, our_warnings() as said:
            norm_is_right()
            norm_is_right()
        build = launches[0].build
        assert schedules_of(launches) == [build.kernel.space(build.problem, card.target)[1]] * 2
        assert len(checked) == checks
        (message,) = said
        assert "the kernel rms_norm with another schedule" in message and FAULTS[fault] in message


def test_with_no_schedule_left_the_op_runs_in_torch(start_process):
    start_process(Card(fault="wrong"))
    with recorded(events.Launched) as launches, our_warnings() as said:
        norm_is_right()
        norm_is_right()
    (message,) = said
    assert not launches and "rms_norm in plain PyTorch, as the kernel rms_norm disagrees" in message


@pytest.mark.parametrize("count", [1, 100])
def test_strict_mode_raises(count, start_process, monkeypatch):
    start_process(Card(fault="wrong", count=count))
    monkeypatch.setenv("HPEX_HIDET_STRICT", "1")
    for _ in range(2):
        with pytest.raises(RuntimeError, match=r"kernel rms_norm disagrees.*HPEX_HIDET_STRICT"):
            norm_is_right()


@pytest.mark.parametrize(("error", "lasts"), [(nvrtc.Rejected, True), (CompileError, False)])
def test_only_a_rejected_source_stays_refused(error, lasts, start_process, monkeypatch):
    def fail(build):
        raise error("no")

    start_process(Card())
    with monkeypatch.context() as broken, our_warnings() as said:
        broken.setattr(compiler, "compiled", fail)
        norm_is_right()
    assert len(said) == 1 and "does not compile" in said[0]
    start_process(Card())
    with recorded(events.Launched) as launches, our_warnings():
        norm_is_right()
    assert bool(launches) != lasts


def test_a_fault_that_ends_the_context_is_named_and_not_repeated(start_process):
    card = start_process(Card(fault="faulting", count=1))

    def synchronize():
        if card.faulty_sources:
            raise DriverError("cuStreamSynchronize failed with CUDA_ERROR_ILLEGAL_ADDRESS")

    card.synchronize = synchronize
    with pytest.raises(RuntimeError, match=r"kernel rms_norm fails to run.*Run your program again"):
        norm_is_right()
    assert [verdict.passed for verdict in verdicts.stored(card)] == [False]
    start_process(Card())
    with our_warnings() as said:
        norm_is_right()
    assert "another schedule" in said[0]


def test_a_fault_in_the_users_own_work_bans_no_kernel(start_process):
    card = start_process(Card(fault="unloadable"))

    def synchronize():
        if card.faulty_sources:
            raise DriverError("cuStreamSynchronize failed with CUDA_ERROR_ASSERT")

    card.synchronize = synchronize
    with pytest.raises(DriverError, match="CUDA_ERROR_ASSERT"):
        norm_is_right()
    assert not list(verdicts.stored(card))


def test_a_check_runs_after_the_main_thread_has_returned(start_process, monkeypatch):
    monkeypatch.setattr("concurrent.futures.thread._shutdown", True)
    start_process(Card())
    with recorded(events.Checked) as checks:
        norm_is_right()
    assert checks


@pytest.mark.parametrize("error", [torch.OutOfMemoryError(), RuntimeError("CUDA error: out of memory")], ids=repr)
def test_running_out_of_memory_is_no_verdict(error, start_process):
    def exhausted(launch):
        def run(tensors, scalars):
            raise error

        return run

    card = start_process(Card(fault="exhausted"))
    card.exhausted = exhausted
    with pytest.raises(type(error)):
        norm_is_right()
    assert not list(verdicts.stored(card))


def test_the_users_values_do_not_sway_the_verdict(start_process):
    card = start_process(Card())
    assert functional.rms_norm(torch.full_like(X, torch.nan), (64,), X[0], eps=-1.0).isnan().all()
    assert [verdict.passed for verdict in verdicts.stored(card)] == [True]


@pytest.mark.parametrize("fault", [None, "wrong"])
def test_an_optimizer_steps_once_and_draws_nothing(fault, start_process):
    start_process(Card(fault=fault, count=1))
    param, state = X.clone(), torch.get_rng_state()
    param.grad = torch.ones_like(X)
    with recorded(events.Checked) as checked, our_warnings():
        FusedSGD([param], lr=0.5).step()
    assert checked and torch.equal(param, X - 0.5) and torch.equal(param.grad, torch.ones_like(X))
    assert torch.equal(state, torch.get_rng_state())


def test_a_check_sees_none_of_the_callers_modes(start_process):
    start_process(Card())
    x, graph = X.clone(), hpu.HPUGraph()
    with recorded(events.Checked) as checked, torch.autocast("cpu"), torch.device("meta"), hpu.graph(graph):
        y = functional.rms_norm(x, (64,), X[0])
    x.add_(1)
    with recorded(events.Launched) as launches:
        graph.replay()
    assert len(checked) == len(launches) == 1
    torch.testing.assert_close(y, torch.rms_norm(x, (64,), X[0]))


def test_threads_share_one_check(start_process):
    start_process(Card())
    together = threading.Barrier(4)
    with recorded(events.Checked) as checked, ThreadPoolExecutor(4) as pool:
        list(pool.map(lambda _: (together.wait(), norm_is_right()), range(4)))
    assert len(checked) == 1


def test_forcing_the_default_does_not_skip_the_check(start_process):
    start_process(Card(fault="wrong", count=1))
    with tuning.force(), our_warnings() as said:
        norm_is_right()
    assert len(said) == 1


@slow
@pytest.mark.parametrize("where", ["attention_backward", "hidet_attention("])
def test_one_pass_of_attention_may_be_torchs_and_the_other_ours(where, start_process):
    start_process(Card(fault="unloadable", where=where))
    with recorded(events.Launched) as launches, our_warnings() as said:
        assert_accurate(TRAINING, Inputs("cpu"))
    assert len(said) == len({launch.build.kernel.name for launch in launches}) == 1


def test_a_patched_model_with_a_wrong_kernel_gives_the_stock_result(start_process):
    stock = build("llama")
    start_process(Card(fault="wrong", where="rms_norm"))
    with our_warnings() as said, torch.no_grad():
        torch.testing.assert_close(patch(copy.deepcopy(stock))(TOKENS).logits, stock(TOKENS).logits)
    assert len(said) == 1 and "rms_norm" in said[0]


def run_a_patched_model():
    """Returns whether sm_90a's attention ran, and what was said."""
    stock = build("llama").bfloat16()
    with recorded(events.Launched) as launches, our_warnings() as said, torch.no_grad():
        ours, exact = patch(copy.deepcopy(stock))(TOKENS).logits, copy.deepcopy(stock).double()(TOKENS).logits
        assert (ours - exact).norm() <= 2 * (stock(TOKENS).logits - exact).norm()
    assert any(launch.build.kernel.name == "attention" for launch in launches)
    return any(launch.build.is_hoppers for launch in launches), said


@slow
@pytest.mark.parametrize(
    ("fault", "complaint"), [(None, None), ("hanging", "hung"), ("crashing", "crashed"), ("wrong", "disagrees")]
)
def test_hopper_is_the_default_only_if_it_passes_in_a_child(fault, complaint, start_process, monkeypatch):
    if fault == "hanging":
        monkeypatch.setitem(hopper_trial._RUNNING_SECONDS, "emulator", 2)
    for _ in range(2):
        start_process(Card("sm_90a", fault, where="simt::wgmma"))
        used_hopper, said = run_a_patched_model()
        assert used_hopper == (fault is None)
        assert [complaint in message and "attention with mma.sync" in message for message in said] == [True] * bool(
            fault
        )
        monkeypatch.setattr(first_use, "examine", None)  # the second process has no need of it


@slow
@pytest.mark.parametrize("fault", [None, "wrong"])
def test_hoppers_programs_for_spans_get_their_trials(fault, start_process, atomics):
    padded = attention_training.padded_sample(attention.Shape(3, 1, 1, 330, 330, 64), torch.bfloat16, "left")
    start_process(Card("sm_90a", fault, where="simt::wgmma"))
    with recorded(events.Launched) as launches, our_warnings() as said:
        assert_accurate(padded, Inputs("cpu"))
    builds = {launch.build for launch in launches}
    assert {build.kernel.name for build in builds} == {"attention", "attention_backward"}
    assert all(build.problem.spans and build.is_hoppers == (fault is None) for build in builds)
    assert ["disagrees" in message for message in said] == [True, True] * bool(fault)


@slow
def test_a_gpu_that_allows_one_process_keeps_mma_sync(start_process, monkeypatch):
    monkeypatch.setattr(Card, "is_exclusive", True, raising=False)
    monkeypatch.setenv("HPEX_HIDET_STRICT", "1")  # no program has failed
    card = start_process(Card("sm_90a"))
    used_hopper, (message,) = run_a_patched_model()
    assert not used_hopper and "only one process" in message
    assert all(verdict.passed for verdict in verdicts.stored(card))
    monkeypatch.setenv("HPEX_HIDET_ARCH", "sm_90a")
    start_process(Card("sm_90a"))
    assert run_a_patched_model() == (True, [])


def test_the_commands_show_and_clear_the_verdicts(tmp_path):
    (tmp_path / "kernels").mkdir()
    start = "import torch; from hpex_hidet import functional, _cli; from hpex_hidet._runtime import verdicts\n"
    for entry in cache.folder().glob("r*-emulator-*.zip"):  # those that the call needs, if they are compiled
        (tmp_path / "kernels" / entry.name).symlink_to(entry)
    code = f"""{start}functional.rms_norm(torch.ones(5, 64), (64,), torch.ones(64))
for words in (["info"], ["cache", "clear"], ["info"]): _cli.main(words)"""
    output = run_python(code, HPEX_HIDET_BACKEND="emulator", HPEX_HIDET_CACHE=tmp_path).stdout
    before, after = (line for line in output.splitlines() if line.startswith("Checks"))
    assert "passed: rms_norm (1)" in before and "none" in after


@slow
@pytest.mark.parametrize("op", ALL_CASES)
def test_no_right_program_is_refused(op, start_process, monkeypatch):
    samples = ALL_CASES[op].samples
    monkeypatch.setenv("HPEX_HIDET_STRICT", "1")
    start_process(Card())
    with recorded(events.Checked) as checked:
        for sample in samples[:: max(len(samples) // 3, 1)]:
            assert_accurate(sample, Inputs("cpu"))
    assert checked


@slow
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
def test_no_right_program_with_remainders_is_refused(dtype, start_process, monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_STRICT", "1")
    start_process(Card())
    samples = [optimizer_samples.sample(name, dtype) for name in optimizer_samples.NAMES]
    with recorded(events.Checked) as checked:
        for sample in [*samples, optimizer_samples.fp8_sample(dtype)]:
            assert_accurate(sample, Inputs("cpu"))
    assert checked


@slow
@pytest.mark.parametrize("op", ALL_CASES)
def test_a_program_that_does_nothing_never_passes(op, start_process, monkeypatch):
    sample = ALL_CASES[op].simplest
    monkeypatch.setenv("HPEX_HIDET_STRICT", "1")
    start_process(Card(fault="idle", count=1))
    with pytest.raises(RuntimeError, match="disagrees with its reference"):
        sample.function(*sample.arguments(Inputs("cpu")))


@property_test(view=views(st.lists(st.integers(1, 5), min_size=1, max_size=3)), width=st.sampled_from([8, 12, 33]))
def test_a_small_calls_tensor_is_laid_out_as_its_model(view, width):
    model, device = view(Inputs("cpu"), width, torch.bfloat16), plans.emulator("sm_90")
    made = Maker(device, 0).tensor(model, [3 * size - 2 for size in model.shape[:-1]] + [width])
    assert layout.aligned(device, made) == layout.aligned(device, model)
    assert (made.stride(-1) == 1, made.is_contiguous()) == (model.stride(-1) == 1, model.is_contiguous())
    steps = zip(model.shape, model.stride(), made.stride(), strict=True)
    assert all((old == 0) == (new == 0) for size, old, new in steps if size > 1)


@pytest.mark.parametrize("op", ALL_CASES)
def test_a_variable_sends_an_op_to_torch(op, monkeypatch):
    """Quietly and in strict mode too, as the user has asked for it."""
    monkeypatch.setenv("HPEX_HIDET_TORCH_OPS", {"attention_training": "Attention"}.get(op, f"int4, {op}"))
    with plans.override(), recorded(events.Launched) as launches, our_warnings() as said:
        assert_accurate(ALL_CASES[op].simplest, Inputs("cpu"))
    assert not launches and not said


def test_the_variable_leaves_other_ops_alone_and_refuses_other_names(monkeypatch):
    with plans.override(), recorded(events.Launched) as launches:
        monkeypatch.setenv("HPEX_HIDET_TORCH_OPS", "rope,softmax")
        norm_is_right()
        monkeypatch.setenv("HPEX_HIDET_TORCH_OPS", "all")
        functional.softmax(X, -1)
        monkeypatch.setenv("HPEX_HIDET_TORCH_OPS", "softmax,batch_norm")
        with pytest.raises(ValueError, match=r"HPEX_HIDET_TORCH_OPS must be all or some of .*attention.*'batch_norm'"):
            functional.softmax(X, -1)
    assert len(launches) == 1
    assert {op.family.name for op in catalog.every_op().values()} == set(ALL_CASES) - {"attention_training"}
