"""What is asked of a distributed frame, and one worker's share of it."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.text import listed
from thinwire.data import DataOptions, Rows, clean, from_arrays, is_frame
from thinwire.data.cells import match_names

ROLES = ("target", "weights", "offset")  # the vectors that follow X in a tuple


def library_of(data: Any) -> str | None:
    """The word dask or spark, for a frame or an array of theirs."""
    package = type(data).__module__.partition(".")[0]
    return {"dask": "dask", "dask_expr": "dask", "pyspark": "spark"}.get(package)


@dataclass(frozen=True)
class Request:
    """A frame or a matrix, and `vectors` for its rows, such as the target. Those may be names of its columns.

    The copy that goes to the workers has no `X`, and None for each vector that has blocks of its own.
    """

    X: Any
    vectors: Mapping[str, Any] = field(default_factory=dict)
    options: DataOptions = field(default_factory=DataOptions)
    header: Sequence[str] = ()  # all the frame's columns, of which the workers get those that are used
    columns: Sequence[str] = ()  # for Spark, whose columns travel under numbers: the name of each

    def used(self, header: Sequence[str]) -> list[str]:
        """The columns that the options, or the vectors, refer to. `v[0]` refers to the vector column v."""
        from thinwire.data.readers.tables import Table

        named = [name for name in self.vectors.values() if isinstance(name, str)]
        for name in [*(set(named) - set(header)), *self._lacking(header)]:
            raise InputError(f"there is no column {name!r}; the columns are {listed(header, 30)}")
        wanted = {*Table("", header, self.options).used.values(), *named}
        return [name for name in header if name in wanted or f"{name}[0]" in self.options.columns] or list(header[:1])

    def _lacking(self, header: Sequence[str]) -> list[str]:
        """Columns that a lazy prediction would miss only once it is computed. If all lack, the rows may be a matrix."""
        needed, formula = list(self.options.columns), self.options.parsed
        needed = [name for each in needed for name in formula.variable(each).expression.columns] if formula else needed
        lacking = [name for name in needed if not match_names([name, name.rpartition("[")[0]], header)]
        return lacking if len(lacking) < len(needed) else []


@dataclass
class Share:
    """The partitions of one worker, end to end, which make one node."""

    name: str
    request: Request
    X: Any  # a matrix, or a frame of pandas or Arrow
    vectors: dict[str, Any] = field(default_factory=dict)  # those that are no columns of X
    sizes: Mapping[int, int] = field(default_factory=dict)  # the rows of each partition, if known

    def arrays(self) -> tuple[Any, dict[str, Any]]:
        """The features, and each vector. The share lets go of them, so that they are freed once they are encoded."""
        X, self.X = self.X, None
        inside = {role: name for role, name in self.request.vectors.items() if name is not None}
        if not is_frame(X):
            return X, self.vectors
        if hasattr(X, "iloc"):
            vectors = {role: X[name] for role, name in inside.items()}
            for name in set(inside.values()):
                X = X.copy(deep=False)
                del X[name]  # `drop` would copy the other columns
            return X, vectors
        from thinwire.frames.vectors import named, unpacked

        X = named(X, self.request.columns)
        vectors = {role: X[name].to_numpy() for role, name in inside.items()}
        X, roles = X.drop_columns(list(set(inside.values()))), self.request.options.roles
        found = match_names(roles.values(), X.column_names)
        features = unpacked(X, list(found.values()))
        if not is_frame(features):  # a matrix has no room for the other columns
            for role, name in roles.items():
                if name in found:
                    vectors.setdefault(role, X[found[name]].to_numpy())
                elif role not in vectors and not (role == "weights" and self.request.options.fitted):
                    raise InputError(f"there is no column {name!r}; the columns are {listed(self.request.header, 30)}")
        return features, vectors

    def rows(self, options: DataOptions, for_fit: bool = False) -> Rows:
        """The node's rows; `for_fit`, cleaned too."""
        X, vectors = self.arrays()
        own = options
        if self.request.header and not is_frame(X):  # the options have chosen a vector column, and are done
            own = replace(options, columns=(), drop=(), weights=None, offset=None)
        elif self.request.header and not options.fitted:
            own = replace(options, columns=_elements(options.columns, list(map(str, _names(X)))))
        rows = from_arrays(X, *map(vectors.get, ROLES), name=self.name, options=own)  # type: ignore[call-arg, misc, arg-type]
        del X, vectors
        header = [*self.request.header, *rows.header] if rows.header else ()
        rows = replace(rows, header=list(dict.fromkeys(header)), where=self._place, pooled_labels=())
        return replace(clean(rows, own), cleaned_for=options) if for_fit else rows

    @property
    def _place(self) -> Callable[[int], str]:
        numbers, starts = list(self.sizes), np.cumsum([0, *self.sizes.values()])

        def place(row: int) -> str:
            at = int(starts.searchsorted(row, "right")) - 1
            return f"partition {numbers[at]}, row {row - starts[at]}" if numbers else f"row {row}"

        return place


Work = Callable[[Share, Any], Any]  # a worker's part in a job, from its share and its backend


def _names(frame: Any) -> Sequence[Any]:
    return list(frame.columns if hasattr(frame, "iloc") else frame.column_names)


def _elements(wanted: Sequence[str], header: Sequence[str]) -> tuple[str, ...]:
    """The `wanted` columns, with each vector column's elements in its place."""
    present = set(header)
    return tuple(
        element
        for name in wanted
        for element in ([own for own in header if own.startswith(f"{name}[")] if f"{name}[0]" in present else [name])
    )
