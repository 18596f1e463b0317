"""Read LIBSVM files, `label index:value ...`, a block of lines at a time.

scikit-learn's reader is slower, takes a second to import, and does not say on which line a file is wrong.
"""

import codecs
from collections.abc import Iterator

import numpy as np

from thinwire._utils import memory
from thinwire._utils.errors import InputError
from thinwire._utils.jit import exact_kernel
from thinwire._utils.text import shown
from thinwire.data import limits
from thinwire.data.cells import number
from thinwire.data.readers.openers import Location, open_data, rest_of_line
from thinwire.data.rows import Layout, Rows, sparse_rows

BLOCK_BYTES = 1 << 20
PIECE_ENTRIES = 1 << 20
KINDS = ("i8", "f8", "i8", "i4", "f8")  # of the lines, labels, row lengths, indices and values
NEWLINE, RETURN, SPACE, HASH, COLON, PLUS, MINUS, ZERO, NINE, Q, I, D = b"\n\r #:+-09qid"  # noqa: E741
TAB = ord("\t")

OK, BAD_LABEL, BAD_PAIR, BAD_ORDER, BAD_INDEX = range(5)
PROBLEMS = {
    BAD_LABEL: "the label {} is not one number",
    BAD_PAIR: "{} is not index:value with a whole index and a finite value",
    BAD_ORDER: "at {}, indices are repeated or out of order",
    BAD_INDEX: f"the index in {{}} is past the limit of {limits.COLUMNS:,} columns",
}


@exact_kernel
def _parse(
    text: np.ndarray,
    line: int,
    max_index: int,
    rows: np.ndarray,
    indices: np.ndarray,
    values: np.ndarray,
    numerals: np.ndarray,
    ends: np.ndarray,
) -> tuple[int, np.int64, int, int, int, int]:
    """Parse lines that end in a newline. `rows` gets each row's line and its label's place in `values`.

    Labels are stored as entries with index -1. A value that is not a short whole number is left as NaN, and its text
    goes to the buffers of an Arrow string array, `numerals` and `ends`.
    Returns the status, the position and line reached, and the numbers of rows, entries and numerals.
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
        first = at + np.uint64(text[at] == MINUS or text[at] == PLUS)
        value, end = 0.0, first
        while ZERO <= text[end] <= NINE:
            value, end = 10 * value + (text[end] - ZERO), end + one
        value = -value if text[at] == MINUS else value
        if end == first or abs(value) > 1e15 or (text[end] > SPACE and text[end] != HASH):
            value, end, size = np.nan, at, ends[spilled]
            while text[end] > SPACE and text[end] != HASH:
                numerals[size] = text[end]
                size, end = size + 1, end + one
            spilled += 1
            ends[spilled] = size
        if end == at:
            status = BAD_LABEL if index < 0 else BAD_PAIR
            break
        if index < 0:
            rows[row, 0], rows[row, 1] = line, entry
            row += 1
        indices[entry], values[entry] = index, value
        entry, previous, at = entry + 1, index, end
    return status, np.int64(start), line, row, entry, spilled


def _convert(numerals: np.ndarray, ends: np.ndarray) -> np.ndarray:
    """Correctly rounded numbers, with NaN for text that is none."""
    import pyarrow as pa

    words = pa.StringArray.from_buffers(len(ends) - 1, pa.py_buffer(ends), pa.py_buffer(numerals))
    try:
        return np.from_dlpack(words.cast(pa.float64()))
    except (pa.ArrowInvalid, UnicodeError):
        return np.array([number(word.decode("latin-1")) for word in words.view(pa.binary()).to_pylist()], np.float64)


def _parse_block(path: Location, block: bytes, line: int) -> tuple[int, tuple[np.ndarray, ...]]:
    """The next line's number, and the block's lines, labels, row lengths, indices and values."""
    most = len(block) // 2 + 1  # a token and its separator; pages that are never written cost nothing
    rows, indices, values = np.empty((most, 2), np.int64), np.empty(most, np.int32), np.empty(most)
    text, numerals, ends = np.frombuffer(block, np.uint8), np.empty(len(block), np.uint8), np.zeros(most + 1, np.int32)
    outputs = rows, indices, values, numerals, ends
    status, at, line, count, entries, spilled = _parse(text, line, limits.COLUMNS, *outputs)
    token = block[at : at + 200].split(maxsplit=1)[:1]
    (lines, starts), indices, values = rows[:count].T, indices[:entries], values[:entries]
    if spilled:
        places = np.flatnonzero(np.isnan(values))
        values[places] = _convert(numerals, ends[: len(places) + 1])
        if (bad := np.flatnonzero(~np.isfinite(values[places]))).size:
            entry, numeral = places[bad[0]], numerals[ends[bad[0]] : ends[bad[0] + 1]].tobytes()
            status = BAD_LABEL if indices[entry] < 0 else BAD_PAIR
            token = [numeral if status == BAD_LABEL else b"%d:" % indices[entry] + numeral]
            line = lines[starts <= entry][-1]
    if status != OK:
        problem = PROBLEMS[status].format(shown(token[0].decode()))
        raise InputError(f"{path}, line {line}: {problem} (read as a LIBSVM file)")
    features = indices >= 0
    return line, (lines, values[starts], np.diff(starts, append=entries) - 1, indices[features], values[features])


def read_libsvm(path: Location, in_pieces: bool = False) -> Iterator[Rows]:
    """The file's rows, whole or `in_pieces`. They are taken as one-based unless they use index 0."""
    arrays, line = [np.empty(0, kind) for kind in KINDS], 1
    with open_data(path) as file:
        while block := file.read(BLOCK_BYTES):
            if in_pieces and len(arrays[0]) + len(arrays[-1]) >= PIECE_ENTRIES:
                yield _rows(path, *arrays)
                arrays = [np.empty(0, kind) for kind in KINDS]
            block += rest_of_line(file, path, limits.LINE_LENGTH)
            if not block.isascii():  # far quicker than the search
                block = block.replace(codecs.BOM_UTF8, b"")
            line, parsed = _parse_block(path, block if block.endswith(b"\n") else block + b"\n", line)
            arrays = list(map(memory.extended, arrays, parsed))
    yield _rows(path, *arrays)


def _rows(path: Location, *arrays: np.ndarray) -> Rows:
    lines, labels, lengths, indices, values = arrays
    layout = Layout.LIBSVM_FROM_1 if indices.min(initial=1) else Layout.LIBSVM_FROM_0
    if layout is Layout.LIBSVM_FROM_1:
        indices -= 1
    matrix = sparse_rows(values, indices, np.concatenate([[0], np.cumsum(lengths)]), int(indices.max(initial=-1)) + 1)
    return Rows(str(path), layout, len(labels), matrix, labels, where=lambda row: f"line {lines[row]}")
