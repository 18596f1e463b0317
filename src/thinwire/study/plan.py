"""A study's plan: read from TOML, checked without any data, and sent to the sites as one canonical text."""

import json
import re
import tomllib
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from thinwire._utils.errors import InputError
from thinwire._utils.storage import AnyPath
from thinwire._utils.text import shown
from thinwire.data.rows import Problems
from thinwire.results.model import Model
from thinwire.settings import Settings
from thinwire.study.parts import KINDS, ModelPart, Part, refuse_unknown, with_keys

MIN_CELL = 5  # the usual rule of statistical offices, and a site's default
MAX_PARTS = 200
MAX_BYTES = 10_000_000  # of a plan, with the models that it validates
OWN_KEYS = {"title", "min_cell", *KINDS}
MODEL_KEYS = ("format", "loss", "features", "coef", "intercept", "schema")  # of a model file, without its fit's figures


@dataclass(frozen=True, eq=False)
class Plan:
    """A checked plan. Make one with `load` or `from_mapping`.

    Attributes
    ----------
    text : str
        The plan as JSON. It is the same for files that differ only in layout, comments and the order of keys.
    title : str
    min_cell : int
        Counts of fewer rows than this are suppressed.
    masked : bool or None
        Whether sums are masked; None leaves it to the engine.
    parts : tuple of Part
        Its tables, curves, models, weights and validations.

    Examples
    --------
    >>> plan = Plan.from_mapping({"table": [{"name": "baseline", "columns": ["age"], "by": "arm"}]})
    >>> plan.describe()[0][:60]
    "table 'baseline': a description of 'age' by 'arm', on all ro"
    """

    text: str
    title: str
    min_cell: int
    masked: bool | None
    parts: tuple[Part, ...]

    @classmethod
    def load(cls, path: AnyPath) -> "Plan":
        """Read a TOML file. The models that it validates are found from its folder."""
        try:
            with open(path, "rb") as file:
                content = file.read(MAX_BYTES + 1)
            _check_size(len(content))
            text = content.decode("utf-16" if content[:2] in (b"\xff\xfe", b"\xfe\xff") else "utf-8-sig")
            return cls.from_mapping(_parsed(text), Path(path).parent)
        except OSError as error:
            raise InputError(f"{path}: {error.strerror}") from error
        except UnicodeError as error:
            raise InputError(f"{path}: this is not UTF-8 text; save it as UTF-8") from error
        except InputError as error:
            raise InputError("\n".join(f"{path}: {line}" for line in str(error).split("\n"))) from error

    @classmethod
    def from_mapping(cls, given: Mapping[str, Any], folder: AnyPath = ".") -> "Plan":
        """From the keys and values of a TOML file."""
        given = dict(given)
        if isinstance(validations := given.get("validation"), list):
            given["validation"] = [_with_model(each, Path(folder)) for each in validations]
        try:
            return cls.parse(json.dumps(given))
        except TypeError as error:
            raise InputError("a plan holds only text, numbers, true and false; put a date in quotes") from error

    @classmethod
    def parse(cls, text: str) -> "Plan":
        """From a plan's `text`. It names no file, and nothing in it is run as code."""
        _check_size(len(text))
        try:
            given = json.loads(text)
            text = json.dumps(given, sort_keys=True, separators=(",", ":"))
            given = json.loads(text)
        except (ValueError, RecursionError) as error:
            raise InputError("this is not the text of a plan") from error
        if not isinstance(given, dict):
            raise InputError("this is not the text of a plan")
        refuse_unknown(given, OWN_KEYS | ModelPart.inherited)
        for key, value in given["levels"].items() if isinstance(given.get("levels"), dict) else ():
            if key in OWN_KEYS | ModelPart.inherited and not isinstance(value, list):
                raise InputError(f"{key} stands under [levels], so TOML takes it for a column; move it above that line")
        title, min_cell, masked = given.get("title", ""), given.get("min_cell", MIN_CELL), given.get("masked")
        if not isinstance(title, str) or not isinstance(masked, bool | None):
            raise InputError("title must be text, and masked true or false")
        if type(min_cell) is not int or not 1 <= min_cell <= 10_000:
            raise InputError("min_cell must be a whole number from 1 to 10,000")
        return cls(text, title, min_cell, masked, _Builder(given).parts())

    @property
    def settings(self) -> Settings:
        """Those that hold for the network as a whole."""
        return Settings(masked=self.masked)

    def describe(self) -> list[str]:
        """For each part: what it does, to which rows, and what a site sends for it."""
        return [part.describe() for part in self.parts]

    def differences(self, other: "Plan") -> list[str]:
        """The names of the keys and parts that differ."""

        def entries(plan: Plan) -> dict[str, Any]:
            top, listed = _split(json.loads(plan.text))
            return top | {f"{kind} {shown(each['name'])}": each for kind, parts in listed.items() for each in parts}

        own, others = entries(self), entries(other)
        changed = [name for name in own | others if own.get(name) != others.get(name)]
        return changed or ["the order of the parts"] * (self.text != other.text)


