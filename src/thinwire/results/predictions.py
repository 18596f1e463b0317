"""Predictions for files of any size, a piece at a time, beside some of the files' own columns."""

import tempfile
import warnings
from collections import Counter
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import replace
from pathlib import Path
from typing import IO, Any

import pyarrow as pa
import pyarrow.compute as pc

from thinwire._utils.errors import InputError, StorageError
from thinwire._utils.storage import AnyPath, replacing
from thinwire._utils.text import csv_text, listed
from thinwire.data import Rows, check_outputs, check_reading, list_files
from thinwire.data.cells import match_names
from thinwire.data.encoding import UnseenLevels
from thinwire.data.readers.files import partitions, read_pieces
from thinwire.data.readers.openers import Location, as_path
from thinwire.data.rows import Layout
from thinwire.results.export.coding import Fitted

PREDICTION = "prediction"
SUFFIXES = (".parquet", ".csv", ".tsv")
UNTYPED = {b"untyped": b""}  # marks a column of text that may be numbers
MARKS = pa.array(["", "NA"])  # of a missing cell among numbers
WHOLE, FRACTION = r"^(0|-?[1-9]\d{0,17})$", r"^-?(0|[1-9]\d{0,14})(\.\d+)?([eE][-+]?\d{1,3})?$"  # never 038
FORMULA_START = r"^(\s*[-+=@])"  # of a cell that a spreadsheet would run


class Predictions:
    """All pieces, held in a temporary file. So nothing is written unless every row could be predicted, and a kept
    column has one type, whatever each file or piece shows of it."""

    def __init__(self, spool: IO[bytes]) -> None:
        self._spool, self._pieces, self.rows = spool, 0, 0
        self._types: dict[str, set[pa.DataType]] = {}

    def add(self, piece: pa.Table) -> None:
        for field, column in zip(piece.schema, piece.columns, strict=True):
            self._types.setdefault(field.name, set()).add(_narrowest(column) if field.metadata else field.type)
        with pa.ipc.new_stream(self._spool, piece.schema) as writer:
            writer.write_table(piece)
        self._pieces, self.rows = self._pieces + 1, self.rows + len(piece)

    @property
    def schema(self) -> pa.Schema:
        kinds = {name: _common(types) for name, types in self._types.items()}
        return pa.schema({name: pa.string() if kind == pa.null() else kind for name, kind in kinds.items()})

    def pieces(self, as_written: bool = False) -> Iterator[pa.Table]:
        """In the common `schema`. With `as_written`, numbers that came as text stay as they were."""
        self._spool.seek(0)
        schema = self.schema
        for _ in range(self._pieces):
            piece, columns = pa.ipc.open_stream(self._spool).read_all(), []
            for own, wanted, column in zip(piece.schema, schema, piece.columns, strict=True):
                if own.metadata and wanted.type != pa.string():
                    column = pc.if_else(pc.is_in(column, MARKS), None, column)
                columns.append(column if own.metadata and as_written else column.cast(wanted.type))
            yield pa.table(columns, schema.names)

    def write(self, out: Location) -> None:
        from pyarrow import csv, parquet

        with replacing(out) if isinstance(out, Path) else out.open("wb") as file:
            if out.suffix.lower() == ".parquet":
                with parquet.ParquetWriter(file, self.schema, use_dictionary=_text_in(self.schema)) as writer:
                    for piece in self.pieces():
                        writer.write_table(piece)
                return
            delimiter, text = "\t" if out.suffix.lower() == ".tsv" else ",", _text_in(self.schema)
            file.write(csv_text([self.schema.names], delimiter).encode())
            for piece in self.pieces(as_written=True):
                columns = [_inert(piece[name]) if name in text else piece[name] for name in piece.column_names]
                quoting = "needed" if text else "none"  # Arrow would quote numerals
                options = csv.WriteOptions(include_header=False, delimiter=delimiter, quoting_style=quoting)
                csv.write_csv(pa.table(columns, piece.column_names), file, options)


