"""How recipes, regions and amaxes set the scales."""

import math

import pytest
import torch
from hypothesis import strategies as st

from fp8_layers import (
    E4M3,
    amax_of,
    assert_identical,
    batch,
    fresh_state,  # noqa: F401
    layer,
    rounded,
    scale_for,
    scales,
    scaling_state,
    step,
)
from helpers import property_test
from hpex_hidet.experimental import transformer_engine as te
from hpex_hidet.experimental.transformer_engine.fp8 import FP8GlobalStateManager as Manager
from hpex_hidet.experimental.transformer_engine.fp8 import _default_sf_compute
from hpex_hidet.experimental.transformer_engine.recipe import DelayedScaling, Format


def scales_over(amaxes, recipe, linear=None):
    """The input's scale in each step."""
    linear, seen = linear or layer(), []
    for amax in amaxes:
        step(linear, torch.full((7, 24), float(amax), requires_grad=True), recipe)
        seen.append(scales(linear)[0])
    return seen


@pytest.mark.parametrize(
    ("options", "expected"),
    [
        ({}, [1, 2, 128, 32, 64, 16, 128]),
        ({"interval": 3}, [1, 1, 1, 32, 32, 32, 128]),
        ({"amax_history_len": 3}, [1, 2, 128, 32, 64, 16, 128]),
        ({"amax_history_len": 3, "amax_compute_algo": "max"}, [1, 2, 2, 2, 32, 16, 16]),
        ({"amax_history_len": 2, "amax_compute_algo": lambda history: history[1]}, [1, 1, 2, 128, 32, 64, 16]),
        (
            {"scaling_factor_compute_algo": lambda amax, scale, limit, recipe: limit / amax},
            [1, 2, 240, 60, 120, 30, 240],
        ),
        ({"scaling_factor_compute_algo": lambda amax, scale, limit, recipe: scale / 0}, [1] * 7),
    ],
)
def test_the_recipe_decides_when_and_how_scales_change(options, expected):
    assert scales_over([120, 1, 4, 2, 8, 1, 1], DelayedScaling(**options)) == expected


def test_a_new_length_of_history_keeps_the_newest_amaxes():
    linear, recipe = layer(), DelayedScaling(amax_history_len=3, amax_compute_algo="max")
    scales_over([1, 120, 4, 2], recipe, linear)
    meta = linear.fp8_meta["scaling_fwd"]
    assert (meta.amax_history[:, 0].tolist(), meta.amax_history_index.tolist()) == ([2, 120, 4], [0])
    recipe.amax_history_len = 2
    assert scales_over([1], recipe, linear) == [32]
    recipe.amax_history_len = 4
    assert scales_over([0.5], recipe, linear) == [64]
    assert meta.amax_history[:, 0].tolist() == [2, 1, 0.5, 0]


def test_in_manual_mode_the_step_after_a_measurement_updates():
    linear, recipe, seen = layer(), DelayedScaling(interval=100), []
    for amax, measures in [(1, False), (2, True), (4, False), (8, False), (16, True), (1, True), (1, False)]:
        Manager.set_measurement_mode(True, measures)
        assert linear.get_amax_measure_state() == {"manual": True, "fwd_enabled": measures, "bwd_enabled": measures}
        seen += scales_over([amax], recipe, linear)
    assert seen == [1, 1, 64, 64, 64, 8, 128]


def test_evaluation_takes_the_latest_scales_and_measures_nothing():
    linear = layer()
    scales_over([4], None, linear)
    assert scales_over([100, 1], None, linear.eval()) == [32, 32]


def test_a_change_of_format_gets_new_scales_at_once():
    linear = layer()
    assert scales_over([1] * 3, DelayedScaling(interval=2, fp8_format=Format.HYBRID), linear) == [1, 1, 128]
    assert scales_over([1], DelayedScaling(interval=2, fp8_format=Format.E5M2), linear) == [32768]


