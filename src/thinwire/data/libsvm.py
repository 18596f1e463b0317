"""Read LIBSVM files, `label index:value ...`, a block of lines at a time.

scikit-learn's reader is slower, takes a second to import, and does not say on which line a file is wrong.
"""

import codecs
from pathlib import Path

import numpy as np

from thinwire.data import limits
from thinwire.data.column import Column, shown
from thinwire.data.rows import Layout, Origin, Rows, Source, sparse_rows
from thinwire.data.streams import opener
from thinwire.errors import InputError
from thinwire.jit import exact_kernel

BLOCK_BYTES = 1 << 20
NEWLINE, RETURN, SPACE, HASH, COLON, PLUS, MINUS, POINT, ZERO, NINE, EXPONENT, Q, I, D = b"\n\r #:+-.09eqid"  # noqa: E741
TAB = ord("\t")
POWERS_OF_TEN = np.array([float(10**power) for power in range(23)])  # all exact

OK, BAD_LABEL, BAD_PAIR, BAD_ORDER, BAD_INDEX = range(5)
PROBLEMS = {
    BAD_LABEL: "the label {} is not one number",
    BAD_PAIR: "{} is not index:value with a whole index and a finite value",
    BAD_ORDER: "at {}, indices are repeated or out of order",
    BAD_INDEX: f"the index in {{}} is past the limit of {limits.COLUMNS:,} columns",
}


@exact_kernel
def _number(text: np.ndarray, at: np.uint64) -> tuple[float, np.uint64]:
    """The number at `at`, and where it ends: `at` itself if it is malformed.

    Digits below 2^53 and a power of ten up to 10^22 are exact, so their product or quotient is correctly rounded
    (Clinger, 1990). Any other number is returned as NaN, to be converted by Python.
    """
    one, start = np.uint64(1), at  # unsigned positions spare a test for negative indices
    sign = -1.0 if text[at] == MINUS else 1.0
    if text[at] == MINUS or text[at] == PLUS:
        at += one
    digits, count, point = 0, 0, -1
    while True:
        if ZERO <= text[at] <= NINE:
            if digits <= 2**53:
                digits = 10 * digits + (text[at] - ZERO)
            count += 1
        elif text[at] == POINT and point < 0:
            point = count
        else:
            break
        at += one
    power = 0 if point < 0 else point - count
    if text[at] | 32 == EXPONENT:
        at += one
        direction = -1 if text[at] == MINUS else 1
        if text[at] == MINUS or text[at] == PLUS:
            at += one
        exponent, first = 0, at
        while ZERO <= text[at] <= NINE:
            exponent = 10 * exponent + (text[at] - ZERO) if exponent < 2**40 else exponent
            at += one
        if at == first:
            return 0.0, start
        power += direction * exponent
    if count == 0 or not (text[at] == SPACE or TAB <= text[at] <= RETURN or text[at] == HASH):
        return 0.0, start
    if digits > 2**53 or not -22 <= power <= 22:
        return np.nan, at
    return sign * (digits / POWERS_OF_TEN[-power] if power < 0 else digits * POWERS_OF_TEN[power]), at


