"""Users' text: the lists that they type, and keeping it as text when it is shown or saved."""

import csv
import io
import re
from collections.abc import Iterable
from typing import Any


def printable(text: str) -> str:
    """One line with no control characters, so that a column's name cannot steer the terminal."""
    return "".join(character if character.isprintable() else repr(character)[1:-1] for character in text)


def shown(value: Any) -> str:
    """A user's text as it may stand in a message: short, quoted and without control characters."""
    text = repr(value)
    return text if len(text) <= 60 else text[:57] + "..."


def listed(values: Iterable[Any], most: int = 12) -> str:
    items = list(values)
    return ", ".join(map(shown, items[:most])) + (f" and {len(items) - most} more" if len(items) > most else "")


def csv_text(rows: Iterable[Iterable[Any]], delimiter: str = ",") -> str:
    """CSV in which no text cell can start a spreadsheet formula."""
    out = io.StringIO()
    csv.writer(out, delimiter=delimiter, lineterminator="\n").writerows(map(_inert, row) for row in rows)
    return out.getvalue()


def _inert(cell: Any) -> Any:
    if not isinstance(cell, str):
        return cell
    return "'" * cell.lstrip().startswith(("=", "+", "-", "@")) + printable(cell)


def byte_size(count: float) -> str:
    """
    >>> byte_size(1530), byte_size(12)
    ('1.53 kB', '12 B')
    """
    for unit in ("B", "kB", "MB"):
        if count < 999.5:
            return f"{count:.3g} {unit}"
        count /= 1000
    return f"{count:,.2f} GB"


def comma_separated(*texts: str) -> list[str]:
    r"""The items of lists such as `a,b`. A comma within an item is put in double quotes, or after a backslash.

    >>> comma_separated("a, b,", 'c,"dose, mg"', r"1\,5")
    ['a', 'b', 'c', 'dose, mg', '1,5']

    Within double quotes, two of them stand for one, as in CSV.
    """
    items = (item.strip() for text in texts for item in re.findall(r'(?:"[^"]*"|\\,|[^,])+', text))
    quoted = re.compile(r'"((?:[^"]|"")*)"|\\(,)')
    return [quoted.sub(lambda found: found[2] or found[1].replace('""', '"'), item) for item in items if item]
