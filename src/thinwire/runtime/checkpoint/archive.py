"""Arrays and plain values as bytes and back, bit for bit and without pickle: an .npz archive with a JSON outline."""

import io
import json
import threading
import typing
from dataclasses import MISSING, fields, is_dataclass
from typing import Any

import numpy as np

# NumPy parses array headers with `ast`, which raises SystemError in early Python 3.11 if two threads use it at once.
_LOADING = threading.Lock()


def pack(value: Any, compressed: bool = False) -> bytes:
    """Takes numbers, text, None, arrays, and lists, tuples, dicts and dataclasses of them.

    Dataclass fields with `compare=False` are caches, and left out. An array that occurs twice stays one array.
    """
    arrays: dict[int, tuple[int, Any]] = {}

    def describe(item: Any) -> Any:
        if isinstance(item, np.ndarray | np.generic):
            number = arrays.setdefault(id(item), (len(arrays), item))[0]
            return {"array" if isinstance(item, np.ndarray) else "scalar": number}
        if item is None or isinstance(item, int | float | str):
            return item
        if is_dataclass(item):
            kept = {field.name: describe(getattr(item, field.name)) for field in fields(item) if field.compare}
            return {"record": [type(item).__qualname__, kept]}
        if type(item) in (list, tuple):
            return {type(item).__name__: list(map(describe, item))}
        if type(item) is dict:
            return {"dict": [list(map(describe, item)), list(map(describe, item.values()))]}
        raise TypeError(f"a checkpoint cannot hold a {type(item).__name__}; mark the field with compare=False")

    contents, file = np.frombuffer(json.dumps(describe(value)).encode(), np.uint8), io.BytesIO()
    save = np.savez_compressed if compressed else np.savez
    save(file, *(array for _, array in arrays.values()), contents=contents, allow_pickle=False)
    return file.getvalue()


def unpack(content: bytes, like: Any = None, as_dicts: bool = False) -> Any:
    """Only dataclasses that occur in `like`, or in their annotations, are rebuilt; with `as_dicts`, none is.

    Raises ValueError if the content has any other, or one with other fields.
    """
    with _LOADING, np.load(io.BytesIO(content), allow_pickle=False) as archive:
        arrays = dict(archive)
    classes = _classes(like)

    def build(item: Any) -> Any:
        match item:
            case {"array": number}:
                return arrays[f"arr_{number}"]
            case {"scalar": number}:
                return arrays[f"arr_{number}"][()]
            case {"list": items}:
                return list(map(build, items))
            case {"tuple": items}:
                return tuple(map(build, items))
            case {"dict": [keys, values]}:
                return dict(zip(map(build, keys), map(build, values), strict=True))
            case {"record": [name, kept]}:
                values = {key: build(value) for key, value in kept.items()}
                if as_dicts:
                    return values
                if name not in classes or sorted(kept) != _saved_fields(classes[name]):
                    raise ValueError(f"the record {name} has changed")
                return _record(classes[name], values)
        return item

    return build(json.loads(arrays["contents"].tobytes()))


def layout(like: Any) -> dict[str, list[str]]:
    """The dataclasses that occur in `like` or in their annotations, with the fields that `pack` saves."""
    return {name: _saved_fields(kind) for name, kind in _classes(like).items()}


def _saved_fields(kind: Any) -> list[str]:
    return sorted(field.name for field in fields(kind) if field.compare)


def _classes(like: Any) -> dict[str, Any]:
    classes: dict[str, Any] = {}
    _collect_classes(like, classes)
    return classes


def _record(kind: Any, values: dict[str, Any]) -> Any:
    record = object.__new__(kind)
    for field in fields(kind):
        blank = field.default if field.default_factory is MISSING else field.default_factory()
        object.__setattr__(record, field.name, values.get(field.name, None if blank is MISSING else blank))
    return record


def _collect_classes(item: Any, classes: dict[str, Any]) -> None:
    """`item` is a value or an annotation."""
    if isinstance(item, type) and is_dataclass(item):
        if item.__qualname__ in classes:
            return
        classes[item.__qualname__] = item
        parts = [field.type for field in fields(item) if field.compare]
    elif is_dataclass(item):
        parts = [type(item), *(getattr(item, field.name) for field in fields(item) if field.compare)]
    elif isinstance(item, dict | list | tuple):
        parts = list(item.values() if isinstance(item, dict) else item)
    else:
        parts = list(typing.get_args(item))
    for part in parts:
        _collect_classes(part, classes)
