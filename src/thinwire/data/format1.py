"""To a model of format 1, a cell that looks like a number or a missing cell is one, whatever its type."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any

from thinwire.data.cells import (
    MISSING_WORDS,
    TRUTH,
    Label,
    as_label,
    as_text,
    factorize,
    number,
    short_time,
    text,
    tidy,
)
from thinwire.data.encoding import Encoding
from thinwire.data.rows import Rows


def levels_by_value(rows: Rows, encodings: Sequence[Encoding]) -> Rows:
    """The rows with their text spelled as such a model's levels are."""
    columns = dict(rows.columns)
    for encoding, name in zip(encodings, rows.columns, strict=True):
        if encoding.levels:
            words, codes = factorize(as_text(rows.column(name)))
            known = {TRUTH.get(str(level), level): level for level in encoding.levels}
            known |= {short_time(level): level for level in encoding.levels if isinstance(level, str) and ":" in level}
            columns[name] = text([_level(word, rows.untyped.get(name, "."), known) for word in words], codes)
    return replace(rows, columns=columns)


def _level(word: str, decimal: str, known: Mapping[Any, Label]) -> str | None:
    """`known` has the levels true and false under 1 and 0, which is how a column of booleans now spells them."""
    if (word := tidy(word)) != "." and word.casefold() in MISSING_WORDS:
        return None
    return (
        str(known.get(word, word))
        if ":" in word
        else word
        if (value := number(word, decimal)) is None
        else str(known.get(word, as_label(value)))
    )
