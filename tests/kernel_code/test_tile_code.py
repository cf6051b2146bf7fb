"""What users' tiles become on a GPU: tensor cores, with no spills and no bank conflicts."""

import runpy

import pytest

from _hpex_kernels.kernel import Target
from hpex_hidet import tuning
from hpex_hidet._cases.case import DTYPES, Inputs, Sample
from hpex_hidet._runtime import compiler, nvrtc
from places import ROOT
from watching import watch

fp32, bf16, fp16 = DTYPES


def example(name, dtype, transposed=False, width=64):
    kernel = runpy.run_path(str(ROOT / "examples" / "kernels" / f"{name}.py"))[name]
    if name == "flash_attention":
        shapes, keywords = [(1, 1, 128, width)] * 4, {"width": width}
    else:
        shapes, keywords = [(128, 128), (128, 128), (128,), (128, 128)], {}

    def arguments(make):
        tensors = [make.normal(*shape, dtype=dtype) for shape in shapes]
        return [*(each.mT.contiguous().mT if transposed else each for each in tensors[:2]), *tensors[2:]]

    return Sample(name, lambda *tensors: kernel(*tensors, **keywords), None, arguments)


def slow(*values):
    return pytest.param(*values, marks=pytest.mark.slow)


@pytest.mark.parametrize("name", ["fused_linear", "flash_attention"])
@pytest.mark.parametrize(
    ("dtype", "transposed"), [(bf16, False), slow(fp32, False), slow(fp16, True), slow(fp32, True)]
)
def test_the_examples_have_no_bank_conflicts(name, dtype, transposed):
    watcher = watch(example(name, dtype, transposed=transposed))
    assert watcher.shared_accesses.total() > 0
    assert not +watcher.bank_conflicts


@pytest.mark.parametrize("name", ["fused_linear", "flash_attention"])
@pytest.mark.parametrize(
    ("dtype", "arch"),
    [(bf16, "sm_90"), slow(fp32, "sm_90"), slow(fp16, "sm_80"), slow(fp32, "sm_86"), slow(bf16, "sm_89")],
)
def test_the_examples_use_tensor_cores_and_do_not_spill(name, dtype, arch):
    sample = example(name, dtype)
    (info,) = tuning.inspect(sample.function, *sample.arguments(Inputs("cpu")), arch=arch)
    ptx = nvrtc.compile_source(info.source, compiler.flags(Target("cuda", arch)), "PTX")[0].decode()
    assert "mma.sync" in ptx and "cp.async" in ptx
    assert ".local" not in ptx and not info.spilled_bytes
    assert "st.global.v2" in ptx or dtype is not fp32


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "largest"),
    [("fused_linear", {"rows": 128, "columns": 128, "depth": 64}), ("flash_attention", {"queries": 128, "keys": 64})],
)
def test_the_largest_schedules_do_not_spill(name, largest):
    sample = example(name, fp32, width=128)
    with tuning.force(**largest):
        (info,) = tuning.inspect(sample.function, *sample.arguments(Inputs("cpu")), arch="sm_90")
    assert not info.spilled_bytes
