"""Tables whose columns declare their types: DataFrames, Parquet, Arrow, Stata, SPSS, SAS and spreadsheets."""

import io
import re
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from pathlib import Path
from typing import IO, Any

import numpy as np
import pyarrow as pa

from thinwire._utils.errors import DataWarning, InputError, require
from thinwire._utils.text import listed, shown
from thinwire.data.cells import as_label, by_value, is_yes_or_no, match_names, number
from thinwire.data.options import DataOptions
from thinwire.data.readers.header import HEAD_LINES, find_header
from thinwire.data.readers.openers import Location, open_data
from thinwire.data.readers.tables import Table
from thinwire.data.rows import Rows

BATCH_CELLS = 1 << 18  # converted at a time, which stay in cache
XPORT_RECORD = 80  # bytes; a SAS transport file is whole records, and does not state its number of rows
PARQUET_BATCHES = 4  # decoded at a time, since each turn to a column fetches its dictionary again


def read_frame(frame: Any, name: str, options: DataOptions) -> Rows:
    """A frame of pandas, Arrow, or any library that Narwhals knows. A lazy one computes only the columns used."""
    if isinstance(frame, pa.Table | pa.RecordBatch):
        table = _declared(name, frame.schema, options)
        _add_arrow(table, frame.select(list(table.used)))
    elif hasattr(frame, "iloc"):
        table = Table(name, list(map(str, frame.columns.tolist())), options)
        places: Iterable[int] = table.used
        if hasattr(frame, "compute"):  # Dask's, when no cluster is to fit it
            frame, places = frame.iloc[:, list(places)].compute(), range(len(table.used))
        names = frame.columns.tolist()  # by name is several times quicker
        series = (frame[names[at]] if frame.columns.is_unique else frame.iloc[:, at] for at in places)
        _add_columns(table, list(map(_from_pandas, series)), len(frame))
    else:
        import narwhals

        frame = narwhals.from_native(frame)
        table = Table(name, frame.collect_schema().names(), options)
        used = frame.select([table.header[at] for at in table.used] or table.header[0])
        _add_arrow(table, (used.collect() if isinstance(used, narwhals.LazyFrame) else used).to_arrow())
    return table.rows("row {}".format)


def read_arrow(
    path: Location, file: IO[bytes], options: DataOptions, is_parquet: bool, in_pieces: bool = False
) -> Iterator[Rows]:
    from pyarrow.parquet import ParquetFile

    is_local = isinstance(path, Path)
    source = pa.OSFile(str(path)) if isinstance(file, io.BufferedReader) and is_local else file  # quicker
    buffer = 1 << 16 if is_local else 0  # from a URL, one request for each column of a row group
    reader = ParquetFile(source, buffer_size=buffer, pre_buffer=False) if is_parquet else pa.ipc.open_file(source)
    table = _declared(str(path), reader.schema_arrow if is_parquet else reader.schema, options)
    names = [table.header[at] for at in table.used]
    if is_parquet:
        table.expected = 0 if in_pieces else reader.metadata.num_rows
        batches = reader.iter_batches(PARQUET_BATCHES * _batch_rows(table), columns=names, use_threads=False)
    else:
        batches = map(reader.get_batch, range(reader.num_record_batches))
    first = last = 1
    for batch in batches:
        if in_pieces and table.is_full:
            yield table.rows(partial(_row, first))
            first = last
        _add_arrow(table, batch if batch.schema.names == names else batch.select(names))
        last += len(batch)
    yield table.rows(partial(_row, first))


def _row(first: int, row: int) -> str:
    return f"row {first + row}"


