"""Who is at risk at each event time of one node, and sums over those risk sets.

The times at which events occur are numbered, stratum after stratum. A row is at risk at a run of them, so a sum over
every risk set is one cumulative sum. Only the order of the times is kept, and so no message can depend on their values.
"""

from typing import Any

import numpy as np

from thinwire._utils.jit import exact_kernel
from thinwire.data.rows import sparse_rows
from thinwire.data.shard import Shard

TIED = 1e-11  # of the median time: times that differ by less are equal but for rounding, as 0.1 + 0.2 and 0.3 are


class RiskSets:
    """The risk sets of the rows that are `counted`.

    Attributes
    ----------
    first, end : ndarray
        Each row is at risk, and survives, at the times from `first` to before `end`.
    events : ndarray
        The rows that have an event, which is at their time `end`, in the order of those times.
    times, kept : ndarray
        For each of the `events`: its time, and the share of the tied events that Efron's rule keeps at risk for it.
    ties : ndarray
        The number of events at each time.
    opens : ndarray of bool
        The times that start a block: no row is at risk both then and earlier. Every stratum starts one.
    blocks : ndarray
        Each row's block, or -1 if it is in no risk set.
    strata : ndarray
        Each time's stratum.
    """

    def __init__(self, shard: Shard, counted: np.ndarray) -> None:
        self.counted, is_event = counted, counted & (shard.y > 0)
        stops, entries, span = _ranks(shard)
        event_keys, self.ties = np.unique(stops[is_event], return_counts=True)
        count, self.strata = len(event_keys), event_keys // span
        self.end = event_keys.searchsorted(stops, "right") - is_event
        self.first = np.where(counted, np.minimum(event_keys.searchsorted(entries, "right"), self.end), self.end)
        self.events = np.flatnonzero(is_event)[self.end[is_event].argsort(kind="stable")]
        self.times = self.end[self.events]
        self.kept = (self.ties.cumsum()[self.times] - np.arange(len(self.events))) / self.ties[self.times]

        last = self.end + is_event
        present = last > self.first
        starting, ending = (np.bincount(at[present], minlength=count + 1) for at in (self.first + 1, last))
        self.opens = (starting - ending).cumsum()[:count] == 0
        self.blocks = np.full(len(last), -1)
        self.blocks[present] = (self.opens.cumsum() - 1)[self.first[present]]
        self._enters_late = not self.opens[self.first[present]].all()

    def sums(self, factors: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each time, the sums of factor times line of `values`: over its survivors, and over its events."""
        return _sums_at_risk(self.first, self.end, self.events, self.opens, self._enters_late, factors, values)

    def spread(self, survived: np.ndarray, died: np.ndarray, factors: np.ndarray, out: np.ndarray) -> np.ndarray:
        """The transpose of `sums`, added to `out`. It overwrites `survived`."""
        _sums_over_times(self.first, self.end, self.events, self.opens, self._enters_late, survived, died, factors, out)
        return out

    def by_time(self, values: np.ndarray) -> np.ndarray:
        """For each time, the sum of one value for each of its `events`."""
        return np.bincount(self.times, values, len(self.ties)).astype(np.float64, copy=False)

    def largest(self, values: np.ndarray) -> np.ndarray:
        """The largest of one value per row in each block; and last, that among the rows in none."""
        found = np.full(np.count_nonzero(self.opens) + 1, -np.inf)
        np.maximum.at(found, self.blocks, values)
        return found

    def centred(self, X: Any) -> Any:
        """A copy less each block's mean. What is constant in a block becomes exactly 0, as do rows that are in none.

        A sparse column is centred only in the blocks that it fills.
        """
        if isinstance(X, np.ndarray):
            return _centred(self.blocks, np.count_nonzero(self.opens), X)
        blocks = np.repeat(self.blocks + 1, np.diff(X.indptr))
        _, cells, counts = np.unique(blocks * X.shape[1] + X.indices, return_inverse=True, return_counts=True)
        is_full = counts[cells] == np.bincount(self.blocks + 1)[blocks]
        centred = _centred(np.where(is_full & (blocks > 0), cells, -1), len(counts), X.data[:, None])[:, 0]
        return sparse_rows(np.where(is_full | (blocks == 0), centred, X.data), X.indices, X.indptr, X.shape[1])

    def failed(self) -> np.ndarray:
        """For each time, 1 less its stratum's unweighted Kaplan-Meier estimate just before it."""
        ones = np.ones(len(self.end))
        survivors, dying = (sums[:, 0] for sums in self.sums(ones, ones[:, None]))
        return _failed(self.strata, survivors / (survivors + dying))

    def pairs(self, scores: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
        """The weight of the pairs of an event and a survivor of its time that the `scores` put in order; and of all.

        A tie in the scores counts half.
        """
        survivors = np.flatnonzero(self.end > self.first)
        joining, leaving = (survivors[at[survivors].argsort(kind="stable")] for at in (self.first, self.end))
        ranks = np.unique(scores, return_inverse=True)[1]
        return _pairs(self.first, self.end, self.events, joining, leaving, ranks, weights)


def _ranks(shard: Shard) -> tuple[np.ndarray, np.ndarray, int]:
    """Integers in the order of strata and then times, for the rows' ends and entries; and how many a stratum spans."""
    count = len(shard.y)
    times = np.concatenate([np.zeros(0), *(part for part in (shard.time, shard.entry) if part is not None)])
    distinct, places = np.unique(times, return_inverse=True)
    least = TIED * np.median(np.abs(distinct)) if count else 0.0
    ranks, span = (np.diff(distinct, prepend=-np.inf) > least).cumsum()[places], len(distinct) + 1
    origins = np.zeros(count, np.int64) if shard.strata is None else shard.strata.astype(np.int64) * span
    return origins + ranks[:count], origins if shard.entry is None else origins + ranks[count:], span


@exact_kernel
def _add(high: np.ndarray, low: np.ndarray, to: int, j: int, value: float) -> None:
    """Keep the sum's rounding error in `low`. Rows that enter late are subtracted again, which would expose it."""
    total = high[to, j] + value
    part = total - high[to, j]
    low[to, j] += (high[to, j] - (total - part)) + (value - part)
    high[to, j] = total


@exact_kernel
def _accumulate(high: np.ndarray, low: np.ndarray, to: int, source: int) -> None:
    if low.size:
        for j in range(high.shape[1]):
            _add(high, low, to, j, high[source, j])
            low[to, j] += low[source, j]
    else:
        for j in range(high.shape[1]):
            high[to, j] += high[source, j]


@exact_kernel
def _sums_at_risk(
    first: np.ndarray,
    end: np.ndarray,
    events: np.ndarray,
    opens: np.ndarray,
    enters_late: bool,
    factors: np.ndarray,
    values: np.ndarray,
) -> tuple[np.ndarray, np.ndarray]:
    count, width = opens.size, values.shape[1]
    high, low, dying = np.zeros((count, width)), np.zeros((count * enters_late, width)), np.zeros((count, width))
    for row in events:
        for j in range(width):
            dying[end[row], j] += factors[row] * values[row, j]
    for row in range(first.size):
        if end[row] == first[row]:
            continue
        last, factor = end[row] - 1, factors[row]
        if enters_late:
            for j in range(width):
                _add(high, low, last, j, factor * values[row, j])
            for j in range(0 if opens[first[row]] else width):
                _add(high, low, first[row] - 1, j, -factor * values[row, j])
        else:
            for j in range(width):
                high[last, j] += factor * values[row, j]
    for time in range(count - 1, 0, -1):
        if not opens[time]:
            _accumulate(high, low, time - 1, time)
    if enters_late:
        high += low
    return high, dying


@exact_kernel
def _sums_over_times(
    first: np.ndarray,
    end: np.ndarray,
    events: np.ndarray,
    opens: np.ndarray,
    enters_late: bool,
    high: np.ndarray,
    died: np.ndarray,
    factors: np.ndarray,
    out: np.ndarray,
) -> None:
    count, width = high.shape
    low = np.zeros((count * enters_late, width))
    for time in range(1, count):
        if not opens[time]:
            _accumulate(high, low, time, time - 1)
    for row in range(first.size):
        if end[row] == first[row]:
            continue
        last, before, factor = end[row] - 1, first[row] - 1, factors[row]
        if opens[first[row]]:
            for j in range(width):
                out[row, j] += factor * high[last, j]
        else:
            for j in range(width):
                out[row, j] += factor * ((high[last, j] - high[before, j]) + (low[last, j] - low[before, j]))
    for row in events:
        for j in range(width):
            out[row, j] += factors[row] * died[end[row], j]


@exact_kernel
def _centred(blocks: np.ndarray, count: int, X: np.ndarray) -> np.ndarray:
    width = X.shape[1]
    out, means, sizes, origins = np.zeros(X.shape), np.zeros((count, width)), np.zeros(count), np.zeros(count, np.intp)
    for row, block in enumerate(blocks):
        if block >= 0:
            origins[block] = origins[block] if sizes[block] else row
            sizes[block] += 1
            for j in range(width):
                out[row, j] = np.float64(X[row, j]) - X[origins[block], j]
                means[block, j] += out[row, j]
    for row, block in enumerate(blocks):
        for j in range(width if block >= 0 else 0):
            out[row, j] -= means[block, j] / sizes[block]
    return out


@exact_kernel
def _failed(strata: np.ndarray, surviving: np.ndarray) -> np.ndarray:
    failed = np.zeros(strata.size)
    for time in range(1, strata.size):
        if strata[time] == strata[time - 1]:
            failed[time] = 1 - (1 - failed[time - 1]) * surviving[time - 1]
    return failed


@exact_kernel
def _pairs(
    first: np.ndarray,
    end: np.ndarray,
    events: np.ndarray,
    joining: np.ndarray,
    leaving: np.ndarray,
    ranks: np.ndarray,
    weights: np.ndarray,
) -> tuple[float, float]:
    """A Fenwick tree holds the weight of the survivors of the current time, by the rank of their scores."""
    tree, joined, left, ordered, comparable = np.zeros(ranks.size + 1), 0, 0, 0.0, 0.0

    def add(row: int, weight: float) -> None:
        place = ranks[row] + 1
        while place < tree.size:
            tree[place] += weight
            place += place & -place

    def below(place: int) -> float:
        total = 0.0
        while place:
            total += tree[place]
            place &= place - 1
        return total

    for row in events:
        while joined < joining.size and first[joining[joined]] <= end[row]:
            add(joining[joined], weights[joining[joined]])
            joined += 1
        while left < leaving.size and end[leaving[left]] <= end[row]:
            add(leaving[left], -weights[leaving[left]])
            left += 1
        if left < joined:
            ordered += weights[row] * (below(ranks[row]) + below(ranks[row] + 1)) / 2
            comparable += weights[row] * below(ranks.size)
    return ordered, comparable
