"""Users' kernels and operators among torch's autograd, compiler and graphs, and the examples of them."""

import functools
import re
import runpy
import subprocess
import sys

import hypothesis
import pytest
import torch
from hypothesis import strategies as st
from torch import Tensor

import hpex_hidet
from hpex_hidet import hpu, script, tuning
from hpex_hidet.script import parallel
from places import ROOT
from tuning_helpers import jobs_of, own_results, store  # noqa: F401

FIXTURE_IS_SHARED = hypothesis.settings(suppress_health_check=[hypothesis.HealthCheck.function_scoped_fixture])


@functools.cache
def example(name):
    return runpy.run_path(str(ROOT / "examples" / "kernels" / f"{name}.py"))[name]


def with_gradients(function, *arguments):
    output = function(*arguments)
    leaves = [value for value in arguments if isinstance(value, Tensor) and value.requires_grad]
    weights = torch.arange(output.numel(), device=output.device).view(output.shape).to(output.dtype)
    return output, *torch.autograd.grad(output, leaves, weights)


@FIXTURE_IS_SHARED
@hypothesis.given(rows=st.integers(0, 9), width=st.integers(0, 70), ones=st.sampled_from(["", "row", "column"]))
def test_add_broadcasts(make, rows, width, ones):
    x = make.normal(rows, 2, width + 3, dtype=torch.bfloat16)[..., 3:].requires_grad_()
    y = make.normal(1 if ones == "row" else 2, 1 if ones == "column" else width, dtype=torch.float32).requires_grad_()
    torch.testing.assert_close(with_gradients(example("add"), x, y), with_gradients(torch.add, x, y))


def test_add_takes_integers_bools_and_scalar_tensors(make):
    whole = (make.normal(300, 70, dtype=torch.float32) * 100).to(torch.int8)
    for x, y in [(whole.T, whole.T), (whole[0, 0] > 0, whole[0, 1] > 0)]:
        assert torch.equal(example("add")(x, y), x + y)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_relu_and_its_gradient(make, dtype):
    x = make.normal(5, 67, dtype=dtype).requires_grad_()
    expected = with_gradients(torch.threshold, x, 0.25, 0.0)
    torch.testing.assert_close(with_gradients(example("relu"), x, 0.25), expected, rtol=0, atol=0)


@FIXTURE_IS_SHARED
@hypothesis.given(length=st.integers(1, 40), k=st.integers(0, 40), dim=st.sampled_from([0, -1]))
def test_topk(make, length, k, dim):
    x, k = make.normal(length, length + 1, dtype=torch.float32), min(k, length)
    x[0, 0] = torch.nan
    torch.testing.assert_close(example("topk")(x, k, dim), tuple(x.topk(k, dim)), equal_nan=True)


@pytest.mark.parametrize(("m", "k", "n"), [(67, 35, 70), (1, 530, 1), (3, 0, 2), (0, 3, 2)])
def test_matmul(make, m, k, n):
    a, b, c = (make.normal(*shape, dtype=torch.float32) for shape in [(m, k), (k, n), (m, n)])
    example("matmul")(a, b, c)
    torch.testing.assert_close(c, (a.double() @ b.double()).float(), atol=1e-4, rtol=0)


@pytest.mark.slow
def test_matmul_under_other_schedules(make):
    a, b, c = (make.normal(*shape, dtype=torch.float32) for shape in [(67, 300), (300, 70), (67, 70)])
    (info,) = tuning.inspect(example("matmul"), a, b, c)
    for schedule in info.space[1::4] if len(info.space) > 8 else info.space[1:]:
        with tuning.force(schedule):
            example("matmul").check(torch.matmul, a, b, c)


@pytest.mark.parametrize(
    ("rows", "dtype"),
    [(0, torch.float32), (13, torch.float32), pytest.param(13, torch.bfloat16, marks=pytest.mark.slow)],
)
def test_rms_norm(make, rows, dtype):
    x, weight = (make.normal(*shape, dtype=dtype).requires_grad_() for shape in [(2, rows, 300), (300,)])
    grad = make.normal(2, rows, 300, dtype=dtype)
    y, exact = example("rms_norm")(x, weight, 0.1), torch.rms_norm(x.double(), (300,), weight.double(), 0.1)
    torch.testing.assert_close(y, exact.to(dtype))
    torch.testing.assert_close(*(torch.autograd.grad(result, (x, weight), grad) for result in (y, exact)))


