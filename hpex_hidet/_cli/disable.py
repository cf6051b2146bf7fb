"""Undo `enable`."""

import argparse
import sys

from hpex_hidet._cli.errors import UsageError
from hpex_hidet.gaudi import _paths


def add_arguments(parser: argparse.ArgumentParser) -> None:
    pass


def run(arguments: argparse.Namespace) -> int:
    switch = _paths.environment_switch()
    try:
        switch.unlink(missing_ok=True)
    except OSError as error:
        raise UsageError(f"cannot remove {switch}: {error.strerror}") from None
    print(f"Gaudi mode is off in {sys.prefix}.")
    return 0
