"""A plain call stays inside its tensors, and pays for no test that can be made beforehand."""

import random
import re
import runpy
from pathlib import Path

import pytest
import torch

from hpex_hidet import hpu, script, tuning
from hpex_hidet._runtime import nvrtc, plans
from hpex_hidet.script import parallel
from kernel_files import assert_reported
from stand_in_card import Card

LOOP = "for i in parallel(n):\n  "
EXAMPLES = Path(__file__).parents[2] / "examples" / "kernels"
slow = pytest.mark.slow
both_targets = pytest.mark.parametrize("emulator", [False, True], ids=["cpu", "emulator"])


def fenced(values, margin=32):
    """A tensor, and a test that the memory on both its sides is as it was."""
    whole = torch.full([len(values) + 2 * margin], -7, dtype=values.dtype)
    whole[margin:-margin] = values
    return whole[margin:-margin], lambda: bool(whole[:margin].eq(-7).all() and whole[-margin:].eq(-7).all())


@both_targets
@pytest.mark.parametrize(
    ("body", "message"),
    [
        ("out[i + 1] = 1  # here", "index 5 is out of bounds for axis 0 of out, which has size 5"),
        ("out[i] = x[i - 1]  # here", "index -1 is out of bounds for axis 0 of x"),
        ("out[x[i] * 2**40] = 0  # here", r"index \d{13} is out of bounds for axis 0 of out"),
        ("out[i] = 1 // x[i]  # here", "division by zero"),
        ("out[i] = (x[i] + -(2**63)) // -1  # here", "does not fit in 64 bits"),
        ("j = i\n  while x[j] != 9:  # here\n    j += 1\n  out[i] = j", "index 5 is out of bounds"),
        ("atomic_add(out, x[i] + 1, 1)  # here", "index 5 is out of bounds for axis 0 of out"),
        ("out[i] = spatial(n, n - 5).map(i)[1]  # here", "division by zero"),
        ("step = x[i + 1]  # here\n  j = 0\n  while j < n:\n    j += step\n  out[i] = j", "index 5 is out of bounds"),
        ("out[i - 1 : i - 1 + lanes()] = 1.0  # here", "index -1 .* a slice cannot start below 0"),
        *(
            pytest.param(*case, marks=slow)
            for case in [
                ("s = register_tensor(int, [4], 0)\n  s[x[i]] = 1  # here\n  out[i] = s[0]", "index 4 .* of s"),
                ("out[i] = i % (n - 5)  # here", "division by zero"),
                ("out[i] = ceil_div(n, x[i])  # here", "division by zero"),
                ("out[i] = 2**-i  # here", "make the base a float"),
                ("out[i] = 1 << -i  # here", "negative shift count"),
                ("for j in range(0, 3, x[i]):  # here\n    out[i] = j", "step of a range must not be zero"),
                ("out[i] = 1\n  assert x[i] < 4, '{small}'  # here", "assertion failed: {small}"),
                ("for j in range(x[i] << 58):\n    out[i] += x[j]  # here", "index 5 is out of bounds"),
                ("j = x[i] + (2**63 - 5)\n  if j >= 0 and j + 1 < n:\n    out[j + 1] = 1  # here", "index -9223372"),
                ("out[min(i * 2**61 >> 60, n - 1)] = 1  # here", "index -8 is out of bounds"),
            ]
        ),
    ],
)
def test_a_plain_call_reports_a_fault_at_its_line_and_harms_nothing_else(kernel_of, emulator, body, message):
    kernel, place = kernel_of(LOOP + body)
    (x, is_x_whole), (out, is_out_whole) = fenced(torch.arange(5)), fenced(torch.zeros(5))
    with tuning.force(emulator=emulator), pytest.raises(script.KernelError, match=message) as caught:
        kernel(x, out)
    assert_reported(caught, place)
    assert is_x_whole() and is_out_whole() and x.tolist() == [0, 1, 2, 3, 4]


@both_targets
@pytest.mark.parametrize(
    ("index", "message"), [("i + 1, 0:4, 0:4", "index 5 .* axis 0"), ("i, i - 1 : i + 3, 0:4", "cannot start below 0")]
)
def test_a_tiles_store_is_tested(kernel_of, emulator, index, message):
    (kernel, place), (out, is_whole) = (
        kernel_of(LOOP + f"out[{index}] = full(4, 4, 1.0)  # here"),
        fenced(torch.ones(80)),
    )
    with tuning.force(emulator=emulator), pytest.raises(script.KernelError, match=message) as caught:
        kernel(torch.ones(5), out.view(5, 4, 4))
    assert_reported(caught, place)
    assert is_whole()