def test_nvrtc_compiles_the_examples_without_spills():
    x = torch.ones(4, 4, dtype=torch.bfloat16)
    for name, arguments in {"add": (x, x[0]), "relu": (x,), "topk": (x, 2), "matmul": (x, x + 1, x + 2)}.items():
        (info,) = tuning.inspect(example(name), *arguments, arch="sm_90")
        assert info.registers and not info.spilled_bytes


def test_the_manuals_first_example_runs(tmp_path):
    code = re.search(r"```python\n(.*?)```", (ROOT / "docs" / "custom-ops.md").read_text(), re.DOTALL)[1]
    (file := tmp_path / "manual.py").write_text(code)
    names = runpy.run_path(str(file))
    torch.testing.assert_close(names["y"], names["x"].softmax(-1))


def test_the_operators_pass_opcheck():
    x = torch.randn(3, 5, requires_grad=True)
    for name, arguments in {"add": (x, x[0].detach()), "relu": (x, 0.25), "topk": (x.detach(), 2)}.items():
        assert set(torch.library.opcheck(example(name), arguments).values()) == {"SUCCESS"}


def test_an_operator_compiles_whole(make):
    relu, x = example("relu"), make.normal(5, 67, dtype=torch.float32).requires_grad_()
    compiled = torch.compile(lambda x: relu(x * 2, 0.25), fullgraph=True, backend="aot_eager", dynamic=True)
    expected = with_gradients(lambda x: torch.threshold(x * 2, 0.25, 0.0), x)
    torch.testing.assert_close(with_gradients(compiled, x), expected)


def like(x: Tensor) -> Tensor:
    return torch.empty_like(x)


def times(factor):
    def kernel(x, out):
        for i in parallel(len(x)):
            out[i] = x[i] * factor

    return kernel


@pytest.mark.parametrize("compiler", ["aot_eager", pytest.param("inductor", marks=pytest.mark.slow)])
def test_defining_an_operator_again_reaches_compiled_callers(compiler):
    def like_in_half(x: Tensor) -> Tensor:
        return torch.empty_like(x, dtype=torch.float16)

    x = torch.ones(3, requires_grad=True)
    compiled = torch.compile(lambda x: torch.ops.tests.again(x).float() + 1, fullgraph=True, backend=compiler)
    for factor, outputs, backward in [
        (2, like, lambda grad: grad * 2),
        (3, like, lambda grad: grad * 3),
        (4, like, lambda grad, output: grad * output),
        (5, like_in_half, lambda grad, x: grad * x * 5),
    ]:
        hpex_hidet.custom_op("tests::again", times(factor), outputs, backward=backward)
        torch.testing.assert_close(with_gradients(compiled, x), with_gradients(lambda x: x * factor + 1, x))  # noqa: B023


def test_an_operator_can_get_another_schema():
    def outputs(x: Tensor, bias: Tensor | None = None, mode: str = "a, b", sizes: list[int] | None = None) -> Tensor:
        return torch.empty_like(x)

    def kernel(x, bias, out, *, mode, sizes):
        for i in parallel(len(x)):
            out[i] = x[i] + (len(mode) if bias is None else bias[i] + sum(sizes))

    x = torch.ones(3, requires_grad=True)
    old = hpex_hidet.custom_op("tests::changing", times(2), like)
    assert old(x).tolist() == [2] * 3
    new = hpex_hidet.custom_op("tests::changing", kernel, outputs, backward=lambda grad: (grad, None))
    assert new(x).tolist() == old(x).tolist() == [5] * 3
    result = torch.ops.tests.changing(x, x * 2, sizes=[1, 2])
    assert (result.tolist(), torch.autograd.grad(result.sum(), x)[0].tolist()) == ([6] * 3, [1] * 3)


