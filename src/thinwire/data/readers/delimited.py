"""Read CSV and TSV files through PyArrow, a block of lines at a time.

PyArrow reads a block in which every line is a row. Any other block first passes through the csv module, which is slower
but knows each row's line, and so can say what is wrong.
"""

import csv
import io
import re
from collections.abc import Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from pathlib import Path

import numpy as np
import pyarrow as pa
from pyarrow.csv import ConvertOptions, ParseOptions, ReadOptions, read_csv

from thinwire._utils.errors import InputError
from thinwire._utils.jit import thread_count
from thinwire._utils.text import shown
from thinwire.data import limits
from thinwire.data.cells import MISSING_WORDS, number
from thinwire.data.options import DataOptions
from thinwire.data.readers.header import FIGURE, HEAD_LINES, find_delimiter, find_header
from thinwire.data.readers.openers import opener, rest_of_line
from thinwire.data.readers.tables import FLOAT, ROW_NUMBERS, TEXT, Table
from thinwire.data.rows import SHOWN_PROBLEMS, Rows

FIRST_BLOCK, LARGEST_BLOCK = 1 << 16, 1 << 21  # characters: a small block tells the columns' types at little cost
USUAL_MARKS = sorted({spelling for word in MISSING_WORDS for spelling in (word, word.upper())})
FRACTION = re.compile(r"\d[.,]\d|(?<!\w)[.,]\d")
THOUSANDS = re.compile(r"[+-]?[1-9]\d{0,2}[.,]\d{3}")


def read_delimited(path: Path, options: DataOptions, keep_blank: bool) -> Rows:
    """With `keep_blank`, a row of empty cells is a row, so that predictions line up with the file.

    If the model cannot fill them, such rows are an error, except at the end.
    """
    with opener(path)(path, "rt", encoding=options.encoding or "utf-8-sig") as file:
        delimiter, records = find_delimiter(file, path, options.delimiter)
        line, header = find_header(path, records)
        file.seek(0)
        lines = iter(lambda: rest_of_line(file, path, limits.ROW_LENGTH), "")
        list(islice(lines, line))
        table = Table(str(path), header, options, list(filter(ROW_NUMBERS.fullmatch, header)))
        body, size = _Body(table, delimiter, line, keep_blank), FIRST_BLOCK
        while block := file.read(size) + next(lines, ""):
            body.add(block if block.endswith("\n") else block + "\n", lines)
            size = min(8 * size, max(LARGEST_BLOCK, 1024 * len(header)))
    return body.rows()


