"""How repairs reach optimum-habana, shown on a stand-in. `test_optimum_habana.py` checks each on the real package."""

import subprocess
import sys
from pathlib import Path

FAULTY = """
def options(function, preserve, context_fn, determinism_check, debug):
    return [
        function, preserve,
        context_fn, determinism_check, debug,
    ]

def last():
    pass
"""
PROGRAM = """
import sys, torch
assert hasattr(torch, "hpu")
assert not {"optimum", "transformers", "hpex_hidet.gaudi._optimum.repairs"} & sys.modules.keys()
from optimum.habana.transformers import gradient_checkpointing as module
print(module.options(1, 2, 3, 4, 5), module.last.__code__.co_firstlineno)
"""


def run_beside(source, folder):
    package = folder / "optimum" / "habana" / "transformers"
    package.mkdir(parents=True)
    for level in (package, *package.parents[:2]):
        (level / "__init__.py").touch()
    (package / "gradient_checkpointing.py").write_text(source)
    (folder / "program.py").write_text(PROGRAM)
    command = [Path(sys.executable).with_name("hpex-hidet"), "run", folder / "program.py"]
    result = subprocess.run(command, capture_output=True, text=True, timeout=300)
    assert result.returncode == 0, result.stderr
    assert (package / "gradient_checkpointing.py").read_text() == source
    return result


def test_a_fault_is_mended_in_memory_and_lines_keep_their_numbers(tmp_path):
    result = run_beside(FAULTY, tmp_path)
    assert result.stdout == "[1, 2, 3, 4, 5, True] 8\n"
    assert "without its patch" not in result.stderr


def test_other_code_is_left_alone_with_a_warning(tmp_path):
    result = run_beside(FAULTY.replace("debug,\n", "debug\n"), tmp_path)
    assert result.stdout == "[1, 2, 3, 4, 5] 8\n"
    assert "without its patch recomputation for optimum-habana, which is not version 1.21.2" in result.stderr