@contextmanager
def predicting(
    model: Fitted,
    data: Iterable[AnyPath],
    keep: Sequence[str],
    probabilities: bool,
    site: str | None,
    reading: Mapping[str, Any],
    folder: Path | None = None,
) -> Iterator[Predictions]:
    """Predict every row of the files. The temporary file goes in `folder`, or the system's."""
    check_reading(reading)
    if probabilities and not model.has_probabilities:
        raise InputError(f"the {model.loss.name} loss gives no probabilities")
    names = [PREDICTION, *(f"probability_{label}" for label in model.schema.classes or () if probabilities)]
    if repeated := [name for name, times in Counter([*keep, *names]).items() if times > 1]:
        raise InputError(f"--keep would give the output two columns named {listed(repeated)}")
    options = replace(model.schema.options_for_new_rows(reading=reading), keep=tuple(keep))
    with tempfile.TemporaryFile(dir=folder) as spool:
        found = Predictions(spool)
        with _one_warning_a_column() as sizes:
            for file in list_files(data):
                for rows in read_pieces(file, options, keep_blank=True):
                    if rows.layout is Layout.NONE:
                        continue
                    sizes.append(len(rows))
                    scores = model.scores(model.schema.transform(rows, site))
                    values = [model.outcomes(scores), *(model.probabilities(scores).T if probabilities else ())]
                    fields, kept = zip(*_kept(file, rows, keep), strict=True) if keep else ((), ())
                    own = list(map(pa.array, values))
                    schema = pa.schema([*fields, *zip(names, (each.type for each in own), strict=True)])
                    found.add(pa.table([*kept, *own], schema=schema))
        if not found.schema.names:
            found.add(pa.table(dict.fromkeys([*keep, *names], pa.nulls(0))))
        yield found


def write_predictions(
    model: Fitted,
    data: Sequence[AnyPath],
    given: AnyPath,
    keep: Sequence[str],
    probabilities: bool,
    site: str | None,
    reading: Mapping[str, Any],
) -> int:
    """See `Model.write_predictions`."""
    if (out := as_path(given)).suffix.lower() not in SUFFIXES:
        raise InputError(f"cannot write {out}: its name must end in {', '.join(SUFFIXES)}")
    check_outputs(data, given)
    try:
        with predicting(
            model, data, keep, probabilities, site, reading, out.parent if isinstance(out, Path) else None
        ) as found:
            found.write(out)
    except OSError as error:
        raise StorageError(f"cannot write {out}: {error.strerror or error}") from error
    except pa.ArrowException as error:
        raise InputError(f"cannot write the kept columns to {out}: {error}") from error
    return found.rows


def _kept(file: Location, rows: Rows, keep: Sequence[str]) -> Iterator[tuple[pa.Field, Any]]:
    """A file's own cells, or the value of its partition."""
    folders = partitions(file) if rows.layout is Layout.TABLE else {}
    for name, spelled in zip(keep, rows.find(keep), strict=True):
        if spelled in rows.kept:
            chunks = [
                each.dictionary_decode() if pa.types.is_dictionary(each.type) else each for each in rows.kept[spelled]
            ]
            is_untyped = spelled in rows.untyped
        else:
            value: str | None = folders[match_names([spelled], folders)[spelled]]
            value = None if value == "__HIVE_DEFAULT_PARTITION__" else value
            chunks, is_untyped = [pa.repeat(pa.scalar(value, pa.string()), len(rows))], True
        kind = _common({chunk.type for chunk in chunks})
        field = pa.field(name, kind, metadata=UNTYPED if is_untyped and kind == pa.string() else None)
        yield field, pa.chunked_array([chunk.cast(kind) for chunk in chunks], kind)


def _narrowest(text: pa.ChunkedArray) -> pa.DataType:
    known = text.filter(pc.invert(pc.is_in(text, MARKS)))
    if known.null_count == len(known):
        return pa.null()
    kinds = ((pa.int64(), WHOLE), (pa.float64(), FRACTION))
    return next((kind for kind, form in kinds if pc.all(pc.match_substring_regex(known, form)).as_py()), pa.string())


def _common(types: set[pa.DataType]) -> pa.DataType:
    """The type that holds all of these; text if no other does."""
    try:
        schemas = [pa.schema({"": kind}) for kind in types]
        kind = pa.unify_schemas(schemas, promote_options="permissive")[0].type
    except pa.ArrowException:
        return pa.string()
    return pa.string() if kind in (pa.large_string(), pa.string_view()) else kind


def _text_in(schema: pa.Schema) -> list[str]:
    return [field.name for field in schema if field.type == pa.string()]


def _inert(text: pa.ChunkedArray) -> pa.ChunkedArray:
    return pc.replace_substring_regex(text, FORMULA_START, r"'\1")


@contextmanager
def _one_warning_a_column() -> Iterator[list[int]]:
    """Add up what all pieces say of unseen levels, and give other warnings once. Note their sizes in the list."""
    sizes: list[int] = []
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        yield sizes
    first: dict[str, Any] = {}
    for warning in (each.message for each in caught):
        assert isinstance(warning, Warning)
        known = first.setdefault(warning.args[-1] if isinstance(warning, UnseenLevels) else str(warning), warning)
        if known is not warning and isinstance(warning, UnseenLevels):
            known.args = (*known.args[:2], known.args[2] + warning.args[2], *known.args[3:])
    for warning in first.values():
        if isinstance(warning, UnseenLevels):
            warning.args = (*warning.args[:3], sum(sizes), *warning.args[4:])
        warnings.warn(warning, stacklevel=2)
