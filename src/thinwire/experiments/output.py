"""Files and table cells of experiments."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from thinwire.errors import InputError
from thinwire.storage import write_atomically
from thinwire.text import byte_size, csv_text


def make_folder(folder: Path) -> None:
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        raise InputError(f"cannot make the folder {folder}: {error.strerror}") from error


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    write_atomically(path, csv_text(rows).encode())


def count(value: float) -> str:
    return f"{value:,.0f}" if value < math.inf else "-"


def size(value: float) -> str:
    return byte_size(value) if value < math.inf else "-"
