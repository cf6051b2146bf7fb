"""Results as Markdown and as JSON."""

import dataclasses
import json
import statistics
from collections.abc import Iterable, Mapping, Sequence

from tabulate import tabulate

from hpex_hidet._bench.machine import About
from hpex_hidet._bench.result import Result, Timing

FORMAT_VERSION = 1


def markdown_table(headers: Sequence[str], rows: Iterable[Sequence[object]]) -> str:
    cells = [[str(cell).replace("|", r"\|") for cell in row] for row in rows]
    return tabulate(cells, headers, tablefmt="github", disable_numparse=True)


def heading(about: About) -> str:
    return (
        f"Hardware: {'; '.join(about['hardware'].values())}.\n"
        f"Versions: {', '.join(f'{name} {version}' for name, version in about['versions'].items())}.\n\n"
        "Times are medians, with half the interquartile range. Ratio is the fastest peer's time over ours.\n"
        f"{about['method']}"
    )


def time_text(seconds: float) -> str:
    scale, unit = next(((s, u) for s, u in ((1e6, "µs"), (1e3, "ms")) if seconds * s < 999.5), (1, "s"))
    return f"{f'{seconds * scale:#.3g}'.rstrip('.')} {unit}"


def _time(timing: Timing | None) -> str:
    return "-" if timing is None else f"{time_text(timing.median)} ±{timing.spread:.0%}"


def _ratio(ratio: float | None) -> str:
    return "-" if ratio is None else f"{ratio:.2f}x"


def _share(result: Result) -> str:
    if result.limit is None:
        return "-"
    limit = result.limit
    return f"{result.share_of_limit:.0%} of {limit.name} at {limit.rate / 1e9:,.0f} G{limit.unit}/s"


def _geometric_mean(values: Sequence[float | None]) -> float | None:
    """None if any case lacks a figure: a mean of the others would flatter us."""
    known = [value for value in values if value is not None]
    return statistics.geometric_mean(known) if len(known) == len(values) else None


def _notes(results: Sequence[Result]) -> list[str]:
    notes = [f"- FAILED, {result.label}: {result.failure}" for result in results if result.failure]
    for peer, reason in dict.fromkeys(item for result in results for item in result.left_out.items()):
        labels = [result.label for result in results if result.left_out.get(peer) == reason]
        cases = "every case" if len(labels) == len(results) else "; ".join(labels)
        notes.append(f"- {peer} is left out of {cases}: {reason}")
    return notes


def _table(group: str, results: Sequence[Result]) -> str:
    peers = list(dict.fromkeys(peer for result in results for peer in result.peers))
    rows = [
        [
            result.label,
            "FAILED" if result.failure else _time(result.ours),
            *(_time(result.peers.get(peer)) for peer in peers),
            _ratio(result.ratio),
            _share(result),
        ]
        for result in results
    ]
    ratio = _geometric_mean([result.ratio for result in results])
    share = _geometric_mean([result.share_of_limit for result in results])
    rows.append(["**Geometric mean**", "", *[""] * len(peers), _ratio(ratio), "-" if share is None else f"{share:.0%}"])
    headers = ["Case", "Ours", *peers, "Ratio", "Share of limit"]
    if not any(result.limit for result in results):
        headers, rows = headers[:-1], [row[:-1] for row in rows]
    return "\n\n".join(filter(None, [f"### {group}", markdown_table(headers, rows), "\n".join(_notes(results))]))


def tables(results: Sequence[Result]) -> str:
    groups = dict.fromkeys(result.group for result in results)
    return "\n\n".join(_table(group, [result for result in results if result.group == group]) for group in groups)


def summary(by_op: Mapping[str, Sequence[Result]]) -> str:
    """Each op counts once, however many cases it has."""
    means = {op: _geometric_mean([result.ratio for result in results]) for op, results in by_op.items()}
    rows = []
    for op, results in by_op.items():
        worst = min(results, key=lambda result: result.ratio or 0)
        rows.append([op, _ratio(means[op]), f"{_ratio(worst.ratio)}, {worst.group}: {worst.label}"])
    rows.append(["**Geometric mean**", _ratio(_geometric_mean([*means.values()])), ""])
    return f"### Summary\n\n{markdown_table(['Op', 'Ratio', 'Worst case'], rows)}"


def as_json(about: About, results: Sequence[Result]) -> str:
    cases = [
        {**dataclasses.asdict(result), "ratio": result.ratio, "share_of_limit": result.share_of_limit}
        for result in results
    ]
    return json.dumps({"format": FORMAT_VERSION, **about, "results": cases}, indent=1) + "\n"
