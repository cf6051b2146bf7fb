"""`torch.ops.hpu`. Registering it patches nothing, so these tests need no process of their own."""

import dataclasses
import re

import pytest
import torch
from hypothesis import strategies as st

from _hpex_kernels.kernel import Target
from helpers import assert_accurate, property_test, recorded, run_python, views
from hpex_hidet._cases.case import Inputs, Sample
from hpex_hidet._runtime import compiler, events, plans
from hpex_hidet.gaudi import _operators
from hpex_hidet.kernels import RotaryPosEmbeddingMode, apply_rotary_pos_emb

_operators.install()

hpu = torch.ops.hpu
fp32, bf16, fp16 = torch.float32, torch.bfloat16, torch.float16
EPS = 0.25  # large enough to show


def wide(tensor):
    return tensor.to(torch.promote_types(tensor.dtype, fp32))


def plain_norm(x, gamma):
    dtype = torch.promote_types(x.dtype, gamma.dtype)
    r = (wide(x).square().mean(-1, keepdim=True) + EPS).rsqrt()
    return (wide(x) * r * gamma).to(dtype), r.to(dtype)


def plain_norm_backward(*tensors):
    dtype = tensors[0].dtype if len({tensor.dtype for tensor in tensors}) == 1 else fp32
    grad, x, gamma, r = map(wide, tensors)
    u = grad * gamma
    dx = r * u - r**3 * x * (u * x).mean(-1, keepdim=True)
    return dx.to(dtype), (grad * x * r).sum_to_size(gamma.shape).to(dtype)


def assert_result_accurate(index, operator, plain, arguments, make, gradients=()):
    ours, theirs = (lambda *tensors, f=f: f(*tensors)[index] for f in (operator, plain))
    assert_accurate(Sample(f"result {index}", ours, theirs, lambda make: arguments, gradients), make)


def assert_norm_accurate(x, gamma, make):
    def norm(x, gamma):
        return hpu.rms_norm(data_in=x, gamma=gamma, epsilon=EPS)

    assert_result_accurate(0, norm, plain_norm, (x, gamma), make, gradients=(0, 1))
    assert_result_accurate(1, norm, plain_norm, (x, gamma), make)


def assert_norm_backward_accurate(tensors, make):
    def backward(grad, x, gamma, r):
        return hpu.rms_norm_backward(grad_in=grad, data_in=x, gamma=gamma, inverse_rms=r, use_stages=True, bwd_mode=0)

    for index in (0, 1):
        assert_result_accurate(index, backward, plain_norm_backward, tensors, make)


@property_test(view=views(st.lists(st.integers(1, 5), max_size=4)))
def test_rms_norm_of_any_layout(view, make):
    make = Inputs(make.device)
    x, gamma = view(make, 64, bf16), make.normal(64, dtype=bf16)
    assert_norm_accurate(x, gamma, make)
    # Backward must use the statistics that it is given, whatever they are.
    assert_norm_backward_accurate((make.normal(*x.shape, dtype=bf16), x, gamma, view(make, 1, bf16)), make)


@pytest.mark.parametrize(
    "shape", [(70, 1025), *(pytest.param(shape, marks=pytest.mark.slow) for shape in [(300, 576), (3, 40000)])], ids=str
)
def test_unequal_dtypes_give_float32(shape, make):
    x, gamma = make.normal(*shape, dtype=fp16), make.normal(shape[-1], dtype=bf16)
    assert_norm_accurate(x, gamma, make)
    assert_norm_backward_accurate((make.normal(*shape), x, gamma, plain_norm(x, gamma)[1]), make)


@pytest.mark.parametrize("name", ["rms_norm", "rms_norm_fast"])
def test_the_backward_operator_agrees_with_autograd(name, make):
    x, gamma, grad = make.normal(3, 5, 64).requires_grad_(), make.normal(64).requires_grad_(), make.normal(3, 5, 64)
    with recorded(events.Launched) as launches:
        y, r = getattr(hpu, name)(x, gamma, EPS)
        gradients = getattr(hpu, f"{name}_backward")(grad, x, gamma, r, False, 1)
    assert [launch.build.kernel.name for launch in launches] == ["rms_norm", "rms_norm_backward"]
    assert not r.requires_grad
    torch.testing.assert_close(gradients, torch.autograd.grad(y, (x, gamma), grad))
    with pytest.raises(RuntimeError, match="no second derivatives"):
        gradients[0].sum().backward()


