"""Plain arithmetic on FP8 tensors is computed in float32, rounded once, and saturates."""

import math
import operator

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

from helpers import run_python
from hpex_hidet import hpu
from hpex_hidet._ops.fp8_cast.reference import to_fp8

E4M3, E5M2 = FP8 = torch.float8_e4m3fn, torch.float8_e5m2
aten = torch.ops.aten
each_format = pytest.mark.parametrize("dtype", FP8, ids=str)


def fp8(values, dtype=E4M3):
    return torch.tensor(values, dtype=torch.float32, device="hpu").to(dtype)


def assert_same(got, expected):
    assert (got.dtype, got.device) == (expected.dtype, expected.device)
    torch.testing.assert_close(got.double(), expected.double(), rtol=0, atol=0, equal_nan=True)


def assert_rounds_once(function, *operands):
    got, wide = function(*operands), function(*(operand.float() for operand in operands))
    for result, expected in zip(got, wide, strict=True) if isinstance(got, tuple) else [(got, wide)]:
        assert_same(result, to_fp8(expected, operands[0].dtype) if expected.is_floating_point() else expected)


def test_gaudis_values():
    x = fp8([1.5, -2, 4])
    assert_same(x * 2.0, fp8([3, -4, 8]))
    assert_same(x + 1.0, fp8([2.5, -1, 5]))
    assert_same(x.sum(), fp8(3.5))


def named(owner, names):
    return [getattr(owner, name) for name in names.split()]


BINARY = [
    *named(operator, "add sub mul truediv floordiv mod pow matmul eq ne lt le gt ge"),
    *named(torch, "multiply divide subtract maximum minimum atan2 hypot mm kron greater"),
    *(F.linear, F.mse_loss, F.cosine_similarity, aten.add, aten.mul.Tensor, aten.mm.default),
    lambda x, y: torch.add(input=x, other=y, alpha=0.3),
    lambda x, y: x.addcmul(x, y, value=0.3),
    lambda x, y: x.lerp(y, 0.3),
    lambda x, y: torch.addmm(x, x, y.T),
    lambda x, y: torch.bmm(x[None], y[None]),
    lambda x, y: torch.einsum("ij,kj->ik", [x, y]),
    lambda x, y: torch.where(x > y, x, y),
    lambda x, y: F.conv2d(x[None, None], y[None, None], padding=1),
    lambda x, y: F.layer_norm(x, [4], y[0], y[1]),
    lambda x, y: tuple(torch._foreach_mul([x, y], 0.3)),
]
UNARY = [
    *(F.normalize, F.softsign, F.tanhshrink),
    *named(torch, "abs neg exp log sqrt rsqrt sin tanh sigmoid reciprocal square floor"),
    *named(torch.Tensor, "sum mean prod std var max amin argmax norm median sort tril"),
    *(F.relu, F.gelu, F.silu, F.elu, F.leaky_relu, F.softplus, F.hardswish, F.logsigmoid, torch.special.expit),
    *(lambda x: 0.3 * x, lambda x: x * 1000, lambda x: 0.3 - x, lambda x: 7 / x, lambda x: 2**x, lambda x: x**3),
    *(lambda x: x < 1000, lambda x: x >= 0.3, lambda x: x.clamp(-0.3, 1000), lambda x: x.isfinite()),
    *(lambda x: x.softmax(1), lambda x: x.cumsum(0), lambda x: x.logsumexp(1), lambda x: x.max(1), lambda x: x.topk(2)),
    *(lambda x: x.T[::2].sum(dim=1, keepdim=True), torch.linalg.vector_norm, operator.methodcaller("exp")),
]


@each_format
@settings(max_examples=5)
@given(seed=st.integers(0, 2**32), spread=st.sampled_from([0.05, 1, 30, 20000]))
def test_every_result_is_the_float32_one_rounded(dtype, seed, spread):
    values = torch.randn(2, 4, 4, generator=torch.Generator().manual_seed(seed)) * spread
    x, y = to_fp8(values, dtype).to("hpu")
    for function in BINARY:
        assert_rounds_once(function, x, y)
    for function in UNARY:
        assert_rounds_once(function, x)


@each_format
def test_overflow_saturates_and_nan_stays(dtype):
    x = fp8([largest := torch.finfo(dtype).max, -largest, math.nan], dtype)
    for result in (x + x, x * x.abs(), x / 0, x * torch.tensor(1e30)):
        assert_same(result, x)


def test_what_only_picks_values_keeps_infinity():
    x = fp8([[-math.inf, 1], [math.inf, 2]], E5M2)
    for function in (torch.clone, torch.tril, torch.abs, torch.max, lambda x: x.masked_fill(x == 1, -math.inf)):
        assert_same(function(x), function(x.float()).to(E5M2))


@pytest.mark.parametrize(
    ("other", "shape", "expected"),
    [
        *((dtype, [2], dtype) for dtype in (torch.bfloat16, torch.float16, torch.float32, torch.float64)),
        *((dtype, [], E4M3) for dtype in (torch.float32, torch.float64, E5M2)),
        *((dtype, [2], E4M3) for dtype in (torch.int64, torch.uint8)),
        (E5M2, [2], torch.float32),
    ],
)
def test_fp8_is_the_narrowest_float(other, shape, expected):
    x, y = fp8([1.125, 2]), torch.full(shape, 3, device="hpu").to(other)
    for product in (x * y, y * x):
        assert_same(product, torch.tensor([3.375, 6], device="hpu").to(expected))


