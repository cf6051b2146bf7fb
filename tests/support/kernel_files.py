"""Users' kernels in files of their own, for tests of the line that an error names."""

import runpy
import traceback

HEAD = """\
from __future__ import annotations
import datetime, math, numpy, random, time, torch
from hpex_hidet import script
from hpex_hidet.script import *
from hidet.lang import cuda
language = type(math)('triton.language')
OUTSIDE, NUMBERS, total = torch.ones(3), [1, 2], 5
def endless(n):
    return endless(n + 1)  # there
{helpers}
@script.kernel
def kernel({parameters}) -> None:
    n = len(x)
"""


def kernel_in(folder, body, encoding="utf-8", newline="\n", parameters="x: Unknown, out", helpers=""):
    """The kernel, and its file with the line that is marked `# here`."""
    text = HEAD.format(parameters=parameters, helpers=helpers) + "".join(f"    {line}\n" for line in body.splitlines())
    (file := folder / f"mine{len(list(folder.iterdir()))}.py").write_text(text, encoding, newline=newline)
    lines = [number for number, line in enumerate(text.splitlines(), 1) if line.endswith("# here")]
    return runpy.run_path(str(file))["kernel"], (str(file), *lines)


def assert_reported(caught, place):
    last = traceback.extract_tb(caught.tb)[-1]
    assert (caught.value.filename, caught.value.lineno) == (last.filename, last.lineno) == place
