"""A mistake in a kernel is reported at its line, and bad arguments are refused before anything is launched."""

import random
import traceback

import pytest
import torch

from hpex_hidet import script, tuning
from hpex_hidet.script import parallel
from kernel_files import assert_reported

LOOP = "for i in parallel(n):\n  "
BLOCKS = "for block, thread in blocks(1, 64):\n  "


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (LOOP + "out[i] = y  # here", "the name y is not defined"),
        (LOOP + "acc = 0\n  acc += x[i]  # here", "start it as 0.0"),
        (LOOP + "out[i / 2] = 1  # here", "`/` always gives a float"),
        (LOOP + "out[i, 0] = 1  # here", "out has 1 axes, got 2"),
        (LOOP + "out[i] = x + 1  # here", "got the tensor x"),
        (LOOP + "out[i] = x[i].exp()  # here", "functions of `math`"),
        (LOOP + "out[i] = torch.exp(x[i])  # here", "cannot call exp"),
        (LOOP + "out[i] = OUTSIDE[i]  # here", "not an argument of the kernel"),
        (LOOP + "out[i] = NUMBERS[i]  # here", "compile-time index"),
        (LOOP + "out[i] = math.gamma(x[i])  # here", "cannot call gamma"),
        (LOOP + "out[i] = x[i : i + 3]  # here", "start \\+ lanes"),
        (LOOP + "out[i] = x[i : i + lanes()]  # here", "got a vector"),
        (LOOP + "out[i] = 1 // 0  # here", "ZeroDivisionError"),
        (LOOP + "if x[i] > 0:\n    total = 1\n  out[i] = total  # here", "total has no value here"),
        (LOOP + "if x[i]:\n    for i in range(n):\n      pass\n  out[i] = 1  # here", "i has no value here"),
        (LOOP + "for j, value in enumerate(x):  # here\n    pass", "known at compile time; loop over a range"),
        (LOOP + "n = n + 1  # here", "workers cannot change it"),
        (LOOP + "s = 0.0\n  for j in parallel(n):\n    s += x[j]  # here", "workers cannot change it"),
        (LOOP + "s = [0.0]\n  s[0] = 1  # here", "register_tensor makes an array"),
        (LOOP + "s = ()\n  for j in range(n):\n    s += (j,)  # here", "cannot become a tuple"),
        (LOOP + "s = register_tensor(float, [n])  # here", "known at compile time"),
        (LOOP + "s = register_tensor(float, [2**20])  # here", "may have 1048576 bytes"),
        (LOOP + "s = register_tensor(int, [2])\n  s[0] = 0.5  # here", "would cut this float short"),
        (LOOP + "s = register_tensor(int, [2])\n  s[2] = 0  # here", "index 2 is out of bounds for axis 0 of s"),
        (LOOP + "for j in unrolled(3):\n    break  # here", "`break` works only"),
        (LOOP + "for j in unrolled(10**6):  # here\n    pass", "4096 times at most"),
        (LOOP + "return  # here", "`continue` ends its turn"),
        (LOOP + "print(x)  # here", "got the tensor x"),
        (LOOP + "print(f'{x[i]:d}')  # here", "Unknown format code 'd'"),
        (LOOP + "print(i, file=None)  # here", "sep and end, got file"),
        (LOOP + "atomic_add(out[i], 0, 1)  # here", "takes a tensor and then an index, got a run-time float"),
        (LOOP + "atomic_add(out, (i, 0), 1)  # here", "out has 1 axes, got 2"),
        (LOOP + "atomic_max(register_tensor(int, [2]), 0, 0.5)  # here", "would cut this float short"),
        (LOOP + "out[i] = rand(x, i)  # here", "the int64 tensor that script.new_seed gives, got float32"),
        (LOOP + "out[i] = rand(1, x[i])  # here", "index of a random number must be an int"),
        (LOOP + "out[i] = rand(new_seed('cpu'), i)  # here", "call new_seed before the kernel"),
        (LOOP + "out[i] = argmax(x)  # here", "takes a generator with one `for`"),
        (LOOP + "out[i] = argmin(v for v in (1.5, 2.5))  # here", "the index of argmin's loop must be an int"),
        (LOOP + "for j, t in scan(j for j in range(n) if j):  # here\n    pass", "with no `if`"),
        (LOOP + "for j, t in scan((j for j in range(n)), math.pow):  # here\n    pass", "make the term a float"),
        ("for j, t in scan(x[j] for j in parallel(n)):  # here\n  out[j] = t", "scan must be inside a loop over"),
        ("i = tl.program_id(0)  # here", "none of Triton's names .see docs/from-triton.md"),
        ("i = language.program_id(0)  # here", "Triton's program_id; loop over parallel.*from-triton.md"),
        ("i = script.program_id(0)  # here", "loop over parallel.*from-triton.md"),
        ("i = cuda.threadIdx.x  # here", "CUDA's threadIdx; write `for block, thread in.*from-triton.md"),
        (LOOP + "cuda.atomic_add(~out[i], 1.0)  # here", r"write script.atomic_add\(tensor, index, value.*from-triton"),
        (LOOP + "cuda.mma_sync(None, ~x[0], ~x[0], ~out[0])  # here", "multiply tiles with `@`.*from-triton.md"),
        (LOOP + "syncthreads()  # here", "inside a loop over blocks"),
        (LOOP + "with x:  # here\n    pass", "this part of Python"),
        ("for i in range(n):  # here\n  out[i] = 1", "inside a loop over parallel"),
        ("out[0] = 1  # here", "inside a loop over parallel"),
        ("for i in parallel(n, threads=48):  # here\n  out[i] = 1", "a multiple of 32"),
        ("for i in parallel(int(math.sqrt(n))):  # here\n  out[i] = 1", "only comparisons and integer arithmetic"),
        ("for block, thread in blocks(1, 32):  # here\n  out[0] = 1", "@kernel.cuda"),
        ("assert x.ndim == 2, 'a matrix'  # here", "assertion failed: a matrix"),
        ("assert n % 2 == 0 or n > 9  # here\n" + LOOP + "out[i] = 1", r"n % 2 == 0 or n > 9 \(x is \[5\]"),
    ],
)
def test_a_mistake_is_reported_at_its_line(kernel_of, body, message):
    kernel, place = kernel_of(body)
    with pytest.raises(script.KernelError, match=message) as caught:
        kernel(torch.ones(5), torch.ones(5))
    assert_reported(caught, place)


