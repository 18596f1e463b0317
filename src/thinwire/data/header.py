"""Find the header, separator and decimal mark of a CSV or TSV file.

The header is the line that, cut at some separator, has the columns that the user named. That also passes over titles
and notes above it, and cannot mistake a row of data for it.
"""

import csv
import io
import re
from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from itertools import islice
from pathlib import Path
from typing import IO

from thinwire.data.column import NUMBER, name_key
from thinwire.data.openers import opener
from thinwire.errors import InputError

SEPARATORS = ",\t;|"
HEAD_LINES, HEAD_CHARACTERS = 200, 1 << 17
LONGEST_HEADER = 1 << 24
DECIMAL_COMMA = re.compile(r"[+-]?\d*,\d+([eE][+-]?\d+)?")
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2},\d{3}")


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


def find_header(path: Path, wanted: Sequence[str]) -> Header:
    with open_text(path) as file:
        text = file.read(HEAD_CHARACTERS) + file.readline(LONGEST_HEADER) + file.readline(LONGEST_HEADER)
    head, keys = list(islice(io.StringIO(text), HEAD_LINES)), set(map(name_key, wanted))
    candidates = []
    for separator in SEPARATORS:
        records = _records(head, separator)
        lengths = Counter(len(cells) for _, cells in records)
        for number, (_, cells) in enumerate(records[:30]):
            found = set(map(name_key, cells)) - {""}
            rank = (len(keys & found), 2 * len(found) > len(cells) > 1, 2 * lengths[len(cells)] > len(records))
            candidates.append((rank, separator, records[number:]))
            if rank == (len(keys), True, True):
                break
    if not candidates:
        raise InputError(f"{path}: there is no header line")
    rank, separator, ((lines, cells), *body) = max(candidates, key=lambda candidate: candidate[0])
    names = [" ".join(cell.split()) for cell in cells]
    if not rank[0] and 2 * sum(bool(NUMBER.fullmatch(name)) for name in names) > len(names) + 1:
        raise InputError(f"{path}, line {lines}: a header of column names is needed, but this line has numbers")
    return Header(names, separator, _decimal_mark(separator, [row for _, row in body]), lines)


def _records(lines: list[str], separator: str) -> list[tuple[int, list[str]]]:
    """Each record that is not blank, with the number of its last line."""
    reader, records = csv.reader(lines, delimiter=separator, skipinitialspace=True), []
    with suppress(csv.Error):  # an endless cell: the wrong separator, or an open quote, which is reported later
        for cells in reader:
            if not is_blank(cells):
                records.append((reader.line_num, cells))
    return records


def _decimal_mark(separator: str, body: list[list[str]]) -> str:
    """A comma where the first rows show that it cannot be anything else. Cells that disagree are refused later."""
    if separator == ",":
        return "."
    commas = [cell for row in body for cell in map(str.strip, row) if "," in cell and DECIMAL_COMMA.fullmatch(cell)]
    points = [cell for row in body for cell in map(str.strip, row) if "." in cell and NUMBER.fullmatch(cell)]
    return "," if len(commas) > len(points) and not all(map(THOUSANDS.fullmatch, commas)) else "."
