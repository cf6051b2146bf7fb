"""The scaling state in a `state_dict`."""

import io
import math
import pickle
from dataclasses import replace

import pytest
import torch
import torch.distributed.checkpoint as dcp
from hypothesis import strategies as st

from fp8_layers import FIELDS, assert_identical, batch, fresh_state, layer, scaling_state, step  # noqa: F401
from helpers import property_test
from hpex_hidet.experimental import transformer_engine as te
from hpex_hidet.experimental.transformer_engine.recipe import DelayedScaling, Format
from places import STORED

RECIPE = DelayedScaling(interval=2, amax_history_len=3, amax_compute_algo="max")
ENTRIES = "fwd", "bwd", "hybrid"


def trained(steps=3, recipe=RECIPE, seed=0):
    linear = layer(seed=seed)
    for number in range(steps):
        step(linear, batch(number), recipe)
    return linear


def through_a_file(value):
    torch.save(value, file := io.BytesIO())
    return torch.load(io.BytesIO(file.getvalue()), weights_only=True)


def as_tensor(data):
    return torch.tensor(list(data), dtype=torch.uint8)


def contents_of(module):
    return pickle.loads(module.state_dict()["_extra_state"].numpy().tobytes())


def assert_go_on_alike(resumed, original, recipe=RECIPE):
    for number in (5, 1, 2):
        assert_identical(step(resumed, batch(number), recipe), step(original, batch(number), recipe))
    assert_identical(resumed.state_dict(), original.state_dict())


@pytest.mark.parametrize("steps", [0, 3, 4])
@pytest.mark.parametrize("earlier_steps", [0, 2])
def test_a_loaded_layer_goes_on_bit_for_bit(steps, earlier_steps):
    original, resumed = trained(steps), trained(earlier_steps, DelayedScaling(amax_history_len=5), seed=1)
    resumed.load_state_dict(through_a_file(original.state_dict()))
    assert_identical(resumed.state_dict(), original.state_dict())
    assert_go_on_alike(resumed, original)


@pytest.mark.slow
@pytest.mark.parametrize("format", [Format.E4M3, Format.E5M2])
def test_the_other_formats_have_no_hybrid_entry(format):
    recipe, resumed = DelayedScaling(fp8_format=format, interval=2), layer(seed=1)
    resumed.load_state_dict((original := trained(3, recipe)).state_dict())
    assert "scale_hybrid" not in contents_of(resumed)
    assert_go_on_alike(resumed, original, recipe)
    assert_go_on_alike(resumed, original)


def test_a_manual_measurement_still_updates_at_once_after_loading():
    te.fp8.set_measurement_mode(True, True)
    original, resumed = trained(3), layer()
    te.fp8.set_measurement_mode(False)
    resumed.load_state_dict(original.state_dict())
    assert_go_on_alike(resumed, original)


def test_the_bytes_are_a_pickle_with_gaudis_keys():
    assert contents_of(layer()) is None
    contents = contents_of(linear := trained())
    for entry in ENTRIES:
        for field in FIELDS:
            assert_identical(contents.pop(f"{field}_{entry}"), getattr(linear.fp8_meta[f"scaling_{entry}"], field))
    assert contents.pop("extra_fp8_variables")["run_cnt"] == 3
    assert contents.keys() == {"update_amax_fwd", "update_amax_bwd", "global_fp8_buffer", "global_fp8_state"}


def saved_by_torch(contents):
    torch.save(contents, file := io.BytesIO())
    return file


@pytest.mark.parametrize("write", [lambda contents: as_tensor(pickle.dumps(contents)), saved_by_torch])
def test_a_state_that_pickle_or_torch_wrote_loads(write):
    original, resumed = trained(), layer()
    resumed.set_extra_state(write(contents_of(original)))
    assert_go_on_alike(resumed, original)
    resumed.set_extra_state(None)
    assert (resumed.run_cnt, resumed.fp8_meta["scaling_fwd"].scale.tolist()) == (0, [1, 1])


def test_version_1_loads():
    saved = torch.load(STORED / "fp8_state_1.pt", weights_only=True)
    model = torch.nn.ModuleDict({"linear": te.Linear(4, 3, device="cpu"), "attention": te.FusedAttention()})
    model.load_state_dict(saved["state_dict"])
    assert scaling_state(model) == saved["scaling_state"]
    with te.fp8_autocast(fp8_recipe=RECIPE):
        model["linear"](torch.ones(2, 4))
    assert model["linear"].fp8_meta["scaling_fwd"].scale.tolist() == saved["next_scales"]