def test_a_grid_is_refused(kernel_of):
    kernel, _ = kernel_of(LOOP + "out[i] = 1")
    with pytest.raises(TypeError, match=r"call kernel\(...\) with no grid.*from-triton.md"):
        kernel[(4,)](torch.ones(5), torch.ones(5))


def test_a_mistake_in_a_helper_shows_the_calls_that_led_to_it(kernel_of):
    kernel, (file, line) = kernel_of(LOOP + "out[i] = endless(i)  # here", "utf-8-sig", "\r\n")
    with pytest.raises(script.KernelError, match="must stop at compile time") as caught:
        kernel(torch.ones(5), torch.ones(5))
    frames = [frame for frame in traceback.extract_tb(caught.tb) if frame.filename == file]
    assert (frames[0].lineno, frames[-1].name) == (line, "endless")


@pytest.mark.parametrize(
    ("body", "message"),
    [
        (BLOCKS + "s = shared_tensor(float, [64])\n  s[thread + 1] = out[0]  # here\n  out[0] = 1", "index 64 is out"),
        (BLOCKS + "s = shared_tensor(float, [2**20])  # here", "bytes of shared memory"),
        (BLOCKS + "for i in spatial(128).on(thread):  # here\n    pass", "would never be done"),
        (BLOCKS + "for i in spatial(32).on(thread):  # here\n    syncthreads()", "would skip this loop's barrier"),
    ],
)
def test_a_mistake_in_a_gpu_body_is_reported_at_its_line(kernel_of, body, message):
    kernel, place = kernel_of(body)
    with tuning.force(emulator=True), pytest.raises(script.KernelError, match=message) as caught:
        kernel(torch.ones(5), torch.ones(5))
    assert_reported(caught, place)


def test_the_emulator_catches_a_deadlock(kernel_of):
    stuck, _ = kernel_of(BLOCKS + "if thread:\n    out[0] = shuffle_xor(1, 1)")
    with tuning.force(emulator=True), pytest.raises(script.KernelError, match="deadlock"):
        stuck(torch.ones(5), torch.ones(5))


HELPERS = """
OWN, NUMPYS, TORCHS = random.Random(), numpy.random.default_rng(), torch.Generator()
def coin(): return random.randint(0, 1)
def own_coin(): return OWN.randint(0, 9)
def noise(): return [torch.rand(1).item()]
def now(): return time.time_ns()
def seeded(): return random.Random(0).random()
"""


@pytest.mark.parametrize(
    "call",
    [
        *("random.random()", "random.uniform(0, x[i])", "OWN.choice((1, 2))", "numpy.random.rand()"),
        *("NUMPYS.integers(2)", "torch.rand(1).item()", "torch.randn(1, generator=TORCHS).item()"),
        *("time.time()", "time.perf_counter_ns()", "datetime.datetime.now().second"),
        *("coin()", "own_coin()", "noise()[0]", "now()"),
    ],
)
def test_python_that_would_give_one_constant_for_a_changing_value_is_refused(kernel_of, call):
    kernel, place = kernel_of(LOOP + f"out[i] = {call}  # here", helpers=HELPERS)
    with pytest.raises(script.KernelError, match="gives another value each time") as caught:
        kernel(torch.ones(5), torch.ones(5))
    assert_reported(caught, place)


