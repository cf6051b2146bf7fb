"""Random numbers, `argmax`, scans, FP8 and `print` in users' kernels."""

import math

import pytest
import torch
from hypothesis import strategies as st
from torch import Tensor

import hpex_hidet
from helpers import property_test
from hpex_hidet import hpu, script, tuning
from hpex_hidet.script import lanes, parallel
from tuning_helpers import own_results  # noqa: F401

slow = pytest.mark.slow
FP8 = pytest.mark.parametrize("dtype", [torch.float8_e4m3fn, pytest.param(torch.float8_e5m2, marks=slow)], ids=str)


@script.kernel(space={"threads": [256, 32]})
def noise(seed, uniform, normal, whole, *, threads):
    for index in parallel(uniform.shape, threads=threads):
        uniform[index], normal[index] = script.rand(seed, index), script.randn(seed, (index, 1))
        whole[index] = script.randint(seed, index)


def drawn(seed, *shape):
    results = torch.empty(shape), torch.empty(shape), torch.empty(shape, dtype=torch.int64)
    noise(seed, *results)
    return results


def test_random_numbers_have_their_distributions():
    torch.manual_seed(0)
    uniform, normal, whole = drawn(script.new_seed("cpu"), 400, 500)
    assert uniform.min() >= 0 and uniform.max() < 1 and whole.min() >= 0 and whole.unique().numel() == whole.numel()
    steps = torch.arange(0.5, uniform.numel()) / uniform.numel()
    for flat in (uniform, torch.special.ndtr(normal), whole / 2.0**63):
        assert (flat.flatten().sort().values - steps).abs().max() < 1.95 / len(steps) ** 0.5  # Kolmogorov's, at 0.1%
    neighbours = [uniform, uniform.roll(1, 0), uniform.roll(1, 1), normal, drawn(script.new_seed("cpu"), 400, 500)[0]]
    assert torch.stack(neighbours).flatten(1).corrcoef().triu(1).abs().max() < 4 / len(steps) ** 0.5


def test_random_numbers_are_the_same_on_every_target_and_schedule_and_outside_kernels():
    seed, index = torch.tensor([-(2**62) - 5]), (torch.arange(7)[:, None], torch.arange(50))
    with tuning.force(emulator=True, threads=32):
        emulated = drawn(seed, 7, 50)
    outside = script.rand(int(seed), index), script.randn(seed, (index, 1)), script.randint(seed, index)
    for results in (emulated, outside):
        torch.testing.assert_close(results, drawn(seed, 7, 50), rtol=0, atol=2e-6)


@slow
def test_a_tile_of_random_numbers_has_the_same_ones(make):
    @script.kernel
    def tile_of_noise(seed, out):
        for i in parallel(1):
            out[0:16, 0:32] = script.rand(seed, (i + script.arange(16).T, script.arange(32)))

    index = torch.arange(13, device=make.device)[:, None], torch.arange(30, device=make.device)
    tile_of_noise(seed := script.new_seed(make.device), out := torch.empty(13, 30, device=make.device))
    assert torch.equal(out, script.rand(seed, index))


@slow
def test_a_helper_with_only_constants_draws_too_and_a_seed_is_one_number():
    def draw(index):
        return script.rand(7, index)

    @script.kernel
    def first_two(out):
        for i in parallel(1):
            out[i], out[i + 1] = draw(0), draw(1)

    first_two.check(lambda: script.rand(7, torch.arange(2)), torch.empty(2))
    with pytest.raises(script.KernelError, match="a seed must have one element"):
        drawn(torch.tensor([1, 2]), 3, 3)


@script.kernel
def dropout_kernel(x, seed, y):
    for i in parallel(len(x)):
        y[i] = 2 * x[i] if script.rand(seed, i) < 0.5 else 0.0


def dropout_outputs(x: Tensor, seed: Tensor) -> Tensor:
    return torch.empty_like(x)


