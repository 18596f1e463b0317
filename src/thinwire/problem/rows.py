"""The rows of one process's nodes, seen through centred and scaled columns."""

from bisect import bisect_left
from collections.abc import Callable, Sequence
from dataclasses import replace
from enum import IntEnum
from functools import cached_property
from itertools import accumulate, pairwise
from typing import Any, NamedTuple

import numpy as np

from thinwire._utils.jit import THREAD_ENTRIES, in_threads, thread_count
from thinwire.data.matrices import columns_of, widened
from thinwire.data.shard import Shard
from thinwire.problem import chunks, minibatches, passes, sliced, summaries
from thinwire.problem.columns import sparse_columns
from thinwire.problem.evaluation import Evaluation
from thinwire.problem.losses import Loss

MAX_CHUNKS = 32  # per node
RUN_ROWS = 32_768
NO_KEYS, NOTHING = np.zeros(0, np.uint64), np.zeros(0)
# The rows are sliced after so many passes and entries read, by when slices would have saved what they cost.
PASSES_TO_SLICE, WORK_TO_SLICE = 12, 3_000_000


class Keep(IntEnum):
    """What a pass keeps for each row. Each includes the one before."""

    NOTHING = 0
    DUALS = 1  # and the curvatures of the first node's rows alone, in an array for all
    CURVATURES = 2
    PREDICTIONS = 3