def read_statistical(path: Location, file: IO[bytes], options: DataOptions, kind: str) -> Rows:
    """ReadStat turns missing codes into missing cells. SAS keeps value labels in a catalogue beside the file."""
    read = getattr(require("pyreadstat", "formats"), f"read_{kind}")
    given: dict[str, Any] = {"output_format": "dict"} | ({"encoding": options.encoding} if options.encoding else {})
    about = read(file, metadataonly=True, **given)[1]
    labels = about.variable_value_labels
    catalogues = (own for own in (path.with_suffix(".sas7bcat"), path.with_name("formats.sas7bcat")) if own.exists())
    if kind == "sas7bdat" and (catalogue := next(catalogues, None)):
        with open_data(catalogue) as opened:
            formats = require("pyreadstat", "formats").read_sas7bcat(opened, **given)[1].value_labels
        labels = {name: formats[own] for name, own in about.variable_to_label.items() if own in formats}
    if kind == "xport" and file.seek(0, io.SEEK_END) % XPORT_RECORD:
        raise InputError(f"{path}: the file has been cut short")
    table = Table(str(path), about.column_names, options)
    file.seek(0)
    data = read(file, usecols=list(table.used.values()) or table.header[:1], **given)[0]
    count = len(next(iter(data.values()), ()))
    columns = [_labelled(table, name, data.pop(name), labels.get(name)) for name in table.used.values()]
    _add_columns(table, columns, count)
    return table.rows(lambda row: f"row {row + 1}")


def read_spreadsheet(path: Location, file: IO[bytes], options: DataOptions, keep_blank: bool) -> Rows:
    """A sheet's columns have no types, so its text is read as a CSV file's is; but codes such as 038 stay text."""
    book = require("python_calamine", "formats").CalamineWorkbook.from_filelike(file)
    names = [name for name in book.sheet_names if options.sheet in (None, name)]
    used = [sheet for name in names if (sheet := book.get_sheet_by_name(name, load_merged_cells=False)).height]
    tables = [sheet for sheet in used if min(sheet.height, sheet.width) > 1] or used  # not a page of notes
    if len(tables) != 1:
        raise InputError(f"{path}: say with --sheet which sheet has the table; there are {listed(book.sheet_names)}")
    (sheet,) = tables
    cells = ([None if cell == "" else cell for cell in row] for row in sheet.to_python())
    rows = list(enumerate(cells, sheet.start[0] + 1))
    filled = [(line, row) for line, row in rows if row.count(None) < len(row)]
    head = [(line, [(_spelled(cell) or "").strip() for cell in row]) for line, row in filled[:HEAD_LINES]]
    above, header = find_header(path, [record for record in head if any(record[1])])
    body = [(line, row) for line, row in (rows if keep_blank else filled) if line > above]
    table = Table(str(path), header, options)
    columns = {name: [row[at] for _, row in body] for at, name in table.used.items()}
    for name, column in columns.items():
        if any(isinstance(cell, str) and re.fullmatch(r"0\d+", cell) for cell in column):
            columns[name] = list(map(_spelled, column))
        else:
            table.untyped[name] = options.decimal or "."
    _add_columns(table, list(columns.values()), len(body))
    lines = [line for line, _ in body]
    return table.rows(lambda row: f"row {lines[row]}", str(body[-1][1][0]) if body else "")


def _declared(name: str, schema: pa.Schema, options: DataOptions) -> Table:
    """pandas' metadata marks the index, and categories of numbers, which Parquet stores as plain numbers."""
    noted = (schema.pandas_metadata if b"pandas" in (schema.metadata or ()) else None) or {}
    index = [column for column in noted.get("index_columns", ()) if isinstance(column, str)]
    table = Table(name, schema.names, options, index)
    table.text |= {column["name"] for column in noted.get("columns", ()) if column["pandas_type"] == "categorical"}
    return table


