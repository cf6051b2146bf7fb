"""The programs in examples/gaudi know only Intel's package, and train under `hpex-hidet run` with no fallback."""

import re
import shutil

import pytest

import launchers
from places import ROOT

EXAMPLES = ROOT / "examples" / "gaudi"


def losses(output):
    return [float(loss) for loss in re.findall(r"loss (\S+)", output)]


def assert_trains(output):
    first, *_, last = losses(output)
    assert last < first / 4, output


def test_they_never_import_us():
    scripts = list(EXAMPLES.glob("*.py"))
    assert len(scripts) == 5
    assert [script.name for script in scripts if "hpex_hidet" in script.read_text()] == []


def test_mnist():
    output = launchers.run(EXAMPLES / "mnist.py")
    assert_trains(output)
    assert float(re.search(r"accuracy (\S+) on GAUDI3", output)[1]) > 0.95


def test_early_stopping_gets_its_best_weights_back():
    stopped, best, restored = losses(launchers.run(EXAMPLES / "early_stopping.py"))
    assert restored == best < stopped


@pytest.mark.slow
def test_resnet(tmp_path):
    assert_trains(launchers.run(EXAMPLES / "resnet.py", "--checkpoint", tmp_path / "resnet.pt", "--epochs", 3))


@pytest.mark.slow
def test_a_resumed_resnet_goes_on_as_an_unbroken_one(tmp_path):
    words = EXAMPLES / "resnet.py", "--checkpoint", tmp_path / "resnet.pt", "--epochs"
    resumed = losses(launchers.run(*words, 2) + launchers.run(*words, 4))
    assert resumed == pytest.approx(losses(launchers.run(EXAMPLES / "resnet.py")), abs=0.01)


@pytest.mark.slow
@pytest.mark.parametrize("optimizer", ["lamb", "adamw"])
def test_bert(optimizer):
    assert_trains(launchers.run(EXAMPLES / "bert.py", "--optimizer", optimizer))


needs_mpirun = pytest.mark.skipif(not shutil.which("mpirun"), reason="needs Open MPI: apt install openmpi-bin")


@pytest.mark.parametrize(
    "launch",
    [pytest.param(launchers.torchrun, marks=pytest.mark.slow), pytest.param(launchers.mpirun, marks=needs_mpirun)],
)
def test_ddp(launch):
    output = launch(EXAMPLES / "ddp.py")
    assert_trains(output)
    assert "2 ranks on hccl, with equal weights" in output
