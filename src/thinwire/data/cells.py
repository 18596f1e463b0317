"""A column's cells, and when two cells or names are the same.

Numbers are a float64 array with NaN for a missing cell. Text is an Arrow dictionary array, which is `ordered` if its
source declared an order. A target's labels, unless all are numbers, are an array of objects, None where missing.
"""

import math
import re
import unicodedata
from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from itertools import chain, compress
from typing import Any, TypeAlias

import numpy as np

Label = int | float | str
Cells: TypeAlias = Any

MISSING_WORDS = frozenset({"", ".", "?", "na", "n/a", "#n/a", "<na>", "nan", "+nan", "-nan", "null", "\\n"})
TRUTH = {"false": "0", "true": "1"}
TYPESET_SIGNS = str.maketrans("\N{MINUS SIGN}\N{FULLWIDTH HYPHEN-MINUS}\N{FULLWIDTH FULL STOP}", "--.")
NUMBER = re.compile(r"[+-]?(\d+(\.\d*)?|\.\d+)([eE][+-]?\d+)?")
ZERO_FRACTION = re.compile(r"(:\d\d)\.0+(Z?)$|(:\d\d\.\d*[1-9])0+(Z?)$")  # of a second, which only shows its unit
WHOLE = re.compile(r"(-?(?:0|[1-9]\d{0,99}))(\.0)?")


def is_text(cells: Cells) -> bool:
    return not isinstance(cells, np.ndarray)


def is_missing(cells: Cells) -> np.ndarray:
    if is_text(cells):
        return codes_of(cells) < 0
    return cells == np.array(None) if cells.dtype == object else np.isnan(cells)


def codes_of(cells: Cells) -> np.ndarray:
    """Each cell's position in the dictionary, or -1 where it is missing."""
    return (cells.indices.fill_null(-1) if cells.null_count else cells.indices).to_numpy()


def factorize(cells: Cells) -> tuple[list[Any], np.ndarray]:
    """The values that occur, and each cell's position among them, or -1 where it is missing."""
    if is_text(cells):
        words, codes = cells.dictionary.to_pylist(), codes_of(cells)
        occurs = np.bincount(codes + 1, minlength=len(words) + 1)[1:] > 0
        return list(compress(words, occurs)), codes if occurs.all() else mapped(codes, np.cumsum(occurs) - 1)
    if cells.dtype == object:
        listed = cells.tolist()
        places = {value: at for at, value in enumerate(dict.fromkeys(chain([None], listed)), -1)}
        return list(places)[1:], np.fromiter(map(places.__getitem__, listed), np.int32, len(cells))
    low, high = float(cells.min(initial=np.inf)), float(cells.max(initial=-np.inf))
    if low < high and ((is_high := cells == high) | (cells == low)).all():  # two classes need no sorting
        return [as_label(low), as_label(high)], is_high.astype(np.intp)
    values = np.unique(cells)
    codes = np.asarray(values.searchsorted(cells))
    if len(values) and math.isnan(values[-1]):
        values, codes = values[:-1], np.where(codes == len(values) - 1, -1, codes)
    return list(map(as_label, values.tolist())), codes


def mapped(codes: np.ndarray, places: Sequence[int] | np.ndarray) -> np.ndarray:
    """`places[codes]` in the narrowest type, with -1 staying -1."""
    table = np.append(places, -1)
    return table.astype(np.min_scalar_type(-int(table.max()) - 3)).take(codes)


def text(words: Sequence[str | None], codes: np.ndarray, ordered: bool = False) -> Cells:
    """The cells `words[codes]`, missing for None and for -1. Words may repeat."""
    import pyarrow as pa

    distinct = pa.array(words, pa.string()).dictionary_encode()
    indices = mapped(codes, codes_of(distinct))
    missing = mask if (mask := indices < 0).any() else None
    return pa.DictionaryArray.from_arrays(indices, distinct.dictionary, missing, ordered, safe=False)


def as_text(cells: Cells) -> Cells:
    if is_text(cells):
        return cells
    values, codes = factorize(cells)
    return text(list(map(str, values)), codes)