def test_a_counter_that_wraps_is_tested(kernel_of):
    """g++ adds up the steps without taking them."""
    body = "v = 0\n  for j in range(k):\n    v += 1024\n  if v < n:\n    out[v] = 1"
    kernel, _ = kernel_of(LOOP + body, parameters="x, k, out")
    with pytest.raises(script.KernelError, match=f"index {-(2**40)} is out of bounds"):
        kernel(torch.ones(5), 2**54 - 2**30, torch.zeros(5))


@both_targets
def test_a_count_of_workers_wraps_as_any_int(kernel_of, emulator):
    kernel, _ = kernel_of("for i in parallel(n << 62 >> 58):\n  out[i] = sum(1 for j in parallel(3))")
    out, is_whole = fenced(torch.zeros(2))
    with tuning.force(emulator=emulator):
        kernel(torch.ones(2), out)
    assert is_whole() and not out.any()


HASH = "h = (x[i] & 0xFFFFFFFF) * 0x5851F42D4C957F2D\n  "


@both_targets
def test_ints_wrap(kernel_of, emulator):
    kernel, _ = kernel_of(LOOP + HASH + "out[i] = (h >> 60) + (h**2 >> 60) - (-h << 3 >> 60)")
    h = (x := torch.arange(50)) * 0x5851F42D4C957F2D
    with tuning.force(emulator=emulator):
        kernel(x, out := torch.empty_like(x))
    assert torch.equal(out, (h >> 60) + (h * h >> 60) - (-h << 3 >> 60))


@pytest.mark.parametrize("product", [HASH, "h = x[i] ** 2\n  "])
def test_nvrtc_keeps_a_guard_against_a_product_that_has_wrapped(kernel_of, product):
    """If it took the product for a natural, it would make the same code with the guard as without."""

    def code(guard):
        kernel, _ = kernel_of(LOOP + product + f"if {guard}:\n    out[i] = 1")
        (info,) = tuning.inspect(kernel, torch.arange(5), torch.zeros(5), arch="sm_80")
        return nvrtc.compile_source(info.source, ("--gpu-architecture=sm_80", "--std=c++17", "-w"))[0]

    assert code("0 <= h < 5") != code("h < 5")


@pytest.mark.parametrize(
    "steps",
    [
        "for r in unrolled(30):\n      h = h * h % 1000003",
        "for r in unrolled(32):\n      h = h >> 1 ^ 0xEDB88320 * (h + i & 1)",
        pytest.param("for r in unrolled(100):\n      h = (h * 3 + 1) % 11", marks=slow),
        pytest.param("for r in unrolled(200):\n      if x[i] > r:\n        h += 1", marks=slow),
    ],
)
def test_an_index_may_come_from_a_long_chain_of_steps(kernel_of, steps):
    body = f"for i in parallel(n):\n  for j in range(n):\n    h = n\n    {steps}\n    out[i] = x[h % n] + x[min(h, 3)]"
    names = {"parallel": range, "unrolled": range, "n": 7, "x": list(range(7)), "out": [0] * 7}
    exec(body, names)
    kernel_of(body)[0](torch.arange(7), out := torch.zeros(7))
    assert out.tolist() == names["out"]


def test_an_assert_outside_the_loops_is_tested_only_where_it_is_reached(kernel_of):
    helper = "def half(n):\n  assert n % 2 == 0  # here\n  return n // 2"
    kernel, place = kernel_of("a = half(n) if n > 3 else 1\n" + LOOP + "out[i] = a", helpers=helper)
    kernel(torch.ones(3), out := torch.zeros(3))
    assert out.eq(1).all()
    with pytest.raises(script.KernelError, match="assertion failed") as caught:
        kernel(torch.ones(5), torch.zeros(5))
    assert_reported(caught, place)


def test_a_division_outside_the_loops_is_tested_only_where_it_is_chosen(kernel_of):
    kernel, place = kernel_of("a = n // (n - 5) if n != 5 else 1\nb = n % (n - 4)  # here\n" + LOOP + "out[i] = a + b")
    kernel(torch.ones(5), out := torch.zeros(5))
    assert out.eq(1).all()
    with pytest.raises(script.KernelError, match="division by zero") as caught:
        kernel(torch.ones(4), torch.zeros(4))
    assert_reported(caught, place)


@slow
def test_so_is_one_that_the_host_cannot_work_out(kernel_of):
    kernel, place = kernel_of("a = n // int(math.log2(n))  # here\n" + LOOP + "out[i] = a")
    kernel(torch.ones(4), out := torch.zeros(4))
    assert out.eq(2).all()
    with pytest.raises(script.KernelError, match="division by zero") as caught:
        kernel(torch.ones(1), torch.zeros(1))
    assert_reported(caught, place)


