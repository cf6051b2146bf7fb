"""Torch calls this as it is imported. An exception here would break every `import torch`, so none gets out."""

import importlib
import os
import sys


def autoload() -> None:
    if os.environ.get("PT_HPU_AUTOLOAD", "").strip().lower() in ("0", "false"):
        return
    try:
        importlib.import_module("habana_frameworks.torch")
    except Exception as error:  # not a warning, which `-W error` would raise
        print(f"hpex-hidet: Gaudi mode did not start in {sys.executable}: {error!r}", file=sys.stderr)
