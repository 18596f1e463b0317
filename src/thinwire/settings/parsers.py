"""From the words of a command to an option's value. Each parser gets one text for each time the option was given."""

import re
from contextlib import suppress
from typing import Any

from thinwire._utils.errors import InputError
from thinwire._utils.text import comma_separated


def names(*texts: str) -> tuple[str, ...]:
    """NAME,..."""
    return tuple(comma_separated(*texts))


def value(*texts: str) -> Any:
    """A number, a truth value, or else the text."""
    for kind in (int, float):
        with suppress(ValueError):
            return kind(texts[-1])
    return {"true": True, "false": False}.get(texts[-1].lower(), texts[-1])


def assignments(*texts: str) -> dict[str, Any]:
    """NAME=VALUE,..."""
    pairs = [word.rpartition("=") for word in comma_separated(*texts)]
    for word in ("".join(pair) for pair in pairs if not pair[0]):
        raise InputError(f"expected NAME=VALUE, not {word!r}")
    return {name.strip(): value(text.strip()) for name, _, text in pairs}


def by_name(*texts: str) -> Any:
    """One VALUE for all, or NAME=VALUE,..."""
    return assignments(*texts) if "=" in "".join(texts) else value(*texts)


def levels(*texts: str) -> dict[str, list[str]]:
    """COLUMN=LEVEL,..."""
    by_column: dict[str, list[str]] = {}
    for text in texts:
        if not (found := re.fullmatch(r'\s*(?:"([^"]*)"|([^=]+))=(.+)', text)):
            raise InputError(f"--levels takes COLUMN=LEVEL,..., not {text!r}")
        by_column.setdefault(found[1] or found[2].strip().replace("\\,", ","), []).extend(names(found[3]))
    return by_column


def character(*texts: str) -> str:
    """A tab is hard to type."""
    return "\t" if texts[-1] in ("tab", "\\t") else texts[-1]


def strengths(*texts: str) -> Any:
    """A COUNT, or ALPHA,..."""
    return value(*texts) if len(texts) == 1 and texts[0].strip().isdecimal() else list(map(value, names(*texts)))
