"""Read Parquet files through PyArrow, a batch of rows at a time."""

from collections.abc import Sequence
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow.parquet import ParquetFile

from thinwire.data import limits
from thinwire.data.column import Column, concatenate, from_distinct, match_names, shown
from thinwire.data.rows import PANDAS_INDEX, Rows, Source, Unused, check_table_width, table_rows, too_many_levels
from thinwire.errors import InputError

BATCH_CELLS = 1 << 18


def read_parquet(path: Path, wanted: Sequence[str], unused: Unused) -> Rows:
    """`wanted` columns are kept apart from the numeric features, which can then be fitted as they lie."""
    try:
        with pa.OSFile(str(path)) as source:  # this one local file, whatever its name looks like
            return _rows(path, ParquetFile(source, buffer_size=1 << 16, pre_buffer=False), wanted, unused)
    except pa.ArrowException as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{path}: cannot be read as Parquet: {reason[:200]!r}") from error


def _rows(path: Path, file: ParquetFile, wanted: Sequence[str], unused: Unused) -> Rows:
    schema, source = file.schema_arrow, Source(str(path), file.metadata.num_rows, first_row=1)
    check_table_width(str(path), len(schema))
    names = {at: name for at, name in enumerate(schema.names) if not PANDAS_INDEX.fullmatch(name)}
    header = list(table_rows(source, names, {}).columns)  # refuses a repeated name
    skipped, roles = unused(header), set(match_names(wanted, header).values())
    types = {field.name: field.type for field in schema if field.name not in skipped}
    used = [name for name in header if name in types]
    if nested := [name for name in used if pa.types.is_nested(types[name])]:
        raise InputError(f"{path}: column {shown(nested[0])} holds lists or records; flatten it or use --drop")
    numeric = [name for name in used if pa.types.is_integer(types[name]) or pa.types.is_floating(types[name])]
    columns = _numbers(path, file, [name for name in numeric if name not in roles])
    columns |= _numbers(path, file, [name for name in numeric if name in roles])
    columns |= {name: _text(path, file, name) for name in used if name not in columns}
    return table_rows(source, names, {at: columns[name] for at, name in names.items() if name in columns})


def _numbers(path: Path, file: ParquetFile, names: list[str]) -> dict[str, Column]:
    """Columns that lie side by side in one row-major matrix."""
    if not names:
        return {}
    matrix, finite, count = np.empty((file.metadata.num_rows, len(names))), np.ones(len(names), bool), 0
    doubles = pa.schema([(name, pa.float64()) for name in names])
    for batch in file.iter_batches(max(1024, BATCH_CELLS // len(names)), columns=names, use_threads=False):
        if batch.schema != doubles:
            batch = batch.select(names).cast(doubles, safe=False)
        numbers = np.asarray(batch.to_tensor(null_to_nan=True, row_major=False)).reshape(-1, len(names))
        finite &= np.isfinite(numbers).all(axis=0)
        if (count := count + len(numbers)) <= len(matrix):
            matrix[count - len(numbers) : count] = numbers
    _check_count(path, file, count)
    return {name: Column(matrix[:, at], finite=bool(finite[at])) for at, name in enumerate(names)}


def _text(path: Path, file: ParquetFile, name: str) -> Column:
    """Any other type is read as it is written, so a decimal becomes the number that a CSV file would give."""
    pieces, words = [Column(np.empty(0))], set[str]()
    for batch in file.iter_batches(BATCH_CELLS, columns=[name], use_threads=False):
        try:
            cells = batch.column(name).cast(pa.large_string()).dictionary_encode("encode")
        except pa.ArrowException as error:
            raise InputError(f"{path}: column {shown(name)} holds neither numbers nor text; use --drop") from error
        column = from_distinct([cell or "" for cell in cells.dictionary.to_pylist()])
        words.update(column.words)
        if len(words) > limits.LEVELS:
            raise too_many_levels(str(path), name)
        pieces.append(column.take(np.from_dlpack(cells.indices)))
    _check_count(path, file, sum(len(piece.numbers) for piece in pieces))
    return concatenate(pieces[1:] or pieces)


def _check_count(path: Path, file: ParquetFile, count: int) -> None:
    if count != file.metadata.num_rows:
        raise InputError(f"{path}: this Parquet file claims {file.metadata.num_rows:,} rows, but has {count:,}")
