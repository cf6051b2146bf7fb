"""Calls with too few tiles of queries for the GPU, whose keys are split among blocks."""

import dataclasses
import math

import pytest
import torch
from hypothesis import strategies as st
from torch.nn.attention.bias import causal_lower_right

from _hpex_kernels.attention.hopper_schedule import HopperTiles
from _hpex_kernels.kernel import Target
from helpers import assert_accurate, property_test, recorded
from hpex_hidet._cases.case import DTYPES, Inputs
from hpex_hidet._ops._core.trial import trial_of
from hpex_hidet._ops.attention.cases import forward as attention
from hpex_hidet._ops.attention.cases import training as attention_training
from hpex_hidet._ops.attention.cases.forward import Shape, plain
from hpex_hidet._ops.attention.forward import output_op
from hpex_hidet._ops.attention.operands import Forward
from hpex_hidet._ops.fp8_attention import cases as fp8_attention
from hpex_hidet._runtime import events, plans
from hpex_hidet._runtime.device import block_counter
from hpex_hidet._runtime.emulator.launcher import SHARED_BYTES
from hpex_hidet.functional import scaled_dot_product_attention
from schedules import assert_no_spills, emulated, run_every_schedule, run_schedule
from stand_in_card import Card

fp32, bf16, fp16 = DTYPES
e4m3 = torch.float8_e4m3fn
PROCESSORS = 132


def chunk(shape, dtype):
    """The queries are the last tokens."""

    def ours(q, k, v, *unused):
        return scaled_dot_product_attention(q, k, v, causal_lower_right(shape.queries, shape.keys), enable_gqa=True)

    def exact(q, k, v, *unused):
        return plain(q, k, v, torch.ones(shape.queries, shape.keys, dtype=torch.bool).tril(shape.keys - shape.queries))

    return dataclasses.replace(attention.sample(shape, dtype, name="chunk"), function=ours, reference=exact)


def check(case, arch="sm_90", orders=(1,)):
    builds = run_schedule(case, lambda space: space[0], [plans.emulator(arch, order) for order in orders])
    forward = [build for build in builds if build.kernel.name == "attention"]
    assert forward and all(build.problem.split for build in forward)
    return forward


CHUNK = chunk(Shape(1, 1, 1, 37, 2100, 128), bf16)


def test_a_chunk_of_a_prompt_is_right_in_every_order():
    assert_no_spills(check(CHUNK, "sm_90a", range(3)), "sm_90")


@pytest.mark.slow
@pytest.mark.parametrize(("heads", "is_split"), [(1, True), (3, False)])
def test_the_check_at_first_use_reaches_a_chunks_program_on_hopper(heads, is_split, start_process, monkeypatch):
    monkeypatch.setenv("HPEX_HIDET_STRICT", "1")
    start_process(Card("sm_90a"))
    with recorded(events.Checked) as checked, recorded(events.Launched) as launches:
        assert_accurate(chunk(Shape(1, heads, 1, 37, 2100, 128), bf16), Inputs("cpu"))
    (build,) = {launch.build for launch in launches}
    assert len(checked) == 1 and (build.problem.split, build.is_hoppers) == (is_split, not is_split)


@pytest.mark.slow
@pytest.mark.parametrize(
    "case",
    [
        attention.sample(Shape(1, 1, 1, 135, 1600, 128), bf16),
        attention.sample(Shape(2, 1, 1, 20, 1100, 64), fp16, "lowest"),
        attention.sample(Shape(1, 1, 1, 19, 1030, 21, 301), fp16, "scattered"),
        attention.sample(Shape(1, 2, 1, 33, 1100, 32), fp32, "bias"),
        attention_training.sample(Shape(1, 1, 1, 40, 1100, 64), bf16, "padding", dropout_p=0.3),
        attention_training.sample(Shape(1, 1, 1, 150, 1600, 32), fp16, sliding_window=9),  # some splits are empty
        fp8_attention.sample(Shape(1, 2, 1, 40, 1100, 128), e4m3, fp8_out=True),
    ],
    ids=lambda case: case.label,
)
def test_every_kind_of_call_splits(case):
    assert_no_spills(check(case), "sm_80", "sm_90")


