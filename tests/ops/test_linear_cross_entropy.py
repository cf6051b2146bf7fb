"""`linear_cross_entropy`: its results, and the work and memory that it takes."""

from contextlib import contextmanager
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest
import torch
import torch.utils.checkpoint
from hypothesis import strategies as st

from helpers import assert_accurate, property_test, quick_first, run_python
from hpex_hidet import functional, hpu
from hpex_hidet._cases.case import DTYPES, Inputs
from hpex_hidet._ops import linear
from hpex_hidet._ops.cross_entropy import cases, fused
from hpex_hidet._ops.cross_entropy.cases import head_sample, plain_head
from hpex_hidet._runtime import plans

fp32, bf16, fp16 = DTYPES
TOKENS, CLASSES, FEATURES = 37, 2504, 48
CASE = head_sample((TOKENS, CLASSES), FEATURES, fp32)


def in_chunks(case, size):
    return replace(case, function=partial(case.function, options=SimpleNamespace(batch_chunk_size=size)))


def operands(dtype=fp32):
    x, matrix, _, target, _ = CASE.arguments(Inputs("cpu"))
    return x.to(dtype).requires_grad_(), matrix.to(dtype).requires_grad_(), target


@contextmanager
def counted_products():
    """Collects each product's multiply-adds, in units of a token's logits."""
    counts = []

    def note(site, origin):
        if "a" in (named := origin.arguments):
            counts.append(named["a"].numel() * named["b"].shape[1] / (CLASSES * FEATURES))

    with plans.record(note):
        yield counts


@property_test(
    shape=st.sampled_from([(60, 23), (0, 23), (50, 70), (50, 7, 3), (50, 7, 2, 3)]),
    size=st.sampled_from([None, 20]),
    reduction=st.sampled_from(["mean", "none", "sum"]),
    bias=st.booleans(),
    weighted=st.booleans(),
)
def test_any_shape(shape, size, **options):
    assert_accurate(in_chunks(head_sample(shape, 19, fp32, **options), size), Inputs("cpu"))


THOROUGH = [
    head_sample((23,), 19, fp32, bias=True, reduction="none"),
    head_sample((70, 200), 48, bf16, bias=True, weighted=True, label_smoothing=0.1, softcap=3.0),
    head_sample((70, 200), 48, bf16, bias=True, weighted=True, label_smoothing=0.1, softcap=3.0, reduction="none"),
    head_sample((70, 21, 3), 48, fp16, weighted=True),
    head_sample((70, 200), 48, fp32, soft=True),
    replace(head_sample((70, 200), 48, fp32, soft=True, name="learned target"), gradients=(0, 1, 3)),
]


@pytest.mark.parametrize("case", quick_first(THOROUGH, 0), ids=lambda case: case.label)
def test_more_samples(case, make):
    assert_accurate(in_chunks(case, 35), make)


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("frozen", [None, 0, 1])
def test_only_needed_products_are_made_and_only_for_kept_tokens(reduction, frozen):
    *leaves, target = operands()
    if frozen is not None:
        leaves[frozen].requires_grad_(False)
    kept = int((target != -100).sum())
    with counted_products() as counts:
        functional.linear_cross_entropy(*leaves, target, reduction=reduction).sum().backward()
    assert counts == [kept] * (1 + (reduction == "none") + sum(leaf.requires_grad for leaf in leaves))
    with counted_products() as counts, torch.no_grad():
        functional.linear_cross_entropy(*leaves, target, reduction=reduction)
    assert counts == [kept]


@pytest.mark.parametrize("reduction", ["mean", "sum", "none"])
@pytest.mark.parametrize("case", ["all ignored", "no weight"])
def test_nothing_to_average(case, reduction):
    def arguments(make):
        x, matrix, _, target, _ = CASE.arguments(make)
        return x, matrix, None, target.fill_(1 if case == "no weight" else -100), torch.zeros(CLASSES)

    sample = head_sample((TOKENS, CLASSES), FEATURES, fp32, reduction=reduction)
    assert_accurate(replace(sample, arguments=arguments), Inputs("cpu"))


def test_backward_again_with_other_gradients():
    x, matrix, target = operands()
    ours, theirs = functional.linear_cross_entropy(x, matrix, target), plain_head(x, matrix, None, target, None)
    results = [
        [torch.autograd.grad(loss * scale, (x, matrix), retain_graph=scale != 0.5) for scale in (3.0, 0.0, -2.0, 0.5)]
        for loss in (ours, theirs)
    ]
    torch.testing.assert_close(*results)
    with pytest.raises(RuntimeError, match="a second time"):
        ours.backward()


def test_the_early_sums_become_the_gradient_with_no_copy():
    (x, matrix, target), addresses = operands(), []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: addresses.append(t.data_ptr()) or t, lambda t: t):
        loss = functional.linear_cross_entropy(x, matrix, target)
    loss /= 4
    loss.backward()
    assert matrix.grad.data_ptr() in addresses


def test_checkpointing():
    x, matrix, target = operands()
    direct = functional.linear_cross_entropy(x, matrix, target)
    again = torch.utils.checkpoint.checkpoint(functional.linear_cross_entropy, x, matrix, target, use_reentrant=False)
    torch.testing.assert_close(
        *(torch.autograd.grad(2 * loss, (x, matrix)) for loss in (direct, again)), rtol=0, atol=0
    )


@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_a_second_derivative_is_refused(reduction):
    x, matrix, target = operands()
    loss = functional.linear_cross_entropy(x, matrix, target, reduction=reduction).sum()
    with pytest.raises(RuntimeError, match="no second derivatives"):
        torch.autograd.grad(loss, x, create_graph=True)[0].sum().backward()


