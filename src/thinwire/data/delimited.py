"""Read CSV and TSV files, a block of lines at a time.

NumPy reads a block in which every line is a row and the numeric columns hold only numbers. Any other block goes to
the csv module, which is slower but knows each row's line, and shows which columns to expect text in next.
"""

import csv
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from itertools import chain
from pathlib import Path
from typing import Any

import numpy as np

from thinwire.data import limits
from thinwire.data.column import Column, concatenate, dictionary_encode, from_distinct, numbering, shown
from thinwire.data.header import Header, find_header, is_blank, open_text
from thinwire.data.rows import PANDAS_INDEX, Rows, Source, Unused, check_table_width, table_rows, too_many_levels
from thinwire.errors import InputError

FIRST_BLOCK, LARGEST_BLOCK = 1 << 12, 1 << 21  # characters
SUMMARY_ROW = re.compile(r"((grand |sub)?totals?|sum|average|mean):?", re.IGNORECASE)


@dataclass(frozen=True)
class Block:
    lines: np.ndarray
    numbers: np.ndarray  # a column to a row
    text: dict[int, Column] = field(default_factory=dict)  # the columns that have a word or a missing cell
    closing: str = ""  # the first cell of the last row


def read_delimited(path: Path, wanted: Sequence[str], unused: Unused) -> Rows:
    """`wanted` are names by which to know the header."""
    header = find_header(path, wanted)
    check_table_width(str(path), len(header.names))
    skipped = unused(header.names)
    lines, columns = _read_body(path, header, {at for at, name in enumerate(header.names) if name not in skipped})
    names = {at: name for at, name in enumerate(header.names) if name and not PANDAS_INDEX.fullmatch(name)}
    rows = table_rows(Source(str(path), len(lines), lines.item), names, columns)
    for at, column in columns.items():
        if header.names[at] == "":
            row_labels = at == 0 and len(column.distinct()[0]) + len(column.words) == len(rows)  # from pandas or R
            if not row_labels and not column.is_missing().all():
                raise rows.error(f"column {at + 1} has values but no name in the header", ~column.is_missing())
    return rows


def _read_body(path: Path, header: Header, used: set[int]) -> tuple[np.ndarray, dict[int, Column]]:
    blocks = [Block(np.empty(0, np.int64), np.empty((len(header.names), 0)))]
    words: dict[int, set[str]] = defaultdict(set)
    for block in _blocks(path, header, used):
        blocks.append(block)
        for at, column in block.text.items():
            words[at].update(column.words)
            if len(words[at]) > limits.LEVELS and header.names[at]:
                raise too_many_levels(str(path), header.names[at])
    lines = np.concatenate([block.lines for block in blocks])
    numbers = np.concatenate([block.numbers for block in blocks], axis=1)
    columns = {at: Column(numbers[at]) for at in sorted(used)}
    for at in filter(words.get, words):
        joined = concatenate([block.text.get(at) or Column(block.numbers[at]) for block in blocks])
        columns[at] = replace(joined, numbers=numbers[at])
    _refuse_summary(path, [block for block in blocks if len(block.lines)], columns.get(0))
    return lines, columns


def _blocks(path: Path, header: Header, used: set[int]) -> Iterator[Block]:
    with open_text(path) as file:
        for _ in range(header.lines):
            file.readline()
        line, size, irregular = header.lines, FIRST_BLOCK, set[int]()
        while text := file.readlines(size):
            if block := _tidy_block(text, line, header, used, irregular):
                line += len(text)
            else:
                line, block = _any_block(path, text, file, line, header, used)
            yield block
            irregular = set(block.text)
            size = min(4 * size, max(LARGEST_BLOCK, 256 * len(header.names)))


def _parsed(
    lines: np.ndarray, numbers: np.ndarray, distinct: dict[int, list[str]], header: Header, closing: str
) -> Block:
    """For each column in `distinct`, `numbers` arrives holding positions in that list of cells."""
    text = {}
    for at, cells in distinct.items():
        column = from_distinct(cells, header.decimal_mark).take(numbers[at].astype(np.intp))
        numbers[at] = column.numbers
        if not column.is_number().all():
            text[at] = replace(column, numbers=numbers[at])
    return Block(lines, numbers, text, closing)


def _tidy_block(text: list[str], line: int, header: Header, used: set[int], irregular: set[int]) -> Block | None:
    """None unless NumPy reads these lines exactly as the csv module would."""
    padded_quotes = '"' in (joined := "".join(text)) and ' "' in joined
    if used <= irregular or header.decimal_mark != "." or padded_quotes or text[-1].count('"') % 2 or "\n" in text:
        return None
    seen = {at: numbering() for at in irregular}
    converters: dict[Any, Any] = {at: len for at in range(len(header.names)) if at not in used}
    converters |= {at: cells.__getitem__ for at, cells in seen.items()}
    try:
        numbers = np.loadtxt(
            text, comments=None, delimiter=header.separator, quotechar='"', converters=converters, ndmin=2
        )
    except (ValueError, IndexError):
        return None
    if numbers.shape != (len(text), len(header.names)) or not np.isfinite(numbers).all():
        return None
    closing = text[-1].partition(header.separator)[0]
    distinct = {at: list(cells) for at, cells in seen.items()}
    return _parsed(line + 1 + np.arange(len(text)), numbers.T.copy(), distinct, header, closing)


def _any_block(
    path: Path, text: list[str], rest: Iterable[str], line: int, header: Header, used: set[int]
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
    numbers, distinct = np.zeros((width, len(records))), {}
    for at, column in enumerate(zip(*records, strict=False)):
        if at in used:
            numbers[at], distinct[at] = dictionary_encode(column)
    closing = records[-1][0] if records else ""
    return line + reader.line_num, _parsed(np.array(lines, np.int64), numbers, distinct, header, closing)


def _refuse_summary(path: Path, blocks: Sequence[Block], first: Column | None) -> None:
    """A closing row of totals would pass for one more level of a text column, or unseen in a dropped one."""
    if blocks and SUMMARY_ROW.fullmatch(label := blocks[-1].closing.strip(' "\n')):
        line = blocks[-1].lines[-1]
        if first is None or np.count_nonzero(first.positions([label]) == 0) == 1:
            raise InputError(f"{path}, line {line}: the last row, {shown(label)}, looks like a summary; remove it")
