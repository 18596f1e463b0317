"""What a site is asked, in plain words, and the limits that it sets on any job."""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from itertools import combinations
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.text import comma_separated, listed, printable
from thinwire.data import Rows
from thinwire.data.cells import name_key
from thinwire.data.rows import Layout
from thinwire.network.remote.identity import Peer
from thinwire.settings import Settings
from thinwire.sites.request import Request

Names = str | Sequence[str]
SHOWN_COLUMNS = 60


class Refusal(InputError):
    """A site does not agree to a job."""


class UnmaskedRefusal(Refusal):
    """It would, if the sums were masked."""


@dataclass(frozen=True)
class Analysis:
    """A model or a table, as it bears on one site."""

    name: str  # empty where a job has only one
    rows: Rows  # those that it uses
    columns: Sequence[str]
    where: str | None
    statistics: str  # what leaves, in words
    subject: str  # what is computed from it
    settings: Settings | None = None  # of a model
    folds: int = 0
    reveals: str | None = None  # what it shows of this site alone

    @property
    def title(self) -> str:
        return repr(self.name) if self.name else "the model"


@dataclass(frozen=True)
class Limits:
    """Which jobs a site takes at all."""

    plan: Request | None = None
    columns: Sequence[str] | None = None
    allow_unmasked: bool = False
    sites: Mapping[str, str] = field(default_factory=dict)  # each one's fingerprint, or nothing

    @classmethod
    def of(cls, plan: Any, columns: Names | None, allow_unmasked: bool, sites: Names | None, own: str) -> "Limits":
        """From the arguments of `join`, at the site whose name is `own`."""
        keys = {name.strip(): key.strip() for name, _, key in (each.partition("=") for each in _items(sites or ()))}
        request = plan and Request.make({}, False, 1, plan)
        return cls(request, None if columns is None else _items(columns), allow_unmasked, keys and {own: ""} | keys)

    def check_request(self, request: Request) -> None:
        own, asked = self.plan.study if self.plan else None, request.study
        if own is not None and asked is None:
            raise Refusal("the coordinator asks for a single model, and this site runs only its --plan")
        if own is not None and asked is not None and asked.text != own.text:
            changed = "; ".join(map(printable, own.differences(asked)[:8]))
            raise Refusal(f"the coordinator's plan is not this site's --plan: {changed}")
        if self.sites and request.sites not in (len(self.sites), sorted(self.sites)):
            raise Refusal(f"the coordinator asks {_sites(request)}, and not those of --sites")
        if not (request.is_masked or request.count == 1 or self.allow_unmasked):
            raise UnmaskedRefusal(
                "the coordinator would read this site's own sums, for the job is not masked: it uses another method "
                "than auto, --cv sites or --no-masked. If that is acceptable, join with --allow-unmasked"
            )

    def check_columns(self, analyses: Iterable[Analysis]) -> None:
        allowed = set(map(name_key, self.columns or ()))
        for each in analyses if self.columns is not None else ():
            if each.rows.layout is not Layout.TABLE:
                raise Refusal(f"--allow-columns needs named columns, and {each.rows.name} is {each.rows.layout.family}")
            if others := [name for name in each.columns if name_key(name) not in allowed]:
                raise Refusal(f"{each.title} would use {listed(others)}, which --allow-columns does not list")

    def check_sites(self, request: Request, nodes: int, peers: Sequence[Peer]) -> None:
        """The sites whose keys make the masks must be those that the site was told of, and has approved."""
        names = [peer.name for peer in peers]
        if nodes - 1 != request.count or (peers and request.sites not in (len(names), names)):
            raise Refusal(f"the coordinator asked {_sites(request)}, but has started with {listed(names) or nodes - 1}")
        if self.sites and names != sorted(self.sites):
            raise Refusal(f"the coordinator has started with {listed(names)}, and not with those of --sites")
        for peer in peers:
            if self.sites.get(peer.name, "").lower() not in ("", peer.fingerprint):
                raise Refusal(
                    f"the key of site {peer.name} has the fingerprint {peer.fingerprint}, not that of --sites"
                )