def test_a_bad_label_is_found_before_any_product():
    x, matrix, target = operands()
    target[-1] = CLASSES
    with counted_products() as counts, pytest.raises(IndexError, match=f"target must be a class.*got {CLASSES}"):
        functional.linear_cross_entropy(x, matrix, target)
    assert not counts


def test_a_bad_label_on_a_gpu_makes_its_loss_nan():
    x, matrix, target = operands()
    target[-1] = CLASSES
    with plans.override(host=plans.emulator("sm_90")):
        losses = functional.linear_cross_entropy(x, matrix, target, reduction="none")
    assert losses.isnan().tolist() == [False] * (TOKENS - 1) + [True]


@pytest.mark.filterwarnings("error:.*without an HPU graph")
def test_an_hpu_graph_replays_it_with_other_tokens_ignored():
    x, matrix, target = (tensor.detach() for tensor in operands())
    graphed = hpu.wrap_in_hpu_graph_func(functional.linear_cross_entropy)
    for prompt in (0, 9, 20):
        target[:prompt] = -100
        assert torch.equal(graphed(x, matrix, target), functional.linear_cross_entropy(x, matrix, target))


@pytest.mark.slow
@pytest.mark.parametrize("weight", [None, 1e-3, 1e3])
def test_a_loss_scale_saves_float16s_small_gradients(weight):
    """The last class is so unlikely that its probability is 0 in float16."""
    x, matrix, target = operands(fp16)
    bias = torch.zeros(CLASSES, dtype=fp16).index_fill(0, torch.tensor(CLASSES - 1), -12)
    weights = None if weight is None else torch.full([CLASSES], weight, dtype=fp16)
    exact = [None if tensor is None else tensor.double() for tensor in (x, matrix, bias, weights)]
    losses = cases.head(x, matrix, bias, target, weights), plain_head(*exact[:3], target, exact[3])
    got, expected = (torch.autograd.grad(loss, matrix, loss.new_tensor(2.0**15))[0].double() for loss in losses)
    assert got.isfinite().all()
    assert (got - expected)[-1].norm() < 0.02 * expected[-1].norm()


@pytest.mark.slow
def test_16_bit_gradients_do_not_depend_on_the_number_of_chunks():
    x, matrix, target = operands(bf16)
    losses = [in_chunks(CASE, size).function(x, matrix, None, target, None) for size in (None, 2)]
    whole, chunked = (torch.autograd.grad(loss, matrix)[0] for loss in losses)
    assert (whole != chunked).float().mean() < 0.05


@pytest.mark.parametrize(("dtype", "fastest"), quick_first([(fp32, True), (bf16, False), (bf16, True)]))
def test_a_language_models_loss(dtype, fastest, monkeypatch):
    """Under autocast, with a scale. Torch is taken to have the faster products."""
    monkeypatch.setattr(linear, "beats_torch", lambda device, dtype: False)
    x, matrix, target = operands()
    softcap = None if dtype is fp32 else 1.5
    with torch.autocast("cpu", enabled=dtype is bf16), counted_products() as counts:
        options = {"ignore_index": -100, "reduction": "mean", "softcap": softcap}
        ours = fused.linear_loss(x, matrix, None, target, scale=0.3, fastest=fastest, **options)
        theirs = cases.plain((x @ matrix.T).float() * 0.3, target, **options)
    assert bool(counts) != fastest
    torch.testing.assert_close(ours, theirs, atol=0, rtol=1e-4)
    for got, expected in zip(*(torch.autograd.grad(loss, (x, matrix)) for loss in (ours, theirs)), strict=True):
        assert (got - expected).norm() < (1e-6 if dtype is fp32 else 1e-2) * expected.norm()


@pytest.mark.parametrize(
    ("backend", "reduction"), quick_first([("aot_eager", "mean"), ("aot_eager", "none"), ("inductor", "sum")])
)
def test_one_graph_for_any_number_of_tokens(backend, reduction):
    def losses(x, matrix, target):
        fused_loss = functional.linear_cross_entropy(x, matrix, target, reduction=reduction, label_smoothing=0.0)
        return fused_loss + functional.cross_entropy(x, target.clamp(max=9), reduction=reduction)

    torch.compiler.reset()
    compiled = torch.compile(losses, backend=backend, fullgraph=True, dynamic=True)
    x, matrix, target = operands()
    for tokens in (TOKENS, 25):
        given = x[:tokens].detach().clone().requires_grad_(), matrix, target[:tokens].clone()
        with torch.compiler.set_stance("default" if tokens == TOKENS else "fail_on_recompile"):
            results = compiled(*given), losses(*given)
        torch.testing.assert_close(*((loss, *torch.autograd.grad(3 * loss.sum(), given[:2])) for loss in results))


@pytest.mark.slow
def test_8192_tokens_of_65536_classes_add_under_300_mib():
    """With few features, so that it is quick. Their gradients' memory is taken off the limit."""
    code = """
        import resource, torch
        from hpex_hidet import functional
        torch.set_num_threads(1)
        x, matrix = (torch.randn(rows, 16, requires_grad=True) for rows in (8192, 65536))
        target = torch.randint(65536, [8192])
        functional.linear_cross_entropy(x[:32], matrix, target[:32]).backward()
        before = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
        functional.linear_cross_entropy(x, matrix, target).backward()
        functional.linear_cross_entropy(x[:2048], matrix, target[:2048], reduction="none").backward(torch.rand(2048))
        print((resource.getrusage(resource.RUSAGE_SELF).ru_maxrss - before) // 1024)
    """
    assert int(run_python(code).stdout) < 300 - (8192 + 65536) * 576 * 4 / 2**20
