"""`cross_entropy`, against torch's."""

import inspect
from dataclasses import replace
from functools import partial

import pytest
import torch
import torch.nn.functional as F
from hypothesis import strategies as st

from helpers import assert_accurate, far_apart, property_test, quick_first, views
from hpex_hidet import functional
from hpex_hidet._cases.case import DTYPES, Inputs, Sample
from hpex_hidet._ops.cross_entropy import cases, fused
from hpex_hidet._ops.cross_entropy.cases import labels, plain, sample
from schedules import assert_no_spills, emulated, run_every_schedule, run_two_schedules

fp32, bf16, fp16 = DTYPES
REDUCTIONS = "none", "mean", "sum"
WIDE = 2504  # shares its programs with the samples


def call(arguments, gradients=(0,), **options):
    functions = partial(functional.cross_entropy, **options), partial(plain, **options)
    return Sample(str(options), *functions, arguments, gradients)


@pytest.mark.parametrize("name", ["cross_entropy", "linear_cross_entropy"])
def test_the_signature_is_torchs_and_a_soft_cap(name):
    if not hasattr(F, name):
        pytest.skip("this torch has no such function")
    ours, theirs = (
        [(p.name, p.kind, p.default) for p in inspect.signature(getattr(module, name)).parameters.values()]
        for module in (functional, F)
    )
    assert ours == [*theirs, ("softcap", inspect.Parameter.KEYWORD_ONLY, None)]


@property_test(
    view=views(st.lists(st.integers(1, 4), min_size=1, max_size=3)),
    width=st.sampled_from([1, 2, 7, 16, 33, 2049, 4100]),
    reduction=st.sampled_from(REDUCTIONS),
    ignore_index=st.sampled_from([-100, 0]),
    weighted=st.booleans(),
)
def test_any_layout_and_size(view, width, reduction, ignore_index, weighted):
    def arguments(make):
        x = view(make, width, fp32)
        target = labels(make, *x.shape[:-1], 2, classes=width)[..., 0].clamp(min=ignore_index)
        return x.movedim(-1, 1), target, make.normal(width, 2).abs()[:, 0] if weighted else None

    assert_accurate(call(arguments, reduction=reduction, ignore_index=ignore_index), Inputs("cpu"))


THOROUGH = [
    sample((WIDE,), fp32, reduction="none"),
    sample((9, 50257), bf16),
    sample((700, 10), fp16, reduction="none"),
    sample((5, 4104), fp32, weighted=True, label_smoothing=0.3),
    sample((5, 4104), fp32, softcap=30.0, reduction="none"),
    sample((5, 4104), fp32, softcap=1e4),
    sample((5, 4104), fp32, softcap=0.5, reduction="sum"),
    sample((5, 4104), fp32, soft=True, softcap=3.0, reduction="none"),
    sample((4104,), fp32, soft=True, softcap=3.0, weighted=True, label_smoothing=1.0),
]


@pytest.mark.parametrize("case", quick_first(THOROUGH), ids=lambda case: case.label)
def test_more_samples(case, make):
    assert_accurate(case, make)


@pytest.mark.slow
@pytest.mark.parametrize("soft", [False, True])
def test_smoothing_of_large_infinite_and_nan_logits(soft, make):
    def arguments(make):
        x, target = cases.extremes(make)
        return x, F.one_hot(target, x.shape[1]).float() if soft else target

    assert_accurate(call(arguments, reduction="none", label_smoothing=0.3), make)


@pytest.mark.slow
def test_class_weights_get_a_gradient_from_probabilities(make):
    case = sample((5, 4104), fp32, soft=True, weighted=True, softcap=3.0, label_smoothing=0.1)
    assert_accurate(replace(case, gradients=(0, 1, 2)), make)


@pytest.mark.slow
def test_float32_probabilities_make_the_loss_float32(make):
    assert_accurate(call(lambda m: (m.normal(5, 72, dtype=bf16), m.normal(5, 72).softmax(1)), (0, 1)), make)


@pytest.mark.parametrize("reduction", REDUCTIONS)
@pytest.mark.parametrize("case", ["all ignored", "no rows", "no classes", "no weight"])
def test_nothing_to_average(case, reduction, make):
    def arguments(make):
        x = make.normal(0 if case == "no rows" else 3, 0 if case == "no classes" else WIDE)
        target = torch.full([len(x)], 1 if case == "no weight" else -100, device=make.device)
        return x, target, x.new_zeros(WIDE) if case == "no weight" else None

    assert_accurate(call(arguments, reduction=reduction), make)


