"""Kaplan-Meier curves on a stated grid of times, in three rounds. No row's own time leaves its node.

A row that enters or is censored inside an interval is at risk for the share of it that was observed. So the curve is
Kaplan and Meier's own wherever rows enter and are censored only at times of the grid, and close to it otherwise.
"""

from collections.abc import Sequence
from itertools import pairwise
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
ROUGH = 0.25  # the share of an interval's rows that enter or leave inside it, from which the grid is too coarse
COUNTS = "events, rows at risk, and rows that enter or leave between times, by group and time"
WEIGHTS = "weighted events and time at risk, by group and time"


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
            {"group": labels[group], **_curve(grid, counts[COUNTS][at], weights[WEIGHTS][at], least, is_frequency)}
            for at, group in enumerate(shown)
        ]
        tallies = found.counts | ({"rows": None} if too_small else {})  # it would give the small group's size
        facts = {"formula": part.options.formula, "by": part.by, "min_cell": least, "times": grid}
        facts["weights"] = part.weighting.name if part.weighting else part.options.weights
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
    inside = np.concatenate([each[(each < grid[-1]) & ~np.isin(each, grid)] for each in (entry, end)])
    return {
        COUNTS: [by_interval(interval[happened])[:-1], at_risk, by_interval(np.searchsorted(grid, inside))[:-1]],
        WEIGHTS: [*(by_interval(interval[happened], weights[happened] ** power)[:-1] for power in (1, 2)), *exposures],
    }


def _shown(events: np.ndarray, at_risk: np.ndarray, least: int) -> np.ndarray:
    """The places of the times with enough rows at risk, and no small count of events since the last of them."""
    total, shown = events.cumsum(), [0]
    for at in range(1, len(events)):
        if at_risk[at] >= least and not is_small(total[at] - total[shown[-1]], least):
            shown.append(at)
    return np.array(shown)


def _curve(grid: np.ndarray, counted: np.ndarray, weighed: np.ndarray, least: int, is_frequency: bool) -> Sums:
    """Greenwood's variance, with each interval's effective number of rows, and intervals on the log(-log) scale.

    The intervals around a suppressed time are joined first, so no digit of the curve depends on how they share their
    events.
    """
    (events, at_risk, inside), lengths = counted, np.diff(grid)
    shown, joined = _shown(events, at_risk, least), [np.zeros(4)]
    for first, last in pairwise(shown):
        lost, exposed = np.split(weighed[:, first + 1 : last + 1], 2)
        exposed = exposed + lost.cumsum(axis=1) - lost  # a row with the event is at risk to the end
        joined.append(np.append(lost.sum(axis=1), np.average(exposed, axis=1, weights=lengths[first:last])))
    (lost, _, exposed, squares), total = np.transpose(joined), events.cumsum()[shown]
    happened = np.diff(total, prepend=0)
    with np.errstate(all="ignore"):
        hazard = np.where(happened > 0, lost / np.maximum(exposed, lost), 0.0)
        rows, survival = exposed if is_frequency else exposed**2 / squares, np.cumprod(1 - hazard)
        deviation = np.sqrt(np.cumsum(np.where(happened > 0, hazard / (1 - hazard) / rows, 0.0)))
        factor = np.exp(Z * np.where(survival < 1, deviation / np.log(survival), 0.0))
        lines = {"survival": survival, "standard_error": survival * deviation}
        lines |= {"lower": survival ** (1 / factor), "upper": survival**factor}
    # Joining blurs the times of the rows that leave at a suppressed time, too.
    moved = np.diff(inside.cumsum()[shown], prepend=0)
    moved[1:] = np.where(np.diff(shown) > 1, np.maximum(moved[1:], -np.diff(at_risk[shown]) - happened[1:]), moved[1:])
    is_rough = (happened > 0) & (moved > ROUGH * (at_risk[shown] + happened + moved))
    curve: dict[str, Any] = {}
    for name, line in (lines | {"at_risk": at_risk[shown], "events": total}).items():
        known = dict(zip(shown.tolist(), line.tolist(), strict=True))
        curve[name] = list(map(known.get, range(len(grid))))
    return curve | {"rough_from": next(iter(grid[shown][is_rough].tolist()), None)}
