"""Replays on the CPU, which are native calls."""

import warnings
from collections import OrderedDict
from concurrent.futures import ThreadPoolExecutor
from contextlib import contextmanager
from types import SimpleNamespace

import pytest
import torch
from hypothesis import strategies as st
from torch.nn.attention import SDPBackend, sdpa_kernel

from graphs import Runs, assert_same
from helpers import property_test, python_run, recorded, run_python
from hpex_hidet import functional, hpu
from hpex_hidet._runtime import events, plans

pytestmark = pytest.mark.filterwarnings("error:.*HPU graph")


def is_native(call):
    with python_run() as seen:
        call()
    return not any(name == "<hpu graph>" or name.endswith(("_core/op.py", "_runtime/cpu.py")) for _, name in seen)


def replayed(function, *arguments):
    """Wrapped, recorded and bound."""
    wrapped = hpu.wrap_in_hpu_graph_func(function)
    for _ in range(2):
        wrapped(*arguments)
    return wrapped


def decoding_step(x, weight, keys, position):
    for _ in range(3):
        query = functional.linear(functional.rms_norm(x, (64,)), weight).view(1, 2, 1, 32)
        keys.index_copy_(2, position, query)
        mixed = functional.scaled_dot_product_attention(query, keys, keys.flip(-1)).reshape(1, 64)
        x = x + functional.swiglu(functional.layer_norm(mixed, (64,)), x)
    return x


def decoding_inputs(position=3):
    torch.manual_seed(position)
    return torch.randn(1, 64), torch.randn(64, 64) / 8, torch.randn(1, 2, 20, 32), torch.tensor([position])


def test_a_decoding_step_replays_with_no_python_between_its_ops():
    step = replayed(decoding_step, *decoding_inputs())
    ours, eager = ([decoding_inputs(position) for position in range(20)] for _ in range(2))
    with ThreadPoolExecutor(4) as pool:
        results = list(pool.map(lambda inputs: step(*inputs), ours))
    assert_same((results, ours), ([decoding_step(*inputs) for inputs in eager], eager))
    assert is_native(lambda: step(*ours[0]))


def test_whatever_watches_a_replay_sees_every_op():
    step = replayed(decoding_step, *(inputs := decoding_inputs()))
    with recorded(events.Launched) as launches:
        step(*inputs)
    with torch.profiler.profile(acc_events=True) as profile:
        step(*inputs)
    assert len(launches) == 15 and [event.name for event in profile.events()].count("hpex_hidet::linear") == 3
    assert is_native(lambda: step(*inputs))


def test_a_replay_follows_forced_loaders_and_the_number_of_threads():
    step, threads = replayed(decoding_step, *decoding_inputs()), torch.get_num_threads()
    loaded = []
    with plans.override(loader=lambda build, device: loaded.append(build) or plans.load(build, device)):
        step(*decoding_inputs())
    assert len(loaded) == 5
    try:
        for count in (threads + 1, threads):
            torch.set_num_threads(count)
            for _ in range(3):
                assert_same(step(*decoding_inputs()), decoding_step(*decoding_inputs()))
            assert is_native(lambda: step(*decoding_inputs()))
    finally:
        torch.set_num_threads(threads)


def test_an_input_may_lie_at_any_offset_but_must_have_its_memory():
    x, *rest = decoding_inputs()
    step = replayed(decoding_step, x, *rest)
    for offset in (1, 4):
        moved = torch.randn(64 + offset)[offset:].view(1, 64)
        assert_same(step(moved, *decoding_inputs()[1:]), decoding_step(moved, *decoding_inputs()[1:]))
    rest[0].untyped_storage().resize_(0)
    with pytest.raises(ValueError, match="its storage has been freed"):
        step(x, *rest)


@pytest.mark.parametrize("position", [-1, 20])
def test_a_bad_index_raises_torchs_error_and_writes_nothing(position):
    *inputs, good = decoding_inputs()
    step = replayed(decoding_step, *inputs, good)
    before = inputs[2].clone()
    with pytest.raises(IndexError, match="out of bounds"):
        step(*inputs, torch.tensor([position]))
    assert_same(inputs[2], before)
    assert torch.is_grad_enabled() and not torch.ones(1, requires_grad=True).exp().is_leaf


@pytest.mark.parametrize(("dtype", "bits"), [(torch.bfloat16, torch.int16), (torch.float32, torch.int32)])
@pytest.mark.parametrize("has_nan", [False, True])
def test_a_small_sum_has_torchs_bits(dtype, bits, has_nan):
    torch.manual_seed(0)
    add = replayed(lambda a, b: a + b, *torch.zeros(2, 4099, dtype=dtype).clone())
    for mask in (-1, torch.iinfo(bits).max >> 6):  # any numbers, and then subnormal ones and their neighbours
        limits = torch.iinfo(bits)
        pair = (torch.randint(limits.min, limits.max, (2, 4099), dtype=bits) & mask).view(dtype)
        pair = pair if has_nan else pair.nan_to_num()
        assert_same(add(*pair).view(bits), (pair[0] + pair[1]).view(bits))


