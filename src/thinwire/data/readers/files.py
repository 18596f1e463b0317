"""Find data files, tell their formats apart and hand each to its reader."""

import os
import re
from collections import Counter
from collections.abc import Collection, Iterable, Iterator
from dataclasses import replace
from functools import partial
from itertools import takewhile
from pathlib import Path
from typing import Any
from urllib.parse import unquote

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.storage import AnyPath, check_writable
from thinwire._utils.text import shown
from thinwire._utils.urls import Url
from thinwire.data.cells import factorize, match_names, name_key, number, text
from thinwire.data.cleaning import clean
from thinwire.data.options import DataOptions
from thinwire.data.readers.openers import Location, as_path, open_data
from thinwire.data.rows import Layout, Rows, no_rows

COMPRESSED = {".gz", ".gzip", ".bz2", ".xz", ".snappy"}
DELIMITED = {".csv", ".tsv", ".tab"}
LIBSVM = {".svm", ".libsvm", ".svmlight"}
ARROW = {".parquet", ".pq", ".parq", ".feather", ".arrow"}
STATISTICAL = {".dta": "dta", ".sav": "sav", ".zsav": "sav", ".por": "por", ".sas7bdat": "sas7bdat", ".xpt": "xport"}
SPREADSHEETS = {".xlsx", ".xlsm", ".xlsb", ".xls", ".ods"}
DATA = {*DELIMITED, *LIBSVM, *ARROW, *STATISTICAL, *SPREADSHEETS, ".txt", ".dat", ".data", ""}
HIDDEN = re.compile(r"\.|_(?!.*=)|~\$")  # such as Spark's _SUCCESS
NOT_DATA = re.compile(
    r"(readme|licen[cs]e|(md5|sha\d+)sums?|checksums?)(\..*)?|thumbs\.db|.*_\$folder\$|(manifest|metadata|schema)\.json"
    r"|.*\.(crc|md5|sha\d*|md|rst|pdf|docx?|html|png|svg|jpe?g|log|py|ipynb|r|sh|do|toml|ya?ml|ini|ckpt|pem|sas7bcat)",
    re.IGNORECASE,
)
# As Spark, Dask and Arrow name their files; DuckDB; Hive and Polars; Athena; and those that start with a UUID.
PART = re.compile(
    r"part[-._](\w-)?\d|data_\d+\.parquet|0\d{5,}(_\d+|\.parquet)|\d{8}_\d{6}_\d{5}_|[\da-f]{32}|[\da-f-]{36}"
)
KEY_NUMBER = re.compile(r"-?0*[0-9]{1,9}")
TABLE_FORMATS = {"_delta_log": "Delta", "metadata/*.metadata.json": "Iceberg", ".hoodie": "Hudi"}
HEADER_LINE = re.compile(rb"[^#:\r\n,;\t|]*[,;\t|] *[^#:\s][^#:\r\n]*[\r\n]")
WORD_LINE = re.compile(rb'^[ \t,;|]*["A-Za-z][^:\n]*$', re.MULTILINE)
LIBSVM_LINE = re.compile(rb"^[ \t]*[-+.\deE]+([ \t]+qid:\d+)?[ \t]+\d+:[-+.\deE]+(\s|$)", re.MULTILINE)


def _suffix(path: Location) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def list_files(paths: Iterable[AnyPath]) -> list[Location]:
    """The paths or URLs in the order given, with each folder replaced by the data files in and below it, sorted."""
    files, above = list[Location](), set[Location]()
    for path in map(as_path, paths):
        if "*" in str(path) and not path.exists():
            raise InputError(
                f"{path}: no such file, and wildcards are not expanded; give the folder, or list the files"
            )
        files += (own := _files_in(path) if (is_folder := path.is_dir()) else [path])
        if any(_suffix(file) in ARROW for file in own):  # a table format keeps its log up to two folders above them
            keys = _keyed(path.absolute() if is_folder else path.absolute().parent)
            above.update(path.absolute().parents[: len(keys) + 2 - is_folder])
    for folder in above:
        _refuse_table_format(folder)
    for file, count in Counter(file.resolve() for file in files).items():
        if count > 1:
            raise InputError(f"{file}: this file is given {count} times, so its rows would count that often")
    return files


def _files_in(folder: Location) -> list[Location]:
    files: list[Any] = []
    for file in _listing(folder) if isinstance(folder, Url) else _walk(folder):
        if HIDDEN.match(file.name) or NOT_DATA.fullmatch(file.name):
            continue
        if _suffix(file) in DATA or _suffix(file)[1:].isdigit():
            files.append(file)
        elif not _is_an_output(file):
            raise InputError(f"{file}: this may be data of a kind that is not read; move it, or name the files")
    if not files:
        raise InputError(f"{folder}: this folder has no data file")
    return sorted(files)


