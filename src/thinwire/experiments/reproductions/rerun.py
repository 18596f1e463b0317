"""What the parts of a reproduction share: their data, their size, and where their findings go."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

import numpy as np

from thinwire.experiments import plots
from thinwire.experiments.output import count, size, write_csv
from thinwire.experiments.reproductions import datasets
from thinwire.experiments.tracing import Trace, median_trace
from thinwire.selection.images import save_figure

T = TypeVar("T")
FROM_START = r"$(F - F^*)\,/\,(F(0) - F^*)$"
COST_COLUMNS = ["problem", "method", "step factor", "iterations", "rounds", "bytes per link", "last error"]


class Claim(NamedTuple):
    text: str
    measured: str
    verdict: str  # "yes", "no", or "?" if the runs were too short to tell


@dataclass
class Rerun:
    paper: str
    out: Path
    data: Path | None
    quick: bool
    announce: Callable[[str], None]
    claims: list[Claim] = field(default_factory=list)
    tables: dict[str, list[list[str]]] = field(default_factory=dict)
    skipped: list[str] = field(default_factory=list)

    def sized(self, full: T, quick: T) -> T:
        return quick if self.quick else full

    def path(self, name: str) -> Path:
        return self.out / f"{self.paper}-{name}"

    def libsvm_file(self, name: str) -> Path | None:
        """The data set's file; if it is absent, a note on how to get it."""
        path = datasets.find_libsvm(self.data, name)
        if path is None:
            self.skipped.append(f"{name}: download {datasets.LIBSVM_SITE}{name} into a folder, and name that in --data")
        return path

    def claim(self, text: str, measured: str, holds: bool | np.bool_ | None) -> None:
        self.claims.append(Claim(text, measured, "?" if holds is None else "yes" if holds else "no"))

    def claim_cheaper(self, text: str, cost: str, pairs: Mapping[str, tuple[Trace, Trace]], by: float = 1.0) -> None:
        """That in each pair the second run costs over `by` times as much as the first, to reach the target."""
        words, verdicts = [], []
        for name, (ours, theirs) in pairs.items():
            mine, other = getattr(ours.to_target, cost), getattr(theirs.to_target, cost)
            if mine < math.inf:
                ratio = min(other, getattr(theirs.total, cost)) / mine
                words.append(f"{name} {'over ' * (other == math.inf)}{ratio:.3g}")
                verdicts.append(ratio > by or (False if other < math.inf else None))
            else:
                words.append(f"{name}: {'neither' if other == math.inf else 'only the other'} met the target")
                verdicts.append(False if other <= by * getattr(ours.total, cost) else None)
        holds = False if False in verdicts else None if None in verdicts else True
        noun = {"steps": "iterations"}.get(cost, cost)
        self.claim(text, f"the other's {noun}, as a multiple: {'; '.join(words)}", holds)

    def table(self, name: str, rows: list[list[str]]) -> None:
        self.tables[name] = rows
        write_csv(self.path(f"{name}.csv"), rows)

    def cost_table(self, name: str, problems: Mapping[str, Mapping[str, Sequence[Trace]]]) -> None:
        """What each method's median run spent to meet the target."""
        rows = [COST_COLUMNS]
        for problem, traces in problems.items():
            for label, runs in traces.items():
                run = median_trace(runs)
                cost, factor = run.to_target, f"{getattr(run.method, 'step_factor', 1):.3g}"
                factor += " (edge)" * any(each.at_edge for each in runs)
                error = f"{run.late_error(0 if cost.rounds < math.inf else 0.25):.1e}"
                rows.append([problem, label, factor, count(cost.steps), count(cost.rounds), size(cost.bytes), error])
        self.table(name, rows)

    def figure(self, name: str, figure: Any) -> None:
        plots.finish(figure)
        for kind in ("png", "pdf"):
            save_figure(figure, self.path(f"{name}.{kind}"), dpi=110)


def slope(x: Any, y: Any) -> float:
    """The exponent of the power law that fits the finite, positive points best; NaN with fewer than two."""
    x, y = np.array(x, np.float64), np.array(y, np.float64)
    kept = np.isfinite(y) & (y > 0)
    return float(np.polyfit(np.log(x[kept]), np.log(y[kept]), 1)[0]) if kept.sum() > 1 else math.nan
