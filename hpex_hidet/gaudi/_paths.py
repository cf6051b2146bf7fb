"""Putting Intel's package names on the path, for a process or for a whole environment."""

import os
import shutil
import sys
import sysconfig
from importlib.machinery import PathFinder
from pathlib import Path

SITE = str(Path(__file__).with_name("_site"))
_STAND_IN_PIP = str(Path(__file__).with_name("_bin"))


class GaudiModeError(RuntimeError):
    """Gaudi mode cannot start here."""


def refuse_beside_intels_package() -> None:
    # Another environment's copy of our own folder may have come with PYTHONPATH.
    others = [folder for folder in sys.path if not Path(folder).match("hpex_hidet/gaudi/_site")]
    if package := PathFinder.find_spec("habana_frameworks", others):
        for folder in package.submodule_search_locations or ():
            if Path(folder, "torch").is_dir():
                raise GaudiModeError(
                    f"Intel's own habana_frameworks is installed in {folder}, and Gaudi mode would take its name; "
                    "use an environment without it"
                )


def _with_folder(variable: str, folder: str) -> str:
    folders = os.environ[variable].split(os.pathsep) if os.environ.get(variable) else []
    return os.pathsep.join(folders if folder in folders else [*folders, folder])


def child_variables() -> dict[str, str]:
    """What a child process needs in order to be in Gaudi mode too."""
    variables = {"PYTHONPATH": _with_folder("PYTHONPATH", SITE)}
    # optimum-habana asks whichever `pip` it finds for the version of Intel's package, and fails without an answer.
    if not shutil.which("pip"):
        variables["PATH"] = _with_folder("PATH", _STAND_IN_PIP)
    return variables


def environment_switch() -> Path:
    """The file whose presence puts every program of this Python environment in Gaudi mode."""
    return Path(sysconfig.get_path("purelib"), "hpex_hidet_gaudi.pth")