@property_test(amaxes=st.lists(st.floats(min_value=0, width=32), max_size=40), margin=st.integers(-256, 256))
def test_no_amax_makes_a_scale_or_its_inverse_zero_infinite_or_nan(make, amaxes, margin):
    amaxes = [*amaxes, 0.0, -1.0, 2.0**-149, 2.0**-127, 240.0, 240.00002, 3.4e38, math.inf, math.nan]
    given = torch.tensor(amaxes, device=make.device)
    expected = [
        min(max(scale_for(amax, 240, margin), 2.0**-126), 2.0**126) if 0 < amax < math.inf else 3.0
        for amax in given.tolist()
    ]
    assert _default_sf_compute(given, torch.full_like(given, 3.0), 240, margin).tolist() == expected


def test_a_layer_outlives_bad_inputs_and_a_bad_index(make):
    linear, recipe = layer(device=make.device), DelayedScaling(amax_history_len=2)
    for value, scale in [(4.0, 1), (0.0, 32), (math.inf, 32), (math.nan, 32), (1e-44, 32), (1.0, 2.0**126), (1.0, 128)]:
        step(linear, torch.full((7, 24), value, device=make.device, requires_grad=True), recipe)
        assert scales(linear)[0] == scale
        every = [value for key, value in scaling_state(linear).items() if key[2:] in [("scale",), ("scale_inv",)]]
        assert all(0 < number < math.inf for numbers in every for number in numbers)
    for index in (-1, 2**31 - 1):
        linear.fp8_meta["scaling_fwd"].amax_history_index = torch.tensor([index])
        step(linear, batch(0, device=make.device), recipe)
        assert linear.fp8_meta["scaling_fwd"].amax_history_index.item() in (0, 1)


def test_regions_nest_and_restore_the_outer_settings():
    outer = DelayedScaling(margin=2)
    outer.backend = "TE"

    @te.fp8_autocast(enabled=False, force_measurement=False)
    def inner():
        return Manager.is_fp8_enabled(), Manager.get_fp8_recipe(), Manager.get_manual_measurement_mode()

    with te.fp8_autocast(fp8_recipe=outer, force_measurement=True):
        assert inner() == inner() == (False, DelayedScaling(), False)
        with te.fp8_autocast():
            assert Manager.get_manual_measurement_mode() is True
        assert Manager.is_fp8_enabled()
        assert Manager.get_fp8_recipe() is outer
    assert (Manager.is_fp8_enabled(), Manager.get_manual_measurement_mode()) == (False, None)


def test_the_buffer_has_only_the_latest_steps_amaxes():
    model = torch.nn.Sequential(layer(), layer(20, 24))
    for number in (1, 2, 3):
        y, *_ = step(model, x := batch(number))
        buffer = Manager.get_global_fp8_buffer_checkpoint()
        assert {key: len(vectors) for key, vectors in buffer.items()} == {
            f"FWD_AMAX_{number}": 2,
            f"BWD_AMAX_{number}": 2,
        }
        assert buffer[f"FWD_AMAX_{number}"][0].tolist() == [amax_of(x), amax_of(model[0].weight)]
        assert buffer[f"BWD_AMAX_{number}"][0].tolist() == [amax_of(y)]
    step(model, batch(0), DelayedScaling(reduce_amax=False))
    assert not Manager.get_global_fp8_buffer_checkpoint()


def test_the_casts_use_and_fill_a_slot():
    meta, x, slot = te.utils.FP8TensorMeta(), batch(1).detach(), te.utils.FP8FwdTensors.GEMM1_WEIGHT
    meta.scale, meta.scale_inv, meta.amax_history = torch.tensor([1.0, 8.0]), torch.ones(2), torch.zeros(2, 2)
    back = te.cpp_extensions.cast_from_fp8(
        te.cpp_extensions.cast_to_fp8(x, meta, slot, E4M3), meta, slot, torch.float32
    )
    assert_identical(back.double(), rounded(x, 8, E4M3))
    assert meta.amax_history.tolist() == [[0, amax_of(x)], [0, 0]]
    meta.amax_history_index = torch.tensor([1], dtype=torch.int32)
    te.cpp_extensions.cast_to_fp8(2 * x, meta, 0, E4M3)
    te.cpp_extensions.cast_to_fp8(4 * x, meta, 0, E4M3, measure_amax=False)
    assert meta.amax_history.tolist() == [[0, amax_of(x)], [2 * amax_of(x), 0]]
    with pytest.raises(ValueError, match="fp8_tensor must be from 0 to 1, got 2"):
        te.cpp_extensions.cast_to_fp8(x, meta, 2, E4M3)
