"""Charts of times. They need matplotlib, which is imported only here."""

from collections.abc import Mapping, Sequence
from typing import Any

from hpex_hidet._bench.report import time_text

_WIDTH_INCHES, _BAR_INCHES = 7.5, 0.3


def _axes(given: Any, height: float) -> Any:
    if given is not None:
        return given
    try:
        from matplotlib import pyplot
    except ImportError as error:
        raise ImportError("plots need matplotlib: `pip install matplotlib`") from error
    axes = pyplot.subplots(figsize=(_WIDTH_INCHES, height), layout="constrained")[1]
    axes.spines[["top", "right"]].set_visible(False)
    return axes


def _plain(text: object) -> str:
    return str(text).replace("$", r"\$")  # or matplotlib would read it as maths


def bars(groups: Sequence[str], series: Mapping[str, Sequence[float]], given: Any = None) -> Any:
    """A bar of each series for each group, as a share of the group's first. Each bar is labelled with its seconds."""
    axes = _axes(given, 1.2 + _BAR_INCHES * len(groups) * (len(series) + 0.5))
    firsts, step = next(iter(series.values())), 1 / (len(series) + 0.6)
    drawn = []
    for number, seconds in enumerate(series.values()):
        places = [group + (number - (len(series) - 1) / 2) * step for group in range(len(groups))]
        drawn.append(axes.barh(places, [time / first for time, first in zip(seconds, firsts, strict=True)], step))
        axes.bar_label(drawn[-1], [time_text(time) for time in seconds], padding=3, fontsize="small")
    axes.set_yticks(range(len(groups)), map(_plain, groups))
    axes.yaxis.set_inverted(True)
    axes.margins(x=0.12)
    axes.set_xlabel(f"Time relative to {_plain(next(iter(series)))} (shorter is better)")
    axes.legend(drawn, map(_plain, series), loc="lower left", bbox_to_anchor=(0, 1), ncols=4, frameon=False)
    return axes


def lines(sizes: Sequence[float], series: Mapping[str, Sequence[float]], given: Any = None) -> Any:
    """Seconds against size, with both axes logarithmic."""
    axes = _axes(given, 4)
    drawn = [axes.loglog(sizes, seconds, marker="o")[0] for seconds in series.values()]
    low, high = axes.get_ylim()
    axes.yaxis.set_major_formatter(lambda seconds, _: time_text(seconds))
    axes.yaxis.set_minor_formatter(lambda seconds, _: time_text(seconds) if high < 10 * low else "")
    axes.set_xticks(sizes, [f"{size:,}" for size in sizes])
    axes.set_xticks([], minor=True)
    axes.set_ylabel("Time (lower is better)")
    axes.grid(alpha=0.3)
    axes.legend(drawn, map(_plain, series), frameon=False)
    return axes
