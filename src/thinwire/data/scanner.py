"""The fast way through delimited text: one compiled pass over lines that are each a whole row."""

from collections import defaultdict

import numpy as np

from thinwire.data.header import Header
from thinwire.data.numerals import convert_spilled, read_number, spill
from thinwire.jit import exact_kernel

NEWLINE, SPACE, QUOTE, LAST_ASCII = b'\n "~'
NO_TEXT = -1


@exact_kernel
def _cell_end(text: np.ndarray, at: np.uint64, separator: int) -> np.uint64:
    """Where the cell at `at` ends. A quote that stays open on its line ends at once, and so not at a separator."""
    one, start = np.uint64(1), at
    if text[at] != QUOTE:
        while text[at] != separator and text[at] != NEWLINE:
            at += one
        return at
    while text[at] == QUOTE:  # again after each doubled quote
        at += one
        while text[at] != QUOTE:
            if text[at] == NEWLINE:
                return start
            at += one
        at += one
    return at


@exact_kernel
def _slot(
    text: np.ndarray, start: np.uint64, stop: np.uint64, column: int, slots: np.ndarray, known: np.ndarray
) -> int:
    """This cell's place in a hash table of positions, from 1, in `known`: each a column, a start and a length."""
    mask, length, code = len(slots) - 1, np.int64(stop - start), column + 1
    for at in range(start, stop):
        code = (code ^ text[at]) * 0x2545F4914F6CDD1D
    slot = (code >> 32) & mask
    while slots[slot]:
        entry, same = slots[slot] - 1, 0
        if known[entry, 0] == column and known[entry, 2] == length:
            while same < length and text[known[entry, 1] + same] == text[np.int64(start) + same]:
                same += 1
            if same == length:
                break
        slot = (slot + 1) & mask
    return slot


@exact_kernel
def _scan(
    text: np.ndarray,
    separator: int,
    decimal_mark: int,
    used: np.ndarray,
    numbers: np.ndarray,
    codes: np.ndarray,
    hard: np.ndarray,
    slots: np.ndarray,
    known: np.ndarray,
    counts: np.ndarray,
) -> int:
    """Returns the bytes spilled to `hard`, or -1 if a line is not one whole row or may be blank.

    `known` gets the distinct cells that are not plain numbers, each with its code; `counts`, how many a column has.
    """
    one, at, spilled, entries = np.uint64(1), np.uint64(0), 0, 0
    for row in range(numbers.shape[0]):
        filled = False
        for column in range(len(used)):
            while text[at] == SPACE:
                at += one
            closing = NEWLINE if column == len(used) - 1 else separator
            quotes = np.uint64(text[at] == QUOTE)
            first = at + quotes
            value, end = read_number(text, first, decimal_mark)
            if end > first and (not quotes or text[end] == QUOTE) and text[end + quotes] == closing:
                if value != value and used[column]:
                    spilled = spill(text, first, end, hard, spilled)
                numbers[row, column], filled = value if used[column] else 0.0, True
                at = end + quotes + one
                continue
            end = _cell_end(text, at, separator)
            if text[end] != closing:
                return -1
            filled = filled or (end > first and SPACE < text[first] <= LAST_ASCII and text[first] != QUOTE)
            numbers[row, column] = 0.0
            if used[column]:
                slot = _slot(text, at, end, column, slots, known)
                if not slots[slot]:
                    known[entries, 0], known[entries, 1], known[entries, 2] = column, at, end - at
                    known[entries, 3] = counts[column]
                    entries += 1
                    counts[column] += 1
                    slots[slot] = entries
                codes[column, row] = known[slots[slot] - 1, 3]
            at = end + one
        if not filled:
            return -1
    return spilled


def scan(lines: str, header: Header, used: np.ndarray) -> tuple[np.ndarray, np.ndarray, dict[int, list[str]]] | None:
    """The plain numbers by row; and by column, each other cell's position, or NO_TEXT, in the column's list of cells.

    None unless the csv module would make one row of each line. `used` marks the columns to read.
    """
    data = lines.removesuffix("\n").encode() + b"\n"
    text = np.frombuffer(data, np.uint8)
    rows, width = np.count_nonzero(text == NEWLINE), len(used)
    if header.separator == header.decimal_mark or rows * width > len(data):
        return None
    numbers, codes = np.empty((rows, width)), np.full((width, rows), NO_TEXT, np.int32)
    slots, known = np.zeros(2 << numbers.size.bit_length(), np.int32), np.empty((numbers.size, 4), np.int64)
    hard, counts = np.empty_like(text), np.zeros(width, np.int64)
    marks = ord(header.separator), ord(header.decimal_mark)
    spilled = _scan(text, *marks, used, numbers, codes, hard, slots, known, counts)
    if spilled > 0:
        numbers[np.isnan(numbers)] = convert_spilled(hard[:spilled])
    if spilled < 0 or (spilled and np.isinf(numbers).any()):
        return None
    distinct = defaultdict(list)
    for column, start, length, _ in known[: counts.sum()].tolist():
        cell = data[start : start + length].decode()
        distinct[column].append(cell[1:-1].replace('""', '"') if cell.startswith('"') else cell)
    return numbers, codes, distinct
