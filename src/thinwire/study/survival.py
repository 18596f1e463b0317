"""Kaplan-Meier curves on a stated grid of times, in three rounds. No row's own time leaves its node.

A row that enters or is censored inside an interval is at risk for the share of it that was observed. So the curve is
Kaplan and Meier's own wherever rows enter and are censored only at times of the grid, and close to it otherwise.
"""

from collections.abc import Sequence
from typing import Any

import numpy as np

from thinwire.data import Rows
from thinwire.network import Network
from thinwire.study.parts import CurvePart
from thinwire.study.records import Curves
from thinwire.study.sums import OTHER, Sample, Sums, add_up, count_up, outline, publish
from thinwire.study.suppression import is_small

Z = 1.959963984540054  # for 95% intervals
PARTS = 4  # of an interval, to which a time inside it is rounded: it may be the only one in its sum
COUNTS, WEIGHTS = "events, and rows at risk, by group and time", "weighted events and time at risk, by group and time"


def estimate_curves(network: Network, part: CurvePart, rows: Sequence[Rows], least: int) -> Curves:
    """The same curves in every process."""
    columns, grid = [part.by] if part.by else [], np.array([0.0, *part.times])
    samples = [Sample.of(own, columns) for own in rows]
    found = outline(network, samples, columns, part.by, part.options, least)
    levels = found.levels[0] or [] if part.by else []
    labels = [*map(str, levels), OTHER] if part.by else ["all"]
    groups = [each.codes(0, levels) if part.by else np.zeros(len(each.weights), np.intp) for each in samples]
    sizes = count_up(network, [{"rows by group": np.bincount(own, minlength=len(labels))} for own in groups])

    def choose() -> list[list[int]]:
        counts = sizes["rows by group"]
        return [np.flatnonzero(counts >= least).tolist(), np.flatnonzero(is_small(counts, least)).tolist()]

    shown, too_small = publish(network, choose)
    own = [
        [_sums(sample, codes == group, grid) for group in shown] for sample, codes in zip(samples, groups, strict=True)
    ]
    counts = count_up(network, [{COUNTS: [each[COUNTS] for each in node]} for node in own])
    weights = add_up(network, [{WEIGHTS: [each[WEIGHTS] for each in node]} for node in own])

    def result() -> dict[str, Any]:
        is_frequency = part.weight_kind == "frequency"
        curves = [
            {"group": labels[group], **_curve(counts[COUNTS][at], weights[WEIGHTS][at], least, is_frequency)}
            for at, group in enumerate(shown)
        ]
        tallies = found.counts | ({"rows": None} if too_small else {})  # it would give the small group's size
        facts = {"formula": part.options.formula, "by": part.by, "min_cell": least, "times": grid}
        return tallies | facts | {"curves": curves, "too_small": [labels[group] for group in too_small]}

    return Curves(**publish(network, result))


def _sums(sample: Sample, among: np.ndarray, grid: np.ndarray) -> Sums:
    """For each time of the grid, and the interval that ends at it. The first time, 0, has no interval."""
    rows, weights, empty = sample.rows, sample.weights[among], np.zeros(len(among))
    outcomes: dict[str, Any] = {"time": empty, "entry": empty, **rows.keys, "event": rows.target}
    time, entry, event = (outcomes[name][among] for name in ("time", "entry", "event"))
    interval = np.searchsorted(grid, time).clip(1)
    happened = (event == 1) & (interval < len(grid))
    end = np.where(happened, grid[interval.clip(max=len(grid) - 1)], time)

    def by_interval(places: np.ndarray, values: np.ndarray | None = None) -> np.ndarray:
        return np.bincount(places, values, len(grid) + 1)

    def observed(until: np.ndarray, factors: np.ndarray) -> np.ndarray:
        """The sum of the factors times the share of each interval that lies before `until`."""
        places = np.searchsorted(grid, until := until.clip(max=grid[-1])).clip(1)
        later = by_interval(places, factors)[::-1].cumsum()[::-1][1:]
        shares = np.rint(PARTS * (until - grid[places - 1]) / np.diff(grid)[places - 1]) / PARTS
        return later + by_interval(places, factors * shares)[:-1]

    entered = np.searchsorted(np.sort(entry), grid) + (grid == 0) * np.count_nonzero(entry == 0)
    at_risk = entered - np.searchsorted(np.sort(time), grid)
    exposures = [observed(end, factors) - observed(entry, factors) for factors in (weights, weights**2)]
    return {
        COUNTS: [by_interval(interval[happened])[:-1], at_risk],
        WEIGHTS: [by_interval(interval[happened], weights[happened])[:-1], *exposures],
    }


def _curve(counted: np.ndarray, weighed: np.ndarray, least: int, is_frequency: bool) -> dict[str, Any]:
    """Greenwood's variance, with each interval's effective number of rows, and intervals on the log(-log) scale.

    A time is left out if few rows are at risk, or if few events have happened since the last time that is shown.
    """
    (events, at_risk), (lost, exposed, squares) = counted, weighed
    with np.errstate(all="ignore"):
        hazard = np.where(events > 0, lost / np.maximum(exposed, lost), 0.0)
        rows, survival = exposed if is_frequency else exposed**2 / squares, np.cumprod(1 - hazard)
        deviation = np.sqrt(np.cumsum(np.where(events > 0, hazard / (1 - hazard) / rows, 0.0)))
        factor = np.exp(Z * np.where(survival < 1, deviation / np.log(survival), 0.0))
        lines = {"survival": survival, "standard_error": survival * deviation}
        lines |= {"lower": survival ** (1 / factor), "upper": survival**factor}
    total, shown, last = events.cumsum(), np.zeros(len(events), bool), 0
    for at in range(len(events)):
        shown[at] = at == 0 or (at_risk[at] >= least and not is_small(total[at] - last, least))
        last = total[at] if shown[at] else last
    known = shown & ~is_small(at_risk, least)
    counts: dict[str, Any] = {"at_risk": np.where(known, at_risk, None), "events": np.where(shown, total, None)}  # type: ignore[call-overload]
    return {name: np.where(shown, line, np.nan) for name, line in lines.items()} | {
        name: line.tolist() for name, line in counts.items()
    }
