"""What a study returns."""

from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thinwire._utils.storage import AnyPath
from thinwire._utils.text import byte_size, listed
from thinwire.results.result import Result
from thinwire.results.tables import Section, Summarised
from thinwire.study.parts import Part
from thinwire.study.plan import Plan
from thinwire.study.records import Balance, Curves, Description, Performance, SiteEstimates
from thinwire.study.report import write_report

KINDS = ("tables", "curves", "models", "weights", "validations")
FIGURES = ("withheld", "converged", "nodes", "masked", "rounds", "bytes_per_link", "bytes_total", "seconds")


@dataclass(kw_only=True, repr=False)
class StudyResult(Summarised):
    """All that a plan's parts have found, each by its name. It prints as the command's summary.

    Attributes
    ----------
    plan : Plan
    models : dict of Result
    tables, curves, weights, validations : dict
        Each entry prints as a table, and has `to_frame` and `to_json`.
    by_site : dict
        The same, for each model with `by_site`.
    withheld : dict
        For each model whose estimates would give back a small count, the terms that do. The report leaves them out;
        `models` and `to_json` have them.
    sites : int
        The `nodes`, without a coordinator of sites.
    nodes, rounds, bytes_per_link, bytes_total : int
        Of the whole study, whose parts share their rounds.
    masked : bool
        Whether the coordinator saw only totals.
    seconds : float
    """

    plan: Plan
    tables: dict[str, Description]
    curves: dict[str, Curves]
    models: dict[str, Result]
    weights: dict[str, Balance]
    validations: dict[str, Performance]
    by_site: dict[str, SiteEstimates]
    withheld: dict[str, list[str]]
    sites: int
    nodes: int
    masked: bool
    rounds: int
    bytes_per_link: int
    bytes_total: int
    seconds: float

    @property
    def converged(self) -> bool:
        """Whether every model has."""
        return all(model.converged for model in self.models.values())

    @property
    def shortfall(self) -> str:
        """Says which models did not converge, and why."""
        return "; ".join(f"model {name!r} is {own.shortfall}" for name, own in self.models.items() if not own.converged)

    def by_part(self) -> Iterator[tuple[Part, Any]]:
        """Each part of the plan with what it has found."""
        found = {name: own for kind in KINDS for name, own in getattr(self, kind).items()}
        return ((part, found[part.name]) for part in self.plan.parts)

    def report(self, folder: AnyPath) -> Path:
        """Write `report.html`, each table as a CSV file, and each model. Returns the path of the report."""
        return write_report(self, folder)

    def to_json(self) -> dict[str, Any]:
        """What the command prints with ``--json``, as plain values."""
        found = {
            kind: {name: own.to_json() for name, own in getattr(self, kind).items()} for kind in (*KINDS, "by_site")
        }
        return {"title": self.plan.title, **found, **{name: getattr(self, name) for name in FIGURES}}

    def sections(self) -> list[Section]:
        parts: list[Section] = [self.plan.title] * bool(self.plan.title)
        for part, found in self.by_part():
            parts += [f"== {part.title} ==", *found.sections()]
            if terms := self.withheld.get(part.name):
                parts.append(
                    f"Do not publish these figures: those of {listed(terms)} give back a count of fewer than "
                    f"{self.plan.min_cell} rows. The report withholds them; merging levels avoids that."
                )
            parts += self.by_site[part.name].sections() if part.name in self.by_site else []
        sums, size = "masked" if self.masked else "unmasked", byte_size(self.bytes_per_link)
        return [*parts, f"The study took {self.rounds:,} rounds of {sums} sums, and {size} on the busiest link."]