class _Body:
    """The lines below the header."""

    def __init__(self, table: Table, delimiter: str, line: int, keep_blank: bool) -> None:
        self.table, self.delimiter, self.line, self.keep_blank = table, delimiter, line, keep_blank
        self.width, self.decimal = len(table.header), table.options.decimal or ("." if delimiter == "," else None)
        self.types = {str(at): TEXT if name in table.text else FLOAT for at, name in table.used.items()}
        self.lines: list[Sequence[int]] = []
        self.closing, self.doubt = "", dict[str, str]()
        self.first_blank = 0

    def add(self, block: str, rest: Iterator[str]) -> None:
        data, last = block.encode(), block[block.rfind("\n", 0, -1) + 1 :]
        count = int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))
        self._settle_decimal(block)
        with suppress(pa.ArrowInvalid):
            if self._is_tidy(block, last, parsed := self._parse(data, thread_count()), count):
                self._keep(parsed, range(self.line + 1, self.line + 1 + count), last.partition(self.delimiter)[0])
                self.line += count
                return
        if records := dict(self._records(io.StringIO(block).readlines(), rest)):
            csv.writer(tidied := io.StringIO(), delimiter=self.delimiter, lineterminator="\n").writerows(
                records.values()
            )
            self._keep(self._parse(tidied.getvalue().encode(), 1), list(records), records[max(records)][0])

    def rows(self) -> Rows:
        self.table.problems += self.doubt.values() if self.decimal is None else ()
        lines = self.lines
        if self.table.options.missing == "error" and lines and 0 < self.first_blank < lines[-1][-1]:
            problem = "the cells of this row are all missing; remove it, or fit with --missing mean"
            self.table.problems.append(f"{self.table.name}, line {self.first_blank}: {problem}")
        return self.table.rows(lambda row: f"line {next(islice(chain(*lines), row, None))}", self.closing.strip('"\n'))

    def _is_tidy(self, block: str, last: str, parsed: pa.Table, lines: int) -> bool:
        """PyArrow takes a blank row for missing cells, a quote after a space for text, and an open one for closed."""
        delimiter = re.escape(self.delimiter)
        if (
            len(parsed) != lines
            or last.count('"') % 2
            or ('"' in block and re.search(rf'[\n{delimiter}] +"', "\n" + block))
        ):
            return False
        full = any(column.type == FLOAT and not column.null_count for column in parsed.itercolumns())
        return full or not re.search(rf'\n[\s"{delimiter}]*?\n', "\n" + block)

    def _keep(self, parsed: pa.Table, lines: Sequence[int], closing: str) -> None:
        self.table.untyped = dict.fromkeys(self.table.used.values(), self.decimal or ".")
        for batch in parsed.to_batches():
            self.table.add(batch.columns if self.types else [], len(batch))
        self.lines.append(lines)
        self.closing = closing

    def _parse(self, data: bytes, threads: int) -> pa.Table:
        """Columns are read as numbers until PyArrow finds something else in them."""
        marks = self.table.options.na_values

        def read(types: dict[str, pa.DataType]) -> pa.Table:
            parts = threads if len(data) > LARGEST_BLOCK // 2 else 1
            return read_csv(
                pa.BufferReader(data),
                ReadOptions(
                    use_threads=parts > 1,
                    block_size=len(data) // min(parts, 4) + 1,
                    column_names=list(map(str, range(self.width))),
                ),
                ParseOptions(delimiter=self.delimiter, newlines_in_values=b'"' in data),
                ConvertOptions(
                    column_types=types,
                    include_columns=list(self.types) or ["0"],
                    null_values=USUAL_MARKS if marks is None else ["", *marks],
                    decimal_point=self.decimal or ".",
                ),
            )

        with suppress(pa.ArrowInvalid):
            return read(self.types)
        inferred = read({name: kind for name, kind in self.types.items() if kind == TEXT}).schema
        self.types |= {field.name: TEXT for field in inferred if field.type not in (FLOAT, pa.int64(), pa.null())}
        with suppress(pa.ArrowInvalid):
            return read(self.types)
        return read(dict.fromkeys(self.types, TEXT))  # it infers integers from hexadecimal too

    def _settle_decimal(self, block: str) -> None:
        """1,5 and 0.25 settle the decimal mark. 1,500 and 1.500 do not, as they may be thousands."""
        if self.decimal or not ("." in block or "," in block):
            return
        votes, lines = {".": 0, ",": 0}, list(islice(filter(FRACTION.search, io.StringIO(block)), HEAD_LINES))
        rows = [
            [cell.strip(' "\n') for cell in line.split(self.delimiter)] for line in block.split("\n", 20)[:20] + lines
        ]
        for at, cells in enumerate(zip(*(row for row in rows if len(row) == self.width), strict=True)):
            doubtful = list(filter(THOUSANDS.fullmatch, cells))
            for mark in votes:
                votes[mark] += sum(
                    mark in cell and number(cell, mark) is not None for cell in set(cells) - set(doubtful)
                )
            # Between tabs, a column with three decimals throughout is what a program writes.
            usual = self.delimiter != ";" and not any(map(str.isdecimal, cells)) and "," not in "".join(doubtful)
            if doubtful and not usual and (name := self.table.used.get(at)) and self.types[str(at)] == FLOAT:
                advice = "may have a decimal mark or a mark of thousands; give --decimal, or remove the marks"
                self.doubt.setdefault(name, f"{self.table.name}: {shown(doubtful[0])} in column {shown(name)} {advice}")
        if votes[","] > votes["."] and not self.doubt:
            self.decimal = ","
        elif votes["."] > votes[","] or (votes[","] and not self.lines):
            self.decimal = "." if votes["."] > votes[","] else ","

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

        reader, problems = (
            csv.reader(noted(), delimiter=self.delimiter, skipinitialspace=True, strict=True),
            self.table.problems,
        )
        while reader.line_num < len(lines):
            line = self.line + 1 + reader.line_num
            place = f"{self.table.name}, line {line}"
            taken.clear()
            try:
                cells = next(reader)
            except csv.Error as error:
                raise InputError(
                    "\n".join([*problems, f"{place}: a quoted cell does not end as it should ({error})"])
                ) from error
            if not any(map(str.strip, cells)):
                if self.keep_blank and (len(cells) >= self.width or (self.width == 1 and reader.line_num < len(lines))):
                    self.first_blank = self.first_blank or line
                    if self.table.options.missing != "error":
                        yield line, [""] * self.width
            elif len(cells) < self.width or any(map(str.strip, cells[self.width :])):
                problems.append(f"{place}: the header has {self.width} cells, but this row has {len(cells)}")
            elif len(taken) > 1 and self._are_rows(taken):
                problems.append(
                    f"{place}: a stray quote makes one cell of {len(taken)} lines that look like rows; remove it"
                )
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