@script.kernel
def lookup(table, rows, out):
    for i, j in parallel(out.shape):
        out[i, j] = table[rows[i], j]


def test_good_calls_go_on_after_bad_ones_on_every_thread():
    table, rows, out = torch.rand(9, 100), torch.randint(9, [1000]), torch.empty(1000, 100)
    threads = torch.get_num_threads()
    torch.set_num_threads(2)
    try:
        for bad_rows in (rows - 1, rows + 1, torch.cat([rows[1:], torch.tensor([-(2**63)])])):
            with pytest.raises(script.KernelError, match="axis 0 of table"):
                lookup(table, bad_rows, out)
        with pytest.raises(script.KernelError, match="index 99 is out of bounds for axis 1 of table"):
            lookup(table[:, 1:], rows, out)
        lookup(table, rows, out)
    finally:
        torch.set_num_threads(threads)
    assert torch.equal(out, table[rows])


def test_a_replay_reports_a_bad_index():
    rows, out = torch.zeros(3, dtype=torch.int64), torch.empty(3, 4)
    with hpu.graph(graph := hpu.HPUGraph()):
        lookup(torch.ones(2, 4), rows, out)
    rows[1] = 2
    with pytest.raises(script.KernelError, match="index 2 is out of bounds for axis 0 of table"):
        graph.replay()


def test_a_gpu_skips_a_bad_access_and_a_later_call_reports_it():
    table, out, good, bad = torch.rand(2, 4), torch.ones(3, 4), torch.tensor([1, 1, 0]), torch.tensor([1, 7, 0])
    with plans.override(host=Card(is_hardware=True)):
        for later in (lambda: lookup(table, good, out), script.synchronize):
            lookup(table, bad, out)
            with pytest.raises(script.KernelError, match=r"index 7 .* an earlier launch") as caught:
                later()
            assert torch.equal(out, torch.stack([table[1], torch.zeros(4), table[0]]))
            assert caught.value.filename == __file__
        lookup(table, good, out)
        script.synchronize()
    assert torch.equal(out, table[good])


def lines_with_tests(kernel, *arguments, arch=None, **keywords):
    (info,) = tuning.inspect(lambda: kernel(*arguments, **keywords), arch=arch)
    return re.findall(r".*script::(?:in_bounds|holds)\(.*", info.source)


@pytest.mark.parametrize("arch", [None, pytest.param("sm_80", marks=slow)])
@pytest.mark.parametrize(
    ("file", "name", "shapes", "keywords"),
    [
        ("add", "add_kernel", [(3, 5)] * 3, {}),
        ("matmul", "matmul", [(70, 50), (50, 90), (70, 90)], {}),
        pytest.param("rms_norm", "backward_kernel", [(7, 9), (7, 9), (9,), 0.1, (7, 9), (2, 9)], {}, marks=slow),
        pytest.param("fused_linear", "fused_linear", [(70, 50), (90, 50), (90,), (70, 90)], {}, marks=slow),
        pytest.param("flash_attention", "flash_attention", [(1, 2, 70, 64)] * 4, {"width": 64}, marks=slow),
    ],
)
def test_the_examples_need_no_test_in_their_code(file, name, shapes, keywords, arch):
    arguments = [torch.rand(shape) if isinstance(shape, tuple) else shape for shape in shapes]
    assert not lines_with_tests(runpy.run_path(str(EXAMPLES / f"{file}.py"))[name], *arguments, arch=arch, **keywords)


def test_a_loop_tests_an_index_from_memory_before_it_starts():
    (info,) = tuning.inspect(lookup, torch.rand(9, 10), torch.randint(9, [4]), torch.empty(4, 10))
    quick, careful = re.search(r"#pragma GCC ivdep(.*?)\} else \{(.*)", info.source, re.DOTALL).groups()
    assert "table[" in quick and "in_bounds" not in quick and "in_bounds" in careful