@pytest.mark.parametrize("shape", [(0, 8), (3, 0)], ids=str)
def test_rms_norm_of_nothing(shape, make):
    x, gamma = make.normal(*shape), make.normal(shape[-1])
    y, r = hpu.rms_norm(x, gamma, EPS)
    torch.testing.assert_close((y, r), plain_norm(x, gamma), equal_nan=True)
    torch.testing.assert_close(hpu.rms_norm_backward(y, x, gamma, r, True, 0), plain_norm_backward(y, x, gamma, r))


def test_float64_falls_back(monkeypatch, recwarn):
    monkeypatch.setenv("HPEX_HIDET_STRICT", "0")
    make = Inputs("cpu")
    x, gamma = make.normal(3, 8, dtype=torch.float64), make.normal(8, dtype=torch.float64)
    with recorded(events.FellBack) as fallbacks:
        y, r = hpu.rms_norm(x, gamma, EPS)
        gradients = hpu.rms_norm_backward(y, x, gamma, r, True, 0)
    assert len(fallbacks) == 2
    expected = *plain_norm(x, gamma), *plain_norm_backward(y, x, gamma, r)
    torch.testing.assert_close((y, r, *gradients), expected, atol=1e-13, rtol=1e-13)


@pytest.mark.parametrize("width", [64, *(pytest.param(width, marks=pytest.mark.slow) for width in (576, 4096, 40000))])
def test_the_cuda_programs_with_statistics_fit_their_registers(width):
    x = Inputs("cpu").normal(3, width, dtype=bf16)
    with plans.override(host=plans.emulator("sm_90")), recorded(events.Launched) as launches:
        y, r = hpu.rms_norm(x, x[0], EPS)
        hpu.rms_norm_backward(y, x, x[0], r, True, 0)
    assert len(launches) == 2
    for launch in launches:
        log = compiler.compiled(dataclasses.replace(launch.build, target=Target("cuda", "sm_90"))).log
        assert set(re.findall(r"(\d+) bytes (?:stack frame|spill)", log)) == {"0"}, log


def test_rope_takes_sin_first(make):
    p, cos, sin = torch.tensor([[1.0, 2, 3, 4], [10, 20, 30, 40], [100, 200, 300, 400]], device=make.device)
    assert hpu.rotary_pos_embedding(p, sin, cos, None, 0, 0).tolist() == [10 - 300, 40 - 800, 90 + 300, 160 + 800]
    assert hpu.rotary_pos_embedding(p, sin, cos, None, 0, 1).tolist() == [10 - 200, 40 + 200, 90 - 1200, 160 + 1200]


@pytest.mark.parametrize(("mode", "offset", "indexed"), [(0, 0, True), (0, 8, False), (1, 0, False)])
def test_rope_keeps_the_dtype_of_its_input(mode, offset, indexed, make):
    p, grad = make.normal(2, 3, 5, 64, dtype=bf16).requires_grad_(), make.normal(2, 3, 5, 64, dtype=bf16)
    cos, sin = make.normal(2, 1, 1, 5, 64 + offset)
    ids = make.integers(2, 5, below=5) if indexed else None
    rest = {"sin": sin, "cos": cos, "position_ids": ids, "offset": offset, "mode": mode}
    y = hpu.rotary_pos_embedding(input=p, **rest)
    in_float32 = apply_rotary_pos_emb(p, cos, sin, ids, offset, RotaryPosEmbeddingMode(mode))
    torch.testing.assert_close(y, in_float32.bfloat16())

    (expected,) = torch.autograd.grad(in_float32, p, grad.float())
    torch.testing.assert_close(torch.autograd.grad(y, p, grad)[0], expected)
    torch.testing.assert_close(hpu.rotary_pos_embedding_backward(grad_in=grad, **rest), expected)


@pytest.mark.parametrize("flavor", [0, 1, 2])
def test_custom_softmax(flavor, make):
    def softmax(x):
        return hpu.custom_softmax(input=x, flavor=flavor)

    x, slack = make.normal(3, 7, 100, dtype=bf16, scale=5), 0.01 if flavor else 0.0
    assert_accurate(Sample("softmax", softmax, lambda x: x.softmax(-1), lambda make: (x,), (0,), slack), make)