@pytest.mark.filterwarnings("ignore:size_average and reduce")
@pytest.mark.parametrize("legacy", [{"reduce": False}, {"size_average": False}, {"size_average": True, "reduce": True}])
def test_the_legacy_arguments_override_the_reduction(legacy):
    case = call(lambda m: (m.normal(3, 9), m.integers(3, below=9).byte()), reduction="none", **legacy)
    assert_accurate(case, Inputs("cpu"))


@pytest.mark.parametrize("label", [-1, WIDE, 2**32, -(2**63)])
def test_a_bad_label(label, make, backend):
    x, target = make.normal(4, WIDE).requires_grad_(), make.integers(4, below=WIDE)
    weight = make.normal(WIDE).abs()
    for _ in range(3):  # and so a later call takes the shortcut
        good = functional.cross_entropy(x, target, weight, reduction="none")
    bad = target.index_fill(0, target.new_tensor(2), label)
    if backend == "cpu":
        with pytest.raises(IndexError, match=f"target must be a class, from 0 to {WIDE - 1}.*got {label}"):
            functional.cross_entropy(x, bad, weight, reduction="none")
        return
    losses, others = functional.cross_entropy(x, bad, weight, reduction="none"), [0, 1, 3]
    dx, expected = (torch.autograd.grad(each.sum(), x)[0] for each in (losses, good))
    assert losses[2].isnan()
    assert dx[2].isnan().all()
    assert torch.equal(losses[others], good[others])
    assert torch.equal(dx[others], expected[others])
    assert functional.cross_entropy(x, bad).isnan()


def test_rows_past_two_to_the_31_elements():
    assert_accurate(call(lambda m: (far_apart(m.normal(3, 40)), m.integers(3, below=40))), Inputs("cpu"))


def test_a_mean_of_a_million_rows_does_not_drift():
    assert_accurate(replace(sample((1 << 20, 2), fp32), gradients=()), Inputs("cpu"))


def test_autocast_and_logits_loss_give_float32_and_keep_no_copy():
    make, saved = Inputs("cpu"), []
    x, target = make.normal(9, 300, dtype=bf16, scale=4).requires_grad_(), labels(make, 9, classes=300)
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        loss = fused.logits_loss(x, target, ignore_index=-100, reduction="mean")
    with torch.autocast("cpu"):
        ours, theirs = functional.cross_entropy(x, target), F.cross_entropy(x, target)
    assert torch.equal(loss, ours)
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(each, x)[0] for each in (ours, theirs)))
    assert [tensor.data_ptr() for tensor in saved if tensor.nbytes > 200] == [x.data_ptr()]


@pytest.mark.filterwarnings("ignore:hpex_hidet runs")
@pytest.mark.parametrize("soft", [False, True])
def test_float64_runs_in_torch(soft, monkeypatch):
    monkeypatch.delenv("HPEX_HIDET_STRICT")
    options = {"soft": soft, "weighted": True, "label_smoothing": 0.1, "softcap": 4.0}
    for case in sample((7, 5, 2), fp32, **options), cases.head_sample((7, 5, 2), 3, fp32, bias=True, **options):
        given = [x.double() if x.is_floating_point() else x for x in case.arguments(Inputs("cpu"))]
        leaves = [given[position].requires_grad_() for position in case.gradients]
        ours, theirs = case.function(*given), case.reference(*given)
        torch.testing.assert_close(*((loss, *torch.autograd.grad(loss, leaves)) for loss in (ours, theirs)))


@pytest.mark.slow
def test_every_cuda_schedule():
    assert_no_spills(run_every_schedule(sample((5, 20000), bf16), emulated("sm_90")), "sm_90")


@pytest.mark.slow
def test_rows_that_share_a_warp():
    case = sample((37, 61), fp16, soft=True, softcap=3.0)
    assert_no_spills(run_two_schedules(case, emulated("sm_90")), "sm_80", "sm_90")


@pytest.mark.slow
def test_every_cpu_schedule():
    run_every_schedule(sample((19, 4101), bf16))
