"""Read CSV, TSV and Parquet files through DuckDB.

DuckDB converts the plain numbers. Whatever else a column holds is fetched as text and judged by `parse_cell`.
Columns are addressed by position, so no name from a file or another node becomes part of a query.
"""

import csv
import glob
import re
from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from itertools import islice
from pathlib import Path
from tempfile import TemporaryDirectory

import duckdb
import numpy as np

from thinwire.data.column import Column, dictionary_encode, from_values, parse_cell, shown
from thinwire.data.header import Header, body_records, find_header
from thinwire.data.rows import Rows, Source, Unused, check_table_width, table_rows
from thinwire.data.streams import opener
from thinwire.errors import InputError
from thinwire.jit import thread_count

NUMERIC_TYPE = re.compile(r"u?(tiny|small|big|huge)?int(eger)?|float|double|decimal")
NESTED_TYPES = {"list", "array", "struct", "map", "union", "variant"}
PADDED_QUOTES = re.compile(r'^\s+"(.*)"\s*$')  # DuckDB sees a quote after one space at most
SUMMARY_ROW = re.compile(r"(grand |sub)?totals?:?|sum:?|average:?|mean:?", re.IGNORECASE)
PANDAS_INDEX = re.compile(r"__index_level_\d+__|Unnamed: 0")
LONGEST_LINE = 1 << 22


def _connect() -> duckdb.DuckDBPyConnection:
    offline = {"autoinstall_known_extensions": "false", "autoload_known_extensions": "false"}
    connection = duckdb.connect(config={"threads": thread_count(), "temp_directory": "", **offline})
    connection.execute("SET enable_progress_bar = false")
    return connection


def _literal(path: Path) -> str:
    """The path as an SQL string that matches this one file, whatever quotes or wildcards its name has."""
    return "'" + glob.escape(str(path.absolute())).replace("'", "''") + "'"


def _fetch(relation: duckdb.DuckDBPyRelation, numeric: dict[int, bool], decimal_mark: str = ".") -> dict[int, Column]:
    """The columns at the positions in `numeric`, which says whether each already has a numeric type."""

    def number(at: int) -> str:
        cell = f"#{at + 1}"
        if numeric[at]:
            return f"{cell}::DOUBLE"
        plain = f"replace(replace({cell}, '.', '?'), ',', '.')" if decimal_mark == "," else cell
        # DuckDB would read the level 18_24 as 1824, and +-1 as -1.
        return f"CASE WHEN NOT (contains({cell}, '_') OR prefix({cell}, '+-')) THEN try_cast({plain} AS DOUBLE) END"

    def select(expressions: dict[int, str]) -> dict[int, np.ndarray]:
        query = ", ".join(f"{expression} AS v{at}" for at, expression in expressions.items())
        return dict(zip(expressions, relation.select(query).fetchnumpy().values(), strict=True)) if query else {}

    numbers = {at: np.ma.filled(values, np.nan) for at, values in select({at: number(at) for at in numeric}).items()}
    columns = {at: Column(values) for at, values in numbers.items()}
    irregular = [at for at, values in numbers.items() if not numeric[at] and not np.isfinite(values).all()]
    rest = {at: f"CASE WHEN isfinite({number(at)}) THEN NULL ELSE #{at + 1} END" for at in irregular}
    for at, cells in select(rest).items():
        known = ~np.ma.getmaskarray(cells)
        positions = np.full(len(cells), -1)
        positions[known], distinct = dictionary_encode(np.ma.getdata(cells)[known])
        values = [parse_cell(PADDED_QUOTES.sub(r"\1", cell), decimal_mark) for cell in distinct]
        parsed = from_values(positions, [*values, np.nan])
        columns[at] = replace(parsed, numbers=np.where(known, parsed.numbers, numbers[at]))
    return columns


def _table(source: Source, names: dict[int, str], columns: dict[int, Column]) -> Rows:
    """Columns that were not fetched stay in the table, with every cell missing, so that their names are known."""
    unread = Column(np.broadcast_to(np.nan, source.rows))
    return table_rows(source, list(names.values()), [columns.get(at, unread) for at in names])


def read_parquet(path: Path, unused: Unused) -> Rows:
    try:
        with _connect() as connection:
            relation = connection.sql(f"FROM read_parquet({_literal(path)}, hive_partitioning = false)")
            check_table_width(str(path), len(relation.columns))
            names = {at: name for at, name in enumerate(relation.columns) if not PANDAS_INDEX.fullmatch(name)}
            skipped, types = unused(list(names.values())), [kind.id for kind in relation.types]
            numeric = {at: bool(NUMERIC_TYPE.fullmatch(types[at])) for at in names if names[at] not in skipped}
            if nested := [names[at] for at in numeric if types[at] in NESTED_TYPES]:
                raise InputError(f"{path}: column {shown(nested[0])} holds lists or records; flatten it or use --drop")
            casts = (f"#{at + 1}{'' if numeric.get(at, True) else '::VARCHAR'} AS c{at}" for at in range(len(types)))
            count = relation.shape[0]
            columns = _fetch(relation.select(", ".join(casts)), numeric)
    except duckdb.Error as error:
        raise InputError(f"{path}: cannot be read as Parquet: {_first_line(error)}") from error
    return _table(Source(str(path), count, first_row=1), names, columns)