def every_operator(x, c):
    gamma, sin, cos = c[0, 0, 0], c[:1, :1], c[1:, :1]
    y, r = hpu.rms_norm(x, gamma, EPS)
    y = hpu.rotary_pos_embedding(hpu.rms_norm_fast(y, gamma, EPS)[0], sin, cos, (c[:, 0, :, 0] > 0).long(), 0, 0)
    y = hpu.custom_softmax(hpu.rotary_pos_embedding_backward(y, sin, cos, None, 0, 1), 0)
    dx, _ = hpu.rms_norm_backward(c, x.detach(), gamma, r, True, 0)
    _, dgamma = hpu.rms_norm_fast_backward(c, x.detach(), gamma, r, True, 0)
    return y * dx + dgamma


def test_traces_as_one_graph_for_any_length():
    make = Inputs("cuda" if torch.cuda.is_available() else "cpu")
    compiled = torch.compile(every_operator, backend="aot_eager", fullgraph=True)
    for tokens in (5, 7):  # the second is traced with a symbolic length
        x, c = make.normal(2, 3, tokens, 64).requires_grad_(), make.normal(2, 3, tokens, 64)
        traced, eager = compiled(x, c), every_operator(x, c)
        assert torch.equal(traced, eager)
        assert torch.equal(*(torch.autograd.grad(y, x, c)[0] for y in (traced, eager)))
    with torch.inference_mode():
        assert torch.equal(every_operator(x, c), eager)


@pytest.mark.slow
def test_the_ops_load_at_the_first_call_even_if_it_is_traced():
    run_python("""
        import sys, torch
        from hpex_hidet.gaudi import _operators
        _operators.install(), _operators.install()
        assert "hpex_hidet._ops._core.op" not in sys.modules
        assert not hasattr(torch.ops.hpu, "block_softmax")

        norm = torch.compile(lambda x: torch.ops.hpu.rms_norm(x, x[0], 0.0), backend="aot_eager", fullgraph=True)
        y, r = norm(torch.full((3, 64), 2.0))
        assert y.eq(2).all() and r.tolist() == [[0.5]] * 3
    """)


X, ROW, R = torch.ones(2, 8), torch.ones(8), torch.ones(2, 1)
BAD_CALLS = [
    ("rms_norm", (X.long(), ROW, EPS), TypeError, "data_in must have dtype .*int64"),
    ("rms_norm", (X.to_sparse(), ROW, EPS), TypeError, "data_in must be a dense"),
    ("rms_norm", (X, ROW[1:], EPS), ValueError, r"gamma.*\[8\], got \[7\]"),
    ("rms_norm", (X, None, EPS), TypeError, "gamma must be a tensor"),
    ("rms_norm", (X, ROW, 1e300), ValueError, "epsilon must fit in float32"),
    ("rms_norm", (X, ROW), RuntimeError, "epsilon"),
    ("rms_norm_backward", (X[1:], X, ROW, R, True, 0), ValueError, r"grad must have shape \[2, 8\]"),
    ("rms_norm_backward", (X, X, ROW, R[1:], True, 0), ValueError, r"inverse_rms must have shape \[2, 1\]"),
    ("rms_norm_backward", (X, X, ROW, R.int(), True, 0), TypeError, "inverse_rms must have dtype"),
    ("rms_norm_backward", (X, X, ROW, R.to("meta"), True, 0), ValueError, "inverse_rms .* got meta"),
    ("rotary_pos_embedding", (X, ROW, ROW, None, 0, 2), ValueError, "mode must be 0 .* got 2"),
    ("rotary_pos_embedding", (X, ROW, ROW, None, -1, 0), ValueError, "offset must be"),
    ("rotary_pos_embedding", (X, ROW[2:], ROW, None, 0, 1), ValueError, "sin must have 8 elements"),
    ("rotary_pos_embedding_backward", (X.int(), ROW, ROW, None, 0, 0), TypeError, "grad_in must have dtype"),
    ("custom_softmax", (X, 3), ValueError, "flavor must be 0, 1 or 2, got 3"),
    ("custom_softmax", (X.int(), 0), TypeError, "input.* must have dtype"),
]


@pytest.mark.parametrize(("name", "arguments", "error", "message"), BAD_CALLS)
def test_bad_calls(name, arguments, error, message):
    with pytest.raises(error, match=message):
        getattr(hpu, name)(*arguments)
