"""The dumps that `PT_HPU_METRICS_FILE` asks for, with no change to the program."""

import atexit
import os
from collections.abc import Callable

from hpex_hidet._runtime import card, ledger
from hpex_hidet.hpu.metrics import _metric
from hpex_hidet.hpu.metrics.saver import MetricDumpFormat, MetricDumpTrigger, _MetricsFile

after_each_step: list[Callable[[], None]] = []
"""What `mark_step` calls."""


def _setting(suffix: str, default: str = "") -> tuple[str, str]:
    """The name of the variable that is set, and its value."""
    names = f"PT_HPU_METRICS_{suffix}", f"HABANA_PT_METRICS_{suffix}"
    return next(((name, os.environ[name]) for name in names if os.environ.get(name)), (names[0], default))


def _triggers() -> set[MetricDumpTrigger]:
    variable, listed = _setting("DUMP_TRIGGERS", MetricDumpTrigger.process_exit)
    return {MetricDumpTrigger._parse(f"each entry of {variable}", word) for word in listed.split(",") if word.strip()}


def start() -> None:
    """Reads the variables. A mistake in them is raised now, and not when the program has run its course."""
    _, name = _setting("FILE")
    if not name:
        return
    triggers = _triggers()
    file = _MetricsFile(name, MetricDumpFormat._parse(*_setting("FILE_FORMAT", MetricDumpFormat.json)))
    os.register_at_fork(after_in_child=file._forget)

    def dump_all(trigger: MetricDumpTrigger) -> None:
        if card.is_open or ledger.read():
            file.dump(_metric.global_metrics().values(), trigger)

    if MetricDumpTrigger.process_exit in triggers:
        atexit.register(dump_all, MetricDumpTrigger.process_exit)
    if MetricDumpTrigger.mark_step in triggers:
        after_each_step.append(lambda: dump_all(MetricDumpTrigger.mark_step))
    if MetricDumpTrigger.metric_change in triggers:
        ledger.watchers.append(lambda column: file.dump(_metric.changed_by(column), MetricDumpTrigger.metric_change))
