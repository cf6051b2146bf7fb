"""CTC loss, beyond the samples of its cases."""

import itertools
import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from helpers import far_apart, property_test, recorded
from hpex_hidet import hpu
from hpex_hidet._cases.case import Inputs
from hpex_hidet._ops.ctc.cases import Shape, concatenated, operands, sample
from hpex_hidet._runtime import events, plans
from hpex_hidet.functional import ctc_loss
from hpex_hidet.kernels import CTCLoss
from schedules import assert_no_spills, emulated, run_every_schedule, run_schedule, run_two_schedules

SMALL = Shape(20, 4, 8, 6)
DOORS = pytest.mark.parametrize("door", [ctc_loss, CTCLoss.apply], ids=["function", "class"])


def with_gradient(function, log_probs, *others):
    log_probs = log_probs.detach().requires_grad_()
    loss = function(log_probs, *others)
    return loss.detach(), torch.autograd.grad(loss.sum(), log_probs)[0]


def assert_matches_float64(log_probs, *others, atol=3e-6):
    exact = with_gradient(F.ctc_loss, log_probs.double(), *others)
    ours = with_gradient(ctc_loss, log_probs, *others)
    torch.testing.assert_close(ours, exact, atol=atol, rtol=1e-6, equal_nan=True, check_dtype=False)


@property_test(
    shape=st.builds(Shape, st.integers(1, 40), st.integers(1, 5), st.sampled_from([2, 4, 12, 36]), st.integers(0, 20)),
    options=st.tuples(st.sampled_from(["none", "mean", "sum"]), st.booleans()),
    dtypes=st.tuples(*[st.sampled_from([torch.int32, torch.int64])] * 3),
    is_padded=st.booleans(),
    data=st.data(),
)
def test_any_call_matches_torch(shape, options, dtypes, is_padded, data, make):
    blank = data.draw(st.integers(0, shape.classes - 1))
    tensors = operands(Inputs(make.device, data.draw(st.integers(0, 99))), shape, blank=blank)
    tensors[2][-1] = data.draw(st.integers(0, shape.frames))
    log_probs, *integers = tensors if is_padded else concatenated(*tensors)
    assert_matches_float64(log_probs, *map(torch.Tensor.to, integers, dtypes), blank, *options)


def test_the_loss_sums_every_alignment(make):
    """By the definition, so that nothing rests on torch's kernel."""
    log_probs, target, total = make.normal(5, 4).log_softmax(-1), [1, 1, 2], 0.0
    for path in itertools.product(range(4), repeat=5):
        if [label for label, _ in itertools.groupby(path) if label] == target:
            total += log_probs[range(5), path].double().sum().exp().item()
    assert ctc_loss(log_probs, torch.tensor(target), [5], [3], 0, "sum").item() == pytest.approx(-math.log(total))


@pytest.mark.parametrize("labels", [63, 64, 65, 130])
def test_targets_of_several_strips(labels, make):
    """Among short ones, so that the narrow CUDA program runs."""
    log_probs, targets, frames, counts = operands(make, Shape(160, 5, 8, labels))
    targets[1:, 2:], counts[1:] = -100, 2
    assert_matches_float64(*concatenated(log_probs, targets, frames, counts), 0, "none")


@pytest.mark.parametrize("host", [None, pytest.param("sm_90", marks=pytest.mark.slow)])
def test_thousands_of_labels_lose_no_digits(host):
    with plans.override(host=host and plans.emulator(host)):
        assert_matches_float64(*operands(Inputs("cpu"), Shape(2300, 1, 32, 2000)), 0, "sum", atol=2e-5)


def test_a_longer_target_may_follow_in_the_same_shapes():
    log_probs, targets, frames, _ = operands(Inputs("cpu"), Shape(900, 2, 32, 700))
    for counts in [350, 350], [700, 0]:
        assert_matches_float64(log_probs, targets[0], frames.fill_(900), torch.tensor(counts), atol=1e-7)


@pytest.mark.parametrize("scale", [0.01, 30, 1000])
def test_flat_and_very_sharp_distributions(scale, make):
    log_probs, *integers = operands(make, SMALL)
    assert_matches_float64((log_probs * scale).log_softmax(-1), *integers, 0, "none", atol=max(3e-6, 3e-7 * scale))


@pytest.mark.parametrize("mask", [-1e4, -1e30, torch.finfo(torch.float32).min])
def test_a_finite_mask_gives_a_zero_gradient(mask, make):
    log_probs, targets, *lengths = operands(make, SMALL)
    log_probs[3, :, 0] = mask
    loss, gradient = with_gradient(ctc_loss, log_probs, targets, *lengths)
    torch.testing.assert_close(loss, F.ctc_loss(log_probs, targets, *lengths))
    assert gradient.isfinite().all() and gradient[3, :, 0].abs().max() < 1e-7


