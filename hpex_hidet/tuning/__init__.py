"""Finding the fastest schedule of each kernel for your shapes and your device, and looking inside a call."""

from hpex_hidet.tuning._autotune import autotune, tune
from hpex_hidet.tuning._benchmark import benchmark
from hpex_hidet.tuning._forcing import force
from hpex_hidet.tuning._inspection import inspect
from hpex_hidet.tuning._report import Report
from hpex_hidet.tuning._store import export_results, import_results

__all__ = ["Report", "autotune", "benchmark", "export_results", "force", "import_results", "inspect", "tune"]
