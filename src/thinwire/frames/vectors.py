"""Spark's vector and array columns, as Arrow has them, turned into matrices."""

from collections.abc import Collection, Sequence
from itertools import groupby
from operator import itemgetter
from typing import Any

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from thinwire._utils.errors import InputError
from thinwire._utils.text import shown
from thinwire.data.rows import sparse_rows

VECTOR_FIELDS = ["size", "indices", "values"]  # a dense vector has only the last
SPREAD_WIDTH = 2_000  # beside other features a vector becomes a dense column for each element, so it must be short


def named(table: pa.Table, names: Sequence[str]) -> pa.Table:
    """The columns under these names. Those that share a name are the fields of a vector."""
    columns = {}
    for name, group in groupby(zip(names, table.columns, strict=True), itemgetter(0)):
        parts = [part for _, part in group]
        columns[name] = pc.make_struct(*parts, field_names=VECTOR_FIELDS) if parts[1:] else parts[0]
    return pa.table(columns)


def is_vector(kind: pa.DataType) -> bool:
    if pa.types.is_struct(kind):
        return [field.name for field in kind] == VECTOR_FIELDS
    is_list = pa.types.is_list(kind) or pa.types.is_large_list(kind)
    return is_list and (pa.types.is_floating(kind.value_type) or pa.types.is_integer(kind.value_type))


def unpacked(table: pa.Table, roles: Collection[str]) -> Any:
    """The matrix of a vector column, if that is the only feature. Else the table, with v[0], v[1], ... for a vector."""
    vectors = [field.name for field in table.schema if is_vector(field.type)]
    if len(vectors) == 1 and set(table.column_names) - set(roles) == set(vectors):
        return _matrix(table[vectors[0]], vectors[0])
    columns = dict[str, Any]()
    for name, column in zip(table.column_names, table.columns, strict=True):
        if name not in vectors:
            columns[name] = column
        elif (matrix := _matrix(column, name)).shape[1] <= SPREAD_WIDTH:
            elements = (matrix if isinstance(matrix, np.ndarray) else matrix.toarray()).T
            columns |= {f"{name}[{at}]": values for at, values in enumerate(elements)}
        else:
            raise InputError(
                f"column {shown(name)} has vectors of over {SPREAD_WIDTH:,} elements, so it must be the only feature; "
                f"give columns=[{name!r}], or join the others to it with VectorAssembler"
            )
    return pa.table(columns) if vectors else table


def _matrix(column: pa.ChunkedArray, name: str) -> Any:
    """Sparse, unless all the vectors are dense."""
    values = pc.struct_field(column, "values") if pa.types.is_struct(column.type) else column
    if values.null_count:
        raise InputError(f"column {shown(name)} has {values.null_count:,} missing vectors; filter out those rows")
    lengths, entries = pc.list_value_length(values).to_numpy(), pc.list_flatten(values).to_numpy()
    is_sparse, widths = np.zeros(len(lengths), bool), lengths
    if values is not column:
        sizes = pc.struct_field(column, "size").fill_null(-1).to_numpy()
        widths = np.where(is_sparse := sizes >= 0, sizes, lengths)
    if widths.min() != widths.max():
        raise InputError(f"column {shown(name)} has vectors of both {widths.min():,} and {widths.max():,} elements")
    if not is_sparse.any():
        return entries.reshape(len(lengths), widths[0])
    indices = pc.list_flatten(pc.struct_field(column, "indices")).to_numpy()
    if not is_sparse.all():
        is_stored, stored, indices = np.repeat(is_sparse, lengths), indices, np.empty(len(entries), np.int32)
        indices[is_stored], indices[~is_stored] = stored, np.tile(np.arange(widths[0]), np.count_nonzero(~is_sparse))
    return sparse_rows(entries, indices, np.append(0, np.cumsum(lengths)), int(widths[0]))