def read_delimited(path: Path, wanted: Sequence[str], unused: Unused) -> Rows:
    """`wanted` are names by which to know the header."""
    header = find_header(path, wanted)
    check_table_width(str(path), len(header.names))
    skipped = unused(header.names)
    positions = [at for at, name in enumerate(header.names) if name not in skipped] or [0]
    try:
        columns = _delimited_columns(path, header, positions)
    except duckdb.Error as error:
        raise _malformed(path, header, error) from error
    source = Source(str(path), len(columns[positions[0]].numbers), partial(_line_of, path, header))
    names = {at: name for at, name in enumerate(header.names) if name and not PANDAS_INDEX.fullmatch(name)}
    rows = _table(source, names, columns)
    for at in set(positions) - set(names):
        filled = ~columns[at].is_missing()
        row_labels = at == 0 and sum(map(len, columns[at].distinct())) == len(rows)  # as pandas and R write them
        if filled.any() and not row_labels and header.names[at] == "":
            raise rows.error(f"column {at + 1} has values but no name in the header", filled)
    if 0 in columns:
        _refuse_summary(rows, columns[0])
    return rows


def _delimited_columns(path: Path, header: Header, positions: Sequence[int]) -> dict[int, Column]:
    """Read in place if the file is tidy, and otherwise from a private copy of its body.

    The copy is uncompressed, has one kind of line ending and has no blank rows, which DuckDB takes for short ones.
    """
    if header.lines == 1 and opener(path) is open:
        try:
            return _query_delimited(path, header, positions)
        except duckdb.Error:
            pass
    blank = re.compile(rf"\n[ \t{header.separator}]*(?=\n)")
    with TemporaryDirectory(prefix="thinwire-") as folder:
        body = Path(folder, "body.csv")
        with opener(path)(path, "rt", encoding="utf-8-sig") as file, open(body, "w", encoding="utf-8") as copy:
            for _ in range(header.lines):
                file.readline()
            copy.write("header\n")
            while block := file.read(1 << 20):
                copy.write(blank.sub("", "\n" + (block + file.readline()).removesuffix("\n") + "\n")[1:])
        return _query_delimited(body, header, positions)


def _query_delimited(path: Path, header: Header, positions: Sequence[int]) -> dict[int, Column]:
    cells = [f"c{at}" for at in range(len(header.names))]
    query = f"""
        FROM read_csv({_literal(path)}, columns = {{{", ".join(f"{cell}: 'VARCHAR'" for cell in cells)}}},
            auto_detect = false, header = false, skip = 1, delim = '{header.separator}', quote = '"', escape = '"',
            compression = 'none', hive_partitioning = false, max_line_size = {LONGEST_LINE})
        WHERE CASE WHEN regexp_matches(c0, '\\S') THEN true ELSE regexp_matches(concat({", ".join(cells)}), '\\S') END
    """
    with _connect() as connection:
        return _fetch(connection.sql(query), dict.fromkeys(positions, False), header.decimal_mark)


def _line_of(path: Path, header: Header, row: int) -> int:
    try:
        return next(islice(body_records(path, header), row, None))[0]
    except (csv.Error, StopIteration, OSError):  # a cell too long for Python's reader, or a file that has changed
        return header.lines + 1 + row


def _malformed(path: Path, header: Header, error: duckdb.Error) -> InputError:
    """Find the line that DuckDB refused; its own count is of the copy."""
    expected, line = len(header.names), header.lines
    try:
        for line, cells in body_records(path, header, strict=True):
            if len(cells) < expected or any(cells[expected:]):
                return InputError(f"{path}, line {line}: the header has {expected} cells, but this has {len(cells)}")
    except csv.Error:
        return InputError(f"{path}, line {line + 1}: a quoted cell is not closed properly")
    return InputError(f"{path}: cannot be read as a table: {_first_line(error)}")


def _refuse_summary(rows: Rows, first: Column) -> None:
    """A closing row of totals would pass for one more level of a text column."""
    last = first.cell(len(rows) - 1) if len(rows) > 1 else 0
    if isinstance(last, str) and SUMMARY_ROW.fullmatch(last) and (marked := first.positions([last]) == 0).sum() == 1:
        raise rows.error(f"the last row, {shown(last)}, looks like a summary and not data; remove it", marked)


def _first_line(error: Exception) -> str:
    return repr(str(error).partition("\n")[0][:200])[1:-1]
