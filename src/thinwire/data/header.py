"""Find the header, delimiter and decimal mark of a CSV or TSV file, from the file alone.

Nothing that a coordinator sends has a say, or it could have a row of data taken for the names, which sites send.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice, pairwise, zip_longest
from pathlib import Path
from typing import IO

from thinwire.data import limits
from thinwire.data.column import MISSING_WORDS, NUMBER
from thinwire.data.openers import opener, rest_of_line
from thinwire.data.rows import check_table_width
from thinwire.errors import InputError

SEPARATORS = ",\t;|"
HEAD_LINES, HEAD_CHARACTERS = 200, 1 << 16  # what is looked at, but at least a few lines
TITLE_ROWS = 30  # the most rows above a header
SERIES = 5  # this many rising numbers in a row, such as wavelengths, are names
FIGURE = re.compile(r"[-+\N{MINUS SIGN}]?[.,]?\d[\d.,]*([eE][+-]?\d+)?")
DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")

Record = tuple[int, list[str]]  # the number of its last line, and its cells without those that are blank at its end


@dataclass(frozen=True)
class Header:
    names: list[str]
    separator: str
    decimal_mark: str
    lines: int  # up to the end of the header


def open_text(path: Path) -> IO[str]:
    return opener(path)(path, "rt", encoding="utf-8-sig")


def is_blank(cells: Sequence[str]) -> bool:
    return not any(map(str.strip, cells))


def find_header(path: Path) -> Header:
    with open_text(path) as file:
        text = file.read(HEAD_CHARACTERS) + "".join(rest_of_line(file, path, limits.ROW_LENGTH) for _ in range(4))
    head = list(islice(io.StringIO(text), HEAD_LINES))
    readings: list[tuple[tuple[float, ...], str, list[Record], int | None]] = []
    for separator in SEPARATORS:
        rows = _rows(head, separator) if separator in text or not readings else []
        check_table_width(str(path), max((len(cells) for _, cells in rows), default=0))
        if records := trimmed(rows):
            ((width, times),) = Counter(len(cells) for _, cells in reversed(rows)).most_common(1)
            at, numeric = locate(records)
            cuts = width > 1 or (at is not None and len(records[at][1]) > 1)
            readings.append(((cuts, at is not None, 2 * times > len(rows), len(numeric) / width), separator, rows, at))
    if not readings:
        raise InputError(f"{path}: there is no header line")
    _, separator, rows, at = max(readings, key=lambda reading: reading[0])
    if at is None:
        raise InputError(f"{path}: a header of column names is needed, but the first rows all look like data")
    (lines, cells), body = rows[at], [cells for _, cells in rows[at + 1 :]]
    names = [""] * _has_row_names(cells, body) + [" ".join(cell.split()) for cell in cells]
    return Header(names, separator, _decimal_mark(separator, body), lines)


def _rows(lines: list[str], separator: str) -> list[Record]:
    reader, rows = csv.reader(lines, delimiter=separator, skipinitialspace=True), []
    with suppress(csv.Error):  # an endless cell: the wrong separator, or an open quote, which is reported later
        for cells in reader:
            if not is_blank(cells):
                rows.append((reader.line_num, list(map(str.strip, cells))))
    return rows


def trimmed(rows: Sequence[Record]) -> list[Record]:
    return [(line, cells[: max(at for at, cell in enumerate(cells) if cell) + 1]) for line, cells in rows]


def locate(records: Sequence[Record]) -> tuple[int | None, list[int]]:
    """Which record is the header, if any is; and the columns that hold numbers.

    It is the record above the data with the most words over columns of numbers, and then the most names. A table
    with no such column has only its shape to go by.
    """
    rows = [cells for _, cells in records]
    body = rows[len(rows) // 2 :][:20] if len(rows) > 1 else []
    width = Counter(map(len, reversed(body or rows))).most_common(1)[0][0]
    columns = [[cell for cell in column if _is_known(cell)] for column in zip_longest(*body, fillvalue="")]
    numeric = [at for at, cells in enumerate(columns) if 2 * sum(map(_is_figure, cells)) > len(cells)]
    best: tuple[tuple[int, int], int | None] = ((0, 0), None)
    for at, cells in enumerate(rows[: TITLE_ROWS + 1]):
        if len(cells) == width - 1 and _has_row_names(cells, rows[at + 1 :]):
            cells = ["", *cells]
        names = sum(map(bool, cells)) + (not cells[0])
        if 2 * names <= width and names < max(map(len, body), default=0):  # a title
            continue
        over = [cells[column] for column in numeric if column < len(cells) and _is_known(cells[column])]
        figures = list(filter(_is_figure, over))
        words = len(over) - len(figures)
        if not numeric and len(cells) >= width:
            below = [row for row in rows[at + 1 :] if row != cells]
            recurring = sum(any(row[n : n + 1] == [cell] for row in below) for n, cell in enumerate(cells) if cell)
            return None if 2 * (recurring + sum(map(_is_figure, cells))) > len(cells) else at, numeric
        if not figures or words >= len(figures) or (best[1] is None and (words > 1 or _is_series(figures, words))):
            best = max(best, ((words, names), at), key=lambda found: found[0]) if over else best
        elif len(cells) >= width and not _ends_a_title(records, at):
            break
    return best[1], numeric


def _is_known(cell: str) -> bool:
    return cell != "." and cell.casefold() not in MISSING_WORDS


def _is_figure(cell: str) -> bool:
    return bool(FIGURE.fullmatch(cell))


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
    return any(line > above + 1 and not any(map(_is_figure, cells)) for (above, _), (line, cells) in pairs)


def _has_row_names(cells: Sequence[str], body: Sequence[Sequence[str]]) -> bool:
    """R writes no header cell over its row names, which are all different: words, or whole numbers."""
    if len(cells) < 2 or not body or not all(len(row) == len(cells) + 1 for row in body):
        return False
    names = [row[0] for row in body]
    counted = all(map(str.isdecimal, names)) or not any(map(_is_figure, names))
    return counted and len(set(names)) == len(names) and any(row[-1] for row in body) and not _is_header(body[0])


def _is_header(cells: Sequence[str]) -> bool:
    return not any(map(_is_figure, cells))


def _decimal_mark(separator: str, body: list[list[str]]) -> str:
    """A comma where the first rows show that it cannot be anything else. Cells that disagree are refused later."""
    if separator == ",":
        return "."
    commas = [cell for row in body for cell in row if "," in cell and DECIMAL_COMMA.fullmatch(cell)]
    points = [cell for row in body for cell in row if "." in cell and NUMBER.fullmatch(cell)]
    return "," if len(commas) > len(points) and not all(map(THOUSANDS.fullmatch, commas)) else "."