def assert_refused(extra_state, message):
    linear = trained(1, seed=1)
    before = {key: value.clone() for key, value in linear.state_dict().items()}
    with pytest.raises(ValueError, match=f"_extra_state is not an FP8 state.*{message}"):
        linear.load_state_dict(layer().state_dict() | {"_extra_state": extra_state})
    assert_identical(dict(linear.state_dict()), before)


class MakesAFile:
    def __init__(self, path):
        self.path = path

    def __reduce__(self):
        return open, (str(self.path), "w")


class NestedLoad:
    def __init__(self, value):
        self.data = saved_by_torch(value).getvalue()

    def __reduce__(self):
        return torch.storage._load_from_bytes, (self.data,)


def test_loading_runs_no_code(tmp_path):
    payload = MakesAFile(tmp_path / "made")
    assert_refused(as_tensor(pickle.dumps(payload)), "it would call .*open")
    assert_refused(as_tensor(pickle.dumps(NestedLoad(payload))), "Weights only load failed")
    assert_refused(saved_by_torch(payload), "Weights only load failed")
    assert not payload.path.exists()


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"scale_bwd": torch.zeros(1)}, "scale_bwd and its inverse must be positive and finite"),
        ({"scale_inv_hybrid": torch.tensor([1, math.nan])}, "scale_inv_hybrid and its inverse"),
        ({"scale_fwd": torch.tensor([1, 1e-40])}, "scale_fwd and its inverse"),
        ({"scale_fwd": torch.ones(4)}, r"scale_fwd must have shape \[2\]"),
        ({"amax_history_bwd": torch.ones(2, 1)}, r"amax_history_bwd must have shape \[3, 1\]"),
        ({"amax_history_bwd": -torch.ones(3, 1)}, "must not be negative"),
        ({"amax_history_index_fwd": torch.tensor([3])}, "amax_history_index_fwd must be from 0 to 2"),
        ({"extra_fp8_variables": {}}, "it lacks 'fp8_max_fwd'"),
    ],
)
def test_impossible_contents_are_refused(change, message):
    assert_refused(as_tensor(pickle.dumps(contents_of(trained()) | change)), message)


def test_other_things_and_later_versions_are_refused():
    assert_refused(torch.ones(3), "it must be a vector of uint8")
    assert_refused(as_tensor(pickle.dumps([1])), "it must hold a dict")
    later = trained().get_extra_state()
    later[-8] = 2
    assert_refused(later, "it has version 2")


@property_test(share=st.floats(0, 1, exclude_max=True), bits=st.integers(1, 255), cuts=st.booleans())
def test_any_damaged_byte_is_noticed(share, bits, cuts):
    saved = trained().get_extra_state()
    saved[place := int(share * len(saved))] ^= bits
    assert_refused(saved[: min(place, len(saved) - 17)] if cuts else saved, "")


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@pytest.mark.parametrize(("steps", "earlier_steps", "length"), [(3, 0, 3), (0, 2, 3), (3, 0, 1024), (3, 1, 5000)])
def test_a_distributed_checkpoint_loads_in_place(steps, earlier_steps, length, tmp_path):
    recipe = replace(RECIPE, amax_history_len=length)
    original, resumed = trained(steps, recipe), trained(earlier_steps, recipe, seed=1)
    dcp.save({"model": original}, checkpoint_id=tmp_path)
    dcp.load({"model": resumed}, checkpoint_id=tmp_path)
    assert_go_on_alike(resumed, original, recipe)


@pytest.mark.parametrize("make_layer", [layer, te.FusedAttention, type("名" * 2000, (te.FusedAttention,), {})])
def test_the_size_depends_on_nothing_but_a_history_of_over_1024_steps(make_layer):
    module, contents = make_layer(), contents_of(trained())
    size, slots = len(module.get_extra_state()), {key: len(module.fp8_meta[f"scaling_{key}"].scale) for key in ENTRIES}
    contents["extra_fp8_variables"]["run_cnt"] = 2**62
    for length in (1, 1024, 2**16):
        for entry, count in slots.items():
            contents |= {f"scale_{entry}": torch.ones(count), f"scale_inv_{entry}": torch.ones(count)}
            contents[f"amax_history_{entry}"] = torch.rand(length, count)
            contents[f"amax_history_index_{entry}"] = torch.tensor([length - 1])
        module.set_extra_state(saved_by_torch(contents))
        assert (len(module.get_extra_state()) == size) == (length <= 1024)