class Writer:
    """Makes up one worker's code, with indices that are often in range and often just outside."""

    def __init__(self, seed):
        self.random, self.count = random.Random(seed), 0

    def number(self, names, depth=2):
        pick = self.random.choice
        if not depth or self.random.random() < 0.3:
            return pick([*names, *names[-2:], "n", "k", "m", "1", "2"])
        a, b = self.number(names, depth - 1), self.number(names, depth - 1)
        forms = [
            *(f"({a} + {b})", f"({a} - {b})", f"({a} * {pick('23k')})", f"({a} // {pick('234k')})", f"({a} - 1)"),
            *(f"({a} % {pick('34nkm')})", f"min({a}, {b})", f"max({a}, {b})", f"({a} & {b})", f"({a} ^ {pick('13')})"),
            *(f"x[{names[0]}]", f"({a} if {self.condition(names, 0)} else {b})", f"abs({a})"),
        ]
        return pick(forms)

    def condition(self, names, depth=1):
        a, b = self.random.choice(names), self.number(names, depth)
        plain = f"{a} {self.random.choice(['<', '<=', '>', '>=', '==', '!='])} {b}"
        return self.random.choice([plain, plain, f"0 <= {b} < m", f"not ({a} < 1 or {b} >= m)", f"{b} < m"])

    def block(self, names, depth):
        lines = []
        for _ in range(self.random.randint(1, 2)):
            self.count += 1
            new, kind = f"v{self.count}", self.random.randrange(6) if depth else 0
            head, inner, tail = [], [*names, new], []
            if kind == 0:
                index = self.number(names)
                guard = self.random.choice(["True", f"{index} < m", f"{index} >= 0", f"0 <= {index} <= m"])
                return [*lines, f"if {guard}:", f"  out[{names[0]}, {index}] += {self.count}"]
            if kind == 1:
                head, inner = [f"if {self.condition(names)}:"], names
                tail = ["else:", *(f"  {line}" for line in self.block(names, 0))]
            elif kind == 2:
                bounds = self.number(names, 1), self.number(names, 1), self.random.choice(["1", "1", "2", "-1"])
                head = [f"for {new} in range({', '.join(bounds)}):"]
                head += [f"  if {self.condition(inner)}:", f"    {self.random.choice(['break', 'continue', 'pass'])}"]
            elif kind == 3:
                head, tail = (
                    [f"{new} = {self.number(names)}", f"while {new} > {self.number(names, 0)}:"],
                    [f"  {new} -= 1"],
                )
            elif kind == 4:
                head = [
                    f"{new} = {self.number(names)}",
                    f"if {self.condition(inner)}:",
                    f"  {new} = {self.number(inner, 1)}",
                    "if True:",
                ]
            else:
                head = [f"for {new} in range({self.random.choice(['m', 'min(k, m)', 'ceil_div(m, 2)'])}):"]
            lines += *head, *(f"  {line}" for line in self.block(inner, depth - 1)), *tail
        return lines


class Strict(dict):
    def __getitem__(self, index):
        if index not in self:
            raise IndexError(index)
        return self.get(index)


@pytest.mark.parametrize("seed", [*range(4), *(pytest.param(seed, marks=slow) for seed in range(4, 24))])
def test_a_call_raises_just_where_python_would(kernel_of, seed):
    lines = ["m = out_width", "for i in parallel(n):", *(f"  {line}" for line in Writer(seed).block(["i"], 2))]
    kernel, _ = kernel_of("\n".join(lines).replace("out_width", "out.shape[1]"), parameters="x, k, out")
    draw = random.Random(seed)
    for _ in range(60):
        n, k, m = draw.choice([0, 1, 1, 2, 3, 5]), draw.randint(-1, 5), draw.choice([0, 1, 3, 4, 7, 12, 30])
        x = [draw.randint(-1, 6) for _ in range(n)]
        right = Strict({(i, j): 0 for i in range(n) for j in range(m)})
        names = {"x": x, "n": n, "k": k, "out_width": m, "out": right, "parallel": range, "ceil_div": script.ceil_div}
        out, is_whole = fenced(torch.zeros(n * m, dtype=torch.int64))
        arguments = torch.tensor(x, dtype=torch.int64), k, out.view(n, m)
        with tuning.force(emulator=seed % 3 == 2):
            try:
                exec("\n".join(lines), names)
            except (IndexError, ZeroDivisionError):
                with pytest.raises(script.KernelError, match=r"^index .* is out of bounds|^division by zero"):
                    kernel(*arguments)
            else:
                kernel(*arguments)
                assert out.tolist() == list(right.values())
        assert is_whole()


@slow
def test_the_tests_compile_for_a_gpu(kernel_of):
    kernel, _ = kernel_of(LOOP + "j = i\n  while sum(x[j + k] for k in parallel(9)):\n    j += 1\n  out[j] = i // x[i]")
    (info,) = tuning.inspect(kernel, torch.arange(5), torch.zeros(5), arch="sm_80")
    assert "or_stop(script::in_bounds" in info.source and "script::barrier_or_stop(" in info.source
    assert not info.spilled_bytes
