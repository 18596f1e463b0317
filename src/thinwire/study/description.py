"""Table 1 in four rounds: the levels; the counts; moments and coarse bins; and the grids that hold the quartiles.

No sum of values is taken before a count has shown that enough rows stand behind it. Only the coordinator sees the
pooled counts, and it publishes them with the small ones suppressed.
"""

import math
from collections.abc import Iterator, Sequence
from itertools import combinations
from typing import Any

import numpy as np

from thinwire.data import Rows
from thinwire.network import Network
from thinwire.study import quartiles
from thinwire.study.parts import TablePart
from thinwire.study.records import Description
from thinwire.study.sums import OTHER, Sample, Sums, add_up, count_up, outline, publish
from thinwire.study.suppression import hidden_cells, is_small, merge_groups

UNEVEN_WEIGHTS = 10  # allows for a group with a far smaller share of the weight than of the rows


def describe(network: Network, part: TablePart, rows: Sequence[Rows], least: int) -> Description:
    """The same table in every process."""
    return _Conversation(network, part, rows, least).run()


class _Conversation:
    """Arrays over groups begin with all rows together. A column has either `levels` or numbers."""

    def __init__(self, network: Network, part: TablePart, rows: Sequence[Rows], least: int) -> None:
        self.network, self.part, self.least, self.names = network, part, least, part.variables
        self.is_weighted = bool(part.weighting or part.options.weights)
        columns = [*self.names, *filter(None, [part.by])]
        self.samples = [Sample.of(own, columns) for own in rows]
        self.outline = outline(network, self.samples, columns, part.by, part.options, least)
        self.labels = [*map(str, self.outline.levels[-1] or ()), OTHER] if part.by else [""]
        self.levels = {at: own for at, own in enumerate(self.outline.levels[: len(self.names)]) if own is not None}
        self.numbers = [at for at in range(len(self.names)) if at not in self.levels and self.outline.is_known[at]]
        self.groups = [
            sample.codes(-1, self.outline.levels[-1] or ()) if part.by else np.zeros(len(sample.weights), np.intp)
            for sample in self.samples
        ]

    def run(self) -> Description:
        network, nodes = self.network, range(len(self.samples))
        self.counts = count_up(network, [self._counts(node) for node in nodes])
        raw = add_up(network, [self._raw_moments(sample) for sample in self.samples])
        self.merged, self.unit, frames = publish(network, lambda: self._frames(raw))
        self.frames = dict(zip(self.numbers, frames, strict=True))

        self.columns = [self._columns(node) for node in nodes]
        summaries = [self._summaries(node) for node in nodes]
        self.moments = add_up(network, [moments for moments, _ in summaries])
        coarse = add_up(network, [bins for _, bins in summaries], 1.0)
        self.searches = {at: list(self._searches(at, coarse)) for at in self.numbers if network.is_coordinator}
        windows = publish(
            network, lambda: [[list(map(list, s.windows)) for s in own] for own in self.searches.values()]
        )
        self.windows = dict(zip(self.numbers, windows, strict=True))

        self.fine = add_up(network, self._fine(), 1.0)
        return Description(**publish(network, self._result))

    # What each node sums.

    def _codes(self, node: int, at: int) -> tuple[np.ndarray, int]:
        """Each row's line in a column's table of counts, and how many lines that has. The last is for missing cells."""
        if at in self.levels:
            return self.samples[node].codes(at, self.levels[at]), len(self.levels[at]) + 2
        return np.isnan(self.samples[node].cells[at]).astype(np.intp), 2

    def _by_line_and_group(self, node: int, at: int, weights: np.ndarray | None = None) -> np.ndarray:
        (codes, lines), groups = self._codes(node, at), len(self.labels)
        return np.bincount(codes * groups + self.groups[node], weights, lines * groups).reshape(lines, groups)

    def _counts(self, node: int) -> Sums:
        return {
            f"{name}: rows by level and group": self._by_line_and_group(node, at) for at, name in enumerate(self.names)
        }

    def _raw_moments(self, sample: Sample) -> Sums:
        sums = {at: _power_sums(sample.cells[at], sample.weights) for at in self.numbers}
        return {"weight": sample.weights.sum()} | {f"{self.names[at]}: weight, sum, squares": sums[at] for at in sums}

    def _columns(self, node: int) -> dict[int, quartiles.Column]:
        sample, places = self.samples[node], np.zeros(len(self.labels), np.intp)
        for line, members in enumerate(self.merged, 1):
            places[members] = line
        lines = places[self.groups[node]]
        return {at: quartiles.Column(sample.cells[at], sample.weights, lines) for at in self.numbers}

    def _lines(self, at: int) -> int:
        """A column is described for all rows, and for each group if that has been allowed."""
        return 1 + len(self.merged) * bool(self.frames[at]["by_group"])

    def _summaries(self, node: int) -> tuple[Sums, Sums]:
        """The moments, and the coarse bins."""
        sums, bins = {}, {}
        for at, frame in self.frames.items():
            moments, weights = self.columns[node][at].summary(frame["centre"], frame["cuts"], self._lines(at))
            sums[f"{self.names[at]}: moments by group"] = moments
            bins[f"{self.names[at]}: share in coarse bins, by group"] = weights / self.unit
        for at in self.levels if self.is_weighted else ():
            by_group = self._by_line_and_group(node, at, self.samples[node].weights)
            sums[f"{self.names[at]}: weight by level and group"] = self._joined(by_group)
        return sums, bins

    def _fine(self) -> list[dict[str, np.ndarray]]:
        """For all local nodes."""
        sums: list[dict[str, np.ndarray]] = [{} for _ in self.samples]
        for at, windows in self.windows.items():
            by_line = [[quartiles.Window(*window) for window in windows[line]] for line in range(self._lines(at))]
            names = [
                self._grid_name(at, line, number) for line, own in enumerate(by_line) for number in range(len(own))
            ]
            grids = quartiles.Grids(by_line)
            for own, columns in zip(sums, self.columns, strict=True):
                own |= {name: grid / self.unit for name, grid in zip(names, grids.weigh(columns[at]), strict=True)}
        return sums

    def _grid_name(self, at: int, group: int, number: int) -> str:
        return f"{self.names[at]}: share on grid {number + 1} near the quartiles of group {group}"

    def _joined(self, by_group: np.ndarray) -> np.ndarray:
        return np.column_stack([by_group[:, members].sum(axis=1) for members in self.merged])

    # What the coordinator makes of the totals.

    def _table(self, at: int) -> np.ndarray:
        return self._joined(self.counts[f"{self.names[at]}: rows by level and group"])

    def _frames(self, raw: Sums) -> list[Any]:
        """The groups, a round number near the total weight, and where to look for each column's quartiles."""
        self.merged, frames = merge_groups(next(iter(self.counts.values())).sum(axis=0), self.least), []
        for at in self.numbers:
            (weight, total, squares), known = raw[f"{self.names[at]}: weight, sum, squares"], self._table(at)[0]
            mean, by_group = total / weight, len(known) > 1 and not is_small(known, self.least).any()
            deviation = math.sqrt(max(squares / weight - mean**2, 0))
            spread = 2 ** math.ceil(math.log2(known.sum() / known[known > 0].min())) if by_group else 1
            centre, deviation = _rounded(mean, deviation), _rounded(1.1 * deviation, deviation)
            cuts = quartiles.coarse_cuts(centre, deviation, spread * (UNEVEN_WEIGHTS if self.is_weighted else 1))
            frames.append({"centre": centre, "cuts": cuts, "by_group": bool(by_group)})
        return [self.merged, 2.0 ** math.ceil(math.log2(raw["weight"])), frames]

    def _searches(self, at: int, coarse: Sums) -> Iterator[quartiles.Search]:
        known = self._table(at)[0]
        for counts, rows in zip(
            coarse[f"{self.names[at]}: share in coarse bins, by group"], [known.sum(), *known], strict=False
        ):
            if not rows:  # any counts that hold no quartile
                counts, rows = np.eye(1, len(counts))[0], 1
            if self.is_weighted:
                rows = round(counts.sum() * self.unit) if self.part.weight_kind == "frequency" else None
            yield quartiles.Search(self.frames[at]["cuts"], counts, rows or None)

    def _result(self) -> dict[str, Any]:
        sizes = self._table(0).sum(axis=0)
        groups = [" + ".join(self.labels[at] for at in members) for members in self.merged]
        variables = [self._levels(at) if at in self.levels else self._numbers(at) for at in range(len(self.names))]
        return {
            **self.outline.counts,
            "by": self.part.by,
            "weights": self.part.weighting.name if self.part.weighting else self.part.options.weights,
            "min_cell": self.least,
            "groups": groups if len(groups) > 1 else [],
            "sizes": self._shown([int(sizes.sum()), *sizes.tolist()]),
            "variables": variables,
        }

    def _shown(self, values: list[Any]) -> list[Any]:
        """A single group is the same as all rows."""
        return values if len(self.merged) > 1 else values[:1]

    def _published(self, values: np.ndarray, hidden: np.ndarray) -> list[list[Any]]:
        return [self._shown(line) for line in np.where(hidden, None, values).tolist()]  # type: ignore[call-overload]

    def _levels(self, at: int) -> dict[str, Any]:
        table = self._table(at)
        weights = self.moments[f"{self.names[at]}: weight by level and group"] if self.is_weighted else table
        hidden, labels = hidden_cells(table, self.least), [*map(str, self.levels[at]), OTHER]
        counts, weights = self._published(_with_totals(table), hidden), _with_totals(weights)
        percents = self._published(100 * weights / weights.sum(axis=0), hidden)
        kept = len(labels) - (not table[-2].any())
        return {
            "name": self.names[at],
            "kind": "levels",
            "levels": labels[:kept],
            "counts": counts[:kept],
            "percents": percents[:kept],
            "missing": counts[-1],
            "smd": None if hidden.any() else _mean_over_pairs(_levels_difference, weights[:-1, 1:].T),
        }

    def _numbers(self, at: int) -> dict[str, Any]:
        table = self._table(at)
        hidden, counts = hidden_cells(table, self.least), _with_totals(table)
        found = np.full((5, counts.shape[1]), np.nan)
        for group, search in enumerate(self.searches.get(at, ())):
            grids = [self.fine[self._grid_name(at, group, number)] for number in range(len(search.windows))]
            found[2:, group], share = search.finish(grids)
            if rows := counts[0, group]:
                found[:2, group] = self._mean_and_deviation(at, group)
            if is_small(np.rint((1 - share) * rows), self.least) and share > 0.5:  # they would give the few others
                found[:2, group] = np.inf
        if np.isinf(found[0]).any():
            found[:2, 0 if np.isinf(found[0, 0]) else 1 :] = np.nan
        decimals = None
        if hidden.any() and np.isfinite(found[:2, 1:]).any():
            # The overall mean lies between the groups' by their counts. It must not show a move of a few rows.
            move = self.least * np.nanmax(np.abs(found[:2] - found[:2, :1])) / counts[0, 0]
            decimals = -math.ceil(math.log10(max(2 * move, found[1, 0] / 1000, 1e-300)))
            found[:2] = found[:2].round(decimals)
        known, missing = self._published(counts, hidden)
        figures: dict[str, Any] = dict(
            zip(("mean", "sd", "q1", "median", "q3"), map(self._shown, found.tolist()), strict=True)
        )
        difference = _mean_over_pairs(_numbers_difference, found[:2, 1:].T)
        figures |= {"known": known, "missing": missing, "decimals": decimals, "smd": difference}
        return {"name": self.names[at], "kind": "numbers", **figures}

    def _mean_and_deviation(self, at: int, group: int) -> tuple[float, float]:
        weight, total, squares, squared_weights = self.moments[f"{self.names[at]}: moments by group"][group]
        freedom = weight - (1 if self.part.weight_kind == "frequency" else squared_weights / weight)
        variance = max(squares - total**2 / weight, 0) / freedom if freedom > 1e-9 * weight else math.nan
        return self.frames[at]["centre"] + total / weight, math.sqrt(variance)