class _Builder:
    """Makes each part after the one that it names, and gathers the mistakes of all."""

    def __init__(self, given: dict[str, Any]) -> None:
        self.top, listed = _split(given)
        self.entries: dict[str, tuple[type[Part], dict[str, Any]]] = {}
        for word, kind in KINDS.items():
            entries = listed.get(word, [])
            if not (isinstance(entries, list) and all(isinstance(entry, dict) for entry in entries)):
                raise InputError(f"write each {word} under [[{word}]], with two pairs of brackets")
            for number, entry in enumerate(entries, 1):
                if not (isinstance(name := entry.get("name"), str) and name.strip()):
                    raise InputError(f"{word} number {number} needs a name")
                if name in self.entries:
                    raise InputError(f"two parts have the name {shown(name)}")
                self.entries[name] = kind, {key: value for key, value in entry.items() if key != "name"}
        if not 1 <= len(self.entries) <= MAX_PARTS:
            raise InputError(f"a plan has from 1 to {MAX_PARTS} parts, such as a [[table]] or a [[model]]")

    def parts(self) -> tuple[Part, ...]:
        made, failed, problems = dict[str, Part](), set[str](), Problems()
        waiting = {name: self._source(name) for name in self.entries}
        while ready := [name for name, source in waiting.items() if source not in waiting]:
            for name in ready:
                if waiting.pop(name) not in failed:
                    with problems.noted():
                        made[name] = self._make(name, made)
                failed |= {name} - made.keys()
        problems += [f"{shown(name)} waits for a part that waits for it in turn" for name in list(waiting)[:1]]
        problems.refuse()
        return tuple(made[name] for name in self.entries)

    def _source(self, name: str) -> str | None:
        kind, own = self.entries[name]
        key, wanted = ("model", "model") if "model" in kind.keys else ("weights", "weights")
        is_part = isinstance(source := own.get(key), str) and source in self.entries
        return source if is_part and self.entries[source][0].kind == wanted else None  # type: ignore[index]

    def _make(self, name: str, made: Mapping[str, Part]) -> Part:
        kind, own = self.entries[name]
        try:
            refuse_unknown(own, kind.keys)
            return kind.make(name, _merged({key: self.top[key] for key in kind.inherited & self.top.keys()}, own), made)
        except InputError as error:
            raise InputError(f"{kind.kind} {shown(name)}: {with_keys(error)}") from error
        except (TypeError, ValueError, AttributeError, LookupError, ArithmeticError) as error:
            raise InputError(f"{kind.kind} {shown(name)}: a key has a value of the wrong kind ({error})") from error


def _split(given: dict[str, Any]) -> tuple[dict[str, Any], dict[str, Any]]:
    """The keys at the top, and the parts by their kinds. `weights` at the top may also name a column, as in a fit."""
    listed = {
        key: value for key, value in given.items() if key in KINDS and not (key == "weights" and isinstance(value, str))
    }
    return {key: value for key, value in given.items() if key not in listed}, listed


def _merged(top: dict[str, Any], own: dict[str, Any]) -> dict[str, Any]:
    """A part's own keys replace those at the top, but conditions, levels and categorical columns add up."""
    merged = top | own
    if "where" in top and "where" in own:
        for where in top["where"], own["where"]:
            Settings(where=where)  # each must make sense alone
        merged["where"] = f"({top['where']}) & ({own['where']})"
    for key in {"formula", "where"} & merged.keys():  # a long one may be written over several lines
        merged[key] = re.sub(r"\s*\n\s*", " ", merged[key]).strip()
    if "levels" in top and "levels" in own:
        merged["levels"] = top["levels"] | own["levels"]
    if "categorical" in top and "categorical" in own:
        merged["categorical"] = top["categorical"] + own["categorical"]
    return merged


def _parsed(text: str) -> dict[str, Any]:
    try:
        return tomllib.loads(text)
    except (tomllib.TOMLDecodeError, RecursionError) as error:
        advice = '; use plain quotation marks, "' * any(mark in text for mark in "\u201c\u201d\u2018\u2019")
        raise InputError(f"this is not valid TOML: {error}{advice}") from error


def _with_model(entry: Any, folder: Path) -> Any:
    """A validation with its model in the place of the file's name. The counts of the model's own rows stay behind."""
    if not (isinstance(entry, Mapping) and isinstance(entry.get("file"), str)):
        return entry
    Model.load(path := folder / entry["file"])
    stored = json.loads(path.read_bytes())
    if "nodes" in stored["schema"]:
        stored["schema"]["nodes"] = []
    return {**entry, "file": {key: stored[key] for key in MODEL_KEYS if key in stored}}


def _check_size(size: int) -> None:
    if size > MAX_BYTES:
        raise InputError(f"a plan, with the models that it validates, has at most {MAX_BYTES:,} bytes")