def joined_text(pieces: Sequence[Cells]) -> Cells:
    pieces = list(map(as_text, pieces))
    words = spelled_alike([piece.dictionary.to_pylist() for piece in pieces])
    places = np.split(np.arange(sum(map(len, words))), np.cumsum(list(map(len, words))))
    codes = np.concatenate(list(map(mapped, map(codes_of, pieces), places)))
    return text([str(word) for own in words for word in own], codes, any(piece.type.ordered for piece in pieces))


def number(word: str, decimal: str = ".") -> float | None:
    """Beside decimal commas a point may mark thousands, so it spoils the number."""
    digits = word.strip() if word.isascii() else word.strip().translate(TYPESET_SIGNS)
    digits = digits if decimal == "." else digits.replace(".", "?").replace(decimal, ".")
    return value if NUMBER.fullmatch(digits) and math.isfinite(value := float(digits)) else None


def tidy(word: str) -> str:
    return " ".join(unicodedata.normalize("NFC", word).split())


def as_label(value: float) -> Label:
    return int(value) if value.is_integer() and abs(value) <= 2**53 else value


def plain(word: str) -> Label:
    """A number if this is just how that number is written, so that 038 and 250.10 stay the codes that they are."""
    value = int(whole(word)) if WHOLE.fullmatch(word) else number(word)
    return value if value is not None and str(value) == word else word


def whole(word: str) -> str:
    """pandas writes the code 1 as 1.0 in a column that has a missing cell."""
    return match[1] if word.endswith(".0") and (match := WHOLE.fullmatch(word)) else word


def short_time(word: str) -> str:
    """A time without the zeros that end its fraction of a second."""
    return ZERO_FRACTION.sub(r"\1\2\3\4", word) if ":" in word else word


def twin_key(word: str) -> str:
    """What spellings share that are probably one level, such as 'Male' and 'male.', or 'TRUE' and 1."""
    key = name_key(short_time(whole(word))).rstrip(".,").removesuffix(" 00:00:00")
    return TRUTH.get(key, key)


def is_yes_or_no(labels: Iterable[str]) -> bool:
    return set(map(str.casefold, labels)) <= {"yes", "no", *TRUTH}


def by_value(label: Label) -> tuple[float, str]:
    """A key that sorts numbers by value, and then words."""
    value = number(str(label))
    return math.inf if value is None else value, str(label)


def locate(values: Sequence[Label], known: Sequence[Label], twins: bool = True) -> np.ndarray:
    """Each value's position in `known`: of the same spelling, or else of its only twin; or -1."""
    found = [-1] * len(values)
    for key in (str, whole, twin_key) if twins else (str,):
        if -1 in found:
            places: dict[str, int] = {}
            for at, label in enumerate(map(key, map(str, known))):
                places[label] = -1 if label in places else at
            found = [places.get(key(str(value)), -1) if at < 0 else at for value, at in zip(values, found, strict=True)]
    return np.array(found, np.intp)


def spelled_alike(nodes: Sequence[Sequence[Label]]) -> list[list[Label]]:
    """Each node's labels, with 1.0 as 1 unless a node has both."""
    if not any(isinstance(label, str) for own in nodes for label in own):
        return list(map(list, nodes))
    both = {word for own in nodes for word, n in Counter(whole(str(label)) for label in own).items() if n > 1}
    decimals = {
        word for word in chain(*nodes) if isinstance(word, str) and whole(word) != word and whole(word) not in both
    }
    return [[int(whole(str(label))) if label in decimals else label for label in own] for own in nodes]


def name_key(name: str) -> str:
    """What two spellings of one column name share: letter case, and spaces for underscores, make no difference."""
    return " ".join(unicodedata.normalize("NFKC", name).casefold().replace("_", " ").split())


def match_names(wanted: Iterable[str], present: Iterable[str]) -> dict[str, str]:
    """For each wanted name that is present, its spelling there. An exact match goes before a loose one."""
    wanted = set(wanted)
    present = set(present if wanted else ())
    if wanted <= present:
        return {name: name for name in wanted}
    spellings = defaultdict(list)
    for name in present - wanted:
        spellings[name_key(name)].append(name)
    claims = Counter(map(name_key, wanted - present))
    loose = {name: spellings[name_key(name)] for name in wanted - present if claims[name_key(name)] == 1}
    return {name: name for name in wanted & present} | {name: to[0] for name, to in loose.items() if len(to) == 1}
