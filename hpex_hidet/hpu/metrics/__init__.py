"""Counts of compilations, fallbacks, cache hits and defragmentations, under Gaudi's names."""

import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from hpex_hidet.hpu.metrics import _automatic, saver
from hpex_hidet.hpu.metrics._metric import Metric, global_metrics
from hpex_hidet.hpu.metrics.saver import MetricDumpFormat, MetricDumpTrigger

__all__ = [
    "MetricNotFound",
    "metric_global",
    "metric_localcontext",
    "metrics_dump",
    "metrics_global",
    "metrics_localcontext",
    "saver",
]


class MetricNotFound(LookupError):
    def __init__(self, message: str) -> None:
        super().__init__(message)


def metric_global(name: str) -> Metric | None:
    """The metric that counts for the whole process, or None if there is none of that name."""
    return global_metrics().get(name)


@contextmanager
def metric_localcontext(name: str) -> Iterator[Metric]:
    """A metric that counts only during a `with` block, in every thread, and can still be read after it."""
    if name not in (known := global_metrics()):
        hint = " (it needs PT_HPU_ENABLE_CACHE_METRICS=1)" if name == "recipe_cache" else ""
        raise MetricNotFound(f"name must be one of {', '.join(known)}, got {name!r}{hint}")
    metric = Metric(name)
    metric.reset()
    try:
        yield metric
    finally:
        metric.stop()


def metrics_dump(file_name: str | os.PathLike[str], format: str = "json") -> Path | None:
    """Writes the global metrics as "json" or "text", and returns the path.

    A rank gets `-rank<N>` before the extension. An existing file is kept, and the new one ends in `.1`, `.2`...
    """
    if not isinstance(file_name, (str, os.PathLike)):
        raise TypeError(f"file_name must be a path, got {type(file_name).__name__}")
    file = saver._MetricsFile(file_name, MetricDumpFormat._parse("format", format))
    file.dump(global_metrics().values(), MetricDumpTrigger.user)
    return file.path


# The prose of Intel's page spells them so.
metrics_global, metrics_localcontext = metric_global, metric_localcontext

_automatic.start()
