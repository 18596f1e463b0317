"""Who is at risk at each event time of one node, and sums over those risk sets.

The times at which events occur are numbered, stratum after stratum. A row is at risk at a run of them, so a sum over
every risk set is one cumulative sum. Only the order of the times is kept, and so no message can depend on their values.
"""

from functools import cached_property
from typing import Any, NamedTuple

import numpy as np
from numba.extending import register_jitable

from thinwire._utils.jit import exact_kernel
from thinwire.data.rows import sparse_rows
from thinwire.data.shard import Shard

TIED = 1e-11  # of the median time: times that differ by less are equal but for rounding, as 0.1 + 0.2 and 0.3 are
JOINS, DIES, LEAVES = range(3)


class Changes(NamedTuple):
    """Rows that join or leave the risk set, from the last time to the first."""

    rows: np.ndarray
    kinds: np.ndarray  # JOINS as a survivor, DIES or LEAVES
    times: np.ndarray  # with a -1 after the last


class RiskSets:
    """The risk sets of the rows that are `counted`.

    Attributes
    ----------
    first, end : ndarray
        Each row is at risk, and survives, at the times from `first` to before `end`.
    events : ndarray
        The rows that have an event, which is at their time `end`, in the order of those times.
    is_event : ndarray of bool
        The same rows, as a mask.
    times, kept : ndarray
        For each of the `events`: its time, and the share of the tied events that Efron's rule keeps at risk for it.
    ties : ndarray
        The number of events at each time.
    opens : ndarray of bool
        The times that start a block: no row is at risk both then and earlier. Every stratum starts one.
    blocks : ndarray
        Each row's block, or -1 if it is in no risk set.
    enters_late : bool
        Whether any row enters after its block has started.
    strata : ndarray
        Each time's stratum.
    """

    def __init__(self, shard: Shard, counted: np.ndarray) -> None:
        self.counted, is_event = counted, counted & (shard.y > 0)
        numbers, strata = _numbered(shard)
        stops, entries = numbers[: len(counted)], numbers[len(counted) :]
        tied = np.bincount(stops[is_event], minlength=len(strata))
        self.ties, self.strata, passed = tied[tied > 0], strata[tied > 0], (tied > 0).cumsum()
        first = passed[entries] if len(entries) else self.strata.searchsorted(strata)[stops]
        count, self.end = len(self.ties), passed[stops] - is_event
        self.first = np.where(counted, np.minimum(first, self.end), self.end)
        self.events = np.flatnonzero(is_event)[_by_number(self.end[is_event])]
        self.times = self.end[self.events]
        self.kept = (self.ties.cumsum()[self.times] - np.arange(len(self.events))) / self.ties[self.times]

        last = self.end + is_event
        present = last > self.first
        starting, ending = (np.bincount(at[present], minlength=count + 1) for at in (self.first + 1, last))
        self.opens = (starting - ending).cumsum()[:count] == 0
        self.blocks = np.full(len(last), -1)
        self.blocks[present] = (self.opens.cumsum() - 1)[self.first[present]]
        self._late = np.flatnonzero(present)[~self.opens[self.first[present]]]
        self.enters_late, self.is_event = bool(len(self._late)), is_event

    def sums(self, factors: np.ndarray, values: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For each time, the sums of factor times line of `values`: over its survivors, and over its events."""
        return _sums_at_risk(self.first, self.end, self.events, self.opens, self.enters_late, factors, values)

    def spread(self, survived: np.ndarray, died: np.ndarray, factors: np.ndarray, out: np.ndarray) -> np.ndarray:
        """The transpose of `sums`, added to `out`. It overwrites `survived`."""
        _sums_over_times(self.first, self.end, self.events, self.opens, self.enters_late, survived, died, factors, out)
        return out

    @cached_property
    def changes(self) -> Changes:
        """How the risk set changes as the times run backwards."""
        present, late = np.flatnonzero(self.blocks >= 0), self._late
        times = np.append((self.end + self.is_event)[present], self.first[late]) - 1
        order, rows = _by_number(times)[::-1], np.append(present, late)
        is_leaving = order >= len(present)
        kinds = np.where(is_leaving, LEAVES, np.where(self.is_event[rows[order]], DIES, JOINS)).astype(np.int8)
        return Changes(rows[order], kinds, np.append(times[order], -1))

    def moments_by_time(self, values: np.ndarray, powers: int) -> np.ndarray:
        """For each power from 0 and each time: the sum of its `events`' values times `kept` to that power."""
        return _moments_by_time(self.times, self.kept, values, np.zeros((powers, len(self.ties))))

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

    @cached_property
    def failed(self) -> np.ndarray:
        """For each time, 1 less its stratum's unweighted Kaplan-Meier estimate just before it."""
        ones = np.ones(len(self.end))
        survivors, dying = (sums[:, 0] for sums in self.sums(ones, ones[:, None]))
        return _failed(self.strata, survivors / (survivors + dying))

    def pairs(self, scores: np.ndarray, weights: np.ndarray) -> tuple[float, float]:
        """The weight of the pairs of an event and a survivor of its time that the `scores` put in order; and of all.

        A tie in the scores counts half.
        """
        ranks = np.unique(scores, return_inverse=True)[1]
        return _pairs(self.first, self.end, self.events, *self._survivors, ranks, weights)

    @cached_property
    def _survivors(self) -> list[np.ndarray]:
        """The rows that survive some time, in the order in which they join and in which they leave."""
        survivors = np.flatnonzero(self.end > self.first)
        return [survivors[_by_number(at[survivors])] for at in (self.first, self.end)]


def _numbered(shard: Shard) -> tuple[np.ndarray, np.ndarray]:
    """Number the distinct pairs of a stratum and a time in order.

    Returns the numbers of the rows' ends, followed by those of any entries; and the stratum of each number.
    """
    parts = [part for part in (shard.time, shard.entry) if part is not None]
    times = np.concatenate([np.zeros(0), *parts])
    order, strata = times.argsort(), np.zeros(len(times), np.intp)
    least = TIED * np.abs(times[order[len(times) // 2 :][:1]]).sum()
    if shard.strata is not None:
        strata = np.tile(shard.strata.astype(np.intp), len(parts))
        order = order[_by_number(strata[order])]
        strata = strata[order]
    is_new = (np.diff(times[order], prepend=-np.inf) > least) | (np.diff(strata, prepend=-1) != 0)
    numbers = np.empty(len(times), np.intp)
    numbers[order] = is_new.cumsum() - 1
    return numbers, strata[is_new]


@exact_kernel
def _by_number(numbers: np.ndarray) -> np.ndarray:
    """The order that sorts small numbers from 0 stably, found by counting them."""
    ends, order = np.zeros(numbers.max() + 2 if numbers.size else 1, np.intp), np.empty(numbers.size, np.intp)
    for number in numbers:
        ends[number + 1] += 1
    ends = ends.cumsum()
    for place, number in enumerate(numbers):
        order[ends[number]] = place
        ends[number] += 1
    return order


@register_jitable(forceinline=True)
def _two_sum(a: float, b: float) -> tuple[float, float]:
    """A sum and its rounding error. Rows that enter late are subtracted again, which would expose that error."""
    total = a + b
    part = total - a
    return total, (a - (total - part)) + (b - part)


@register_jitable(forceinline=True, _nrt=False)
def _accumulate(high: np.ndarray, low: np.ndarray, to: int, source: int) -> None:
    if low.size:
        for j in range(high.shape[1]):
            high[to, j], error = _two_sum(high[to, j], high[source, j])
            low[to, j] += low[source, j] + error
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
        last, before, factor = end[row] - 1, first[row] - 1, factors[row]
        if enters_late:
            for j in range(width):
                high[last, j], error = _two_sum(high[last, j], factor * values[row, j])
                low[last, j] += error
            for j in range(0 if opens[first[row]] else width):
                high[before, j], error = _two_sum(high[before, j], -factor * values[row, j])
                low[before, j] += error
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
def follow_changes(
    block: np.ndarray,
    kinds: np.ndarray,
    times: np.ndarray,
    opens: np.ndarray,
    factors: np.ndarray,
    sums: np.ndarray,
    out: np.ndarray,
) -> int:
    """Write the lines a (T + b D) and c D for each time that a run of `Changes` completes, and return their number.

    T and D sum the `block`'s lines over those at risk and over those who die, and a, b and c are the time's `factors`.
    `sums` carries T, its rounding error and D from one run to the next.
    """
    width, count = out.shape[1], 0
    high, low, dying = sums[0], sums[1], sums[2]
    for at in range(kinds.size):
        sign, time = -1.0 if kinds[at] == LEAVES else 1.0, times[at]
        for j in range(width):
            high[j], error = _two_sum(high[j], sign * block[at, j])
            low[j] += error
        for j in range(width if kinds[at] == DIES else 0):
            dying[j] += block[at, j]
        if times[at + 1] == time:
            continue
        a, b, c = factors[0, time], factors[1, time], factors[2, time]
        for j in range(width):
            out[count, j] = a * (high[j] + low[j] + b * dying[j])
        for j in range(width if c > 0 else 0):
            out[count + 1, j] = c * dying[j]
        count += 1 + (c > 0)
        for j in range(width):
            dying[j] = 0.0
        for j in range(width if opens[time] else 0):
            high[j] = low[j] = 0.0
    return count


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
def _moments_by_time(times: np.ndarray, kept: np.ndarray, values: np.ndarray, out: np.ndarray) -> np.ndarray:
    for event, value in enumerate(values):
        for power in range(out.shape[0]):
            out[power, times[event]] += value
            value *= kept[event]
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
