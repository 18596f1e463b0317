"""Find the header and dialect of a CSV or TSV file, and the line on which a row stands.

DuckDB's own detection skips lines that do not fit and reports no line for a row, so the dialect is settled here:
the header is the line that, cut at some separator, has the columns that the user named.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from itertools import islice
from pathlib import Path

from thinwire.data.column import NUMBER, name_key
from thinwire.data.streams import opener
from thinwire.errors import InputError

SEPARATORS = ",\t;|"
HEAD_LINES, HEAD_CHARACTERS = 200, 1 << 22
DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


@dataclass(frozen=True)
class Header:
    names: list[str]
    separator: str
    decimal_mark: str
    lines: int  # up to the end of the header


def _records(lines: Iterator[str], separator: str, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """Each record that is not blank, with the number of its last line."""
    reader = csv.reader(lines, delimiter=separator, skipinitialspace=True, strict=strict)
    return ((reader.line_num, cells) for cells in reader if "".join(cells).strip(" \t\n\f\r"))


def find_header(path: Path, wanted: Sequence[str]) -> Header:
    with opener(path)(path, "rt", encoding="utf-8-sig", newline="") as file:
        head = list(islice(io.StringIO(file.read(HEAD_CHARACTERS), newline=""), HEAD_LINES))
    keys = set(map(name_key, wanted))
    best = None
    for separator in SEPARATORS:
        records = []
        try:
            for record in _records(iter(head), separator):
                records.append(record)
        except csv.Error:  # an endless cell: the wrong separator, or an open quote, which is reported later
            pass
        lengths = Counter(len(cells) for _, cells in records)
        for number, (_, cells) in enumerate(records[:30]):
            found = {name_key(cell) for cell in cells} - {""}
            rank = (len(keys & found), 2 * len(found) > len(cells) > 1, 2 * lengths[len(cells)] > len(records))
            if best is None or rank > best[0]:
                best = rank, separator, records[number:]
    if best is None:
        raise InputError(f"{path}: there is no header line")
    rank, separator, ((lines, cells), *body) = best
    names = [" ".join(cell.split()) for cell in cells]
    if not rank[0] and 2 * sum(bool(NUMBER.fullmatch(name)) for name in names) > len(names) + 1:
        raise InputError(f"{path}, line {lines}: a header of column names is needed, but this line has numbers")
    return Header(names, separator, _decimal_mark(separator, [row for _, row in body]), lines)


def _decimal_mark(separator: str, body: list[list[str]]) -> str:
    """A comma where the first rows show that it cannot be anything else. Cells that disagree are refused later."""
    if separator == ",":
        return "."
    commas = [cell for row in body for cell in map(str.strip, row) if "," in cell and DECIMAL_COMMA.fullmatch(cell)]
    points = [cell for row in body for cell in map(str.strip, row) if "." in cell and NUMBER.fullmatch(cell)]
    return "," if len(commas) > len(points) and not all(map(THOUSANDS.fullmatch, commas)) else "."


def body_records(path: Path, header: Header, strict: bool = False) -> Iterator[tuple[int, list[str]]]:
    """The rows and their lines. This reads slowly, and is for finding what a message should say."""
    with opener(path)(path, "rt", encoding="utf-8-sig", newline="") as file:
        yield from (record for record in _records(file, header.separator, strict) if record[0] > header.lines)