@DOORS
@pytest.mark.parametrize(
    "masked", [(..., 7), (slice(3, 5), ..., 0), (slice(2, 6), ..., 2)], ids=["unused", "the blank", "a label"]
)
def test_a_class_at_minus_infinity_is_as_one_that_is_very_unlikely(masked, door, make):
    logits, targets, *lengths = operands(make, SMALL)
    targets = targets.clamp(max=6)

    def results(loss, logits, mask):
        bias = torch.zeros_like(logits)
        bias[masked] = mask
        return with_gradient(lambda x: loss((x + bias).log_softmax(-1), targets, *lengths), logits)

    exact = results(F.ctc_loss, logits.double(), -1e4)
    torch.testing.assert_close(results(door, logits, -math.inf), exact, atol=3e-6, rtol=1e-6, check_dtype=False)


def test_nan_stays_in_its_sequence_and_its_frames(make):
    log_probs, targets, frames, labels = operands(make, SMALL)
    log_probs[7, 1], frames[2], log_probs[18:, 2] = math.nan, 18, math.nan
    assert_matches_float64(log_probs, targets, frames, labels, 0, "none", True)


@pytest.mark.parametrize("shape", [Shape(0, 3, 8, 0), Shape(0, 3, 8, 2), Shape(5, 0, 8, 2)])
def test_empty_tensors(shape, make):
    arguments = operands(make, shape)
    loss, gradient = with_gradient(ctc_loss, *arguments, 0, "none")
    assert loss.tolist() == [math.inf if count else 0.0 for count in arguments[3]]
    assert gradient.shape == shape[:3]
    assert ctc_loss(*arguments, 0, "sum", True) == 0