def test_float64_falls_back_to_the_reference_unless_strict(monkeypatch):
    x = torch.randn(5, dtype=torch.float64, requires_grad=True)
    with pytest.raises(RuntimeError, match="examples::relu would run in plain PyTorch"):
        example("relu")(x)
    monkeypatch.delenv("HPEX_HIDET_STRICT")
    with pytest.warns(UserWarning, match="no float64 kernels"):
        assert torch.autograd.gradcheck(example("relu"), (x, 0.1))


def test_an_operator_refuses_a_sparse_tensor():
    with pytest.raises(TypeError, match="x must be a dense tensor"):
        example("relu")(torch.ones(2).to_sparse())


def test_missing_derivatives_raise():
    x = torch.ones(2, 3, requires_grad=True)
    with pytest.raises(RuntimeError, match="was given no backward"):
        example("topk")(x, 1)[0].sum().backward()
    (grad,) = torch.autograd.grad(example("relu")(x).sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="no second derivatives"):
        grad.sum().backward()


def same(x: Tensor) -> Tensor:
    return x


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"name": "bad"}, ValueError, "namespace::operator"),
        ({"name": "aten::mine"}, ValueError, "a namespace of your own"),
        ({"name": "quantized::add"}, ValueError, "something else defines"),
        ({"kernel": "guid"}, TypeError, "kernel must be a function"),
        ({"outputs": lambda x: x}, TypeError, "needs annotations"),
        ({"outputs": same}, ValueError, "must return new tensors"),
        ({"backward": lambda grad, y: grad}, TypeError, "any of x and output"),
        ({"backward": lambda grad: (grad, grad)}, TypeError, r"for each of \(x\)"),
        ({"backward": lambda grad: grad[:2]}, ValueError, "the gradient of x must have"),
        ({"parameters": lambda x, out: (out, x)}, script.KernelError, "writes to x, an input"),
        ({"parameters": lambda x, out: (x, out.clone())}, script.KernelError, "does not write every output"),
    ],
)
def test_a_bad_definition_is_refused(changes, error, message):
    x = torch.ones(3, requires_grad=True)
    with pytest.raises(error, match=message):
        op = hpex_hidet.custom_op(**{"name": "tests::bad", "kernel": times(2), "outputs": like, **changes})
        op(x).sum().backward()
    assert x.tolist() == [1] * 3


double = script.kernel(times(2))


class Double(torch.autograd.Function):
    @staticmethod
    def forward(ctx, x):
        double(x, y := torch.empty_like(x))
        return y

    @staticmethod
    def backward(ctx, grad):
        return Double.apply(grad)


def test_a_bare_kernel_works_in_a_function_and_between_compiled_graphs():
    x = torch.randn(4, requires_grad=True)
    for function in (Double.apply, torch.compile(lambda x: Double.apply(x + 1) - 2, backend="aot_eager")):
        torch.testing.assert_close(with_gradients(function, x), with_gradients(lambda x: x * 2, x))


def test_a_kernel_may_work_in_place_and_autograd_notices():
    saved, weight = torch.ones(100), torch.ones(100, requires_grad=True)
    product = saved * weight
    double.check(lambda x: x * 2, saved, saved)
    double(saved, saved)
    assert saved.eq(2).all()
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        product.sum().backward()


def test_offsets_have_64_bits():
    far_apart = torch.empty(2**32 + 1, dtype=torch.int8)[:: 2**31]
    double(far_apart.copy_(torch.tensor([1, 2, 3])), far_apart)
    assert far_apart.tolist() == [2, 4, 6]


def test_new_sizes_and_numbers_compile_nothing():
    def calls():
        for size in (1, 7, 1000):
            example("relu")(torch.ones(size, size), size / 10)

    assert [info.launches for info in tuning.inspect(calls)] == [3]


def test_a_graph_replays_operators_and_bare_kernels():
    relu, x, graph = example("relu"), torch.ones(1, 4), hpu.HPUGraph()
    with hpu.graph(graph):
        y = Double.apply(relu(x, 0.5)[0]) + 1
    x.copy_(torch.tensor([0.0, 1, 2, 3]))
    graph.replay()
    assert y.tolist() == [1, 3, 5, 7]


