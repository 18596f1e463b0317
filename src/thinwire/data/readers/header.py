"""Find the header of a CSV file or a spreadsheet, and a CSV file's delimiter, from the file alone.

Nothing that a coordinator sends has a say, or it could have a row of data taken for the names, which sites send.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from itertools import dropwhile, filterfalse, islice, pairwise, zip_longest
from operator import not_
from typing import IO

from thinwire._utils.errors import InputError
from thinwire._utils.text import listed
from thinwire.data import limits
from thinwire.data.cells import MISSING_WORDS, NUMBER, tidy
from thinwire.data.readers.openers import Location, rest_of_line

DELIMITERS = ",\t;|"
HEAD_LINES, HEAD_CHARACTERS = 200, 1 << 16  # what is looked at, but at least a few lines
TITLE_ROWS = 30  # the most rows above a header
SERIES = 5  # this many rising numbers in a row, such as wavelengths, are names
FIGURE = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d[\d.,]*([eE][+-]?\d+)?")
SAMPLE_ROWS = 20  # enough to tell what a column holds

Record = tuple[int, list[str]]  # the number of its last line, and its cells


def find_delimiter(file: IO[str], path: Location, given: str | None) -> tuple[str, list[Record]]:
    """The delimiter that best cuts the first lines into a header and even rows, and those that are not blank."""
    text = file.read(HEAD_CHARACTERS) + "".join(rest_of_line(file, path, limits.ROW_LENGTH) for _ in range(4))
    if "\0" in text:
        raise InputError(f"{path}: this is not plain UTF-8 text: it has NUL characters; for UTF-16, give --encoding")
    head = list(islice(io.StringIO(text), HEAD_LINES))
    readings = {mark: _rows(head, mark) for mark in given or DELIMITERS if mark in text or mark == (given or ",")}

    def merit(delimiter: str) -> tuple[float, ...]:
        if not (records := readings[delimiter]):
            return ()
        ((width, times),) = Counter(len(cells) for _, cells in reversed(records)).most_common(1)
        at, numeric = _locate(records)
        named = at is not None and len(records[at][1]) > 1
        return named or width > 1, named, 2 * times > len(records), len(numeric) / width

    delimiter = max(readings, key=merit) if len(readings) > 1 else next(iter(readings))
    return delimiter, readings[delimiter]


def find_header(path: Location, records: Sequence[Record]) -> Record:
    """The header among a table's first rows, with a blank name for any row names."""
    if not records or (at := _locate(records)[0]) is None:
        raise InputError(f"{path}: a header of column names is needed, but no row near the top looks like one")
    (line, cells), body = records[at], [cells for _, cells in records[at + 1 :]]
    if len(body) > SAMPLE_ROWS and not any(map(FIGURE.fullmatch, body[0])):
        # Survey tools write a second header. Its cells are the only ones that do not recur in their columns.
        columns = [(first, Counter(rest)) for first, *rest in zip(*body, strict=False) if _is_known(first)]
        strange = [first not in rest for first, rest in columns if min(rest.values()) > 1]
        if len(strange) > 1 and all(strange):
            problem = f"the row {listed(body[0], 4)} looks like a second header; remove it"
            raise InputError(f"{path}, line {records[at + 1][0]}: {problem}")
    return line, [""] * _has_row_names(cells, body) + list(map(tidy, cells))


def _rows(lines: list[str], delimiter: str) -> list[Record]:
    reader, rows = csv.reader(lines, delimiter=delimiter, skipinitialspace=True), []
    with suppress(csv.Error):  # an endless cell: the wrong delimiter, or an open quote, which is reported later
        for cells in reader:
            if any(cells := list(map(str.strip, cells[: 2 * limits.TABLE_COLUMNS]))):
                rows.append((reader.line_num, cells))
    return rows


def _locate(records: Sequence[Record]) -> tuple[int | None, list[int]]:
    """Which record is the header, if any is; and the columns that hold numbers.

    It is the record above the data with the most words over columns of numbers, and then the most names. A table
    with no such column has only its shape to go by.
    """
    rows = [cells if cells[-1] else list(dropwhile(not_, cells[::-1]))[::-1] for _, cells in records]
    body = rows[len(rows) // 2 :][:SAMPLE_ROWS] if len(rows) > 1 else []
    width = Counter(map(len, reversed(body or rows))).most_common(1)[0][0]
    numeric = [at for at, column in enumerate(zip_longest(*body, fillvalue="")) if _is_numeric(column)]
    best: tuple[tuple[int, int], int | None] = ((0, 0), None)
    for at, cells in enumerate(rows[: TITLE_ROWS + 1]):
        if len(cells) == width - 1 and _has_row_names(cells, rows[at + 1 :]):
            cells = ["", *cells]
        names = sum(map(bool, cells)) + (not cells[0])
        if 2 * names <= width and names < max(map(len, body), default=0):  # a title
            continue
        over = [cells[column] for column in numeric if column < len(cells) and _is_known(cells[column])]
        figures = list(filter(FIGURE.fullmatch, over))
        words = len(over) - len(figures)
        if not numeric and len(cells) >= width:
            below = [row for row in rows[at + 1 :] if row != cells]
            recurring = sum(any(row[n : n + 1] == [cell] for row in below) for n, cell in enumerate(cells) if cell)
            return None if 2 * (recurring + len(list(filter(FIGURE.fullmatch, cells)))) > len(cells) else at, numeric
        if not figures or words >= len(figures) or (best[1] is None and (words > 1 or _is_series(figures, words))):
            best = max(best, ((words, names), at), key=lambda found: found[0]) if over else best
        elif len(cells) >= width and not _ends_a_title(records, at):
            break
    return best[1], numeric


def is_word(cell: str) -> bool:
    return not FIGURE.fullmatch(cell) and _is_known(cell)


def _is_known(cell: str) -> bool:
    return cell.casefold() not in MISSING_WORDS


def _is_numeric(cells: Sequence[str]) -> bool:
    others = list(filterfalse(FIGURE.fullmatch, cells))
    return len(cells) - len(others) > sum(map(_is_known, others))


def _is_series(figures: Sequence[str], words: int) -> bool:
    """Numbers that are names: pandas' 0, 1, 2, years, or a long rising run."""
    if not all(map(NUMBER.fullmatch, figures)):
        return False
    values = list(map(float, figures))
    counted = values == list(range(len(values))) and words + len(values) > 2
    years = len(values) + words > 1 and all(1900 <= value <= 2100 and value.is_integer() for value in values)
    return all(a < b for a, b in pairwise(values)) and (counted or years or len(values) >= SERIES)


def _ends_a_title(records: Sequence[Record], at: int) -> bool:
    """Notes such as `Year,2024` look like data, but a blank line soon sets them apart from a row without numbers."""
    pairs = pairwise(records[at : at + 4])
    return any(line > above + 1 and not any(map(FIGURE.fullmatch, cells)) for (above, _), (line, cells) in pairs)


def _has_row_names(cells: Sequence[str], body: Sequence[Sequence[str]]) -> bool:
    """R writes no header cell over its row names, which are all different: words, or whole numbers."""
    if len(cells) < 2 or not body or not all(len(row) == len(cells) + 1 for row in body):
        return False
    names = [row[0] for row in body]
    counted = all(map(str.isdecimal, names)) or not any(map(FIGURE.fullmatch, names))
    return (
        counted
        and len(set(names)) == len(names)
        and any(row[-1] for row in body)
        and any(map(FIGURE.fullmatch, body[0]))
    )
