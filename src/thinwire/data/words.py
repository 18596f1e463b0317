"""What the words in a column stand for: numbers, levels or labels."""

import re
from dataclasses import replace

import numpy as np

from thinwire._utils.text import shown
from thinwire.data import limits
from thinwire.data.cells import MISSING_WORDS, TRUTH, WHOLE, Cells, Label, as_label, factorize, is_text, number, plain
from thinwire.data.levels import too_many_levels
from thinwire.data.options import DataOptions
from thinwire.data.rows import Problems, Rows

COLUMN_ADVICE = "; correct it, or name it in --na-values, or the column in --categorical or --drop"
# 1,234.50, $12, 12%, (12), 1 200: numbers to a person, so never to be taken for levels unasked.
DRESSED_NUMBER = re.compile(r"['=\"(+\-$€£¥ ]*[.,]?\d[\d.,' ]*(?:[eE][+-]?\d+)?[%$€£¥)\" -]*")
DATE = re.compile(r"\d{1,4}([-/.])\d{1,2}\1\d{1,4}([ T]\d\d?:.*)?")
FALSE_WORDS = {DATE: "is a date", DRESSED_NUMBER: "is not a plain number such as 1.5, or 1,5 with --decimal"}


def numbers_of(rows: Rows, cells: Cells, what: str, advice: str = "", decimal: str = ".") -> np.ndarray:
    """The cells as numbers, NaN where missing. True and false are 1 and 0; any other word is an error."""
    if is_text(cells) or cells.dtype == object:
        labels, codes = factorize(cells)
        values = _values(["" if str(w).strip().casefold() in MISSING_WORDS else str(w) for w in labels], decimal)
        if (words := np.array([*(value is None for value in values), False])[codes]).any():
            raise rows.error(f"{shown(labels[codes[words.argmax()]])} in {what} is not a number{advice}", words)
        return np.array([*values, np.nan])[codes]
    if np.isinf(cells).any():
        raise rows.error(f"{what} is infinite", np.isinf(cells))
    return cells


def _values(words: list[str], decimal: str) -> list[float | None]:
    """None for a word, but for true and false with no numbers beside them other than 0 and 1."""
    values = [number(word, decimal) if word else np.nan for word in words]
    truths = [TRUTH.get(word.strip().casefold()) for word in words]
    if all(value in (0, 1) or truth or not word for word, value, truth in zip(words, values, truths, strict=True)):
        return [float(truth) if truth else value for value, truth in zip(values, truths, strict=True)]
    return values


def feature(rows: Rows, name: str, problems: Problems, options: DataOptions) -> int | Cells:
    """Untyped text holds numbers or words. A mixture is refused, which gives one outcome however rows are split."""
    if rows.is_finite(name):
        return rows.columns[name]
    cells, what, decimal = rows.column(name), f"column {shown(name)}", rows.untyped.get(name)
    with problems.noted():
        if not is_text(cells):
            numbers_of(rows, cells, what)
        elif decimal and not options.is_categorical(name):
            words, codes = factorize(cells)
            if None not in (values := _values(words, decimal)):
                return numbers_of(rows, cells, what, decimal=decimal)
            others = [word for word, value in zip(words, values, strict=True) if value is None]
            for pattern, fault in FALSE_WORDS.items():
                if word := next(filter(pattern.fullmatch, others), None):
                    raise rows.error(f"{shown(word)} in {what} {fault}{COLUMN_ADVICE}", codes == words.index(word))
            _refuse_mixture(rows, what, words, codes, decimal, COLUMN_ADVICE)
        is_long = is_text(cells) and len(cells.dictionary) > limits.LEVELS
        if (
            is_long
            and not (options.buckets_of(name) or options.is_pooled(name))
            and len(factorize(cells)[0]) > limits.LEVELS
        ):
            raise rows.error(too_many_levels(name))
    return rows.columns[name]


def _refuse_mixture(rows: Rows, what: str, words: list[str], codes: np.ndarray, decimal: str, advice: str) -> None:
    values = [number(word, decimal) for word in words]
    numbers = np.array([*(value is not None for value in values), False])[codes]
    if numbers.any() and (others := ~numbers & (codes >= 0)).any():
        lone = len(set(values)) == 2 and 4 * numbers.sum() < others.sum()
        marked, fault = (numbers, "is a number among words") if lone else (others, "is not a number")
        raise rows.error(f"{shown(words[codes[marked.argmax()]])} in {what} {fault}{advice}", marked)


def with_labels(rows: Rows, name: str, options: DataOptions) -> Rows:
    """Untyped labels such as +1 and 1.0 are numbers. Codes such as 038, and all in a categorical target, are kept."""
    cells, decimal, declared = rows.column(name), rows.untyped.get(name), options.is_categorical(name)
    if not is_text(cells):
        return replace(rows, target=cells.copy())
    words, codes = factorize(cells)

    def label(word: str) -> Label:
        if not decimal:
            return word
        if declared or re.match(r"0\d", word) or (value := number(word, decimal)) is None:
            return plain(word)
        return int(match[1]) if (match := WHOLE.fullmatch(word)) else as_label(value)

    if decimal and not declared:
        _refuse_mixture(rows, options.target_name, words, codes, decimal, COLUMN_ADVICE.removesuffix(" or --drop"))
    order = cells.dictionary.to_pylist() if cells.type.ordered else ()
    labels = list(map(label, words))
    are_numbers = all(not isinstance(own, str) and abs(own) < 2**53 for own in labels)  # and far quicker as such
    return replace(
        rows, target=np.array([*labels, None], np.float64 if are_numbers else object)[codes], class_order=order
    )