def _walk(folder: Path) -> Iterator[Path]:
    def unreadable(error: OSError) -> None:
        raise InputError(f"{error.filename}: cannot be read: {error.strerror}")

    for parent, folders, names in os.walk(folder, onerror=unreadable, followlinks=True):
        _refuse_table_format(Path(parent))
        folders[:] = [name for name in folders if not HIDDEN.match(name)]
        yield from (Path(parent, name) for name in names)


def _listing(folder: Url) -> Iterator[Url]:
    """As `_walk`, but a store lists all that lies below a folder in one request."""
    files = {file: file.place.relative_to(folder.place).parts for file in folder.files()}
    logs = {pattern.partition("/")[0] for pattern in TABLE_FORMATS}
    for table in {file.parents[at] for file, names in files.items() for at, n in enumerate(names[::-1]) if n in logs}:
        _refuse_table_format(table)
    return (file for file, names in files.items() if not any(map(HIDDEN.match, names)))


def _is_an_output(file: Location) -> bool:
    """A model or a result that an earlier run left beside its data."""
    if file.suffix != ".json" or not file.is_file():
        return False
    with file.open("rb") as opened:
        return opened.read(7) in (b"", b'{"forma', b'{"coef"', b'{"poole')


def _refuse_table_format(folder: Location) -> None:
    for pattern, kind in TABLE_FORMATS.items():
        if any(folder.glob(pattern)):
            advice = "read it with its own library, and give the frame"
            raise InputError(f"{folder}: this is a table of the {kind} format, whose files keep deleted rows; {advice}")


def partitions(file: Location) -> dict[str, str]:
    """The keys and values of Hive's `key=value` folders."""
    names = _keyed(file.absolute().parent)
    return {unquote(key): unquote(value) for key, _, value in (name.partition("=") for name in reversed(names))}


def _cell(value: str) -> str | None:
    """A key's value as Arrow, Dask and Spark read it, for which hour=01 is the number 1."""
    if value in ("", "__HIVE_DEFAULT_PARTITION__"):
        return None
    return str(int(value)) if KEY_NUMBER.fullmatch(value) else value


def _keyed(folder: Location) -> list[str]:
    """The `key=value` names at the end of a folder's path, the last first."""
    return list(takewhile(lambda name: "=" in name[1:], reversed(folder.parts)))


def data_set(file: Location) -> Location:
    """The folder of the data set that a program has written this file as a part of; for any other file, itself."""
    keys = _keyed(file.absolute().parent)
    return file.absolute().parents[len(keys)] if keys or PART.match(file.name) else file


def partition_keys(files: Iterable[Location], options: DataOptions) -> set[str]:
    """The keys that tell these files apart. Any other would be a constant column."""
    pairs = {pair for file in files for pair in partitions(file).items()}
    used, spellings = set(options.columns_used(sorted({key for key, _ in pairs}))), dict[Any, str]()
    words = {key: value for key, value in sorted(pairs) if _cell(value) and not KEY_NUMBER.fullmatch(value)}
    for key, value in sorted(pair for pair in pairs if pair[0] in used and _cell(pair[1])):
        other = words.get(key, value) if _cell(value) != value else value  # among words, other readers keep the zeros
        if (other := spellings.setdefault((key, _cell(value)), other)) != value:
            advice = "but a key's leading zeros are dropped; rename the folders, or --drop the key"
            raise InputError(f"the folders have both {key}={other} and {key}={value}, {advice}")
    return {key for key, values in Counter(key for key, _ in pairs).items() if values > 1}


def check_outputs(inputs: Iterable[AnyPath], *outputs: AnyPath | None) -> None:
    """Fail before a fit, not after it, if an output cannot be written, or would replace an input or another output."""
    taken = list_files(inputs) if any(outputs) else []
    for output in map(as_path, filter(None, outputs)):
        if output.resolve() in (file.resolve() for file in taken):
            raise InputError(f"cannot write {output}: it is one of the input files, or another output")
        if isinstance(output, Path):
            check_writable(output)
        taken.append(output)


def read_file(path: AnyPath, options: DataOptions, keys: Collection[str] = ()) -> Rows:
    """One node's rows, named after the path. The partition `keys`, and any that the options name, become columns."""
    return clean(read_raw(path, options, keys), options)


