"""One column of cells, each a number, a word or missing, and how text becomes such cells."""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import count
from typing import Any

import numpy as np

from thinwire.text import listed as listed
from thinwire.text import shown as shown

Label = int | float | str

MISSING_WORDS = frozenset({"", "?", "na", "n/a", "#n/a", "<na>", "nan", "+nan", "-nan", "null", "\\n"})
USUAL_MISSING = {spelling: "nan" for word in MISSING_WORDS for spelling in (word, word.upper())}
TYPESET_SIGNS = str.maketrans("\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH FULL STOP}", "--.")
NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")


@dataclass(frozen=True)
class Column:
    """`numbers` is NaN where a cell is no number; `codes` is its position in `words`, or -1 where it is no word."""

    numbers: np.ndarray
    codes: np.ndarray | None = None
    words: Sequence[str] = ()
    categorical: bool = False  # declared so by its type, as in a DataFrame
    finite: bool = False  # every cell is known to be a finite number, which spares the passes that look for others

    def is_number(self) -> np.ndarray:
        return ~np.isnan(self.numbers)

    def is_word(self) -> np.ndarray:
        return np.zeros(len(self.numbers), bool) if self.codes is None else self.codes >= 0

    def is_missing(self) -> np.ndarray:
        if self.finite:
            return np.zeros(len(self.numbers), bool)
        return np.isnan(self.numbers) if self.codes is None else np.isnan(self.numbers) & (self.codes < 0)

    def has_words(self) -> bool:
        return self.codes is not None and bool(self.is_word().any())

    def cell(self, row: int) -> Label:
        if self.codes is not None and self.codes[row] >= 0:
            return self.words[self.codes[row]]
        return as_label(float(self.numbers[row]))

    def take(self, rows: np.ndarray | slice) -> "Column":
        return replace(self, numbers=self.numbers[rows], codes=None if self.codes is None else self.codes[rows])

    def distinct(self) -> tuple[np.ndarray, np.ndarray]:
        """The numbers that occur, sorted, and the codes of the words that occur."""
        codes = np.empty(0, np.int32) if self.codes is None else np.flatnonzero(np.bincount(self.codes + 1)[1:])
        return np.unique(self.numbers[self.is_number()]), codes

    def labels(self, limit: int) -> list[Label] | None:
        """The values that occur, in sorted order, or None if there are more than `limit`."""
        numbers, codes = self.distinct()
        if len(numbers) + len(codes) > limit:
            return None
        return [*map(as_label, numbers.tolist()), *sorted(self.words[code] for code in codes)]

    def positions(self, labels: Sequence[Label]) -> np.ndarray:
        """Each cell's position in `labels`, or -1."""
        found = np.full(len(self.numbers), -1, np.int32)
        if numeric := sorted((float(label), at) for at, label in enumerate(labels) if not isinstance(label, str)):
            values, places = np.array([*numeric, (np.inf, -1)]).T
            nearest = np.searchsorted(values[:-1], self.numbers)
            found[:] = np.where(values[nearest] == self.numbers, places[nearest], -1)
        if self.codes is None:
            return found
        place = {label: at for at, label in enumerate(labels)}
        of_word = np.array([*(place.get(word, -1) for word in self.words), -1], np.int32)
        return np.maximum(found, of_word.take(self.codes))


def as_label(number: float) -> Label:
    return int(number) if number.is_integer() and abs(number) <= 2**53 else number


def sorted_labels(labels: Iterable[Label]) -> list[Label]:
    """Distinct labels: numbers by value, then words."""
    return sorted(set(labels), key=lambda label: (isinstance(label, str), label))


def name_key(name: str) -> str:
    """What two spellings of one column name share: letter case, and spaces for underscores, make no difference."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def match_names(wanted: Iterable[str], present: Iterable[str]) -> dict[str, str]:
    """For each wanted name that is present, its spelling there. An exact match goes before a loose one."""
    wanted, present = set(wanted), set(present)
    spellings = defaultdict(list)
    for name in present - wanted:
        spellings[name_key(name)].append(name)
    claims = Counter(map(name_key, wanted - present))
    loose = {name: spellings[name_key(name)] for name in wanted - present if claims[name_key(name)] == 1}
    return {name: name for name in wanted & present} | {name: to[0] for name, to in loose.items() if len(to) == 1}


def _with_point(text: str, decimal_mark: str) -> str:
    """Beside decimal commas a point may mark thousands, so it spoils the number."""
    return text if decimal_mark == "." else text.replace(".", "?").replace(",", ".")


def parse_cell(cell: Any, decimal_mark: str = ".") -> float | str:
    """A number, NaN for a missing cell, or a word without the space around it."""
    word = " ".join(unicodedata.normalize("NFC", str(cell)).split())
    if word.casefold() in MISSING_WORDS:
        return math.nan
    digits = _with_point(word.translate(TYPESET_SIGNS), decimal_mark)
    return float(digits) if NUMBER.fullmatch(digits) and math.isfinite(float(digits)) else word


def numbering() -> dict[Any, int]:
    """A dict that gives each new key the next number."""
    return defaultdict(count().__next__)


def dictionary_encode(cells: Sequence[Any]) -> tuple[np.ndarray, list[Any]]:
    """The distinct cells in order of appearance, and each cell's position among them."""
    seen = numbering()
    return np.fromiter(map(seen.__getitem__, cells), np.int32, len(cells)), list(seen)


def from_values(positions: np.ndarray, values: Sequence[float | str]) -> Column:
    """The column whose cells are `values[position]`."""
    numbers = np.array([math.nan if isinstance(value, str) else value for value in values], np.float64)[positions]
    words = {word: code for code, word in enumerate(dict.fromkeys(v for v in values if isinstance(v, str)))}
    if not words:
        return Column(numbers)
    codes = np.array([words[value] if isinstance(value, str) else -1 for value in values], np.int32)
    return Column(numbers, codes[positions], list(words))


def from_distinct(cells: Sequence[str], decimal_mark: str = ".") -> Column:
    """What `parse_cell` makes of each cell, in one call where all are plain numbers or usual marks of a missing one."""
    joined = "\n".join(map(USUAL_MISSING.get, cells, cells))  # type: ignore[arg-type]
    if "_" not in joined:  # Python would read the level 18_24 as 1824
        with suppress(ValueError):
            numbers = np.array(_with_point(joined, decimal_mark).split("\n"), np.float64)
            if len(numbers) == len(cells) and not np.isinf(numbers).any():
                return Column(numbers)
    return from_values(np.arange(len(cells)), [parse_cell(cell, decimal_mark) for cell in cells])


def from_text(cells: np.ndarray) -> Column:
    positions, distinct = dictionary_encode(cells.tolist())
    return from_distinct(["" if cell is None else str(cell) for cell in distinct]).take(positions)


def concatenate(columns: Sequence[Column]) -> Column:
    if len(columns) == 1:
        return columns[0]
    numbers = np.concatenate([column.numbers for column in columns])
    categorical = any(column.categorical for column in columns)
    words = sorted({word for column in columns for word in column.words})
    codes = np.concatenate([column.positions(words) for column in columns]) if words else None
    return Column(numbers, codes, words, categorical)