def test_a_helper_with_a_seed_of_its_own_is_a_constant(kernel_of):
    kernel, _ = kernel_of(LOOP + "out[i] = seeded()", helpers=HELPERS)
    kernel(torch.ones(5), out := torch.ones(5))
    assert out.eq(random.Random(0).random()).all()


@script.kernel(space={"threads": [64, 128]})
def scale(x, factor, out, *, threads, negate=False):
    assert x.shape == out.shape
    for index in parallel(x.shape, threads=threads):
        out[index] = -x[index] * factor if negate else x[index] * factor


X = torch.ones(4)


@pytest.mark.parametrize(
    ("arguments", "keywords", "error", "message"),
    [
        ((X, 2.0), {}, TypeError, "missing a required argument: 'out'"),
        ((X, [2], X), {}, TypeError, "factor must be a tensor, a number"),
        ((X, 2**63, X), {}, ValueError, "factor must fit in 64 bits"),
        ((X, 1e39, X), {}, ValueError, "factor must fit in float32"),
        ((X.double(), 2.0, X), {}, TypeError, "x must have one of the dtypes"),
        ((X.to_sparse(), 2.0, X), {}, TypeError, "x must be a dense tensor"),
        ((X._neg_view(), 2.0, X), {}, TypeError, "x must be a tensor with memory of its own"),
        ((X, 2.0, X.to("meta")), {}, ValueError, "out must be on the device"),
        ((X.to("meta"), 2.0, X.to("meta")), {}, RuntimeError, "no kernels for the device meta"),
        ((X, 2.0, torch.ones(1).expand(4)), {}, script.KernelError, "each element needs memory of its own"),
        ((X, 2.0, torch.ones(4, requires_grad=True)), {}, RuntimeError, "out requires a gradient"),
        ((X, 2.0, X), {"threads": 64}, TypeError, r"tuning.force\(threads="),
        ((X, 2.0, X), {"negate": X}, TypeError, "negate is fixed at compile time"),
        ((1, 2.0, 3), {}, TypeError, "at least one tensor"),
    ],
)
def test_bad_arguments_are_refused(arguments, keywords, error, message):
    with pytest.raises(error, match=message):
        scale(*arguments, **keywords)
    assert X.eq(1).all()


def test_a_tensor_whose_memory_was_freed_is_refused():
    (freed := torch.ones(4)).untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="x must have memory"):
        scale(freed, 2.0, torch.ones(4))


@pytest.mark.parametrize(
    ("space", "message"),
    [
        ({"threads": 64}, "must be a list"),
        ({"threads": []}, "one or more"),
        ({"factor": [1]}, r"after the kernel's `\*`"),
        ({"threads": range(2000)}, "1024 schedules at most"),
        ([{"threads": 64}, {"negate": True}], "the same keys"),
        ({"threads": [object()]}, "fixed at compile time"),
        (3, "a dict of lists"),
    ],
)
def test_a_bad_space_is_refused(space, message):
    with pytest.raises((TypeError, ValueError), match=message):
        script.kernel(lambda factor, *, threads, negate: None, space=space)


def test_a_function_without_source_is_refused():
    with pytest.raises(OSError, match="define it in a file or in a notebook cell"):
        script.kernel(eval("lambda x: None"))


def test_check_says_where_a_result_is_wrong():
    x = torch.arange(4.0)
    assert scale.check(lambda x, factor, negate: -x * factor, x, 2.0, x.clone(), negate=True).errors == {"out": 0}
    with pytest.raises(AssertionError, match=r"out\[0\] is 0 and should be 2"):
        scale.check(torch.add, x, 2.0, x.clone())
    with pytest.raises(TypeError, match=r"must take the kernel's inputs, \(x, factor\)"):
        scale.check(lambda x: x, x, 2.0, x.clone())
    with pytest.raises(TypeError, match="a tensor for each that is written"):
        scale.check(lambda x, factor: None, x, 2.0, x.clone())


def test_check_sees_an_element_that_was_never_written(kernel_of):
    kernel, _ = kernel_of("for i in parallel(n - 1):\n  out[i] = x[i]")
    with pytest.raises(AssertionError, match=r"out\[4\] is nan and should be 1, so perhaps it was never written"):
        kernel.check(torch.clone, torch.ones(5), torch.ones(5))