def read_raw(given: AnyPath, options: DataOptions, keys: Collection[str] = (), keep_blank: bool = False) -> Rows:
    """A file's cells, unchecked."""
    (rows,) = read_pieces(given, options, keys, keep_blank, in_pieces=False)
    return rows


def read_pieces(
    given: AnyPath, options: DataOptions, keys: Collection[str] = (), keep_blank: bool = False, in_pieces: bool = True
) -> Iterator[Rows]:
    """The same in pieces of bounded size, one or more. A statistical file or a spreadsheet is one piece."""
    path = as_path(given)
    try:
        yield from map(partial(_with_keys, path, options, keys), _read(path, options, keep_blank, in_pieces))
    except UnicodeError as error:
        problem = f"this is not {options.encoding or 'UTF-8'} text; give its --encoding, such as cp1252 or utf-16"
        raise InputError(f"{path}: {problem}") from error
    except (InputError, MemoryError, Warning):
        raise
    except Exception as error:  # each format's library has its own
        reason = str(getattr(error, "strerror", None) or error).partition("\n")[0]
        raise InputError(f"{path}: cannot be read: {reason[:200]}") from error


def _with_keys(path: Location, options: DataOptions, keys: Collection[str], rows: Rows) -> Rows:
    own = set(map(name_key, rows.header)) if (folders := partitions(path)) else set()
    for key, name in match_names(folders.keys() & set(keys), rows.columns).items():
        _refuse_clash(rows, name, folders[key])
    folders = {key: value for key, value in folders.items() if name_key(key) not in own and rows.layout is Layout.TABLE}
    named = match_names(options.named_columns, folders).values()
    words = {key: _cell(value) for key, value in folders.items()}
    added = {key: text([word], np.zeros(len(rows), np.int8)) for key, word in words.items() if key in (*keys, *named)}
    untyped = {**rows.untyped, **dict.fromkeys(added, ".")}
    return replace(rows, columns=rows.columns | added, header=[*rows.header, *folders], untyped=untyped)


def _refuse_clash(rows: Rows, name: str, value: str) -> None:
    """Some writers repeat a partition's key in its files. With other cells, the folders' values would be lost."""
    cells, _ = factorize(rows.column(name))
    if len(cells) > 1 or any(_differ(str(cell), value) for cell in cells):
        raise rows.error(f"column {shown(name)} differs from the folder's {shown(value)}; rename one of them")


def _differ(cell: str, value: str) -> bool:
    """Writers spell dates and the like in their own ways, so only two numbers or two words are compared."""
    if number(cell) is not None and number(value) is not None:
        return number(cell) != number(value)
    return cell.isalpha() and value.isalpha() and name_key(cell) != name_key(value)


def _read(path: Location, options: DataOptions, keep_blank: bool, in_pieces: bool) -> Iterator[Rows]:
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: this is a folder or a pipe, not a file")
    suffix = _suffix(path)
    with open_data(path) as file:
        start = file.read(1 << 16)
        file.seek(0)
        is_typed = suffix in ARROW or suffix in STATISTICAL or suffix in SPREADSHEETS  # so never without bytes
        if not (start or is_typed) and (suffix in LIBSVM or path.name.startswith("part")):  # as Spark writes them
            yield no_rows(str(path))
            return
        if not start:
            raise InputError(f"{path}: the file is empty")
        is_arrow = suffix in ARROW or start.startswith((b"PAR1\x15", b"ARROW1\0"))
        if is_arrow or is_typed:
            from thinwire.data.readers import typed

            if is_arrow:
                yield from typed.read_arrow(path, file, options, not start.startswith(b"ARROW1"), in_pieces)
            elif suffix in STATISTICAL:
                yield typed.read_statistical(path, file, options, STATISTICAL[suffix])
            else:
                yield typed.read_spreadsheet(path, file, options, keep_blank)
            return
    if start.startswith((b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd")):
        raise InputError(f"{path}: this is a zip, zstd or spreadsheet file; unpack it, or give it its own suffix")
    looks_delimited = HEADER_LINE.match(start) or (WORD_LINE.search(start) and not LIBSVM_LINE.search(start))
    if suffix in DELIMITED or (suffix not in LIBSVM and (looks_delimited or options.delimiter or b"\0" in start)):
        from thinwire.data.readers.delimited import read_delimited

        yield from read_delimited(path, options, keep_blank, in_pieces)
    else:
        from thinwire.data.readers.libsvm import read_libsvm

        yield from read_libsvm(path, in_pieces)