class RowBlock:
    """Products with the local rows. A point has a line per column, then the intercept's, and a column per output.

    Points are flat; `points` is one for all local nodes, or one each. Arrays over rows run through the nodes in order.
    Chunks depend on a node's own data alone, so sums do not depend on the engine or the number of threads.
    """

    def __init__(
        self, shards: Sequence[Shard], intercept: bool, outputs: int = 1, given: Any = None, all_ones: Any = None
    ) -> None:
        """`given` and `all_ones` may be those of a block whose rows start with these."""
        is_single = {shard.X.dtype for shard in shards if shard.X.size} == {np.dtype(np.float32)}
        self.shards = shards = shards if is_single else list(map(in_float64, shards))
        self.width: int = shards[0].X.shape[1]
        self.intercept = intercept
        self.outputs = outputs
        self.size = (self.width + intercept) * outputs
        self.starts = np.cumsum([0, *(len(shard.y) for shard in shards)])
        self.entries = np.array([shard.X.size + len(shard.y) for shard in shards])
        self.scaling = np.vstack([np.ones(self.width), np.zeros(self.width)])
        self.given = self._read_given() if given is None else given
        self.targets, self.weights, self.offsets = self.given[:, : self.starts[-1]]
        self._row_starts = [
            None if _is_dense(shard) else np.ascontiguousarray(shard.X.indptr, np.int32) for shard in shards
        ]
        self._all_ones = all_ones or [not _is_dense(shard) and _are_ones(shard.X.data) for shard in shards]
        self.table = np.array([line for node in range(len(shards)) for line in self._lines(node, MAX_CHUNKS)])
        self.node_table = np.array([line for node in range(len(shards)) for line in self._lines(node, 1)])
        self.table.flags.writeable = self.node_table.flags.writeable = not is_single  # see `chunks`
        self.chunk_shares, self._node_shares = _shares(self.table), _shares(self.node_table)
        self.work = int(self.entries.sum()) * outputs
        self._tallest = max(len(shard.y) for shard in shards)
        self._entry_counts: dict[int, np.ndarray] = {}
        self._spans, self._slices = np.zeros((len(self.table), 0), np.int64), sliced.NO_SLICES
        self._passes_to_slice = max(PASSES_TO_SLICE // outputs, WORK_TO_SLICE // (self.work + 1), 1)

    def evaluate(
        self,
        loss: Loss,
        parameters: tuple[float, float],
        points: np.ndarray,
        keep: Keep = Keep.NOTHING,
        batch: int = 0,
        keys: Any = NO_KEYS,
    ) -> Evaluation:
        """Each node's weighted sum of losses and its gradient; with a `batch`, an unbiased estimate of both."""
        if batch:
            estimates = Evaluation(np.empty(len(self.shards)), np.zeros((len(self.shards), self.size)))
            self.add_estimates((loss.address, *parameters), points.ravel(), NOTHING, batch, keys, 1.0, *estimates)
            return estimates
        found = np.empty((max(keep, 2) if keep else 0, self.outputs, self.starts[-1]))  # unwritten pages cost nothing
        task, curved = passes.LOSS_AND_GRADIENT, 1 if keep == Keep.DUALS else len(self.shards)
        sums = self._sweep(task, (loss.address, *parameters), points, found, curved)
        return Evaluation(*sums, *[self._by_row(found[part]) for part in (-2, -1, 0)[: len(found)]])

    def add_estimates(
        self,
        loss: tuple[int, float, float],
        points: np.ndarray,
        reference: np.ndarray,
        batch: int,
        keys: np.ndarray,
        factor: float,
        losses: np.ndarray,
        gradients: np.ndarray,
    ) -> None:
        """`minibatches.add_estimates` for all local nodes. `losses` may be empty."""
        table, batch = self.node_table, batch if batch < self._tallest else self._tallest
        shared = loss, self.outputs, points, reference, self.scaling, self.given, batch, keys, factor, losses, gradients
        if self.work * batch <= THREAD_ENTRIES * self._tallest:
            minibatches.add_estimates(table, *shared)
        else:
            in_threads(lambda part: minibatches.add_estimates(table[part], *shared), self._node_shares)

    def forward(self, points: np.ndarray) -> np.ndarray:
        """Each row's product with the point, without the offset."""
        products = np.empty((1, self.outputs, self.starts[-1]))
        self._sweep(passes.FORWARD, (0, 0.0, 0.0), points, products)
        return self._by_row(products[0])

    def backward(self, factors: np.ndarray) -> np.ndarray:
        """Each node's weighted sum of rows times factors."""
        lines = np.ascontiguousarray(factors.T).reshape(1, self.outputs, self.starts[-1])
        return self._sweep(passes.BACKWARD, (0, 0.0, 0.0), np.empty(self.size), lines)[1]

    def curve(self, curvatures: np.ndarray, changes: Any) -> np.ndarray:
        """Each row's curvature times a change in its prediction. With several outputs that is diag(c) - c c'."""
        if self.outputs == 1:
            return curvatures * changes
        return curvatures * (changes - (curvatures * changes).sum(axis=1, keepdims=True))

    @cached_property
    def node_rows(self) -> list[slice]:
        return [slice(first, last) for first, last in pairwise(self.starts.tolist())]

    def node_sums(self, values: np.ndarray) -> np.ndarray:
        """Each node's weighted sum of one value, or of one line of values, per row."""
        values = values if values.ndim == 1 else values.sum(axis=1)
        return summaries.weighted_sums(self.starts, self.weights, values)

    def summed(self, values: Callable[[slice], Sequence[np.ndarray]], count: int) -> np.ndarray:
        """Each node's weighted sums of `count` lines of values, computed for a run of rows at a time to save memory."""
        sums = np.zeros((len(self.shards), count))
        for node, rows in self.runs:
            lines = values(rows)
            sums[node] += [self.weights[rows] @ (line if line.ndim == 1 else line.sum(axis=1)) for line in lines]
        return sums

    @cached_property
    def runs(self) -> list[tuple[int, slice]]:
        return [
            (node, slice(first, min(first + RUN_ROWS, own.stop)))
            for node, own in enumerate(self.node_rows)
            for first in range(own.start, own.stop, RUN_ROWS)
        ]

    def moments(self) -> list[tuple[float, np.ndarray, np.ndarray]]:
        """Each node's weight, and the means and variances of its raw columns."""
        parts = self._map(lambda line: summaries.column_moments(line, self.weights, self.width), self.table)
        return [pool_moments(parts[first:last]) for first, last in pairwise(self._chunk_starts)]

    def is_dense(self, node: int) -> bool:
        return _is_dense(self.shards[node])

    def entry_counts(self, node: int) -> np.ndarray:
        """How many of a node's rows store each column."""
        if node not in self._entry_counts:
            self._entry_counts[node] = summaries.entry_counts(self.node_table[node], self.width)
        return self._entry_counts[node]

    def squared_norms(self) -> np.ndarray:
        """Each row's squared length."""
        return summaries.squared_norms(self.node_table, self.scaling, self.starts[-1]) + self.intercept

    def submatrix(self, wanted: np.ndarray) -> "Submatrix":
        """A copy of the columns in which a coordinate is `wanted`."""
        kept: Any = wanted.reshape(-1, self.outputs).any(axis=1)
        kept[self.width :] = True
        columns = kept[: self.width].nonzero()[0]
        shards = self._map(lambda node: self._with_columns(node, columns), range(len(self.shards)))
        rows = RowBlock(shards, self.intercept, self.outputs, self.given, self._all_ones)
        rows.scaling = self.scaling.take(columns, axis=1)
        return Submatrix(rows, kept.repeat(self.outputs).nonzero()[0])

    def slice_rows(self) -> bool:
        """Let later passes read a `sliced` copy, if the rows are sparse and few enough. It changes no result."""
        copy = sliced.slice_chunks(self.table, self.width, int(self.entries.sum()) - len(self.targets), self.outputs)
        self._spans, self._slices = copy or (self._spans, self._slices)
        return copy is not None

    def first_node(self) -> "RowBlock":
        """Node 0's rows as a block of their own."""
        own = RowBlock(self.shards[:1], self.intercept, self.outputs, self.given, self._all_ones[:1])
        own.scaling = self.scaling
        return own

    def _with_columns(self, node: int, columns: np.ndarray) -> Shard:
        shard = self.shards[node]
        if self.is_dense(node):
            return replace(shard, X=columns_of(shard.X, columns))
        entries = int(self.entry_counts(node)[columns].sum())
        return replace(shard, X=sparse_columns(self.node_table[node], shard.X, columns, entries))

    def _read_given(self) -> np.ndarray:
        """Each row's target, weight and offset."""
        given = np.zeros((3, self.starts[-1]))  # zeros that are never written take no memory
        for shard, rows in zip(self.shards, self.node_rows, strict=True):
            given[0, rows], given[1, rows] = shard.y, 1.0 if shard.weights is None else shard.weights
            if shard.offset is not None:
                given[2, rows] = shard.offset
        return given

    def _sweep(
        self, task: int, loss: tuple[int, float, float], points: np.ndarray, found: np.ndarray, curved: int = 0
    ) -> tuple[np.ndarray, np.ndarray]:
        if self._passes_to_slice == 0:
            self.slice_rows()
        self._passes_to_slice -= 1
        table, spans, shares = self.table, self._spans, self.chunk_shares
        losses, gradients = np.empty(len(table)), np.empty((len(table), self.size))
        shared = self._slices, task, loss, points.reshape(-1, self.size), self.scaling, self.given, found, curved
        if self.work < THREAD_ENTRIES or len(shares) == 1:
            passes.sweep(table, spans, *shared, losses, gradients)
        else:
            in_threads(lambda at: passes.sweep(table[at], spans[at], *shared, losses[at], gradients[at]), shares)
        return (losses, gradients) if task == passes.FORWARD else (self.by_node(losses), self.by_node(gradients))

    def _by_row(self, lines: np.ndarray) -> np.ndarray:
        return lines[0] if self.outputs == 1 else lines.T

    def _map(self, work: Any, jobs: Any) -> list[Any]:
        return in_threads(work, jobs) if self.entries.sum() > THREAD_ENTRIES else [work(job) for job in jobs]

    @cached_property
    def _chunk_starts(self) -> np.ndarray:
        return np.searchsorted(self.table[:, chunks.NODE], np.arange(len(self.shards) + 1))

    def by_node(self, chunk_values: np.ndarray) -> np.ndarray:
        """Each node's sum of its chunks' lines, in order."""
        if len(chunk_values) == len(self.shards):
            return chunk_values
        return np.array([chunk_values[first:last].sum(axis=0) for first, last in pairwise(self._chunk_starts)])

    def _lines(self, node: int, most: int) -> list[list[int]]:
        shard, starts = self.shards[node], self._row_starts[node]
        wanted = max(1, min(most, int(self.entries[node]) // max(THREAD_ENTRIES, 32 * self.width)))
        count = 1 << (wanted.bit_length() - 1)  # a power of two divides evenly among threads
        arrays = (shard.X, None, None) if starts is None else (shard.X.data, shard.X.indices, starts)
        addresses = [0 if array is None else array.ctypes.data for array in arrays]
        cuts = [len(shard.y) * chunk // count for chunk in range(count + 1)]
        return [
            [*addresses, self._all_ones[node], first, last, self.starts[node], node] for first, last in pairwise(cuts)
        ]


class Submatrix(NamedTuple):
    rows: RowBlock
    places: np.ndarray  # of its coordinates in a whole point


def pool_moments(parts: Sequence[tuple[float, np.ndarray, np.ndarray]]) -> tuple[float, Any, Any]:
    """The weight, means and variances of the union of several parts."""
    weighty = [part for part in parts if part[0] > 0]
    if len(weighty) < 2:
        return (weighty or parts)[0]
    total, origin = sum(weight for weight, _, _ in weighty), weighty[0][1]
    mean = origin + sum(weight / total * (means - origin) for weight, means, _ in weighty)
    return total, mean, sum(weight / total * (spread + (means - mean) ** 2) for weight, means, spread in weighty)


def in_float64(shard: Shard) -> Shard:
    """With a copy of float32 rows."""
    return shard if shard.X.dtype == np.float64 else replace(shard, X=widened(shard.X))


def _are_ones(values: np.ndarray) -> bool:
    return bool((values[:100] == 1).all() and values.min(initial=1) == values.max(initial=1))


def _is_dense(shard: Shard) -> bool:
    return isinstance(shard.X, np.ndarray)


def _shares(table: np.ndarray) -> list[slice]:
    """Runs of chunks with about equally many rows, one per thread."""
    heights, threads = (table[:, chunks.LAST] - table[:, chunks.FIRST]).tolist(), thread_count()
    middles = [end - height / 2 for end, height in zip(accumulate(heights), heights, strict=True)]
    cuts = [bisect_left(middles, sum(heights) * thread / threads) for thread in range(1, threads)]
    return [slice(first, last) for first, last in pairwise([0, *cuts, len(table)]) if last > first]
