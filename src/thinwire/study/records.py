"""What the parts of a study find, other than models. Fields are plain values, and None is suppressed or undefined."""

from collections.abc import Iterator, Sequence
from dataclasses import asdict, dataclass
from typing import Any

import numpy as np
from scipy.special import ndtri

from thinwire._utils.text import listed
from thinwire.results.tables import Section, Summarised, Table, number

HIDDEN = "*"
BALANCED = 0.1  # the usual limit on a standardised difference
OVERALL = "overall"


@dataclass(frozen=True, kw_only=True, repr=False)
class Record(Summarised):
    """Prints as tables. `to_json` and `to_frame` give the figures."""

    def lines(self) -> Table:
        """The figures, unrounded, as they go into a CSV file."""
        raise NotImplementedError

    def to_json(self) -> dict[str, Any]:
        return asdict(self)

    def to_frame(self) -> Any:
        """The figures as a pandas DataFrame."""
        import pandas

        lines = self.lines()
        return pandas.DataFrame(lines.rows, columns=lines.header)


@dataclass(frozen=True, kw_only=True, repr=False)
class OfRows(Record):
    """Counts the rows that were used, those `excluded` by `where`, and those `dropped` for missing cells."""

    rows: int | None
    excluded: int | None
    dropped: int | None


@dataclass(frozen=True, kw_only=True, repr=False)
class Description(OfRows):
    """Table 1. Each list of figures has the one for all rows first, and then one for each of `groups`.

    Attributes
    ----------
    sizes : list of int
    variables : list of dict
        Each has a `name`, its `missing` cells, the standardised mean difference `smd`, and a `kind`. That of "numbers"
        has `known`, `mean`, `sd`, `q1`, `median` and `q3`, and the `decimals` to which suppression has rounded the mean
        and the deviation, if it has. That of "levels" has `counts` and `percents` for each of its `levels`.
    """

    by: str | None
    weights: str | None
    min_cell: int
    groups: list[str]
    sizes: list[int]
    variables: list[dict[str, Any]]

    def sections(self) -> list[Section]:
        rows = [["rows", "", *map(count, self.sizes), ""]]
        for variable in self.variables:
            for at, (label, cells) in enumerate(_cells(variable)):
                difference = "" if at else number(variable["smd"], ".3f")
                rows.append(["" if at else variable["name"], label, *cells, difference])
        header = ["", "", OVERALL, *(f"{self.by} = {group}" for group in self.groups), "SMD"]
        end = len(header) - (not self.groups)
        notes = ["Percentages are of all rows of the group."]
        notes += ["SMD is the standardised mean difference."] * bool(self.groups)
        notes += ["With several groups, it is the mean over their pairs."] * (len(self.groups) > 2)
        notes += [f"All figures but the counts are weighted by {self.weights}."] * bool(self.weights)
        if any(HIDDEN in cell for row in rows for cell in row[2:]):
            notes.append(
                f"{HIDDEN} is suppressed: it rests on fewer than {self.min_cell} rows, or would give such a cell back."
            )
        if self.by and not self.groups:
            notes.append(f"There are no two groups of {self.by} with {self.min_cell} rows or more each.")
        if any(" + " in group for group in self.groups):
            notes.append(f"A group of fewer than {self.min_cell} rows is joined with another.")
        if any("(other)" in own for own in [self.groups, *(each.get("levels", ()) for each in self.variables)]):
            notes.append(
                "(other) holds levels that the plan does not declare, or that no site has enough rows to name."
            )
        return [Table(header[:end], [row[:end] for row in rows], left=2), " ".join(notes)]

    def lines(self) -> Table:
        rows: list[list[Any]] = [["", "", "rows", *self.sizes]]
        for variable in self.variables:
            name = variable["name"]
            for at, level in enumerate(variable.get("levels", ())):
                rows += [
                    [name, level, "count", *variable["counts"][at]],
                    [name, level, "percent", *variable["percents"][at]],
                ]
            figures = ("known", "mean", "sd", "q1", "median", "q3", "missing")
            rows += [[name, "", figure, *variable[figure]] for figure in figures if figure in variable]
            rows += [[name, "", "smd", variable["smd"], *[None] * len(self.groups)]] * bool(self.groups)
        return Table(["variable", "level", "statistic", OVERALL, *(f"{self.by}={each}" for each in self.groups)], rows)


