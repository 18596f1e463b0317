"""Find data files, tell their formats apart and hand each to its reader."""

import lzma
import re
import zlib
from collections import Counter
from collections.abc import Iterable, Sequence
from pathlib import Path

from thinwire.data.cleaning import clean
from thinwire.data.column import match_names
from thinwire.data.delimited import read_delimited
from thinwire.data.openers import opener
from thinwire.data.options import DataOptions
from thinwire.data.rows import Rows, Unused
from thinwire.errors import InputError
from thinwire.storage import AnyPath, check_writable

COMPRESSED = {".gz", ".bz2", ".xz"}
DELIMITED = {".csv", ".tsv", ".tab"}
LIBSVM = {".svm", ".libsvm", ".svmlight"}
PARQUET = {".parquet", ".pq"}
UNREAD = {".xlsx", ".xls", ".ods", ".zip", ".zst"}  # listed all the same, so that no data is left out unnoticed
UNREAD_MAGIC = (b"PK\x03\x04", b"\xd0\xcf\x11\xe0", b"\x28\xb5\x2f\xfd")
DATA = DELIMITED | LIBSVM | PARQUET | UNREAD | {".txt", ".dat", ".data", ""}
NOT_DATA = re.compile(r"[._]|~\$|(readme|licen[cs]e)(\.|$)", re.IGNORECASE)  # such as Spark's _SUCCESS
HEADER_LINE = re.compile(rb"[^#:\r\n,;\t|]*[,;\t|] *[^#:\s][^#:\r\n]*[\r\n]")
WORD_LINE = re.compile(rb'^[ \t,;|]*["A-Za-z][^:\n]*$', re.MULTILINE)
LIBSVM_LINE = re.compile(rb"^[ \t]*[-+.\deE]+([ \t]+qid:\d+)?[ \t]+\d+:[-+.\deE]+(\s|$)", re.MULTILINE)


def _suffix(path: Path) -> str:
    return (path.with_suffix("") if path.suffix.lower() in COMPRESSED else path).suffix.lower()


def list_files(paths: Iterable[AnyPath]) -> list[Path]:
    """The paths in the order given, with each folder replaced by the data files in and below it, sorted."""
    files = []
    for path in map(Path, paths):
        if not path.is_dir():
            files.append(path)
            continue
        found = [
            file
            for file in sorted(path.rglob("*"))
            if file.is_file()
            and (_suffix(file) in DATA or _suffix(file)[1:].isdigit())
            and not any(map(NOT_DATA.match, file.relative_to(path).parts))
        ]
        if not found:
            raise InputError(f"{path}: this folder has no CSV, TSV, Parquet or LIBSVM file")
        files += found
    for file, count in Counter(map(Path.resolve, files)).items():
        if count > 1:
            raise InputError(f"{file}: this file is given {count} times, so its rows would count that often")
    return files


def check_outputs(inputs: Iterable[AnyPath], *outputs: AnyPath | None) -> None:
    """Fail before a fit, not after it, if an output cannot be written, or would replace an input or another output."""
    taken = list_files(inputs) if any(outputs) else []
    for output in map(Path, filter(None, outputs)):
        if output.resolve() in map(Path.resolve, taken):
            raise InputError(f"cannot write {output}: it is one of the input files, or another output")
        check_writable(output)
        taken.append(output)


def read_file(path: AnyPath, options: DataOptions) -> Rows:
    """One node's rows, named after the path."""
    roles = options.role_columns

    def dropped(header: Sequence[str]) -> set[str]:
        return set(match_names(options.drop, header).values()) - set(match_names(roles, header).values())

    return clean(read_raw(path, roles, dropped), options)


def read_raw(path: AnyPath, names: Sequence[str], unused: Unused) -> Rows:
    """A file's cells. `names` are kept apart from the features; `unused` picks columns to skip."""
    try:
        return _read(Path(path), names, unused)
    except UnicodeDecodeError as error:
        raise InputError(f"{path}: this is not UTF-8 text; save it as UTF-8 (in Excel, 'CSV UTF-8')") from error
    except (OSError, EOFError, zlib.error, lzma.LZMAError) as error:
        raise InputError(f"{path}: cannot be read: {getattr(error, 'strerror', None) or error}") from error


def _read(path: Path, names: Sequence[str], unused: Unused) -> Rows:
    if path.exists() and not path.is_file():
        raise InputError(f"{path}: this is a folder or a pipe, not a file")
    with opener(path)(path, "rb") as file:
        start = file.read(1 << 16)
    if not start:
        raise InputError(f"{path}: the file is empty")
    if start.startswith(UNREAD_MAGIC):
        raise InputError(f"{path}: this is a spreadsheet, zip or zstd file; save it as CSV, or unpack it")
    suffix = _suffix(path)
    if suffix in PARQUET and not start.startswith(b"PAR1"):
        raise InputError(f"{path}: this is not a Parquet file")
    if start.startswith(b"PAR1") and suffix not in DELIMITED:
        from thinwire.data.parquet import read_parquet

        return read_parquet(path, names, unused)
    looks_delimited = HEADER_LINE.match(start) or (WORD_LINE.search(start) and not LIBSVM_LINE.search(start))
    if suffix in DELIMITED or (suffix not in LIBSVM and looks_delimited):
        return read_delimited(path, names, unused)
    from thinwire.data.libsvm import read_libsvm

    return read_libsvm(path)
