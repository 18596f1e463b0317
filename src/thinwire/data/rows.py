"""One node's rows before the nodes have agreed on columns."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from enum import IntEnum
from typing import Any, TypeAlias

import numpy as np
from scipy.sparse import csr_array

from thinwire._utils.errors import InputError
from thinwire._utils.text import listed
from thinwire.data import limits
from thinwire.data.cells import Cells, Label, factorize, is_missing, match_names
from thinwire.data.options import DataOptions

Matrix: TypeAlias = np.ndarray | csr_array
NO_MATRIX = np.empty((0, 0))
SHOWN_PROBLEMS = 20
GROUPINGS = ("strata", "clusters")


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
class Rows:
    """The arrays may be the user's own. A table keeps its numbers in `matrix`, which can often be fitted as it lies."""

    name: str
    layout: Layout
    count: int
    matrix: Matrix = field(default_factory=lambda: NO_MATRIX)
    target: np.ndarray | None = None
    weights: np.ndarray | None = None
    offset: np.ndarray | None = None
    where: Callable[[int], str] = "row {}".format  # a row's place, as the user knows it
    columns: dict[str, int | Cells] = field(default_factory=dict)  # of a table: a position in `matrix`, or the cells
    finite: Sequence[bool] = ()  # for each column of its matrix, whether that is known to hold finite numbers alone
    header: Sequence[str] = ()  # all its names, read or not
    untyped: Mapping[str, str] = field(default_factory=dict)  # the decimal mark of text that no type declares as such
    problems: Sequence[str] = ()  # found in reading, and reported with those of the cells
    class_order: Sequence[str] = ()  # as the target's type declares it
    coding: Mapping[str, float] = field(default_factory=dict)  # the code of each of the target's value labels
    dropped: int = 0  # rows left out for missing cells
    pooled_labels: Sequence[Label] | None = None  # of all the rows from which these were split
    keys: Mapping[str, Cells] = field(default_factory=dict)  # any time, entry, strata and clusters, as in a `Shard`
    excluded: int = 0  # rows that `where` left out
    selected_by: str | None = None  # that condition
    origin: np.ndarray | None = None  # see `positions`
    kept: Mapping[str, Any] = field(default_factory=dict)  # Arrow arrays for each column of the option `keep`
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

    def positions(self) -> np.ndarray:
        """Each row's place among those that were read."""
        return np.arange(len(self)) if self.origin is None else self.origin

    def coded_keys(self) -> dict[str, Any]:
        """The `keys` as a shard takes them."""
        return {
            key: factorize(cells)[1].astype(np.intp) if key in GROUPINGS else cells for key, cells in self.keys.items()
        }

    def column(self, name: str) -> Cells:
        """Numbers are float64, whatever the matrix holds."""
        cells = self.columns[name]
        return self.matrix[:, cells].astype(np.float64, copy=False) if isinstance(cells, int) else cells

    def is_finite(self, name: str) -> bool:
        """True spares the passes that look for other cells."""
        return isinstance(at := self.columns[name], int) and self.finite[at]

    def gaps(self) -> Iterator[tuple[str, np.ndarray]]:
        """Each column that has missing cells, with a mask of them."""
        masks = ((name, is_missing(self.column(name))) for name in self.columns if not self.is_finite(name))
        return ((name, mask) for name, mask in masks if mask.any())

    def error(self, problem: str, at: np.ndarray | None = None, kind: type[InputError] = InputError) -> InputError:
        """An error that names these rows and, given a mask, the line of the first marked row."""
        place = ", ".join(filter(None, [self.name, "" if at is None else self.where(int(np.argmax(at)))]))
        return kind(f"{place}: {problem}" if place else problem)

    def find(self, names: Sequence[str]) -> list[str]:
        """The spellings of these column names here."""
        found = match_names(names, self.header)
        if absent := [name for name in names if name not in found]:
            hint = "; if that is several, give the --delimiter" * (len(self.header) == 1)
            raise self.error(f"there is no column {listed(absent)}; the columns are {listed(self.header, 30)}{hint}")
        return [found[name] for name in names]

    def take(self, rows: np.ndarray, matrix: Matrix | None = None) -> "Rows":
        """A run of neighbouring rows is a view, not a copy. `matrix`, if given, has been taken already."""
        run = slice(rows[0], rows[-1] + 1) if len(rows) and (np.diff(rows) == 1).all() else rows
        where, vectors = self.where, {role: getattr(self, role) for role in ("target", "weights", "offset")}
        taken: dict[str, Any] = {role: values[rows] for role, values in vectors.items() if values is not None}
        apart = {name: _take_rows(cells, run) for name, cells in self.columns.items() if not isinstance(cells, int)}
        taken |= {"matrix": _take_rows(self.matrix, run) if matrix is None else matrix, "columns": self.columns | apart}
        taken["keys"] = {key: _take_rows(cells, run) for key, cells in self.keys.items()}
        taken["origin"] = rows if self.origin is None else self.origin[rows]
        return replace(self, count=len(rows), where=lambda row: where(int(rows[row])), **taken)

    def as_table(self, names: Sequence[str]) -> "Rows":
        matrix = self.matrix if isinstance(self.matrix, np.ndarray) else self.matrix.toarray()
        columns, finite = {name: at for at, name in enumerate(names)}, finite_columns(matrix).tolist()
        return replace(self, layout=Layout.TABLE, matrix=matrix, columns=columns, header=names, finite=finite)


def finite_columns(matrix: np.ndarray) -> np.ndarray:
    with np.errstate(all="ignore"):
        return np.isfinite(np.ones(len(matrix), matrix.dtype) @ matrix)


def _take_rows(matrix: Matrix | Cells, rows: np.ndarray | slice) -> Matrix | Cells:
    if not isinstance(matrix, csr_array):
        return matrix[rows] if isinstance(rows, slice) or isinstance(matrix, np.ndarray) else matrix.take(rows)
    if isinstance(rows, np.ndarray):
        return matrix[rows]
    indptr = matrix.indptr[rows.start : rows.stop + 1]
    entries = slice(indptr[0], indptr[-1])
    return sparse_rows(matrix.data[entries], matrix.indices[entries], indptr - indptr[0], matrix.shape[1])


def no_rows(name: str = "") -> Rows:
    """A node without data. It takes whatever columns the others agree on."""
    return Rows(name, Layout.NONE, 0, target=np.empty(0))


def sparse_rows(data: np.ndarray, indices: np.ndarray, indptr: np.ndarray, width: int) -> csr_array:
    """A CSR matrix on these very arrays where their types allow. SciPy's constructor would copy slices."""
    if indptr[-1] > limits.ENTRIES:
        raise InputError(f"one node has {indptr[-1]:,} entries; the limit is {limits.ENTRIES:,}, so use more nodes")
    matrix = csr_array((len(indptr) - 1, width))
    matrix.data = np.ascontiguousarray(data, np.float32 if data.dtype == np.float32 else np.float64)
    matrix.indices = np.ascontiguousarray(indices, np.int32)
    matrix.indptr = np.ascontiguousarray(indptr, np.int32)
    return matrix


class Problems(list[str]):
    """Errors gathered so that one run reports them all."""

    @contextmanager
    def noted(self) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            self += [] if str(error) in self else [str(error)]

    def refuse(self) -> None:
        if self:
            more = [f"and {len(self) - SHOWN_PROBLEMS:,} more problems"] * (len(self) > SHOWN_PROBLEMS)
            raise InputError("\n".join(self[:SHOWN_PROBLEMS] + more))
