"""Intel's module paths."""

import importlib
import importlib.metadata
import importlib.util
import pickle

import pytest
import torch

import hpex_hidet

DEVICE_PATHS = (
    "core core.quantization distributed distributed.hccl hpu hpu.graphs hpu.memory hpu.metrics hpu.metrics.saver "
    "hpu.random utils utils.debug utils.distributed_utils utils.experimental utils.internal utils.library_loader"
)
KERNEL_PATHS = (
    "kernels.FusedSDPA kernels kernels.CustomSoftmax kernels.RotaryPosEmbeddingHelper normalization.FusedRMSNorm "
    "optimizers.FusedAdamW optimizers.distributed movingavrg experimental.transformer_engine.recipe"
)


@pytest.mark.parametrize("path", [*DEVICE_PATHS.split(), *(f"hpex.{path}" for path in KERNEL_PATHS.split())])
def test_each_path_gives_our_module_itself(path):
    theirs = importlib.import_module(f"habana_frameworks.torch.{path}")
    assert theirs is importlib.import_module(f"hpex_hidet.{path.removeprefix('hpex.')}")
    assert importlib.util.find_spec(f"habana_frameworks.torch.{path}")


def test_the_transformer_engine_has_its_own_packages_name_too():
    import intel_transformer_engine.recipe
    from intel_transformer_engine.fp8 import fp8_autocast

    ours = hpex_hidet.experimental.transformer_engine
    assert intel_transformer_engine is ours and fp8_autocast is ours.fp8_autocast
    assert importlib.metadata.version("intel-transformer-engine").startswith("1.19")


def test_importing_a_module_does_not_hide_its_class():
    from habana_frameworks.torch.hpex.kernels.FusedSDPA import FusedSDPA
    from habana_frameworks.torch.hpex.optimizers.FusedAdamW import FusedAdamW

    assert hpex_hidet.kernels.FusedSDPA is FusedSDPA and hpex_hidet.optimizers.FusedAdamW is FusedAdamW
    assert pickle.loads(pickle.dumps(FusedAdamW)) is FusedAdamW


def test_the_access_paths_that_programs_use():
    import habana_frameworks.torch as ht
    import torch.hpu.random
    import torch_hpu

    assert torch.hpu is torch_hpu is ht.hpu is ht.core.hpu is ht.utils.experimental.hpu is hpex_hidet.hpu
    assert torch.hpu.random is importlib.import_module("hpex_hidet.hpu.random")
    assert ht.hpex.kernels is hpex_hidet.kernels
    assert torch.get_device_module("hpu") is torch.hpu and torch.hpu.get_device_name() == "GAUDI3"


def test_what_is_missing_fails_as_callers_expect():
    import habana_frameworks.torch as ht

    for path in ("nothing", "hpex.nothing", "hpex.kernels.Nothing", "hpu.nothing"):
        with pytest.raises(ModuleNotFoundError, match=f"habana_frameworks.torch.{path}"):
            importlib.import_module(f"habana_frameworks.torch.{path}")
    assert not hasattr(ht, "nothing") and not hasattr(torch.ops.hpu, "nothing")


def test_the_data_loaders_workers_know_the_card():
    from habana_dataloader import HabanaDataLoader

    loader = HabanaDataLoader([torch.ones(1)] * 4, batch_size=2, num_workers=1, pin_memory=True)
    assert [batch.to("hpu").sum().item() for batch in loader] == [2, 2]