def test_a_seed_follows_manual_seed_and_changes_with_each_call_and_replay():
    op = hpex_hidet.custom_op(
        "tests::dropout", dropout_kernel, dropout_outputs, backward=lambda grad, seed: (op(grad, seed), None)
    )

    def twice(x):
        return op(x, script.new_seed(x.device)), op(x, script.new_seed(x.device))

    x = torch.ones(200, requires_grad=True)
    torch.manual_seed(1)
    expected = twice(x)
    torch.manual_seed(1)
    first, second = torch.compile(twice, fullgraph=True, backend="aot_eager")(x)
    assert torch.equal(first, expected[0]) and torch.equal(second, expected[1]) and not torch.equal(first, second)
    assert torch.equal(torch.autograd.grad(first.sum(), x)[0], first)

    with hpu.graph(graph := hpu.HPUGraph()):
        dropout_kernel(x.detach(), script.new_seed(x.device), y := torch.empty(200))
    torch.manual_seed(1)
    for result in expected:
        graph.replay()
        assert torch.equal(y, result)


@script.kernel
def extremes(x, out):
    rows, width = x.shape
    for i in parallel(rows, threads=64):
        out[i, 0] = script.argmax(x[i, j] for j in parallel(width))
        out[i, 1] = script.argmin(x[i, j] for j in parallel(width))
        out[i, 2] = script.argmin(x[i, j] for j in reversed(range(width)))
        out[i, 3] = script.argmax(x[i, j] for j in parallel(width) if j % 2)


FLOATS = [-math.inf, -1.5, -0.0, 0.0, 1e-42, 2.0, math.inf, math.nan]
INTS = [-(2**63), -1, 0, 2**62, 2**62 + 1, 2**63 - 1]


@pytest.mark.parametrize("choices", [FLOATS, pytest.param(INTS, marks=slow)], ids=["floats", "ints"])
@property_test(width=st.sampled_from([0, 1, 2, 63, 65, 300]), seed=st.integers(0, 99))
def test_argmax_and_argmin_give_torchs_indices(make, choices, width, seed):
    generator, choices = torch.Generator().manual_seed(seed), torch.tensor(choices)
    backgrounds = torch.arange(len(choices))[:, None].expand(-1, width)
    rare = torch.randint(len(choices), backgrounds.shape, generator=generator)
    x = choices[backgrounds.where(torch.rand(rare.shape, generator=generator) > 0.02, rare)]
    expected = torch.full((len(x), 4), -1)
    if width:
        expected[:, :3] = torch.stack([x.argmax(1), x.argmin(1), x.argmin(1)], 1)
    if width > 1:
        expected[:, 3] = 2 * x[:, 1::2].argmax(1) + 1
    extremes(x.to(make.device), out := torch.empty_like(expected, device=make.device))
    assert out.tolist() == expected.tolist()


def then(earlier, later):
    """Two steps of `h = a * h + b` as one, which does not commute."""
    return earlier[0] * later[0], later[0] * earlier[1] + later[1]


@script.kernel
def scans(a, b, counts, tops, states, suffixes):
    rows, width = a.shape
    for i in parallel(rows, threads=96):
        for j, count in script.scan((a[i, j] > 0) << 33 for j in parallel(width)):
            counts[i, j] = count >> 33
        for j, top in script.scan((b[i, j] for j in parallel(width)), max):
            tops[i, j] = top
        for j, (_, state) in script.scan(((a[i, j], b[i, j]) for j in parallel(width)), combine=then):
            states[i, j] = state
    for i in parallel(rows):
        for j, total in script.scan(b[i, j] for j in reversed(range(width))):
            suffixes[i, j] = total


def scanned(a, b):
    states = b.clone()
    for j in range(1, a.shape[1]):
        states[:, j] += a[:, j] * states[:, j - 1]
    return (a > 0).cumsum(1), b.cummax(1).values, states, b.flip(1).cumsum(1).flip(1)


@pytest.mark.parametrize("width", [0, 1, 33, 96, 97, 300])
def test_scans(make, width):
    a, b = make.normal(3, width, dtype=torch.float32).sign(), make.normal(3, width, dtype=torch.float32)
    scans.check(scanned, a, b, a.long(), *(torch.empty_like(a) for _ in range(3)))


@slow
def test_a_scan_can_skip_turns_and_end_early(make):
    @script.kernel
    def positives(x, packed, where_ten):
        for i in parallel(len(x), threads=32):
            for j, count in script.scan(x[i, j] > 0 for j in parallel(x.shape[1])):
                if x[i, j] <= 0:
                    continue
                packed[i, count - 1] = x[i, j]
            for j, count in script.scan(x[i, j] > 0 for j in range(x.shape[1])):
                if count == 10:
                    where_ten[i] = j
                    break

    x = make.normal(2, 100, dtype=torch.float32)
    positives(x, packed := torch.zeros_like(x), where_ten := x.new_zeros(2, dtype=torch.int64))
    for i, row in enumerate(x):
        assert torch.equal(packed[i][packed[i] != 0], row[row > 0]) and where_ten[i] == (row > 0).nonzero()[9]


