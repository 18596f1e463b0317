"""From the names that a user gives to the labelled methods of a comparison."""

from collections.abc import Iterable, Mapping
from dataclasses import fields
from typing import Any

from thinwire._utils.errors import InputError
from thinwire._utils.text import comma_separated
from thinwire.compression import Compressor, make_compressor
from thinwire.methods import Method, make_method, takes_compressor

Spec = str | Method[Any]
Methods = str | Iterable[Spec] | Mapping[str, Spec]
Compressors = str | Iterable[str | Compressor]


def make_entries(methods: Methods, compressors: Compressors, options: Mapping[str, Any]) -> dict[str, Spec]:
    """Each label's method, or why it refuses its compressor.

    Every compressor is paired with every method that takes one, but for those named as METHOD@COMPRESSOR. Each option
    goes to the methods that have that setting.
    """
    named = methods.items() if isinstance(methods, Mapping) else [(None, spec) for spec in _items(methods)]
    codecs, entries, used = _items(compressors), dict[str, Spec](), set[str]()
    for codec in codecs:
        make_compressor(codec)
    for label, spec in named:
        name, _, own = spec.partition("@") if isinstance(spec, str) else (spec, "", "")
        method = make_method(name, {"compressor": own} if own else {})
        known = {setting.name for setting in fields(method)} & options.keys()
        method, used = make_method(method, {key: options[key] for key in known}), used | known
        paired = codecs if takes_compressor(method) and not own else []
        used |= {"compressor"} if paired else set()
        for codec in paired or [None]:
            shown = codec or (getattr(method, "compressor", None) if takes_compressor(method) and not label else None)
            title = f"{label or method.name} {_name(shown)}" if shown else str(label or method.name)
            if title in entries:
                raise InputError(f"{title} is listed twice; in Python, a dict gives each method its own label")
            try:
                entries[title] = make_method(method, {"compressor": codec} if codec else {})
            except InputError as refusal:
                entries[title] = str(refusal)
    if not entries:
        raise InputError("name at least one method to compare")
    if unused := sorted({*options, *(["compressor"] if codecs else [])} - used):
        raise InputError(f"none of these methods takes the setting {unused[0]!r}")
    return entries


def _items(given: Any) -> list[Any]:
    if isinstance(given, str):
        return comma_separated(given)
    return [given] if isinstance(given, Method | Compressor) else list(given)


def _name(compressor: str | Compressor) -> str:
    plain = isinstance(compressor, str) or type(compressor).__repr__ is not object.__repr__
    return str(compressor) if plain else type(compressor).__name__