@property_test(shape=st.lists(st.integers(1, 4), min_size=1, max_size=5), data=st.data())
def test_rows_are_copied_to_their_indices(shape, data):
    axis = data.draw(st.integers(-len(shape), len(shape) - 1))
    rows = data.draw(st.integers(1, shape[axis]))
    target, index = torch.randn(shape), torch.randperm(shape[axis]).repeat_interleave(2)[: 2 * rows : 2]
    source = torch.randn(shape[::-1]).permute(*reversed(range(len(shape)))) if data.draw(st.booleans()) else -target
    source = source.narrow(axis, 0, rows)
    fill = replayed(lambda to, at, new: to.index_copy_(axis, at, new), target.clone(), index, source)
    assert_same(fill(target.clone(), index, source), target.index_copy(axis, index, source))


def test_a_gradient_may_be_a_wrapper_with_no_memory():
    weight, zeros = torch.ones(3, 3, requires_grad=True), torch._efficientzerotensor(3, 3)
    product = replayed(lambda x: x.t() @ x, weight)
    for grad in (torch.ones(3, 3), torch.ones(3, 3), zeros):
        assert_same(*(torch.autograd.grad(y, weight, grad)[0].clone() for y in (product(weight), weight.t() @ weight)))


def test_an_ops_warning_comes_at_every_replay():
    with warnings.catch_warnings(record=True) as seen:
        warnings.simplefilter("always")
        replayed(lambda x: x.var(), torch.ones(1))(torch.ones(1))
    assert ["degrees of freedom" in str(each.message) for each in seen] == [True] * 3


@contextmanager
def setting(write, value, usual):
    write(value)
    try:
        yield
    finally:
        write(usual)


@pytest.mark.parametrize("rare", [None, {1}], ids=["in C++", "in Python"])
def test_each_mode_and_value_makes_a_kind_of_call(rare):
    runs = Runs()

    def function(x, *others):
        runs.count += 1
        return x * 2

    wrapped, x = hpu.wrap_in_hpu_graph_func(function), torch.ones(4)
    modes = [
        torch.no_grad,
        torch.inference_mode,
        lambda: torch.autocast("cpu"),
        lambda: torch.autocast("cpu", torch.float16),
        lambda: sdpa_kernel(SDPBackend.MATH),
        lambda: setting(torch.set_default_dtype, torch.float64, torch.float32),
        lambda: setting(torch.use_deterministic_algorithms, True, False),
        lambda: setting(torch._C._set_mkldnn_enabled, False, True),
    ]
    values = [1, True, 1.0, 0.0, -0.0, "1", (1,), [1], {1: 1}, SimpleNamespace(a=1), SimpleNamespace(b=1)]
    values += [x, x[:], x.clone(), x[1:], x[:3], x.int(), [[], 1], [[1]], torch.Size([1])]
    for _ in range(2):
        for mode in modes:
            with mode():
                wrapped(x, rare)
        for value in values:
            wrapped(x, rare, value)
    assert runs.count == len(modes) + len(values)


def test_changes_are_seen_after_many_replays():
    """Python sets an attribute in another way once the code that does so is hot."""

    class Scaled(torch.nn.Module):
        def forward(self, x):
            return x * self.options.scale + next(iter(self.shifts.values()))

    class Options:
        scale = 1

    module = hpu.wrap_in_hpu_graph(Scaled())
    module.options, module.shifts = (options := Options()), OrderedDict(a=0, b=100)
    for scale in range(40):
        options.scale = scale // 2
        if scale % 2:
            module.shifts.move_to_end(next(iter(module.shifts)))
        assert [module(torch.ones(())).item() for _ in range(3)] == [scale // 2 + 100 * ((scale + 1) // 2 % 2)] * 3


@pytest.mark.slow
def test_without_a_compiler_python_replays(tmp_path):
    code = """
        import torch
        from hpex_hidet import hpu
        double = hpu.wrap_in_hpu_graph_func(lambda x: x * 2)
        print([double(torch.tensor(n)).item() for n in range(4)])
    """
    result = run_python(code, CXX=tmp_path / "none", HPEX_HIDET_CACHE=tmp_path)
    assert (
        result.stdout == "[0, 2, 4, 6]\n"
        and result.stderr.count("UserWarning: HPU graphs are replayed from Python") == 1
    )
