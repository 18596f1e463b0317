"""Files and table cells of experiments."""

import math
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from thinwire._utils.storage import write_atomically
from thinwire._utils.text import byte_size, csv_text


def write_csv(path: Path, rows: Iterable[Iterable[Any]]) -> None:
    write_atomically(path, csv_text(rows).encode())


def count(value: float) -> str:
    return f"{value:,.0f}" if value < math.inf else "-"


def size(value: float) -> str:
    return byte_size(value) if value < math.inf else "-"
