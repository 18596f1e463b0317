"""Read CSV and TSV files through PyArrow, a block of lines at a time.

PyArrow reads a block in which every line is a row. Any other block first passes through the csv module, which is slower
but knows each row's line, and so can say what is wrong.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, filterfalse, islice

import pyarrow as pa
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from thinwire._utils.jit import thread_count
from thinwire._utils.text import shown
from thinwire.data import limits
from thinwire.data.cells import MISSING_WORDS
from thinwire.data.options import DataOptions
from thinwire.data.readers.header import FIGURE, HEAD_LINES, find_delimiter, find_header, is_word
from thinwire.data.readers.openers import Location, open_data, rest_of_line
from thinwire.data.readers.tables import FLOAT, TEXT, Table
from thinwire.data.rows import SHOWN_PROBLEMS, Rows

BLOCK = 1 << 21  # characters read at a time, for each 2,000 columns
CHUNK = 1 << 19  # and bytes that PyArrow parses at a time, which stay in cache
VOTERS = 5_000  # the most fractions of a block that are asked for the decimal mark
# PyArrow reads the spellings of NaN as numbers anyway, and '-nan' among its marks would slow each negative number.
USUAL_MARKS = sorted({mark for word in MISSING_WORDS if "nan" not in word for mark in (word, word.upper())})
PADDED = re.compile(r" 0\d+")  # a cell such as 038, after a space
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def read_delimited(path: Location, options: DataOptions, keep_blank: bool, in_pieces: bool = False) -> Iterator[Rows]:
    """The rows whole, or `in_pieces`. With `keep_blank`, a row of empty cells is a row, so that predictions line up.

    If the model cannot fill them, such rows are an error, except at the end.
    """
    with open_data(path, options.encoding or "utf-8-sig") as file:
        delimiter, records = find_delimiter(file, path, options.delimiter)
        line, header = find_header(path, records)
        file.seek(0)
        lines = iter(lambda: rest_of_line(file, path, limits.ROW_LENGTH), "")
        list(islice(lines, line))
        table = Table(str(path), header, options)
        body = _Body(table, delimiter, line, keep_blank, [cells for at, cells in records if at > line])
        while block := file.read(BLOCK * (1 + len(header) // 2000)) + next(lines, ""):
            if in_pieces and table.is_full and (body.decimal or not body.doubt) and block.strip():
                yield body.rows(is_last=False)
            body.add(block if block.endswith("\n") else block + "\n", lines)
    yield body.rows()


class _Body:
    """The lines below the header. Columns are read as numbers, unless the `head` starts with a word or has 038."""

    def __init__(self, table: Table, delimiter: str, line: int, keep_blank: bool, head: list[list[str]]) -> None:
        self.table, self.delimiter, self.line, self.keep_blank = table, delimiter, line, keep_blank
        self.width, self.decimal = len(table.header), table.options.decimal or ("." if delimiter == "," else None)
        marks, padded = table.options.na_values or (), (row for row in head if PADDED.search(" " + " ".join(row)))
        words = {at for row in head[:1] for at, cell in enumerate(row) if is_word(cell) and cell not in marks}
        words |= {at for row in padded for at, cell in enumerate(row) if PADDED.fullmatch(" " + cell)}
        words |= {at for at, name in table.used.items() if name in table.kept}
        self.types = {str(at): TEXT if name in table.text or at in words else FLOAT for at, name in table.used.items()}
        self.lines: list[Sequence[int]] = []
        self.closing, self.first_blank, self.doubt = "", 0, dict[str, str]()

    def add(self, block: str, rest: Iterator[str]) -> None:
        last = block[block.rfind("\n", 0, -1) + 1 :]
        if not self.decimal and ("." in block or "," in block):
            self._settle_decimal(block)
        with suppress(pa.ArrowInvalid):
            if self._is_tidy(block, last, parsed := self._parse(block)):
                self._keep(parsed, range(self.line + 1, self.line + 1 + len(parsed)), last.partition(self.delimiter)[0])
                self.line += len(parsed)
                return
        if records := dict(self._records(io.StringIO(block).readlines(), rest)):
            writer = csv.writer(tidied := io.StringIO(), delimiter=self.delimiter, lineterminator="\n")
            writer.writerows(records.values())
            self._keep(self._parse(tidied.getvalue()), list(records), records[max(records)][0])

    def rows(self, is_last: bool = True) -> Rows:
        self.table.problems += self.doubt.values() if self.decimal is None else ()
        lines, self.lines, closing = self.lines, [], self.closing.strip('"\n') * is_last
        if self.table.options.missing == "error" and lines and 0 < self.first_blank < lines[-1][-1]:
            problem = "the cells of this row are all missing; remove it, or fit with --missing mean"
            self.table.problems.append(f"{self.table.name}, line {self.first_blank}: {problem}")
        return self.table.rows(lambda row: f"line {next(islice(chain(*lines), row, None))}", closing)

    def _is_tidy(self, block: str, last: str, parsed: pa.Table) -> bool:
        """PyArrow takes a blank row for missing cells, a quote after a space for text, and an open one for closed."""
        delimiter = re.escape(self.delimiter)
        spaced = '"' in block and ' "' in block and re.search(rf'(^|[\n{delimiter}]) +"', block)
        if spaced or last.count('"') % 2 or ('"' in block and len(parsed) != block.count("\n")):
            return False
        full = any(column.type == FLOAT and not column.null_count for column in parsed.itercolumns())
        return full or not re.search(rf'\n[\s"{delimiter}]*?\n', "\n" + block)

    def _keep(self, parsed: pa.Table, lines: Sequence[int], closing: str) -> None:
        self.table.untyped = dict.fromkeys(self.table.used.values(), self.decimal or ".")
        for batch in parsed.combine_chunks().to_batches():
            self.table.add(batch.columns if self.types else [], len(batch))
        self.lines.append(lines)
        self.closing = closing

    def _parse(self, block: str) -> pa.Table:
        """A column is read as text from when PyArrow finds something else than numbers in it."""
        data, marks, names = block.encode(), self.table.options.na_values, list(map(str, range(self.width)))
        chunk = max(CHUNK, 2048 * self.width)  # each costs time for each column
        threads = len(data) > 2 * chunk and thread_count() > 1
        reading = ReadOptions(use_threads=threads, block_size=chunk, column_names=names)
        parsing = ParseOptions(delimiter=self.delimiter, ignore_empty_lines=False)
        parsing.quote_char, parsing.newlines_in_values = ('"', True) if '"' in block else (False, False)
        converting = ConvertOptions(include_columns=list(self.types) or ["0"], decimal_point=self.decimal or ".")
        converting.null_values = USUAL_MARKS if marks is None else ["", *marks]

        def read(types: dict[str, pa.DataType]) -> pa.Table:
            converting.column_types = types
            return read_csv(pa.BufferReader(data), reading, parsing, converting)

        with suppress(pa.ArrowInvalid):
            return read(self.types)
        reading.block_size = len(data)  # a row may have been longer than a chunk
        inferred = read({name: kind for name, kind in self.types.items() if kind == TEXT}).schema
        self.types |= {field.name: TEXT for field in inferred if field.type not in (FLOAT, pa.int64(), pa.null())}
        with suppress(pa.ArrowInvalid):
            return read(self.types)
        return read(dict.fromkeys(self.types, TEXT))  # it infers integers from hexadecimal too

    def _settle_decimal(self, block: str) -> None:
        """1,5 and 0.25 settle the decimal mark. 1,500 and 1.500 do not, as they may be thousands."""
        edge = rf"[^\n{re.escape(self.delimiter)}]"
        # A whole cell, perhaps in quotes, that is a number with either mark.
        fraction = re.compile(rf'(?<!{edge})[ "]*+([-+\N{{MINUS SIGN}}]?\d*+[.,]\d++([eE][-+]?\d+)?)[ "]*(?!{edge})')
        fractions = (match[1] for match in islice(fraction.finditer(block), VOTERS))
        commas = ["," in cell for cell in set(islice(filterfalse(THOUSANDS.fullmatch, fractions), HEAD_LINES))]
        if 2 * sum(commas) < len(commas) or (commas and not self.doubt):
            self.decimal = "." if 2 * sum(commas) < len(commas) else ","
            return
        lines = block.split("\n")
        sample = lines[:20] + list(islice(filter(fraction.search, lines), HEAD_LINES))
        rows = [[cell.strip(' "') for cell in line.split(self.delimiter)] for line in sample]
        for at, cells in enumerate(zip(*(row for row in rows if len(row) == self.width), strict=True)):
            doubtful = list(filter(THOUSANDS.fullmatch, cells))
            # Between tabs, a column with three decimals throughout is what a program writes.
            usual = self.delimiter != ";" and not any(map(str.isdecimal, cells)) and "," not in "".join(doubtful)
            if doubtful and not usual and (name := self.table.used.get(at)) and name not in self.table.text:
                advice = "may have a decimal mark or a mark of thousands; give --decimal, or remove the marks"
                self.doubt.setdefault(name, f"{self.table.name}: {shown(doubtful[0])} in column {shown(name)} {advice}")

    def _records(self, lines: list[str], rest: Iterator[str]) -> Iterator[tuple[int, list[str]]]:
        """The rows that begin in these lines, each with its line. A quoted cell may run on into the `rest`."""
        taken: list[str] = []

        def noted() -> Iterator[str]:
            size = 0
            for line in chain(lines, rest):
                if (size := len(line) + size * bool(taken)) > limits.ROW_LENGTH:
                    raise csv.Error(f"the row is longer than {limits.ROW_LENGTH:,} characters, the limit")
                taken.append(line)
                yield line

        reader = csv.reader(noted(), delimiter=self.delimiter, skipinitialspace=True, strict=True)
        problems = self.table.problems
        while reader.line_num < len(lines):
            line = self.line + 1 + reader.line_num
            place = f"{self.table.name}, line {line}"
            taken.clear()
            try:
                cells = next(reader)
            except csv.Error as error:
                problems.append(f"{place}: a quoted cell does not end as it should ({error})")
                problems.refuse()
            if not any(map(str.strip, cells)):
                if self.keep_blank and (len(cells) >= self.width or self.width == 1):
                    self.first_blank = self.first_blank or line
                    if self.table.options.missing != "error":
                        yield line, [""] * self.width
            elif len(cells) < self.width or any(map(str.strip, cells[self.width :])):
                problems.append(f"{place}: the header has {self.width} cells, but this row has {len(cells)}")
            elif len(taken) > 1 and self._are_rows(taken):
                problems.append(f"{place}: a stray quote joins {len(taken)} lines that look like rows; remove it")
            else:
                yield line, cells[: self.width]
            if len(problems) > SHOWN_PROBLEMS:
                problems.refuse()
        self.line += reader.line_num

    def _are_rows(self, lines: list[str]) -> bool:
        rows = [line.strip("\n").split(self.delimiter) for line in lines]
        if self.width == 1 or any(len(row) != self.width for row in rows):
            return False
        return len(rows) > 2 or any(all(map(FIGURE.fullmatch, cells)) for cells in zip(*rows, strict=True))
