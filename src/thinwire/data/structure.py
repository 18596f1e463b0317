"""Check the structure of JSON values that came from a file or from another node."""

import sys
from itertools import repeat
from typing import Any

from thinwire._utils.errors import InputError

LABEL = {float, str}
NOTHING = type(None)


def matches(value: Any, pattern: Any) -> bool:
    """Whether `value` has the form of `pattern`.

    `int` is a count, `float` any finite number, `[p]` a list of p, a tuple a list with one item per pattern,
    a set any one of its patterns, a range an integer in it, and a dict an object with no other keys than these.
    """
    kind = type(pattern)
    if kind is list:
        return type(value) in (list, tuple) and (not value or all(map(matches, value, repeat(pattern[0]))))
    if kind is tuple:
        return type(value) in (list, tuple) and len(value) == len(pattern) and all(map(matches, value, pattern))
    if kind is set:
        return any(matches(value, choice) for choice in pattern)
    if kind is dict:
        return isinstance(value, dict) and all(key in pattern and matches(value[key], pattern[key]) for key in value)
    if kind is range or pattern is int:
        return type(value) is int and value in (range(2**63) if pattern is int else pattern)
    if pattern is float:
        return type(value) in (int, float) and abs(value) <= sys.float_info.max
    return type(value) is pattern


def expect(holds: bool, what: str) -> None:
    if not holds:
        raise InputError(f"{what} is damaged, or comes from another version of thinwire")