def _power_sums(values: np.ndarray, weights: np.ndarray) -> list[float]:
    """Of the known values."""
    if (gaps := np.isnan(values)).any():
        values, weights = values[~gaps], weights[~gaps]
    with np.errstate(over="ignore"):
        return [weights.sum(), (weighted := weights * values).sum(), weighted @ values]


def _with_totals(by_group: np.ndarray) -> np.ndarray:
    return np.column_stack([by_group.sum(axis=1), by_group])


def _rounded(value: float, deviation: float) -> float:
    """To between a hundredth and a tenth of the deviation."""
    return round(float(value), 1 - math.floor(math.log10(deviation))) if deviation > 0 else float(value)


def _mean_over_pairs(difference: Any, groups: np.ndarray) -> float | None:
    """As in R's tableone, several groups have the mean of their pairs' differences."""
    with np.errstate(all="ignore"):
        return float(np.mean([difference(*pair) for pair in combinations(groups, 2)])) if len(groups) > 1 else None


def _numbers_difference(first: np.ndarray, second: np.ndarray) -> float:
    return abs(first[0] - second[0]) / np.sqrt((first[1] ** 2 + second[1] ** 2) / 2)


def _levels_difference(first: np.ndarray, second: np.ndarray) -> float:
    """Yang and Dalton's: the Mahalanobis distance between the shares, under the mean of their covariances."""
    if not (first.sum() and second.sum()):
        return math.nan
    p, q = first / first.sum(), second / second.sum()
    if not (p * q).any():
        return math.inf
    covariance = (np.diag(p + q) - np.outer(p, p) - np.outer(q, q)) / 2
    return math.sqrt(max((p - q) @ np.linalg.pinv(covariance, 1e-12, hermitian=True) @ (p - q), 0))
