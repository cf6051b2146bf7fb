"""The contributor's worked example, added as new files to a copy of the source."""

import json
import re
import shutil

import pytest

from helpers import run_python
from places import ROOT

pytestmark = pytest.mark.slow

FILES = re.findall(
    r"```python\n# (\S+\.py)\n(.*?)```", (ROOT / "docs/contributing/add-an-op.md").read_text(), re.DOTALL
)


@pytest.fixture(scope="module")
def run(tmp_path_factory):
    copy = tmp_path_factory.mktemp("source")
    for folder in ("hpex_hidet", "kernels", "tools", "examples"):
        shutil.copytree(ROOT / folder, copy / folder)
    for name, code in FILES:
        (copy / name).parent.mkdir(exist_ok=True)
        with (copy / name).open("x") as file:
            file.write(code)

    def run(code, **variables):
        paths = f"{copy}:{copy / 'kernels'}"
        return run_python(code, PYTHONSAFEPATH=1, PYTHONPATH=paths, HPEX_HIDET_CACHE=copy / "cache", **variables).stdout

    return run


@pytest.mark.parametrize(
    ("words", "printed"),
    [
        ("check halve", r"ok +halve: \[1001\] fp32"),
        ("bench halve", r"\[262144\] fp32 .*\dx"),
        ("tune halve", r"halve +\[262144\] float32 .*\dx"),
    ],
)
def test_a_command_takes_it(words, printed, run):
    assert re.search(printed, run(f"from hpex_hidet._cli import main; raise SystemExit(main({words.split()}))"))


def test_the_gpu_reports_rehearsal_takes_it(run):
    code = """
        import json, torch
        from tools.gpu_report.steps import Checklist

        checklist = Checklist(torch.device("cpu"), {}, is_hopper=False)
        steps = *checklist.default_schedules(), *checklist.other_schedules(), *checklist.benchmarks()
        print(json.dumps({t.label: t.work().status for step in steps for t in step.tasks if "halve" in t.label}))
    """
    outcomes = json.loads(run(code, HPEX_HIDET_BACKEND="emulator").splitlines()[-1])
    assert {"halve: [1001] fp32", "halve: [1001] fp32, schedule 1", "halve"} <= {*outcomes}
    assert {*outcomes.values()} == {"passed"}
