import copy
import csv

import pytest
import torch
from hypothesis import strategies as st
from torch import nn

from helpers import property_test
from hpex_hidet import core, functional, hpu, utils
from hpex_hidet._runtime import card
from hpex_hidet.utils import experimental


@pytest.fixture
def lazy_mode(monkeypatch):
    def choose(value):
        monkeypatch.setattr(utils.internal, "_is_lazy", None)
        monkeypatch.setenv("PT_HPU_LAZY_MODE", value)

    choose("1")
    return choose


def test_closures_run_once_and_oldest_first(lazy_mode):
    seen = []
    core.add_step_closure(seen.append, args=(1,))
    core.add_step_closure(core.add_step_closure, (seen.append, [3]))
    core.add_step_closure(lambda: seen.append(2))
    assert seen == [] and core.mark_step() is None and seen == [1, 2]
    core.iter_mark_step()
    core.mark_step("hpu", sync=True)
    assert seen == [1, 2, 3]


def test_a_closure_may_raise_or_mark_a_step(lazy_mode):
    seen = []
    for closure in (lambda: 1 / 0, core.mark_step, lambda: seen.append("last")):
        core.add_step_closure(closure)
    with pytest.raises(ZeroDivisionError):
        core.mark_step()
    core.mark_step()
    assert seen == ["last"]
    with pytest.raises(TypeError, match="closure must be callable, got int"):
        core.add_step_closure(1)
    with pytest.raises(TypeError, match="args must be a tuple"):
        core.add_step_closure(print, 1)


def test_eager_mode_is_read_once_and_runs_closures_at_once(lazy_mode, monkeypatch):
    lazy_mode("0")
    core.add_step_closure((seen := []).append, (1,))
    assert seen == [1]
    monkeypatch.setenv("PT_HPU_LAZY_MODE", "1")
    assert not utils.internal.is_lazy()


def trained(model):
    """In `eval` mode, with statistics and scales that are far from the identity."""
    torch.manual_seed(0)
    for tensor in model.state_dict().values():
        if tensor.is_floating_point():
            tensor.uniform_(0.5, 1.5)
    return model.double().eval().to(card.device())


def norms_in(model):
    return [name for name, module in model.named_modules() if "BatchNorm" in type(module).__name__]


def fold_and_compare(model, *shape):
    x = torch.randn(*shape, dtype=torch.float64, device=card.device())
    original = copy.deepcopy(model)
    assert core.hpu_set_env(model) is model
    torch.testing.assert_close(model(x), original(x))
    return norms_in(model)


@property_test(axes=st.integers(1, 3), bias=st.booleans(), affine=st.booleans(), groups=st.sampled_from([1, 2]))
def test_folding_keeps_the_result(axes, bias, affine, groups):
    conv = getattr(nn, f"Conv{axes}d")(2, 4, 2, bias=bias, groups=groups)
    block = nn.Sequential(conv, getattr(nn, f"BatchNorm{axes}d")(4, eps=0.1, affine=affine), nn.ReLU())
    assert fold_and_compare(trained(nn.Sequential(block)), 3, 2, *[3] * axes) == []


class Awkward(nn.Module):
    CASES = ("plain", "tied", "skipped", "conv_twice", "norm_twice", "read", "hooked", "no_statistics")

    def __init__(self):
        super().__init__()
        self.convs = nn.ModuleDict({case: nn.Conv1d(2, 2, 1) for case in self.CASES})
        self.norms = nn.ModuleDict(
            {case: nn.BatchNorm1d(2, track_running_stats=case != "no_statistics") for case in self.CASES}
        )
        self.convs["tied"].weight = self.convs["skipped"].weight
        self.convs["hooked"].register_forward_hook(lambda module, args, output: output.relu())
        self.calls = 0

    def forward(self, x):
        self.calls += 1
        inner = {case: conv(x) for case, conv in self.convs.items()}
        total = sum(self.norms[case](y) for case, y in inner.items()) + inner["skipped"]
        return total + self.convs["conv_twice"](-x) + self.norms["norm_twice"](x) + self.convs["read"].weight.sum()


def test_a_pair_with_another_use_is_left_alone():
    model = trained(Awkward())
    assert fold_and_compare(model, 3, 2, 4) == [f"norms.{case}" for case in Awkward.CASES[2:]]
    assert model.calls == 1


class Branching(nn.Sequential):
    def forward(self, x):
        return super().forward(x) if x.sum() > 0 else self[0](x)


class Optional(nn.Sequential):
    def forward(self, x, normalize=None):
        return self[0](x) if normalize is None else super().forward(x)


class Typed(nn.Sequential):
    def forward(self, x):
        return self[1](y := self[0](x)) + (y if isinstance(x, torch.Tensor) else 0)