def _cells(variable: dict[str, Any]) -> Iterator[tuple[str, list[str]]]:
    """The lines of one variable in Table 1."""
    if variable["kind"] == "levels":
        for level, counts, percents in zip(variable["levels"], variable["counts"], variable["percents"], strict=True):
            yield level, [HIDDEN if n is None else f"{n:,} ({p:.1f}%)" for n, p in zip(counts, percents, strict=True)]
    else:
        scale = variable["sd"][0] or abs(variable["median"][0] or 1)
        usual, kept = 2 - int(np.floor(np.log10(scale))), variable["decimals"]
        for label, form, names, decimals in (
            ("mean (SD)", "{} ({})", ("mean", "sd"), usual if kept is None else min(usual, kept)),
            ("median [Q1, Q3]", "{} [{}, {}]", ("median", "q1", "q3"), usual),
        ):
            style = f"z,.{max(0, decimals)}f" if 1e-4 < scale < 1e12 else ".3g"
            figures = zip(variable["known"], *(variable[name] for name in names), strict=True)
            yield (
                label,
                [
                    "-"
                    if known == 0
                    else HIDDEN
                    if own[0] is None
                    else form.format(*(number(each, style) for each in own))
                    for known, *own in figures
                ],
            )
    if any(missing != 0 for missing in variable["missing"]):
        yield "missing", list(map(count, variable["missing"]))


@dataclass(frozen=True, kw_only=True, repr=False)
class Curves(OfRows):
    """Kaplan-Meier curves at the `times`, which begin with 0.

    Attributes
    ----------
    curves : list of dict
        Each has its `group`, and for each time `survival`, `standard_error`, the 95% interval's `lower` and `upper`
        ends, the rows `at_risk`, and the `events` so far. `rough_from` is the first time, if any, before which so many
        rows entered or were censored between the times that the curve may differ from Kaplan and Meier's.
    too_small : list of str
        The groups that have too few rows for a curve.
    """

    formula: str
    by: str | None
    weights: str | None
    min_cell: int
    times: list[float]
    curves: list[dict[str, Any]]
    too_small: list[str]

    def sections(self) -> list[Section]:
        rows = [
            [
                f"{self.by} = {curve['group']}" * (not time) if self.by else "",
                f"{time:,g}",
                count(curve["at_risk"][at]),
                count(curve["events"][at]),
                with_interval(curve["survival"][at], curve["lower"][at], curve["upper"][at], ".3f"),
            ]
            for curve in self.curves
            for at, time in enumerate(self.times)
        ]
        weighted = f", weighted by {self.weights} but for the counts" * bool(self.weights)
        notes = [
            f"{self.formula}{weighted}. The curves are computed on this grid of times, not from the rows' own, so they "
            "approximate Kaplan and Meier's: a row that is censored inside an interval is at risk for its share of it."
        ]
        if rough := [curve["rough_from"] for curve in self.curves if curve["rough_from"] is not None]:
            notes.append(
                f"From {min(rough):,g} on, over a quarter of the rows are censored or enter between two times, so the "
                "curves are rough, and their intervals may be too narrow."
            )
        notes += map(self._median, self.curves)
        if any(None in curve["survival"] for curve in self.curves):
            notes.append(
                f"{HIDDEN} is suppressed: fewer than {self.min_cell} rows are at risk, "
                "or have had the event since the last time shown."
            )
        notes += [f"Too few rows for a curve: {listed(self.too_small)}."] * bool(self.too_small)
        return [Table(["group", "time", "at risk", "events so far", "survival (95% interval)"], rows), " ".join(notes)]

    def _median(self, curve: dict[str, Any]) -> str:
        known = [(time, value) for time, value in zip(self.times, curve["survival"], strict=True) if value is not None]
        before, after = [time for time, value in known if value > 0.5], [time for time, value in known if value <= 0.5]
        where = f"between {before[-1]:,g} and {after[0]:,g}" if after else f"beyond {before[-1]:,g}"
        group = f" for {self.by} = {curve['group']}" if self.by else ""
        return f"The median{group} lies {where}."

    def lines(self) -> Table:
        names = ["at_risk", "events", "survival", "lower", "upper", "standard_error"]
        rows = [
            [curve["group"], *figures]
            for curve in self.curves
            for figures in zip(self.times, *(curve[name] for name in names), strict=True)
        ]
        return Table(["group", "time", *names], rows)


@dataclass(frozen=True, kw_only=True, repr=False)
class Balance(Record):
    """How alike the two `arms` of the propensity `model` are in each of its `features`, before and after weighting.

    `means_before` and `means_after` have a list for each arm. `smd_before` and `smd_after` are the second arm's mean
    less the first's, over the unweighted deviation.
    """

    model: str
    estimand: str
    arms: list[str]
    rows: list[int | None]
    mean_weight: list[float]
    effective_rows: list[float]
    features: list[str]
    means_before: list[list[float | None]]
    means_after: list[list[float | None]]
    smd_before: list[float | None]
    smd_after: list[float | None]

    def sections(self) -> list[Section]:
        figures = zip(self.arms, self.rows, self.mean_weight, self.effective_rows, strict=True)
        arms = [[arm, count(rows), number(mean), number(effective, ",.0f")] for arm, rows, mean, effective in figures]
        lines, styles = self.lines(), (".4g", ".4g", ".3f") * 2
        rows = [
            [name, *(HIDDEN if v is None else format(v, s) for v, s in zip(own, styles, strict=True))]
            for name, *own in lines.rows
        ]
        uneven = [name for name, after in zip(self.features, self.smd_after, strict=True) if abs(after or 0) > BALANCED]
        verdict = f"these differ by more than {BALANCED}: {listed(uneven)}" if uneven else f"none exceeds {BALANCED}"
        note = f"SMD is the standardised mean difference. After weighting, {verdict}."
        note += f" {HIDDEN} would give back a small count, or is undefined." * any(HIDDEN in row[1:] for row in rows)
        return [Table(["arm", "rows", "mean weight", "effective rows"], arms), Table(lines.header, rows), note]

    def lines(self) -> Table:
        columns = self.features, *self.means_before, self.smd_before, *self.means_after, self.smd_after
        titles = [*(f"mean in {arm}" for arm in self.arms), "SMD"]
        header = ["feature", *titles, *(f"weighted {title}" for title in titles)]
        return Table(header, list(map(list, zip(*columns, strict=True))))


