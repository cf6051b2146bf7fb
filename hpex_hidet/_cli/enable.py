"""Turn Gaudi mode on for every program in this virtual environment."""

import argparse
import os
import sys
from pathlib import Path

from hpex_hidet._cli.errors import UsageError
from hpex_hidet.gaudi import _paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    if sys.prefix == sys.base_prefix and not Path(sys.prefix, "conda-meta").is_dir():
        raise UsageError(f"expected a virtual or conda environment, got the Python in {sys.prefix}; use `run` there")
    _paths.refuse_beside_intels_package()
    switch = _paths.environment_switch()
    try:
        switch.write_bytes(os.fsencode(_paths.SITE) + b"\n")
    except OSError as error:
        raise UsageError(f"cannot write {switch}: {error.strerror}") from None
    print(f"Gaudi mode is on in {sys.prefix}, until `hpex-hidet disable`.")
    return 0