class Hooked(nn.Sequential):
    def __init__(self, *layers):
        super().__init__(*layers)
        self.register_forward_hook(lambda module, args, output: output + self[0](*args))


@pytest.mark.parametrize(
    ("kind", "training", "why"),
    [
        (Branching, False, "control flow"),
        (Optional, False, "optional argument"),
        (Typed, False, "tests a type"),
        (Hooked, False, "has hooks"),
        (nn.Sequential, True, "training"),
    ],
)
def test_a_model_that_cannot_be_folded_is_returned_with_a_warning(kind, training, why):
    model = trained(kind(nn.Conv1d(2, 2, 1), nn.BatchNorm1d(2))).train(training)
    with pytest.warns(UserWarning, match=f"not folded: .*{why}"):
        assert fold_and_compare(model, 3, 2, 4) == ["1"]


def test_the_inference_environment_leaves_other_models_as_they_are():
    model = nn.Linear(2, 2)
    assert core.hpu_set_env() is None and core.hpu_set_inference_env(model) is model
    assert core.hpu_inference_initialize(model, mark_only_scales_as_const=True, mark_non_scales=False) is None
    core.quantization._mark_params_as_const(model)
    core.quantization._check_params_as_const(model)
    assert model(torch.ones(2)).requires_grad and core.hpu_reset_env() is None
    for function in (core.hpu_set_env, core.hpu_initialize):
        with pytest.raises(TypeError, match=r"model must be a torch\.nn\.Module or None, got str"):
            function("resnet")


def test_what_programs_ask_of_utils():
    assert experimental._get_device_type() == experimental.synDeviceType.synDeviceGaudi3
    assert experimental.hpu is core.hpu is hpu and utils.library_loader.is_habana_available()
    assert utils.debug._is_enabled_synapse_layout_handling()
    for function in (utils.lib_utils.get_include_dir, utils.lib_utils.get_lib_dir):
        with pytest.raises(NotImplementedError, match="cannot be built"):
            function()


def test_the_old_name_of_initialize_distributed_hpu():
    with pytest.warns(FutureWarning, match="has moved"):
        assert utils.distributed_utils.initialize_distributed_hpu() == (1, -1, -1)


def batches(*lengths):
    return [{"tokens": torch.zeros(2, length), "labels": [torch.zeros(2), "text"]} for length in lengths]


def test_data_dynamicity(capsys):
    histogram = experimental.data_dynamicity(batches(5, 3, 3))
    assert list(histogram.items()) == [
        ((("tokens", (2, length)), ("labels", ((2,), None))), count) for length, count in ((3, 2), (5, 1))
    ]
    assert "unique shapes: 2" in capsys.readouterr().out


@property_test(lengths=st.lists(st.integers(1, 3), max_size=8), maxlen=st.integers(0, 4))
def test_const_shape_dataloader(lengths, maxlen):
    data = batches(*lengths)
    expected = [id(batch) for batch, length in zip(data, lengths, strict=True) if length == lengths[0]][:maxlen]
    assert [id(batch) for batch in experimental.const_shape_dataloader(data, maxlen)] == expected


class Positives(nn.Module):
    def forward(self, x):
        return x[x > 0]


class Norm(nn.Module):
    def forward(self, x):
        return functional.rms_norm(x, x.shape[-1:], x.new_ones(x.shape[-1]))


def test_detecting_recompilation_tells_new_inputs_from_dynamic_ops(tmp_path, capsys):
    model = nn.Sequential(Norm(), Positives())
    assert experimental.detect_recompilation_auto_model(model, csv_out=tmp_path / "out") is model
    x = torch.ones(2, 1231, device=card.device())
    for batch in (x, x, x.tril(), x[:1]):
        model(batch)
    model.analyse_dynamicity()

    calls, totals = (list(csv.reader((tmp_path / f"out_{n}.csv").read_text().splitlines())) for n in (1, 2))
    assert [(row[0], row[1], row[-1].partition(":")[0]) for row in calls if row[1].startswith("Net/")] == [
        ("0", "Net/0", "new input shape, which needed a new program"),
        ("0", "Net/1", "new input shape"),
        ("2", "Net/1", "dynamic op"),
        ("3", "Net/0", "new input shape"),
        ("3", "Net/1", "new input shape"),
    ]
    assert totals[1:] == [["Net", "2", "3", "1"], ["Net/1", "2", "3", "0"], ["Net/0", "2", "2", "1"]]
    assert "Net/1" in capsys.readouterr().out


def test_the_shapes_of_a_batch_that_holds_itself():
    batch = [torch.ones(2)]
    batch.append(batch)
    assert experimental.data_dynamicity([batch]) == {((2,), None): 1}