@dataclass(frozen=True, kw_only=True, repr=False)
class SiteEstimates(Record):
    """Each site's own estimates of a model's terms.

    Attributes
    ----------
    terms : list of dict
        Each has its `term`; an `estimate` and a `standard_error` for each of `sites`; Cochran's `q` with its `p_value`;
        `i2` and `tau2`; and the random-effects `summary` with its `summary_error`.
    """

    sites: list[str]
    rows: list[int | None]
    ratio_name: str | None
    level: float
    terms: list[dict[str, Any]]

    def intervals(self, term: dict[str, Any]) -> list[tuple[str, Any, Any, Any]]:
        """For each site and then the summary: its name, and its estimate and interval, as ratios if there are any."""
        names = [*self.sites, "random effects"]
        estimates = np.array([*term["estimate"], term["summary"]], np.float64)
        reach = ndtri((1 + self.level) / 2) * np.array([*term["standard_error"], term["summary_error"]], np.float64)
        with np.errstate(over="ignore"):
            ends = (np.exp if self.ratio_name else np.array)([estimates, estimates - reach, estimates + reach])
        return list(zip(names, *np.where(np.isnan(ends), None, ends).tolist(), strict=True))  # type: ignore[call-overload]

    def heterogeneity(self, term: dict[str, Any]) -> str:
        if term["q"] is None:
            return "Fewer than two sites have an estimate."
        test = f"Q = {term['q']:.3g}, p = {term['p_value']:.2g}"
        return f"Heterogeneity: {test}, I\u00b2 = {term['i2']:.0%}, \u03c4\u00b2 = {term['tau2']:.3g}."

    def sections(self) -> list[Section]:
        header = ["site", "rows", f"{self.ratio_name or 'coefficient'} ({100 * self.level:g}% interval)"]
        parts: list[Section] = []
        for term in self.terms:
            lines = zip(self.intervals(term), [*map(count, self.rows), ""], strict=True)
            rows = [[name, size, with_interval(*figures)] for (name, *figures), size in lines]
            parts += [Table(header, rows, title=f"{term['term']}, at each site:"), self.heterogeneity(term)]
        is_short = any(None in term["estimate"] for term in self.terms)
        return parts + [f"{HIDDEN} marks a site with too few rows for an estimate of its own."] * is_short

    def lines(self) -> Table:
        rows, figures = [], ("q", "p_value", "i2", "tau2")
        for term in self.terms:
            sites = zip(self.sites, self.rows, term["estimate"], term["standard_error"], strict=True)
            rows += [[term["term"], *site, *[None] * len(figures)] for site in sites]
            summary = [term[name] for name in ("summary", "summary_error", *figures)]
            rows.append([term["term"], "(random effects)", None, *summary])
        return Table(["term", "site", "rows", "coefficient", "standard_error", *figures], rows)


@dataclass(frozen=True, kw_only=True, repr=False)
class Performance(OfRows):
    """How well a `model` of the plan, or a saved one, predicts.

    Attributes
    ----------
    measures : dict
        By name: the estimate, and the lower and upper end of its 95% interval.
    calibration : list of dict
        The `rows`, and the mean `observed` and `expected` outcome, in up to ten groups of rising predictions.
    """

    model: str | None
    measures: dict[str, list[float | None]]
    calibration: list[dict[str, Any]]

    def sections(self) -> list[Section]:
        rows = [[name, with_interval(own[0], own[1], own[2], ".3f", "-")] for name, own in self.measures.items()]
        note = "A calibrated model has a slope of 1 and an intercept of 0."
        note += " Any rows that it was fitted to flatter it." * bool(self.model)
        return [Table([f"on {count(self.rows)} rows", "estimate (95% interval)"], rows), note]

    def lines(self) -> Table:
        return Table(["measure", "estimate", "lower", "upper"], [[name, *own] for name, own in self.measures.items()])


def count(rows: int | None) -> str:
    return HIDDEN if rows is None else f"{rows:,}"


def with_interval(value: Any, lower: Any, upper: Any, style: str = "#.3g", absent: str = HIDDEN) -> str:
    if value is None:
        return absent
    figures: Sequence[str] = [number(each, f"z{style}").rstrip(".") for each in (value, lower, upper)]
    return figures[0] if lower is None else "{} ({} to {})".format(*figures)
