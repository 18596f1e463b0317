"""Read Parquet files through DuckDB. Columns are addressed by position, so no name becomes part of a query."""

import glob
import re
from pathlib import Path

import duckdb
import numpy as np

from thinwire.data import limits
from thinwire.data.column import Column, from_text, shown
from thinwire.data.rows import PANDAS_INDEX, Rows, Source, Unused, check_table_width, table_rows, too_many_levels
from thinwire.errors import InputError

NUMERIC_TYPE = re.compile(r"u?(tiny|small|big|huge)?int(eger)?|float|double|decimal")
NESTED_TYPES = {"list", "array", "struct", "map", "union", "variant"}
LOCAL_ONLY = {"autoinstall_known_extensions": "false", "autoload_known_extensions": "false", "temp_directory": ""}


def read_parquet(path: Path, unused: Unused) -> Rows:
    try:
        with duckdb.connect(config={**LOCAL_ONLY}) as connection:
            connection.execute("SET enable_progress_bar = false")
            literal = glob.escape(str(path.absolute())).replace("'", "''")  # this one file, whatever its name has
            return _rows(path, connection.sql(f"FROM read_parquet('{literal}', hive_partitioning = false)"), unused)
    except duckdb.Error as error:
        reason = str(error).partition("\n")[0]
        raise InputError(f"{path}: cannot be read as Parquet: {reason[:200]!r}") from error


def _rows(path: Path, relation: duckdb.DuckDBPyRelation, unused: Unused) -> Rows:
    check_table_width(str(path), len(relation.columns))
    names = {at: name for at, name in enumerate(relation.columns) if not PANDAS_INDEX.fullmatch(name)}
    skipped = unused(list(names.values()))
    types = {at: kind.id for at, kind in enumerate(relation.types) if at in names and names[at] not in skipped}
    if nested := [names[at] for at, kind in types.items() if kind in NESTED_TYPES]:
        raise InputError(f"{path}: column {shown(nested[0])} holds lists or records; flatten it or use --drop")
    casts = [
        f"#{at + 1}::{'DOUBLE' if NUMERIC_TYPE.fullmatch(kind) else 'VARCHAR'} AS c{at}" for at, kind in types.items()
    ]
    cells = relation.select(", ".join(casts)).fetchnumpy() if casts else {}
    columns = {at: _column(path, names[at], cells.pop(f"c{at}")) for at in types}
    return table_rows(Source(str(path), relation.shape[0], first_row=1), names, columns)


def _column(path: Path, name: str, cells: np.ndarray) -> Column:
    if cells.dtype != object:
        return Column(np.ma.filled(cells, np.nan))
    cells = np.ma.filled(cells, "")
    if len(cells) > 2 * limits.LEVELS and len(from_text(cells[: 2 * limits.LEVELS]).words) > limits.LEVELS:
        raise too_many_levels(str(path), name)  # an ID shows early, before every cell has been parsed
    return from_text(cells)