def adds_one(x, out, *, detour, error):
    assert detour >= 0
    for i in parallel(len(x)):
        out[i] = x[i] + 1 + error + 0.0 * sum(x[j] for j in range(detour))


SPACE = [{"detour": 200, "error": 0}, {"detour": 0, "error": 1}, {"detour": -1, "error": 0}, {"detour": 0, "error": 0}]


@pytest.mark.usefixtures("own_results")
@pytest.mark.parametrize("as_operator", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_tuning_finds_the_fast_schedule_that_is_right(as_operator):
    x, out = torch.rand(10_000), torch.zeros(10_000)
    if as_operator:
        function = hpex_hidet.custom_op("tests::tuned", adds_one, like, reference=lambda x: x + 1, space=SPACE)
        report, arguments = tuning.tune(function, x), (x,)
    else:
        function = script.kernel(adds_one, space=SPACE)
        report, arguments = function.tune(x, out), (x, out)
    assert [candidate.status for candidate in report.cases[0].candidates] == ["timed", "wrong", "failed", "timed"]
    assert not out.any()
    assert tuning.inspect(function, *arguments)[0].schedule == (0, 0)
    changed = script.kernel(adds_one, space=[*SPACE, {"detour": 1, "error": 0}])
    assert tuning.inspect(changed, x, out)[0].schedule == (200, 0)


@pytest.mark.usefixtures("own_results")
def test_a_tuned_schedule_gives_way_where_its_assertion_fails():
    @script.kernel(space={"rows": [1, 8]})
    def writes_rows(out, *, rows):
        assert len(out) % rows == 0
        for i in parallel(len(out)):
            out[i] = rows

    (job,) = jobs_of(writes_rows, fits := torch.empty(16))
    store(job, {"rows": 8})
    writes_rows(fits)
    writes_rows(misfits := torch.empty(15))
    assert (fits[0], misfits[0]) == (8, 1)
    with tuning.force(rows=8), pytest.raises(script.KernelError, match="assertion failed"):
        writes_rows(misfits)


@pytest.mark.slow
@pytest.mark.usefixtures("own_results")
def test_tuning_rejects_a_schedule_that_overhangs_its_tensors():
    @script.kernel(space={"overhang": [0, 1]})
    def copies(x, out, *, overhang):
        for i in parallel(len(x) + overhang):
            out[i] = x[i]

    (case,) = copies.tune(torch.rand(101), torch.empty(101)).cases
    assert [candidate.status for candidate in case.candidates] == ["timed", "wrong"]
    assert "writes outside" in case.candidates[1].detail


def test_importing_hidet_leaves_the_process_as_it_was():
    code = """
import multiprocessing as mp, resource, sys
state = lambda: (sys.getrecursionlimit(), resource.getrlimit(resource.RLIMIT_STACK), mp.get_start_method(True))
before = state()
import hpex_hidet.functional, hpex_hidet.tuning
assert "hidet" not in sys.modules
hpex_hidet.custom_op
assert "hidet" in sys.modules and state() == before
"""
    subprocess.run([sys.executable, "-W", "error::DeprecationWarning", "-c", code], check=True)


def test_cells_of_a_notebook_can_be_edited_and_run_again():
    code = r"""
from IPython.core.interactiveshell import InteractiveShell
shell = InteractiveShell.instance()
run = lambda cell: shell.run_cell(cell, store_history=True)
run("import torch\nfrom hpex_hidet import script\nx = torch.zeros(1)")
run("def helper(i):\n    return i + 1")
run("%time pass\n@script.kernel\ndef fill(x):\n    for i in script.parallel(1):\n        x[i] = helper(i)")
run("fill(x); assert x == 1").raise_error()
run("def helper(i):\n    return i + 2")
run("fill(x); assert x == 2").raise_error()
run("def helper(i):\n    pass\n    return i + nothing")
error = run("fill(x)").error_in_exec
assert error.lineno == 3 and "return i + nothing" in str(error)
"""
    result = subprocess.run([sys.executable, "-c", code], check=True, capture_output=True, text=True, timeout=120)
    assert "In[7]" in re.sub(r"\x1b\[[\d;]*m", "", result.stdout)
