"""Choose a table's columns, and gather them from Arrow record batches of any source."""

import re
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Collection, Sequence
from dataclasses import replace

import numpy as np
import pyarrow as pa

from thinwire._utils import memory
from thinwire._utils.errors import DataWarning, InputError
from thinwire._utils.text import listed, shown
from thinwire.data import limits
from thinwire.data.cells import (
    MISSING_WORDS,
    as_text,
    by_value,
    codes_of,
    is_missing,
    match_names,
    number,
    short_time,
    text,
    tidy,
)
from thinwire.data.matrices import fits_float32, widened
from thinwire.data.options import DataOptions
from thinwire.data.rows import Layout, Problems, Rows, finite_columns

FLOAT, SINGLE, TEXT = pa.float64(), pa.float32(), pa.dictionary(pa.int32(), pa.string())
# Unnamed: 0 is what pandas calls the row numbers of a file that it has read.
SAVED_INDEX = re.compile(r"__index_level_\d+__|__null_dask_index__|Unnamed: 0(\.\d+)?")
PIECE_ROWS, PIECE_CELLS = 1 << 17, 1 << 21  # enough to hide the cost of a piece, and some tens of megabytes
SUMMARY_ROW = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)


def _spelled_times(array: pa.Array) -> pa.Array:
    """One spelling for each instant, whatever unit and time zone it is stored in."""
    array = array if isinstance(array, pa.DictionaryArray) else array.dictionary_encode()
    values = array.dictionary
    if pa.types.is_duration(values.type):
        values = values.cast(pa.duration("ns"))
    elif getattr(values.type, "tz", None):
        values = values.cast(pa.timestamp(values.type.unit, "UTC"))
    words = [word and short_time(word) for word in values.cast(pa.string()).to_pylist()]
    return pa.DictionaryArray.from_arrays(array.indices, pa.array(words, pa.string())).cast(TEXT)