LAYOUTS = {
    "contiguous": torch.Tensor.contiguous,
    "sliced": lambda x: torch.cat([x, x, x], -1)[..., 8:16],
    "misaligned": lambda x: torch.cat([x, x], -1).roll(1, -1)[..., 1:9],
    "classes apart": lambda x: x.permute(2, 1, 0).contiguous().permute(2, 1, 0),
    "far apart": lambda x: far_apart(x, 0),
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_layouts_give_the_same_bits(layout, make):
    log_probs, *integers = operands(make, Shape(3, 2, 8, 2))
    strided = [tensor.repeat_interleave(2, 0)[::2] for tensor in integers]
    ours = with_gradient(ctc_loss, LAYOUTS[layout](log_probs), *strided, 0, "none", True)
    assert all(map(torch.equal, ours, with_gradient(ctc_loss, log_probs, *integers, 0, "none", True)))


def test_broadcast_arguments(make):
    log_probs, *integers = operands(make, SMALL)
    assert_matches_float64(log_probs[:, :1].expand_as(log_probs), *(t[:1].expand_as(t) for t in integers))


def test_the_gradient_is_laid_out_as_the_input(make):
    log_probs, *integers = operands(make, SMALL)
    for x in log_probs, log_probs.contiguous():
        assert with_gradient(ctc_loss, x, *integers)[1].stride() == x.stride()


def test_the_gradient_depends_on_no_order():
    arguments, results = operands(Inputs("cpu"), Shape(60, 3, 4, 30)), []
    for order in range(3):
        with plans.override(host=plans.emulator("sm_90", order)):
            results.append(with_gradient(ctc_loss, *arguments)[1])
    assert results[0].isfinite().all() and all(torch.equal(results[0], other) for other in results[1:])


WILD = st.sampled_from([-1, -100, 21, 2**31, 2**32 + 1, -(2**63), 2**63 - 1])
NAMES = "targets", "input_lengths", "target_lengths"


@property_test(value=WILD, name=st.sampled_from(NAMES), sequence=st.integers(0, 3), is_padded=st.booleans())
def test_bad_data_raises_on_the_cpu_and_is_nan_on_cuda(value, name, sequence, is_padded, backend, make):
    log_probs, *integers = operands(make, SMALL)
    good = with_gradient(ctc_loss, log_probs, *integers, 0, "none")
    is_used = integers[0] >= 0
    integers[NAMES.index(name)].view(4, -1)[sequence, 0] = value
    arguments = log_probs, integers[0] if is_padded else integers[0][is_used], *integers[1:], 0, "none", True
    if backend == "cpu":
        with pytest.raises(IndexError if name == "targets" else ValueError, match=f"^{name} must"):
            ctc_loss(*arguments)
        return
    spoilt = torch.zeros(4, dtype=torch.bool, device=make.device)
    spoilt[sequence if is_padded or name != "target_lengths" else slice(None)] = True
    with plans.override(host=plans.emulator("sm_90", sequence)):  # the guard page changes sides
        loss, gradient = with_gradient(ctc_loss, *arguments)
    assert loss[spoilt].isnan().all() and gradient[0, spoilt].isnan().all()
    assert torch.equal(loss[~spoilt], good[0][~spoilt]) and torch.equal(gradient[:, ~spoilt], good[1][:, ~spoilt])


@pytest.mark.parametrize("counts", [[2, 2], [4, 3], [7, -1]])
def test_lengths_must_sum_to_concatenated_targets(counts, backend, make):
    arguments = make.normal(9, 2, 8), make.integers(6, below=7) + 1, *torch.tensor([[9, 9], counts], device=make.device)
    if backend == "cpu":
        with pytest.raises(ValueError, match=r"^target_lengths must"):
            ctc_loss(*arguments)
    else:
        assert all(result.isnan().all() for result in with_gradient(ctc_loss, *arguments, 0, "none"))


def test_narrow_integers_and_an_empty_float_target(make):
    log_probs, targets, frames, labels = operands(make, SMALL)
    assert_matches_float64(log_probs, targets.to(torch.int8), frames.short(), labels.byte()[:, None])
    assert_matches_float64(log_probs, torch.tensor([], device=make.device), frames, 0 * labels)


@DOORS
def test_autocast_gives_float32_as_torch_does(door, make):
    log_probs, *integers = operands(make, SMALL, torch.bfloat16)
    with torch.autocast(make.device.type, torch.bfloat16):
        loss, gradient = with_gradient(door, log_probs, *integers)
    expected = with_gradient(lambda x, *others: F.ctc_loss(x.float(), *others), log_probs, *integers)
    torch.testing.assert_close((loss, gradient), expected)


@DOORS
@pytest.mark.parametrize("listed", [False, True], ids=["tensors", "lists"])
def test_traces_as_one_graph_for_any_length(door, listed):
    torch.compiler.reset()
    compiled = torch.compile(lambda *arguments: door(*arguments), backend="aot_eager", fullgraph=True)
    for shape in SMALL, Shape(25, 4, 8, 7):
        log_probs, targets, *lengths = operands(Inputs("cpu"), shape)
        arguments = log_probs, targets, *(tensor.tolist() if listed else tensor for tensor in lengths)
        assert all(map(torch.equal, with_gradient(compiled, *arguments), with_gradient(door, *arguments)))


@pytest.mark.filterwarnings("error:.*without an HPU graph")
def test_an_hpu_graph_replays_with_other_lengths(make):
    graphed = hpu.wrap_in_hpu_graph_func(ctc_loss)
    for seed in range(3):
        arguments = operands(Inputs(make.device, seed), SMALL)
        assert torch.equal(graphed(*arguments), ctc_loss(*arguments))


@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_cuda_never_waits_and_checks_what_is_on_the_host():
    log_probs, targets, frames, labels = concatenated(*operands(Inputs("cuda"), SMALL))
    on_host = targets.cpu(), frames.tolist(), labels.cpu()
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = with_gradient(ctc_loss, log_probs, targets, frames, labels)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    assert all(map(torch.equal, results, with_gradient(ctc_loss, log_probs, *on_host)))
    with pytest.raises(ValueError, match=r"^input_lengths must"):
        ctc_loss(log_probs, targets, [99] * 4, labels)


@DOORS
def test_a_second_derivative_raises(door):
    log_probs, *integers = operands(Inputs("cpu"), SMALL)
    (gradient,) = torch.autograd.grad(door(log_probs.requires_grad_(), *integers), log_probs, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradient.sum().backward()


@pytest.mark.filterwarnings("ignore:hpex_hidet runs")
@pytest.mark.parametrize("reduction", ["none", "mean"])
@pytest.mark.parametrize("picked", [slice(None), 0], ids=["batched", "unbatched"])
def test_float64_falls_back_to_torch(reduction, picked, monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_STRICT", "0")
    log_probs, *integers = operands(Inputs("cpu"), SMALL, torch.float64)
    arguments = log_probs[:, picked], *(tensor[picked] for tensor in integers), 0, reduction
    with recorded(events.FellBack) as fallbacks:
        torch.testing.assert_close(with_gradient(ctc_loss, *arguments), with_gradient(F.ctc_loss, *arguments))
    assert len(fallbacks) == 2


@pytest.mark.filterwarnings("ignore:hpex_hidet runs")
@pytest.mark.parametrize("name", NAMES)
def test_bad_data_never_reaches_torch(name, monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_STRICT", "0")
    log_probs, *integers = operands(Inputs("cpu"), SMALL, torch.float64)
    integers[NAMES.index(name)].view(-1)[0] = 2**40
    with pytest.raises((IndexError, ValueError), match=f"^{name} must"):
        ctc_loss(log_probs, *integers)


WIDE = sample(Shape(170, 2, 29, 70), torch.bfloat16, "none")


@pytest.mark.parametrize("case", [sample(SMALL), WIDE], ids=["narrow", "wide"])
def test_default_cuda_programs_fit_their_registers(case):
    assert_no_spills(run_schedule(case, lambda space: space[0], [plans.emulator("sm_90", 1)]), "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [sample(Shape(50, 2, 2100, 40), blank=1500), sample(Shape(200, 1, 29, 140), torch.bfloat16)],
    ids=["narrow", "wide"],
)
def test_every_cuda_schedule(case):
    assert_no_spills(run_every_schedule(case, emulated("sm_90")), "sm_80", "sm_90")


@pytest.mark.slow
def test_the_widest_cuda_programs():
    case = sample(Shape(620, 1, 32, 520), reduction="sum")
    assert_no_spills(run_two_schedules(case, emulated("sm_90")), "sm_80", "sm_90")


@pytest.mark.slow
def test_every_cpu_schedule():
    run_every_schedule(sample(Shape(90, 7, 1000, 40), reduction="none"))
