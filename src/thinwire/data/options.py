"""How files and arrays become features and a target."""

import io
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field
from typing import Any, Literal

from thinwire._utils.errors import InputError
from thinwire._utils.text import shown
from thinwire.data.cells import match_names, name_key
from thinwire.data.structure import NOTHING, matches

READING = ("delimiter", "decimal", "na_values", "encoding", "sheet")  # these belong to the process that has the file
DELIMITERS = (None, *"\t !#$%&*+,/:;<=>?@\\^_`|~\x01\x1f")
CHOICES = {
    "target_kind": ("number", "count", "class", "survival"),
    "missing": ("error", "drop", "mean", "level", "indicator"),
}


@dataclass(frozen=True)
class DataOptions:
    """Plain values only. The fields without a comment are the `Settings` of the same names."""

    target_kind: Literal["number", "count", "class", "survival"] = "number"  # what the loss takes
    target: str | None = None
    weights: str | None = None
    offset: str | None = None
    drop: tuple[str, ...] = ()
    categorical: tuple[str, ...] = ()
    positive: tuple[str, ...] = ()
    missing: str = "error"
    site_intercepts: bool = False
    reference_levels: bool = False  # leave out the first level of each text column
    intercept: bool = True
    many_classes: bool = False  # labels that no node holds together are different classes all the same
    fitted: bool = False  # `levels` are a model's, so the other `columns` hold numbers
    columns: tuple[str, ...] = ()
    levels: Mapping[str, tuple[str, ...]] = field(default_factory=dict)
    delimiter: str | None = None
    decimal: str | None = None
    na_values: tuple[str, ...] | None = None
    encoding: str | None = None
    sheet: str | None = None

    def __post_init__(self) -> None:
        for name, choices in CHOICES.items():
            if getattr(self, name) not in choices:
                raise InputError(f"{name} must be one of {', '.join(choices)}, not {getattr(self, name)!r}")
        for name in ("drop", "categorical", "positive", "columns", *["na_values"] * (self.na_values is not None)):
            object.__setattr__(self, name, _words(name, getattr(self, name)))
        levels = {str(name): _words(f"the levels of {name!r}", own) for name, own in self.levels.items()}
        object.__setattr__(self, "levels", levels)
        if not all(0 < len(own) == len(set(own)) for own in levels.values()):
            raise InputError("levels must give each column one level or more, each once")
        if not matches([self.target, self.weights, self.offset, self.sheet], [{str, NOTHING}]):
            raise InputError("target, weights, offset and sheet must be names")
        if not all(isinstance(flag, bool) for flag in (self.site_intercepts, self.reference_levels)):
            raise InputError("site_intercepts and reference_levels must be true or false")
        if self.positive and self.target_kind != "class":
            raise InputError("--positive is for classification; choose a loss such as logistic")
        if self.delimiter not in DELIMITERS or self.decimal not in (None, ".", ","):
            raise InputError("the delimiter must be one character, such as ';' or a tab, and the decimal mark . or ,")
        try:
            self.encoding is None or io.TextIOWrapper(io.BytesIO(), self.encoding)
        except (LookupError, TypeError, ValueError):
            raise InputError(f"{self.encoding!r} is not an encoding, such as cp1252 or utf-16") from None

    @property
    def roles(self) -> dict[str, str]:
        """The columns of the target, the weights and the offset."""
        return {role: name for role in ("target", "weights", "offset") if (name := getattr(self, role)) is not None}

    @property
    def target_name(self) -> str:
        """As messages call it."""
        return "the target" if self.target is None else f"the target column {shown(self.target)}"

    @property
    def text_columns(self) -> list[str]:
        return [*self.categorical, *self.levels]

    def is_categorical(self, column: str | None) -> bool:
        return column is not None and name_key(column) in map(name_key, self.text_columns)

    def levels_of(self, column: str | None) -> tuple[str, ...]:
        found = {} if column is None else match_names([column], self.levels)
        return self.levels[found[column]] if column in found else ()


def check_reading(keywords: Mapping[str, Any]) -> None:
    """Refuse keywords that are not valid options for reading a file."""
    for name in keywords.keys() - READING:
        raise InputError(f"unknown option {name!r}; those for reading a file are {', '.join(READING)}")
    DataOptions(**keywords)


def _words(name: str, given: Any) -> tuple[str, ...]:
    if type(given) is not tuple and (isinstance(given, str | set | Mapping) or not isinstance(given, Iterable)):
        raise InputError(f"{name} must be a list, not {given!r}")
    return tuple(map(str, given))