class Table:
    """Give `add` batches of the columns `used`, in that order, and then ask for the `rows`.

    Columns of the `index` are read only if the options name them. An unnamed first column holds row labels.
    """

    def __init__(self, name: str, header: Sequence[str], options: DataOptions, index: Collection[str] = ()) -> None:
        if len(header) > limits.TABLE_COLUMNS:
            raise InputError(f"{name or 'X'} has more than {limits.TABLE_COLUMNS:,} columns, the limit for a table")
        self.name, self.header, self.options = name, header, options
        groups = options.roles.values(), options.text_columns, options.keep
        roles, self.text, self.kept = (set(match_names(names, header).values()) for names in groups)
        wanted = set(options.columns_used(header, {*index, *filter(SAVED_INDEX.fullmatch, header)} - self.text))
        self._codes = options.code_columns(header)
        self.text |= self._codes
        self._only_kept, wanted = self.kept - wanted, wanted | self.kept
        self.used = {at: own or f"\0{at + 1}" for at, own in enumerate(header) if own in wanted and (own or at)}
        if repeated := [own for own, times in Counter(self.used.values()).items() if times > 1]:
            raise InputError(f"{name}{': ' * bool(name)}more than one column is named {listed(repeated)}")
        if options.target_kind == "class" and options.target is not None:
            self.text |= set(match_names([options.target], header).values())
        self.roles, self.problems = roles, Problems()
        self.declared: set[str] = set()  # categories by their type
        self.untyped: dict[str, str] = {}
        self.coding: dict[str, float] = {}
        self._marks = [value for value in map(number, options.na_values or ()) if value is not None]
        self._spellings: dict[tuple[str, str], str] = {}
        self.expected = 0  # rows: a matrix of the right size is quicker to fill than one that grows
        self._refused = set[str]()
        self._start()

    def _start(self) -> None:
        self._inside: list[str] | None = None
        self._matrix, self._count = np.empty((0, 0)), 0
        self._apart: dict[str, list[pa.Array]] = defaultdict(list)
        self._as_read: dict[str, list[pa.Array]] = defaultdict(list)

    @property
    def is_full(self) -> bool:
        """Whether it holds enough rows for one piece of a file that is read in pieces."""
        return self._count >= PIECE_ROWS or self._count * len(self.used) >= PIECE_CELLS

    def add(self, arrays: Sequence[pa.Array], count: int) -> None:
        """Numbers grow as one row-major matrix. A column leaves it at its first word."""
        columns = dict(zip(self.used.values(), arrays, strict=True))
        for name in self.kept:
            self._as_read[name].append(columns[name])
        columns = {name: self._plain(name, array) for name, array in columns.items() if name not in self._only_kept}
        words = {name for name, array in columns.items() if isinstance(array, pa.DictionaryArray)}
        if self._inside is None:
            self._inside = [name for name in columns if not (name in words or name in self.roles or name[0] == "\0")]
            is_single = any(array.type == SINGLE for array in arrays)  # for as long as all numbers fit that exactly
            self._matrix = memory.zeros((self.expected, len(self._inside)), np.float32 if is_single else np.float64)
            self._finite = np.ones(len(self._inside), bool)
        for name in words.intersection(self._inside) - self._apart.keys():
            earlier = self._matrix[: self._count, self._inside.index(name)]
            self._apart[name] = [pa.array(earlier.astype(np.float64), from_pandas=True)]
        for name in (columns.keys() - self._inside) | self._apart.keys():
            self._apart[name].append(pa.concat_arrays([columns[name]]))  # a copy: Parquet's has room for a row group
        numbers = [pa.nulls(count, FLOAT) if name in words else columns[name] for name in self._inside]
        start, self._count = self._count, self._count + count
        if self._count > len(self._matrix):
            self._matrix = memory.resized(self._matrix, self._count)
        block = self._floats(numbers, count)
        if self._matrix.dtype == np.float32 and not fits_float32(block):
            self._matrix = widened(self._matrix[:start], rows=len(self._matrix))
        self._matrix[start : self._count] = block
        self._finite &= finite_columns(block)  # while it is in cache

    def rows(self, where: Callable[[int], str], closing: str = "") -> Rows:
        """`closing` is the first cell of the last row, where people write totals. The table then starts afresh."""
        if self._inside is None:
            self.add([pa.nulls(0)] * len(self.used), 0)
        self._matrix = memory.resized(self._matrix, self._count)
        places = {name: at for at, name in enumerate(self._inside or ())}
        names = [name for name in self.used.values() if name not in self._only_kept]
        columns = {name: self._joined(name) if name in self._apart else places[name] for name in names}
        pa.default_memory_pool().release_unused()  # NumPy, which holds all that follows, cannot use it
        unnamed = {name[1:]: columns.pop(name) for name in list(columns) if name[0] == "\0"}
        rows = Rows(self.name, Layout.TABLE, self._count, self._matrix, where=where, columns=columns)
        rows = replace(rows, finite=self._finite.tolist(), untyped=self.untyped, problems=self.problems)
        for at, cells in unnamed.items():
            if (known := ~is_missing(cells)).any():
                self.problems.append(str(rows.error(f"column {at} has values but no name in the header", known)))
        if SUMMARY_ROW.fullmatch(closing := tidy(closing)):
            first = columns.get(self.header[0])
            if not isinstance(first, pa.Array) or first.to_pylist().count(closing) < 2:
                last = np.arange(len(rows)) == len(rows) - 1
                raise rows.error(f"the last row, {shown(closing)}, looks like a summary; remove it", last)
        for name in self._refused:
            del columns[name]
        rows = replace(rows, header=list(filter(None, self.header)), coding=self.coding, kept=self._as_read)
        self._start()
        return rows

    def _plain(self, name: str, array: pa.Array) -> pa.Array:
        """The cells as float64, or as a dictionary of strings."""
        kind = array.type
        if kind == FLOAT and name not in self.text:
            return array
        if pa.types.is_dictionary(kind) and name not in self.untyped:
            self.declared.add(name)
        values = kind.value_type if pa.types.is_dictionary(kind) else kind
        exact = pa.types.is_integer(values) or pa.types.is_decimal(values)
        try:
            if pa.types.is_temporal(values) and name not in self.text:
                return self._refuse(name, "is a date or a time; name it in --categorical or --drop", len(array))
            if pa.types.is_temporal(values):
                return _spelled_times(array)
            if exact or pa.types.is_floating(values) or pa.types.is_boolean(values) or pa.types.is_null(values):
                if name not in self.text and name not in self.declared:
                    return (array.cast(pa.string()) if pa.types.is_decimal(kind) else array).cast(FLOAT, safe=False)
                if name in self.roles or self.options.is_categorical(name) or name in self._codes - self.declared:
                    self.untyped[name] = "."
                if not exact:
                    return self._spelled(array)
            array = array.dictionary_encode() if pa.types.is_integer(kind) else array  # so that few are spelled
            array = (
                array.cast(TEXT)
                if isinstance(array, pa.DictionaryArray)
                else array.cast(pa.string()).dictionary_encode()
            )
        except pa.ArrowException:
            return self._refuse(name, "holds lists or the like, neither numbers nor text; use --drop", len(array))
        if name in self.untyped and name not in self.text and name not in self.declared:
            words = [self._word(name, word) for word in array.dictionary.to_pylist()]
            values = [word and number(word, self.untyped[name]) for word in words]
            if values.count(None) == words.count(None):
                self._doubt_codes(name, words)
                return pa.array(values, FLOAT).take(array.indices)
            self.text.add(name)
        return array

    def about(self, name: str, problem: str) -> str:
        return f"{self.name}{': ' * bool(self.name)}column {shown(name)} {problem}"

    def _refuse(self, name: str, problem: str, count: int = 0) -> pa.Array:
        if name not in self._refused:
            self._refused.add(name)
            self.problems.append(self.about(name, problem))
        return pa.nulls(count, FLOAT)

    def _word(self, name: str, word: str | None) -> str | None:
        """Typed text stays as it is. In other text the usual marks are missing cells, unless a model's levels."""
        word = tidy(word) if word and name in self.untyped else word
        if word and self.options.na_values is not None:
            return None if word in self.options.na_values or number(word) in self._marks else word
        usual = word and name in self.untyped and word.casefold() in MISSING_WORDS
        is_level = usual and self.options.fitted and word in self.options.levels_of(name)
        return None if not word or (usual and not is_level) else word

    def _floats(self, arrays: Sequence[pa.Array], count: int) -> np.ndarray:
        if not (arrays and count):
            return np.empty((count, len(arrays)))
        batch = pa.RecordBatch.from_arrays(arrays, [""] * len(arrays))
        numbers = np.asarray(batch.to_tensor(null_to_nan=True, row_major=False))
        return np.where(np.isin(numbers, self._marks), np.nan, numbers) if self._marks else numbers

    def _spelled(self, array: pa.Array) -> pa.Array:
        if isinstance(array, pa.DictionaryArray):
            words = self._spelled(array.dictionary).cast(pa.string())
            return pa.DictionaryArray.from_arrays(array.indices, words).cast(TEXT)
        return as_text(self._floats([array.cast(FLOAT)], len(array))[:, 0]).cast(TEXT)

    def _joined(self, name: str) -> np.ndarray | pa.DictionaryArray:
        pieces = self._apart.pop(name)
        if all(piece.type == FLOAT for piece in pieces):
            return np.concatenate([self._floats([piece], len(piece))[:, 0] for piece in pieces])
        whole = pa.concat_arrays([self._spelled(piece) if piece.type == FLOAT else piece for piece in pieces])
        words = [self._word(name, word) for word in whole.dictionary.to_pylist()]
        known = list(filter(None, words))
        if any(piece.type == FLOAT and piece.null_count < len(piece) for piece in pieces):
            self.untyped.setdefault(name, ".")
        if not (name in self.untyped or name in self.text or name in self.declared or name in self.roles):
            self._doubt_numerals(name, known)
        ordered = name in self.declared and known != sorted(known, key=by_value)
        return text(words, codes_of(whole), ordered)

    def _doubt_codes(self, name: str, words: list[str | None]) -> None:
        """As numbers, 038 and 38 would merge."""
        if self.options.fitted or name in self.roles:
            return
        for word in filter(str.isdecimal, filter(None, words)):
            if (other := self._spellings.setdefault((name, word.lstrip("0")), word)) != word:
                self._refuse(name, f"has both {shown(other)} and {shown(word)}; if these are codes, use --categorical")

    def _doubt_numerals(self, name: str, words: list[str]) -> None:
        """Typed text is levels. But many numerals with fractions or marks for missing cells were meant as numbers."""
        numerals = [word for word in words if number(word.replace(",", "")) is not None]
        if len(numerals) >= limits.MEASUREMENT_LEVELS and not self.options.fitted:
            problem = f"is text that holds numbers such as {shown(numerals[0])}; convert it, or use --categorical"
            if not all(map(str.isdecimal, numerals)) or MISSING_WORDS.intersection(map(str.casefold, words)):
                self._refuse(name, problem)
            else:
                warnings.warn(self.about(name, f"{problem}; each is now a level"), DataWarning, stacklevel=2)