def describe(request: Request, analyses: Sequence[Analysis], coordinator: str | None) -> list[str]:
    """Who asks, for which columns and rows, and what will leave. Without a `coordinator`, only the last two."""
    lines = [f"Who asks: {coordinator}.", f"Who is asked: {_sites(request)}."] if coordinator else []
    if request.study is not None:
        lines.append(f"The study: {request.study.title or 'it has no title'}.")
    for each in analyses:
        rows = each.rows
        columns = (
            listed(each.columns, SHOWN_COLUMNS) if each.columns else f"all {rows.width:,} features, and the target"
        )
        left_out = [f"{rows.excluded:,} by that condition"] * bool(rows.excluded)
        left_out += [f"{rows.dropped:,} with missing cells"] * bool(rows.dropped)
        which = f" where {each.where}" * bool(each.where) + f" (left out: {', '.join(left_out)})" * bool(left_out)
        lines += [f"{each.title[0].upper()}{each.title[1:]}: {each.subject}", f"  columns: {columns}"]
        lines += [f"  rows: {len(rows):,} of {rows.name}{which}", f"  what leaves: {each.statistics}"]
    return list(map(printable, [*lines, *_seen(request, analyses)]))


def cautions(analyses: Sequence[Analysis], earlier: Iterable[tuple[str, int]], least: int) -> list[str]:
    """Where two sums differ by fewer than `least` rows of this site. `earlier` are dates and counts of other jobs."""
    found, so = [], "so the difference of their sums can describe those people, unless other sites have such rows too"
    alike: dict[bytes, list[Analysis]] = {}
    for each in analyses:
        alike.setdefault(each.rows.positions().tobytes(), []).append(each)
    positions = {", ".join(each.title for each in group): group[0].rows.positions() for group in alike.values()}
    for (first, own), (second, others) in combinations(positions.items(), 2):
        if 0 < (count := len(np.setxor1d(own, others, assume_unique=True))) < least:
            found.append(f"the rows of {first} and those of {second} differ by only {count} here, {so}")
    near = {(abs(len(own) - count), title, date) for date, count in set(earlier) for title, own in positions.items()}
    for difference, title, date in sorted(each for each in near if 0 < each[0] < least)[: len(positions)]:
        found.append(
            f"{title} has only {difference} rows more or fewer than an analysis that was approved on {date}, {so}"
        )
    if narrow := [each.title for each in analyses if 0 < each.rows.excluded < least]:
        found.append(
            f"`where` leaves fewer than {least} rows here out of {', '.join(narrow)}, so any analysis of all rows, in "
            "this job or another, can be compared with that to describe those people"
        )
    return list(map(printable, found))


def _seen(request: Request, analyses: Sequence[Analysis]) -> Iterator[str]:
    if request.count == 1:
        yield "This is the only site, so there is nothing to mask: the coordinator reads this site's own sums."
    elif not request.is_masked:
        yield "The sums are not masked: the coordinator reads this site's own counts, moments, gradients and Hessians."
    else:
        yield "All sums and counts are masked: the coordinator reads only their totals over all sites."
        own = [
            "the names of these columns, and which of them are empty",
            "undeclared levels and labels that are common here",
        ]
        own += [f"in {each.title}, {each.reveals}" for each in analyses if each.reveals]
        own += [
            f"its intercept in {each.title}, and the sums behind it"
            for each in analyses
            if each.settings is not None and each.settings.site_intercepts
        ]
        yield f"Of this site alone it reads: {'; '.join(own)}; and, with checkpoints, a digest of the rows."
        if request.count == 2:
            yield "With only two sites, each can work out the other's part of any total that it is told."


def _items(names: Names) -> list[str]:
    return comma_separated(names) if isinstance(names, str) else list(names)


def _sites(request: Request) -> str:
    names = "" if isinstance(request.sites, int) else f" ({', '.join(request.sites)})"
    return printable(f"{request.count} site{'s' * (request.count > 1)}{names}")