@exact_kernel
def _parse(
    text: np.ndarray,
    line: int,
    max_index: int,
    rows: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    hard: np.ndarray,
) -> tuple[int, np.int64, int, int, int, int]:
    """Parse lines that end in a newline. `rows` gets each row's line and its label's place in `values`.

    Labels are stored as entries with index -1, and the text of numbers left as NaN goes to `hard`.
    Returns the status, the position and line reached, and the numbers of rows, entries and bytes of `hard`.
    """
    one, at, start = np.uint64(1), np.uint64(0), np.uint64(0)
    row, entry, spilled, previous, status = 0, 0, 0, -2, OK
    while at < len(text):
        byte, start = text[at], at
        if byte == SPACE or TAB <= byte <= RETURN:
            at += one
            if byte == NEWLINE or (byte == RETURN and text[at] != NEWLINE):
                line, previous = line + 1, -2
            continue
        if byte == HASH:
            while text[at] != NEWLINE and text[at] != RETURN:
                at += one
            continue
        index = -1
        if previous == -1 and byte == Q and text[at + one] == I and text[at + one + one] == D:
            while text[at] > SPACE:
                at += one
            continue
        if previous > -2:
            index = 0
            while ZERO <= text[at] <= NINE:
                index = 10 * index + (text[at] - ZERO) if index <= max_index else index
                at += one
            if at == start or text[at] != COLON:
                status = BAD_PAIR
            elif index > max_index:
                status = BAD_INDEX
            elif index <= previous:
                status = BAD_ORDER
            if status != OK:
                break
            at += one
        value, end = _number(text, at)
        if end == at:
            status = BAD_LABEL if index < 0 else BAD_PAIR
            break
        if value != value:
            while at < end:
                hard[spilled] = text[at]
                spilled, at = spilled + 1, at + one
            hard[spilled] = SPACE
            spilled += 1
        if index < 0:
            rows[row, 0], rows[row, 1] = line, entry
            row += 1
        indices[entry], values[entry] = index, value
        entry, previous, at = entry + 1, index, end
    return status, np.int64(start), line, row, entry, spilled


def _parse_block(path: Path, block: bytes, line: int) -> tuple[int, tuple[np.ndarray, ...]]:
    """The next line's number, and the block's lines, labels, row lengths, indices and values."""
    most = len(block) // 2 + 1  # a token and its separator; pages that are never written cost nothing
    rows, indices, values = np.empty((most, 2), np.int64), np.empty(most, np.int32), np.empty(most)
    text, hard = np.frombuffer(block, np.uint8), np.empty(len(block), np.uint8)
    status, at, line, count, entries, spilled = _parse(text, line, limits.COLUMNS, rows, indices, values, hard)
    if status != OK:
        token = block[at : at + 200].split(maxsplit=1)[0].decode()
        raise InputError(f"{path}, line {line}: {PROBLEMS[status].format(shown(token))} (read as a LIBSVM file)")
    (lines, starts), indices, values = rows[:count].T, indices[:entries], values[:entries]
    if spilled:
        values[np.isnan(values)] = np.array(hard[:spilled].tobytes().split(), np.float64)
        if (infinite := np.isinf(values)).any():
            raise InputError(f"{path}, line {lines[starts <= infinite.argmax()][-1]}: a number is too large")
    features = indices >= 0
    return line, (lines, values[starts], np.diff(starts, append=entries) - 1, indices[features], values[features])


def read_libsvm(path: Path) -> Rows:
    """The file's rows, taken as one-based unless it uses index 0."""
    lines, labels, lengths, indices, values = arrays = [np.empty(0, kind) for kind in ("i8", "f8", "i8", "i4", "f8")]
    line = 1
    with opener(path)(path, "rb") as file:
        while block := file.read(BLOCK_BYTES):
            block = (
                (block + file.readline()).replace(codecs.BOM_UTF8, b"")
                if not block.isascii()
                else block + file.readline()
            )
            line, parsed = _parse_block(path, block if block.endswith(b"\n") else block + b"\n", line)
            for array, more in zip(arrays, parsed, strict=True):
                array.resize(len(array) + len(more), refcheck=False)  # in place, so there is never a second copy
                array[len(array) - len(more) :] = more
    layout = Layout.LIBSVM_FROM_1 if indices.min(initial=1) else Layout.LIBSVM_FROM_0
    if layout is Layout.LIBSVM_FROM_1:
        indices -= 1
    matrix = sparse_rows(values, indices, np.concatenate([[0], np.cumsum(lengths)]), int(indices.max(initial=-1)) + 1)
    source = Source(str(path), len(labels), lines.item)
    return Rows(str(path), layout, len(labels), Origin((source,)), matrix, target=Column(labels))