@script.kernel
def convert(x, by_element, by_vector):
    for i in parallel(len(x)):
        by_element[i] = x[i]
    for i in parallel(script.ceil_div(len(x), lanes())):
        start = i * lanes()
        by_vector[start : start + lanes()] = x[start : start + lanes()]


@FP8
def test_every_fp8_code_is_read_exactly(make, dtype):
    x = torch.arange(256, device=make.device).to(torch.uint8).view(dtype)
    convert(x, *(results := [x.new_empty(256, dtype=torch.float32) for _ in range(2)]))
    torch.testing.assert_close(results, [x.float()] * 2, rtol=0, atol=0, equal_nan=True)


@FP8
def test_an_fp8_store_rounds_to_nearest_even_and_saturates(make, dtype):
    x, most = (
        torch.arange(2**15 - 1, device=make.device).short().view(torch.bfloat16)[::3].float(),
        torch.finfo(dtype).max,
    )
    x = torch.cat([x, -x, x.new_tensor([math.inf])])
    convert(x, *(results := [torch.empty_like(x, dtype=dtype) for _ in range(2)]))
    for result in results:
        torch.testing.assert_close(
            result.float(), x.clamp(-most, most).to(dtype).float(), rtol=0, atol=0, equal_nan=True
        )
    convert.check(lambda x: (x.clamp(-most, most),) * 2, x, *results)


@script.kernel(space={"threads": [32, 64]})
def talks(x, y, *, threads):
    print("shape", x.shape, x.dtype)
    for i in parallel(len(x), threads=threads):
        total = sum(x[i, j] for j in parallel(x.shape[1]))
        print(f"{i=} {total:6.2f}", total, *(total > 0, -(2**40) * i), sep="|")
        y[i] = total


def test_print_formats_as_python_does(make, capsys):
    x = torch.tensor([[0.1, 0.0], [-math.inf, 1.0]], device=make.device)
    talks(x, x.new_empty(2))
    head, *lines = capsys.readouterr().out.splitlines()
    assert head == "shape (2, 2) torch.float32"
    assert sorted(lines) == ["i=0   0.10|0.1|True|0", f"i=1   -inf|-inf|False|{-(2**40)}"]


@pytest.mark.usefixtures("own_results")
def test_print_stops_at_its_limit_and_is_silent_in_the_tuner(capsys):
    x, y = torch.ones(1500, 2), torch.empty(1500)
    talks.tune(x, y, budget=1)
    assert "i=" not in capsys.readouterr().out
    talks(x, y)
    *lines, last = capsys.readouterr().out.splitlines()
    assert len(lines) == 1001 and last == "... and 500 more" and y.eq(2).all()
    with pytest.raises(RuntimeError, match="a kernel that prints"), hpu.graph(hpu.HPUGraph()):
        talks(x, y)


def test_print_shows_vectors_and_what_came_before_a_fault(capsys):
    @script.kernel
    def peeks(x):
        for i in parallel(1):
            print(x[i : i + lanes()])
            print(x[i + 2])

    with pytest.raises(script.KernelError, match="out of bounds"), tuning.force(emulator=True):
        peeks(torch.tensor([1.5, 2.5]))
    assert capsys.readouterr().out.startswith("1.5\n")
    peeks(torch.tensor([1.5, 2.5, 3.5]))
    assert capsys.readouterr().out.startswith("(1.5, 2.5, 3.5, 0.0, ")


def test_nvrtc_compiles_the_vocabulary():
    x, fp8 = torch.ones(2, 4), torch.ones(4).to(torch.float8_e4m3fn)
    calls = {
        noise: (torch.tensor([1]), x, x + 1, x.long()),
        extremes: (x, x.long()),
        scans: (x, x + 1, x.long(), x + 1, x + 1, x + 1),
        talks: (x, x[0] + 1),
        convert: (fp8, fp8.clone(), fp8.clone()),
    }
    for kernel, arguments in calls.items():
        (info,) = tuning.inspect(kernel, *arguments, arch="sm_80")
        assert info.registers and not info.spilled_bytes
