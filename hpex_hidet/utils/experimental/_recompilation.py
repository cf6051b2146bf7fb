"""Finding which of a model's modules meet new shapes, and which of those need new programs."""

import csv
import os
from collections.abc import Hashable, Iterable, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

from torch import nn

from hpex_hidet._runtime import ledger
from hpex_hidet.hpu._arguments import check_module
from hpex_hidet.utils.experimental._shapes import shapes_in


class _Novelty(NamedTuple):
    """A call in which something was new."""

    step: int
    module: str
    kind: str
    new_input: bool
    new_output: bool
    new_programs: int

    @property
    def comment(self) -> str:
        if self.new_input:
            return "new input shape" + (", which needed a new program" if self.new_programs else "")
        return "dynamic op: a known input shape gave a new output shape" if self.new_output else "new dtype or flags"


def _programs_so_far() -> int:
    """Loads and not compilations, so that the report is the same whatever the disk cache holds."""
    return sum(count for (column, _), count in ledger.read().items() if column == "loads")


def _write_csv(path: Path, rows: Iterable[Sequence[object]]) -> None:
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w", newline="") as file:
        csv.writer(file).writerows(rows)


@dataclass
class _Report:
    csv_out: str | os.PathLike[str]
    step: int = 0
    novelties: list[_Novelty] = field(default_factory=list)

    def count_step(self, *_: object) -> None:
        self.step += 1

    def analyse(self) -> None:
        """Prints the summary, and writes each call to `<csv_out>_1.csv` and each module's totals to `_2.csv`."""
        from tabulate import tabulate

        totals: dict[str, list[int]] = {}
        for call in self.novelties:
            figures = call.new_input, call.new_output, call.new_programs
            totals[call.module] = [a + b for a, b in zip(totals.get(call.module, (0, 0, 0)), figures, strict=True)]
        by_module = sorted(
            ([name, *figures] for name, figures in totals.items()), key=lambda row: row[1:], reverse=True
        )
        module_header = "Module", "Input shapes", "Output shapes", "New programs"
        call_header = "Step", "Module", "Class", "New input", "New output", "New programs", "Comment"
        _write_csv(Path(f"{self.csv_out}_1.csv"), [call_header, *((*call, call.comment) for call in self.novelties)])
        _write_csv(Path(f"{self.csv_out}_2.csv"), [module_header, *by_module])
        print(tabulate(by_module, module_header))


@dataclass
class _Watcher:
    """The hooks of one module."""

    name: str
    report: _Report
    inputs: set[Hashable] = field(default_factory=set)
    outputs: set[Hashable] = field(default_factory=set)
    programs_before: int = 0

    def before(self, *_: object) -> None:
        self.programs_before = _programs_so_far()

    def after(self, module: nn.Module, args: Any, kwargs: Any, output: Any) -> None:
        given, returned = shapes_in((args, kwargs)), shapes_in(output)
        news = given not in self.inputs, returned not in self.outputs, _programs_so_far() - self.programs_before
        self.inputs.add(given)
        self.outputs.add(returned)
        if any(news):
            self.report.novelties.append(_Novelty(self.report.step, self.name, type(module).__name__, *news))


def detect_recompilation_auto_model(
    model: nn.Module, mdlname: str = "Net", waittime: float = 1, csv_out: str | os.PathLike[str] = "out"
) -> nn.Module:
    """Watches every module's calls, and returns the model with a method `analyse_dynamicity()` that reports on them.

    `waittime` has no meaning here: a program is compiled before the call that needs it returns.
    """
    check_module("model", model)
    report = _Report(csv_out)
    for name, module in model.named_modules():
        watcher = _Watcher("/".join([mdlname, *filter(None, name.split("."))]), report)
        module.register_forward_pre_hook(watcher.before)
        module.register_forward_hook(watcher.after, with_kwargs=True)
    model.register_forward_hook(report.count_step)
    model.analyse_dynamicity = report.analyse  # type: ignore[assignment]
    return model