@pytest.mark.slow
def test_causal_tiles_split_the_keys_that_they_see(monkeypatch):
    monkeypatch.setattr(plans.emulator("sm_90", 1), "processors", lambda: PROCESSORS)
    assert_no_spills(check(attention.sample(Shape(1, 2, 1, 1100, 1200, 32), bf16, causal=True)), "sm_90")


@pytest.mark.slow
def test_every_schedule():
    assert_no_spills(run_every_schedule(chunk(Shape(1, 1, 1, 20, 1100, 64), bf16), emulated("sm_90")), "sm_90")


@pytest.mark.slow
@property_test(heads=st.integers(1, 2), queries=st.integers(1, 70), keys=st.integers(1024, 3000))
def test_any_lengths(heads, queries, keys):
    check(chunk(Shape(1, heads, 1, queries, keys, 64), bf16))


class CountingGpu:
    """An H100 that only notes the grid of each program's first stage."""

    def __init__(self, arch):
        self.target, self.name = Target("cuda", arch, SHARED_BYTES[arch]), arch

    def processors(self):
        return PROCESSORS

    def load(self, program):
        def launch(tensors, scalars):
            self.blocks = block_counter(program.stages[0], PROCESSORS)([*tensors, *scalars])

        return launch


def call(heads, queries, keys, mask=None):
    q, k, v = (torch.empty(1, 1, tokens, 128, dtype=bf16).expand(1, heads, -1, -1) for tokens in (queries, keys, keys))
    with recorded(events.Launched) as launches:
        scaled_dot_product_attention(q, k, v, mask)
    return launches[0].build


@pytest.mark.parametrize("arch", ["sm_90", "sm_90a"])
@pytest.mark.parametrize("mask", [None, causal_lower_right(128, 32768)], ids=["all keys", "chunk"])
def test_few_queries_on_many_keys_fill_the_gpu(arch, mask):
    with plans.override(host=(gpu := CountingGpu(arch))):
        resident = call(32, 128, 32768, mask).schedule.resident
    for places in (PROCESSORS, PROCESSORS * resident):
        assert gpu.blocks >= 0.9 * math.ceil(gpu.blocks / places) * places


@pytest.mark.parametrize(
    ("arch", "heads", "queries", "keys"),
    [("sm_90a", 32, 128, 900), ("sm_90a", 32, 384, 32768), ("sm_90", 32, 512, 32768), ("sm_90", 32, 1152, 32768)],
)
@pytest.mark.parametrize("has_spans", [False, True], ids=["all keys", "chunk"])
def test_few_keys_or_enough_tiles_stay_whole(arch, heads, queries, keys, has_spans):
    with plans.override(host=CountingGpu(arch), loader=plans.load_nothing):
        build = call(heads, queries, keys, causal_lower_right(queries, keys) if has_spans else None)
    assert not build.problem.split and isinstance(build.schedule, HopperTiles) == (arch == "sm_90a")


@pytest.mark.parametrize("arch", ["sm_90", "sm_90a"])
@pytest.mark.parametrize("queries", [128, 256])
def test_a_split_program_is_checked_on_a_small_call(arch, queries):
    with plans.override(host=(gpu := CountingGpu(arch)), loader=plans.load_nothing):
        build = call(32, queries, 32768)
    q, k = (torch.empty(1, 32, tokens, 128, dtype=bf16, device="meta") for tokens in (queries, 32768))
    named = vars(Forward(q, k, k, None, None, None, causal=False, scale=1.0, dropout_p=0.0))
    small = trial_of(
        build, output_op, named, [gpu], beside=lambda kernel, problem: kernel.space(problem, gpu.target)[0]
    ).call
    assert build.problem.split and small["query"].shape[:3].numel() * small["key"].shape[2] < 1 << 20
