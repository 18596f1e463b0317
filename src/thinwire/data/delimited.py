"""Read CSV and TSV files, a block of lines at a time.

The compiled scanner reads a block in which every line is a row. Any other block goes to the csv module, which is
slower but follows quoted cells across lines and says what is wrong.
"""

import csv
import io
import re
from bisect import bisect_left
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import chain
from pathlib import Path

import numpy as np

from thinwire.data import limits
from thinwire.data.column import Column, concatenate, dictionary_encode, from_distinct, match_names, shown
from thinwire.data.header import Header, find_header, is_blank, open_text
from thinwire.data.in_place import extend
from thinwire.data.openers import rest_of_line
from thinwire.data.rows import PANDAS_INDEX, Rows, Source, Unused, check_table_width, table_rows, too_many_levels
from thinwire.errors import InputError

FIRST_BLOCK, LARGEST_BLOCK = 1 << 14, 1 << 19  # characters
SUMMARY_ROW = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)


@dataclass(frozen=True)
class Block:
    lines: np.ndarray
    numbers: np.ndarray
    text: dict[int, Column]  # the columns that have a word or a missing cell
    closing: str  # the first cell of the last row

    def column(self, at: int) -> Column:
        return self.text.get(at) or Column(self.numbers[:, at].copy())


def read_delimited(path: Path, wanted: Sequence[str], unused: Unused) -> Rows:
    """`wanted` columns are kept apart from the numeric features."""
    header = find_header(path)
    check_table_width(str(path), len(header.names))
    skipped = unused(header.names)
    names = {at: name for at, name in enumerate(header.names) if name and not PANDAS_INDEX.fullmatch(name)}
    used = np.array([name not in skipped for name in header.names])
    roles = set(match_names(wanted, header.names).values())
    features = [at for at, name in names.items() if used[at] and name not in roles]
    lines, columns = _read_body(path, header, used, features)
    rows = table_rows(Source(str(path), len(lines), lines.item), names, columns)
    for at, column in columns.items():
        if header.names[at] == "":
            row_labels = at == 0 and len(column.distinct()[0]) + len(column.words) == len(rows)  # from pandas or R
            if not row_labels and not column.is_missing().all():
                raise rows.error(f"column {at + 1} has values but no name in the header", ~column.is_missing())
    return rows


def _read_body(
    path: Path, header: Header, used: np.ndarray, features: list[int]
) -> tuple[np.ndarray, dict[int, Column]]:
    """Numeric features grow as one row-major matrix, which can be fitted as it lies; other columns are kept apart."""
    lines, matrix, closing = np.empty(0, np.int64), np.empty((0, len(features))), ""
    apart: dict[int, list[Column]] = {at: [] for at in sorted(set(np.flatnonzero(used).tolist()) - set(features))}
    words: dict[int, set[str]] = defaultdict(set)
    for block in _blocks(path, header, used):
        for at, column in block.text.items():
            words[at].update(column.words)
            if len(words[at]) > limits.LEVELS and header.names[at]:
                raise too_many_levels(str(path), header.names[at])
            if column.words and at not in apart:
                apart[at] = [Column(matrix[:, bisect_left(features, at)].copy())]
        if not len(lines):
            features = [at for at in features if at not in apart]
            matrix = np.empty((0, len(features)))
        for at, pieces in apart.items():
            pieces.append(block.column(at))
        extend(lines, block.lines)
        extend(matrix, block.numbers.take(features, axis=1))
        closing = block.closing if len(block.lines) else closing
    columns = {at: Column(numbers, finite=at not in words) for at, numbers in zip(features, matrix.T, strict=True)}
    for at in list(apart):
        columns[at] = replace(concatenate(apart.pop(at) or [Column(np.empty(0))]), finite=at not in words)
    _refuse_summary(path, closing, lines, columns.get(0))
    return lines, columns


def _blocks(path: Path, header: Header, used: np.ndarray) -> Iterator[Block]:
    with open_text(path) as file:
        for _ in range(header.lines):
            file.readline()
        line, size = header.lines, FIRST_BLOCK
        lines = iter(lambda: rest_of_line(file, path, limits.ROW_LENGTH), "")
        while text := file.read(size) + next(lines, ""):
            if block := _tidy_block(text, line, header, used):
                line += len(block.lines)
            else:
                line, block = _any_block(path, io.StringIO(text).readlines(), lines, line, header, used)
            yield block
            size = min(4 * size, max(LARGEST_BLOCK, 256 * len(header.names)))


def _parsed(
    lines: np.ndarray,
    numbers: np.ndarray,
    codes: np.ndarray,
    distinct: dict[int, list[str]],
    header: Header,
    closing: str,
) -> Block:
    """`codes[at]` are positions in the cells `distinct[at]`, and negative where `numbers` has the value already."""
    text = {}
    for at, cells in distinct.items():
        column = from_distinct([*cells, "0"], header.decimal_mark).take(codes[at])
        np.copyto(column.numbers, numbers[:, at], where=codes[at] < 0)
        numbers[:, at] = column.numbers
        if not column.is_number().all():
            text[at] = column
    return Block(lines, numbers, text, closing)


def _tidy_block(text: str, line: int, header: Header, used: np.ndarray) -> Block | None:
    from thinwire.data.scanner import scan

    if (cells := scan(text, header, used)) is None:
        return None
    closing = text[text.rfind("\n", 0, -1) + 1 :].partition(header.separator)[0]
    return _parsed(line + 1 + np.arange(len(cells[0])), *cells, header, closing)


def _any_block(
    path: Path, text: list[str], rest: Iterable[str], line: int, header: Header, used: np.ndarray
) -> tuple[int, Block]:
    """The last line read, which is beyond `text` if a quoted cell runs on, and the block."""
    width = len(header.names)
    reader = csv.reader(chain(text, rest), delimiter=header.separator, skipinitialspace=True, strict=True)
    lines, records = [], []
    while reader.line_num < len(text):
        first = line + 1 + reader.line_num
        try:
            cells = next(reader)
        except csv.Error as error:
            raise InputError(f"{path}, line {first}: a quoted cell does not end as it should ({error})") from error
        if is_blank(cells):
            continue
        if len(cells) != width and (len(cells) < width or not is_blank(cells[width:])):
            raise InputError(f"{path}, line {first}: the header has {width} cells, but this row has {len(cells)}")
        lines.append(first)
        records.append(cells)
    numbers, codes, distinct = np.zeros((len(records), width)), np.empty((width, len(records)), np.int32), {}
    for at, column in zip(range(width), zip(*records, strict=False), strict=False):
        if used[at]:
            codes[at], distinct[at] = dictionary_encode(column)
    closing = records[-1][0] if records else ""
    return line + reader.line_num, _parsed(np.array(lines, np.int64), numbers, codes, distinct, header, closing)


def _refuse_summary(path: Path, closing: str, lines: np.ndarray, first: Column | None) -> None:
    """A closing row of totals would pass for one more level of a text column, or unseen in a dropped one."""
    if SUMMARY_ROW.fullmatch(label := closing.strip(' "\n')):
        line = lines[-1]
        if first is None or np.count_nonzero(first.positions([label]) == 0) == 1:
            raise InputError(f"{path}, line {line}: the last row, {shown(label)}, looks like a summary; remove it")
