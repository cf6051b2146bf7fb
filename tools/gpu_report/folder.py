"""The report's five files. Each is rewritten as outcomes come, so a run that is cut short keeps what it found."""

import dataclasses
import json
import threading
from collections import Counter
from pathlib import Path
from typing import Any

from hpex_hidet._bench import report
from hpex_hidet._bench.machine import About
from hpex_hidet._bench.result import Limit, Result, Timing
from hpex_hidet._cli.errors import UsageError
from hpex_hidet._runtime.isolation import Outcome
from tools.gpu_report import steps

REHEARSAL = "This is a rehearsal in the emulator. Nothing ran on a GPU, and no time here is a measurement."
_TIMED = (steps.BENCHMARKS, steps.HOPPER_BENCHMARKS)
_TOO_MANY_TO_LIST = (steps.MACHINE, steps.DEFAULTS, steps.OTHERS, steps.SANITIZER, steps.HOPPER_OTHERS, *_TIMED)
_FAULTS = ("failed", "crashed", "hung")
_UNKNOWN = About(hardware={"gpu": "unknown"}, versions={"hpex-hidet": "unknown"}, method="")


def _result(fields: dict[str, Any]) -> Result:
    ours, limit = fields["ours"] and Timing(**fields["ours"]), fields["limit"] and Limit(**fields["limit"])
    peers = {name: Timing(**timing) for name, timing in fields["peers"].items()}
    return dataclasses.replace(Result(**fields), ours=ours, peers=peers, limit=limit)


def _earlier_outcomes(file: Path, is_rehearsal: bool) -> steps.Outcomes:
    outcomes: steps.Outcomes = {}
    try:
        earlier = json.loads(file.read_bytes())
        if earlier["rehearsal"] != is_rehearsal:
            raise UsageError(f"cannot resume from {file}, as only one of the two runs is a rehearsal")
        for check in earlier["checks"]:
            if (section := check.pop("section")) in _TIMED and check["data"]:
                check["data"] = list(map(_result, check["data"]))
            outcomes.setdefault(section, {})[check["label"]] = Outcome(**check)
    except (ValueError, TypeError, KeyError, AttributeError) as error:
        raise UsageError(f"cannot resume from {file}, which is damaged or from an older release: {error}") from None
    return outcomes


class Folder:
    def __init__(self, path: Path, is_rehearsal: bool, resumes: bool = False) -> None:
        path.mkdir(parents=True, exist_ok=True)
        self.path, self._is_rehearsal = path, is_rehearsal
        earlier = path / "checks.json"
        self.outcomes = _earlier_outcomes(earlier, is_rehearsal) if resumes and earlier.exists() else {}
        self._lock = threading.Lock()
        self.write()

    def add(self, section: str, outcome: Outcome, writes: bool = True) -> None:
        with self._lock:
            outcomes = self.outcomes.setdefault(section, {})
            if outcome.status != "not run" or outcome.label not in outcomes:  # or it would hide an earlier failure
                outcomes[outcome.label] = outcome
        if writes:
            self.write()

    def has_passed(self, section: str, label: str) -> bool:
        """A benchmark is compiled ahead until it has been timed, since a later run may have another cache."""
        sections = _TIMED if section == steps.COMPILE_AHEAD else [section]
        found = (self.outcomes.get(name, {}).get(label) for name in sections)
        return any(outcome and outcome.status == "passed" for outcome in found)

    def _section(self, name: str) -> list[Outcome]:
        return list(self.outcomes.get(name, {}).values())

    def _shown(self) -> dict[str, list[Outcome]]:
        """Compiling ahead only saves time. A case that is really broken fails again when it is timed."""
        return {name: self._section(name) for name in self.outcomes if name != steps.COMPILE_AHEAD}

    @property
    def all_is_well(self) -> bool:
        required = (outcomes for name, outcomes in self._shown().items() if name != steps.HIDET)
        return all(outcome.is_good for outcomes in required for outcome in outcomes)

    def _about(self) -> About:
        versions = self.outcomes.get(steps.MACHINE, {}).get("versions")
        about: About = versions.data if versions and versions.data else _UNKNOWN
        return {**about, "method": REHEARSAL} if self._is_rehearsal else about

    def _results(self) -> list[Result]:
        """A case that crashed or was not reached keeps its row, so that no mean is taken without it."""
        results: list[Result] = []
        for outcome in (outcome for name in _TIMED for outcome in self._section(name)):
            group, _, label = outcome.label.partition(": ")
            missing = Result(group, label or group, failure=f"{outcome.status}, {outcome.detail}")
            results += outcome.data or ([] if outcome.is_good else [missing])
        return results

    def _checks(self) -> list[str]:
        counts, rows = [], []
        for name, outcomes in self._shown().items():
            statuses = Counter(outcome.status for outcome in outcomes)
            counts.append((name, ", ".join(f"{count} {status}" for status, count in statuses.items())))
            listed = [o for o in outcomes if name not in _TOO_MANY_TO_LIST or o.status in _FAULTS]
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

    def _checks_as_json(self) -> str:
        """A check to a line."""
        lines = ",\n".join(
            json.dumps({"section": name, **vars(o), "seconds": round(o.seconds, 2)}, default=dataclasses.asdict)
            for name in self.outcomes
            for o in self._section(name)
        )
        return f'{{"rehearsal": {json.dumps(self._is_rehearsal)}, "checks": [\n{lines}\n]}}\n'

    def write(self) -> None:
        with self._lock:
            self._write_files()

    def _write_files(self) -> None:
        probes = {outcome.label: outcome.data for outcome in self._section(steps.INSTRUCTIONS)}
        files = {
            "report.md": self.markdown(),
            "checks.json": self._checks_as_json(),
            "probes.json": json.dumps({"rehearsal": self._is_rehearsal, "probes": probes}),
            "bench.json": report.as_json(self._about(), self._results()),
        }
        for name, text in files.items():
            draft = self.path / f"{name}.draft"
            draft.write_text(text, encoding="utf-8")
            draft.replace(self.path / name)
