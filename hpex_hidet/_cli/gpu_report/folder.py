"""The report's five files. Each is rewritten as outcomes come, so a run that is cut short keeps what it found."""

import json
import threading
from collections import Counter
from pathlib import Path

from hpex_hidet._bench import report
from hpex_hidet._bench.isolation import Outcome
from hpex_hidet._bench.machine import About
from hpex_hidet._bench.result import Result
from hpex_hidet._cli.gpu_report import steps

REHEARSAL = "This is a rehearsal in the emulator. Nothing ran on a GPU, and no time here is a measurement."
_LISTED_IN_FULL = (steps.LAUNCHES, steps.INSTRUCTIONS, steps.INTEGRATION, steps.SHIM)
_UNKNOWN = About(hardware={"gpu": "unknown"}, versions={"hpex-hidet": "unknown"}, method="")


class Folder:
    def __init__(self, path: Path, is_rehearsal: bool) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path, self._is_rehearsal = path, is_rehearsal
        self.outcomes: dict[str, dict[str, Outcome]] = {}
        self._lock = threading.Lock()
        self._write_files()

    def add(self, section: str, outcome: Outcome) -> None:
        with self._lock:
            self.outcomes.setdefault(section, {})[outcome.label] = outcome
            self._write_files()

    def _section(self, name: str) -> list[Outcome]:
        return list(self.outcomes.get(name, {}).values())

    def _judged(self) -> dict[str, list[Outcome]]:
        """Compiling ahead only saves time. A case that is really broken fails again when it is timed."""
        return {name: self._section(name) for name in self.outcomes if name != steps.COMPILE_AHEAD}

    @property
    def all_is_well(self) -> bool:
        return all(outcome.is_good for outcomes in self._judged().values() for outcome in outcomes)

    def _about(self) -> About:
        versions = self.outcomes.get(steps.MACHINE, {}).get("versions")
        about: About = versions.data if versions and versions.data else _UNKNOWN
        return {**about, "method": REHEARSAL} if self._is_rehearsal else about

    def _results(self) -> list[Result]:
        """A case that crashed or was not reached keeps its row, so that no mean is taken without it."""
        results: list[Result] = []
        for outcome in self._section(steps.BENCHMARKS):
            group, _, label = outcome.label.partition(": ")
            missing = Result(group, label or group, failure=f"{outcome.status}, {outcome.detail}")
            results += outcome.data or ([] if outcome.is_good else [missing])
        return results

    def _checks(self) -> list[str]:
        counts, rows = [], []
        for name, outcomes in self._judged().items():
            statuses = Counter(outcome.status for outcome in outcomes)
            counts.append((name, ", ".join(f"{count} {status}" for status, count in statuses.items())))
            listed = [o for o in outcomes if name in _LISTED_IN_FULL or o.status in ("failed", "crashed", "hung")]
            rows += [(name, outcome.label, outcome.status, outcome.detail) for outcome in listed]
        details = report.markdown_table(["Section", "Check", "Result", "Detail"], sorted(rows))
        return [details, report.markdown_table(["Section", "Results"], counts)]

    def markdown(self) -> str:
        info = self.outcomes.get(steps.MACHINE, {}).get("info")
        parts = [
            "# GPU report",
            REHEARSAL if self._is_rehearsal else "",
            f"```\n{info.data}\n```" if info and info.data else "",
            "## Checks",
            *self._checks(),
            "## Benchmarks",
            report.heading(self._about()),
            report.tables(self._results()),
        ]
        return "\n\n".join(filter(None, parts)) + "\n"

    def _write_files(self) -> None:
        checks = [
            {"section": name, "label": o.label, "status": o.status, "detail": o.detail, "seconds": round(o.seconds, 2)}
            for name in self.outcomes
            for o in self._section(name)
        ]
        probes = {outcome.label: outcome.data for outcome in self._section(steps.INSTRUCTIONS)}
        files = {
            "report.md": self.markdown(),
            "checks.json": json.dumps({"rehearsal": self._is_rehearsal, "checks": checks}, indent=1),
            "probes.json": json.dumps({"rehearsal": self._is_rehearsal, "probes": probes}),
            "bench.json": report.as_json(self._about(), self._results()),
        }
        for name, text in files.items():
            draft = self.path / f"{name}.draft"
            draft.write_text(text, encoding="utf-8")
            draft.replace(self.path / name)
