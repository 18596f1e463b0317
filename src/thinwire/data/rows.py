"""One node's rows before the nodes have agreed on columns, and where each row came from."""

import re
from collections import Counter
from collections.abc import Callable, Collection, Sequence
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import TypeAlias

import numpy as np
from scipy.sparse import csr_array

from thinwire.data import limits
from thinwire.data.column import Column, Label, listed, match_names, shown
from thinwire.data.options import DataOptions
from thinwire.errors import InputError

Matrix: TypeAlias = np.ndarray | csr_array
Unused = Callable[[Sequence[str]], Collection[str]]  # picks the names in a header that need not be read
PANDAS_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0")  # row numbers, saved as a column


class Layout(IntEnum):
    """The form of a node's features. Nodes send these numbers to each other."""

    NONE = 0
    DENSE = 1
    SPARSE = 2
    LIBSVM_FROM_1 = 3
    LIBSVM_FROM_0 = 4
    TABLE = 5

    @property
    def family(self) -> str:
        """Only layouts of one family can be fitted together."""
        return ("nothing", "an array", "an array", "LIBSVM rows", "LIBSVM rows", "a table")[self]

    @property
    def is_libsvm(self) -> bool:
        return self in (Layout.LIBSVM_FROM_1, Layout.LIBSVM_FROM_0)


@dataclass(frozen=True)
class Source:
    """A file or an array. `line_of` finds a row's line in a text file."""

    name: str
    rows: int
    line_of: Callable[[int], int] | None = None
    first_row: int = 0  # the number by which users know the first row, where there are no lines


@dataclass(frozen=True)
class Origin:
    """`positions` are the rows' places in `sources` laid end to end; None means all of them, in order."""

    sources: tuple[Source, ...]
    positions: np.ndarray | None = None

    def places(self) -> np.ndarray:
        return np.arange(sum(source.rows for source in self.sources)) if self.positions is None else self.positions

    def where(self, row: int) -> str:
        place = int(self.places()[row])
        for source in self.sources:
            if place < source.rows:
                break
            place -= source.rows
        position = f"line {source.line_of(place)}" if source.line_of else f"row {place + source.first_row}"
        return f"{source.name}, {position}" if source.name else position


@dataclass(frozen=True)
class Rows:
    """Features are in `columns` for a table and in `matrix` otherwise. The arrays may be the user's own."""

    name: str
    layout: Layout
    count: int
    origin: Origin
    matrix: Matrix = field(default_factory=lambda: np.empty((0, 0)))
    columns: dict[str, Column] = field(default_factory=dict)
    target: Column | None = None
    weights: np.ndarray | None = None
    offset: np.ndarray | None = None
    dropped: int = 0  # rows left out for missing cells
    absent_drops: tuple[int, ...] = ()  # positions in the option `drop` of names that these rows never had
    pooled_labels: Sequence[Label] | None = None  # of all the rows from which these were split
    cleaned_for: DataOptions | None = None

    def __len__(self) -> int:
        return self.count

    @property
    def width(self) -> int:
        return len(self.columns) if self.layout is Layout.TABLE else self.matrix.shape[1]

    @property
    def weighted(self) -> np.ndarray | slice:
        """An index for the rows whose weight is above zero."""
        return slice(None) if self.weights is None else self.weights > 0

    def error(self, problem: str, at: np.ndarray | None = None) -> InputError:
        """An error that names these rows or, given a mask, the file and line of the first marked row."""
        place = self.name if at is None else self.origin.where(int(np.argmax(at)))
        return InputError(f"{place}: {problem}" if place else problem)

    def find(self, names: Sequence[str]) -> list[str]:
        """The spellings of these column names here."""
        found = match_names(names, self.columns)
        if absent := [name for name in names if name not in found]:
            raise self.error(f"there is no column {listed(absent)}; the columns are {listed(self.columns, 30)}")
        return [found[name] for name in names]

    def take(self, rows: np.ndarray) -> "Rows":
        """A run of neighbouring rows is a view, not a copy."""
        run = slice(rows[0], rows[-1] + 1) if len(rows) and (np.diff(rows) == 1).all() else rows
        return replace(
            self,
            count=len(rows),
            origin=Origin(self.origin.sources, self.origin.places()[rows]),
            matrix=self.matrix if self.layout is Layout.TABLE else _take_rows(self.matrix, run),
            columns={name: column.take(run) for name, column in self.columns.items()},
            target=self.target and self.target.take(rows),
            weights=None if self.weights is None else self.weights[rows],
            offset=None if self.offset is None else self.offset[rows],
        )


def _take_rows(matrix: Matrix, rows: np.ndarray | slice) -> Matrix:
    if isinstance(matrix, np.ndarray) or isinstance(rows, np.ndarray):
        return matrix[rows]
    indptr = matrix.indptr[rows.start : rows.stop + 1]
    entries = slice(indptr[0], indptr[-1])
    return sparse_rows(matrix.data[entries], matrix.indices[entries], indptr - indptr[0], matrix.shape[1])


def no_rows(name: str = "") -> Rows:
    """A node without data. It takes whatever columns the others agree on."""
    return Rows(name, Layout.NONE, 0, Origin(()), target=Column(np.empty(0)))


def table_rows(source: Source, names: dict[int, str], columns: dict[int, Column]) -> Rows:
    """Both are keyed by position. A column that was not read is kept with every cell missing, for its name."""
    unread = Column(np.broadcast_to(np.nan, source.rows))
    named = {name: columns.get(at, unread) for at, name in names.items()}
    rows = Rows(source.name, Layout.TABLE, source.rows, Origin((source,)), columns=named)
    if repeated := [name for name, times in Counter(names.values()).items() if times > 1]:
        raise rows.error(f"more than one column is named {listed(repeated)}")
    return rows


def check_table_width(name: str, width: int) -> None:
    if width > limits.TABLE_COLUMNS:
        raise InputError(f"{name or 'X'} has {width:,} columns; the limit for a table is {limits.TABLE_COLUMNS:,}")


def too_many_levels(name: str, column: str) -> InputError:
    problem = f"column {shown(column)} has more than {limits.LEVELS:,} levels, the limit; an ID belongs in --drop"
    return InputError(f"{name}: {problem}" if name else problem)


def sparse_rows(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, width: int) -> csr_array:
    """A CSR matrix on these very arrays where their types allow. SciPy's constructor would copy slices."""
    if indptr[-1] > limits.ENTRIES:
        raise InputError(f"one node has {indptr[-1]:,} entries; the limit is {limits.ENTRIES:,}, so use more nodes")
    matrix = csr_array((len(indptr) - 1, width))
    matrix.data = np.ascontiguousarray(data, np.float64)
    matrix.indices = np.ascontiguousarray(indices, np.int32)
    matrix.indptr = np.ascontiguousarray(indptr, np.int32)
    return matrix