def _batch_rows(table: Table) -> int:
    return max(512, BATCH_CELLS // (len(table.used) + 1))


def _add_arrow(table: Table, columns: pa.Table | pa.RecordBatch) -> None:
    """polars' Categorical, unlike its Enum, declares no order."""
    fields = [columns.field(at) for at, kind in enumerate(columns.schema.types) if isinstance(kind, pa.DictionaryType)]
    loose = [field.name for field in fields if b"_PL_CATEGORICAL" in b"".join(field.metadata or ())]
    for batch in pa.table(columns).to_batches(_batch_rows(table)):
        arrays = batch.columns[: len(table.used)]
        for at in map(batch.schema.get_field_index, loose):
            arrays[at] = arrays[at].cast(pa.dictionary(pa.int64(), pa.large_string())).dictionary_decode()
        table.add(arrays, len(batch))


def _add_columns(table: Table, columns: Sequence[Any], count: int) -> None:
    """A column of mixed things declares nothing, so it is read as a CSV file's would be."""
    table.expected, step = count, max(_batch_rows(table), count // 16)
    for start in range(0, count, step):
        arrays = []
        for name, column in zip(table.used.values(), columns, strict=True):
            try:
                is_float = isinstance(column, np.ndarray) and column.dtype.kind == "f"  # whose NaN need no mask
                array = pa.array(column[start : start + step], from_pandas=not is_float)
            except (pa.ArrowException, TypeError, OverflowError):
                decimal = table.untyped.setdefault(name, ".")
                array = pa.array((_spelled(cell, decimal) for cell in column[start : start + step]), pa.string())
            arrays.append(array.combine_chunks() if isinstance(array, pa.ChunkedArray) else array)
        table.add(arrays, min(step, count - start))


def _from_pandas(series: Any) -> Any:
    """Arrow would store periods and the intervals of `pandas.cut` as bare numbers, so they are spelled out."""
    if series.dtype.kind == "c":
        raise InputError(f"column {shown(series.name)} must hold real numbers, not {series.dtype}")
    if isinstance(series.dtype, np.dtype) and series.dtype.kind in "fiubO":  # Arrow takes these far quicker bare
        return series.to_numpy()
    if series.dtype.name == "category" and series.dtype.categories.dtype.kind == "O":
        return series.array.rename_categories(str)
    return series.astype("string").array if series.dtype.name.startswith(("period", "interval")) else series.array


def _spelled(cell: Any, decimal: str = ".") -> str | None:
    if isinstance(cell, float):
        return str(as_label(float(cell))).replace(".", decimal)
    return None if cell is None or str(cell) == "NaT" else str(cell)


def _labelled(table: Table, name: str, cells: Iterable[Any], labels: dict[Any, str] | None) -> Any:
    """A column whose values all have labels is categorical, in the order of its codes, unless it must be a number."""
    if not labels or (name not in table.text and table.options.fitted):
        return cells
    marks = set(map(number, table.options.na_values or ()))
    values = {cell for cell in cells if cell is not None and cell == cell and cell != ""} - marks
    if name not in table.text and not values <= labels.keys():
        if named := [f"{_spelled(code)} ({label})" for code, label in labels.items() if code in values]:
            problem = f"is read as numbers, with {listed(named, 4)}; give any missing codes in --na-values"
            warnings.warn(table.about(name, problem), DataWarning, stacklevel=2)
        return cells
    if name in match_names([table.options.target or ""], table.header).values():
        table.coding = {word: c for c, word in labels.items() if isinstance(c, int | float) and c not in marks}
    if name in table.roles and name not in table.text:
        return cells
    codes, shared = sorted((values | set(labels)) - marks, key=by_value), Counter(labels.values())
    if name in table.roles and is_yes_or_no(labels.get(code, "") for code in values):
        codes.sort(key=lambda code: labels.get(code, "").casefold())  # Yes is positive, whatever its code
    places, words = {code: at for at, code in enumerate(codes)}, [labels.get(c, str(_spelled(c))) for c in codes]
    words = [f"{word} ({_spelled(c)})" if shared[word] > 1 else word for c, word in zip(codes, words, strict=True)]
    return pa.DictionaryArray.from_arrays(pa.array(map(places.get, cells), pa.int32()), pa.array(words, pa.string()))
