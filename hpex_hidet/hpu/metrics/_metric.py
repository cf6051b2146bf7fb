"""A metric is a window on counts that only grow, and a way of presenting what the window saw."""

from collections import Counter
from collections.abc import Callable
from typing import Any, NamedTuple

from hpex_hidet._runtime import card, events, ledger, settings
from hpex_hidet.hpu import _backends

Statistics = list[tuple[str, Any]]


def _column(counts: ledger.Counts, column: ledger.Column) -> dict[str, int]:
    return {name: count for (kind, name), count in counts.items() if kind == column}


def _compilations(counts: ledger.Counts) -> Statistics:
    number, times = sum(_column(counts, "compilations").values()), _column(counts, "microseconds")
    total = sum(times.values())
    details = [("recipe", list(times.items()))] if settings.gaudi_flag("PT_HPU_METRICS_GC_DETAILS") else []
    return [("TotalNumber", number), ("TotalTime", total), ("AvgTime", total / number if number else 0), *details]


def _fallbacks(counts: ledger.Counts) -> Statistics:
    ops = _column(counts, "fallbacks")
    return [("TotalNumber", sum(ops.values())), ("FallbackOps", ops)]


def _recipe_cache(counts: ledger.Counts) -> Statistics:
    hits, misses = _column(counts, "hits"), _column(counts, "compilations")
    totals = sum(hits.values()), sum(misses.values())
    return [("TotalHit", totals[0]), ("RecipeHit", hits), ("TotalMiss", totals[1]), ("RecipeMiss", misses)]


def _read_defragmentations() -> Counter[str]:
    return Counter(_backends.current().defragmentations()._asdict() if card.is_open else {})


def _defragmentations(counts: Counter[str]) -> Statistics:
    """Torch's allocator does not time them."""
    tried, failed = counts["tried"], counts["failed"]
    return [("TotalNumber", tried), ("TotalSuccessful", max(0, tried - failed)), ("AvgTime", 0), ("MaxTime", 0)]


class Kind(NamedTuple):
    read: Callable[[], Counter[Any]]
    present: Callable[[Counter[Any]], Statistics]
    columns: tuple[ledger.Column, ...]
    """Those whose change is a change of the metric."""


_KINDS = {
    "graph_compilation": Kind(ledger.read, _compilations, ("compilations",)),
    "cpu_fallback": Kind(ledger.read, _fallbacks, ("fallbacks",)),
    "memory_defragmentation": Kind(_read_defragmentations, _defragmentations, ()),
    "recipe_cache": Kind(ledger.read, _recipe_cache, ("compilations", "hits")),
}


class Metric:
    """Counts from the start of the process or its last `reset`, but not between a `stop` and a `start`."""

    def __init__(self, name: str) -> None:
        self._name, self._kind = name, _KINDS[name]
        self._kept = Counter[Any]()
        self._opened_at: Counter[Any] | None = Counter()

    def _counts(self) -> Counter[Any]:
        return self._kept if self._opened_at is None else self._kept + (self._kind.read() - self._opened_at)

    def name(self) -> str:
        return self._name

    def stats(self) -> Statistics:
        return self._kind.present(self._counts())

    def reset(self) -> None:
        self._kept = Counter()
        if self._opened_at is not None:
            self._opened_at = self._kind.read()

    def start(self) -> None:
        if self._opened_at is None:
            self._opened_at = self._kind.read()

    def stop(self) -> None:
        self._kept, self._opened_at = self._counts(), None

    def __repr__(self) -> str:
        return f"<metric {self._name}: {dict(self.stats())}>"


_GLOBAL = {name: Metric(name) for name in _KINDS}


def global_metrics() -> dict[str, Metric]:
    counts_launches = events.count_launches_if_asked()
    return {name: metric for name, metric in _GLOBAL.items() if name != "recipe_cache" or counts_launches}


def changed_by(column: ledger.Column) -> list[Metric]:
    """The global metrics that are counting `column` now."""
    metrics = global_metrics().values()
    return [metric for metric in metrics if column in metric._kind.columns and metric._opened_at is not None]