def test_a_dtype_that_is_asked_for():
    x = fp8([448, 448, 1])
    assert_same(x.sum(dtype=torch.float32), torch.tensor(897.0, device="hpu"))
    assert_same(x.float().sum(dtype=E5M2), fp8(896, E5M2))


@each_format
@pytest.mark.parametrize("mode", [torch.enable_grad, torch.inference_mode])
def test_in_place_and_out(dtype, mode):
    with mode():
        x = fp8([[1, 2], [3, -4]], dtype)
        column = alias = x[:, 0]
        column *= 2
        assert column is alias and x.add_(1) is x and F.relu(x, inplace=True) is x and aten.sub_.Scalar(x, 1) is x
        assert_same(x, fp8([[2, 2], [6, -1]], dtype))

        out, wide = fp8([], dtype), torch.ones(2, 2, dtype=torch.bfloat16, device="hpu")
        assert torch.mul(x, 0.5, out=out) is out and wide.add_(x) is wide
        assert_same(out, fp8([[1, 1], [3, -0.5]], dtype))
        assert wide.tolist() == [[3, 3], [7, 0]]

        values, indices = torch.max(x, 1, out=(out := fp8([], dtype), torch.zeros(2, dtype=torch.int64, device="hpu")))
        assert values is out and (out.tolist(), indices[1].item()) == ([2, 6], 0)
        torch._foreach_mul_([out, wide], 0.5)
        assert (out.tolist(), wide[1, 0].item()) == ([1, 3], 3.5)


def test_running_statistics_are_updated():
    norm = torch.nn.BatchNorm1d(1, momentum=0.5).to("hpu", torch.bfloat16)
    norm(fp8([[2], [6]]))
    assert (norm.running_mean.item(), norm.running_var.item()) == (2, 4.5)


@each_format
def test_gradients_add_up(dtype):
    x, gain = fp8([1, -2], dtype).requires_grad_(), torch.tensor(2.0, device="hpu", requires_grad=True)
    (x * x + x * gain).sum().backward()
    assert_same(x.grad, fp8([4, -2], dtype))
    assert gain.grad.item() == -1
    x.expand(3, 2).sum().backward()
    assert_same(x.grad, fp8([7, 1], dtype))
    assert_same(torch.autograd.grad((x * 1e6).sum(), x)[0], fp8([torch.finfo(dtype).max] * 2, dtype))


def test_mistakes_still_raise():
    x = fp8([1, 2, 3])
    with pytest.raises(RuntimeError, match="must match the size"):
        x + fp8([1, 2])
    with pytest.raises(RuntimeError, match="invalid for input of size 3"):
        x.view(2)
    with pytest.raises(RuntimeError, match="leaf Variable"):
        x.clone().requires_grad_().add_(1)
    for wrong in (lambda: x + "1", lambda: "1" / x):
        with pytest.raises(TypeError):
            wrong()


def test_a_subclass_sees_the_call_as_it_was_made():
    class Watched(torch.Tensor):
        @classmethod
        def __torch_function__(cls, function, types, args=(), kwargs=None):
            seen.append(function)
            return super().__torch_function__(function, types, args, kwargs)

    seen = []
    result = torch.add(fp8([1]).as_subclass(Watched), 1)
    assert seen == [torch.add] and type(result) is Watched and result.tolist() == [2]


def halved_sum(x):
    return (x * 0.5 + 1).sum(0) + 3 / x[0]


@pytest.mark.parametrize(
    "wrap", [hpu.wrap_in_hpu_graph_func, pytest.param(torch.compile(backend="hpu_backend"), marks=pytest.mark.slow)]
)
def test_in_graphs(wrap):
    wrapped = wrap(halved_sum)
    for first in (1, 2, 448):
        x = fp8([[first, 3], [448, 5], [448, 7]])
        assert_same(wrapped(x), halved_sum(x))


@pytest.mark.filterwarnings("ignore::DeprecationWarning")
@pytest.mark.parametrize(
    "trace",
    [
        torch.jit.script,
        torch.fx.symbolic_trace,
        pytest.param(torch.compile(backend="eager", fullgraph=True), marks=pytest.mark.slow),
    ],
)
def test_other_dtypes_still_trace(trace):
    def function(x):
        return 2 / F.softsign(F.normalize(x, dim=0)) + torch.ops.aten.add(x, F.tanhshrink(x))

    x = torch.tensor([3.0, 4.0], device="hpu")
    assert_same(trace(function)(x), function(x))


@pytest.mark.slow
def test_without_a_compiler_gaudi_mode_starts_and_torch_refuses():
    code = """
        import pytest, torch
        with pytest.raises(NotImplementedError, match="Float8"):
            torch.ones(2).to(torch.float8_e5m2).exp()
    """
    assert "Gaudi mode" not in run_python(code, CXX="no-such-compiler").stderr
