"""What makes two runs the same run: their settings, their nodes and their rows."""

import hashlib
import json
import re
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np

from thinwire.data import READING, Schema, Shard
from thinwire.network import Network
from thinwire.runtime.checkpoint.records import Identity
from thinwire.settings import Settings

# A run may go on under a higher limit. The graph, and the method with all its options, are compared as built.
# The options for reading files show in the rows.
UNCOMPARED = ("start", "node_per_file", "max_rounds", "topology", "method", "compressor", "method_options")


class Subject(Protocol):
    """The job whose solves are saved."""

    settings: Settings
    network: Network
    shards: list[Shard]
    schema: Schema


def identify(job: Subject) -> Identity:
    """Data is known by its encoded rows and the names of its features and classes, however a schema stores them."""
    settings, engine, graph, method = job.settings, job.network.engine, job.network.topology, job.settings.solver
    names = [field.name for field in fields(settings) if field.name not in (*UNCOMPARED, *READING)]
    given = {name: getattr(settings, name) for name in names}
    given |= {"method": method.name, "topology": graph and graph.edges}
    given |= {f"the method's {field.name}": getattr(method, field.name) for field in fields(method)}
    if not engine.is_trusted:
        given["the list of sites"] = ", ".join(engine.names)
    given |= {"the number of nodes": engine.nodes, "the number of processes": len(engine.counts)}
    schema = job.schema
    features = schema.features if schema.columns else [schema.width, *schema.sites]  # numbered ones may be millions
    columns = digest([features, list(map(str, schema.classes or ()))])
    return Identity(as_texts(given), [rows_digest(shard) for shard in job.shards], columns)


def difference(saved: Identity, now: Identity, job: Subject) -> str | None:
    """Names what has changed."""
    before = saved.settings
    if len(job.schema.classes or ()) > 2 and {before["loss"], now.settings["loss"]} == {"logistic", "multinomial"}:
        before = before | {"loss": now.settings["loss"]}  # two names for one loss
    if changed := other_settings(before, now.settings):
        return changed
    for node, shard, old, new in zip(job.network.local, job.shards, saved.rows, now.rows, strict=False):
        if old != new:
            return f"other data: the rows or columns of {shard.name or f'node {node}'} have changed"
    if saved.columns != now.columns:
        return "other data: the columns or labels have changed"
    return None if saved.rows == now.rows else "another number of nodes in this process"


def other_settings(saved: Mapping[str, str], now: Mapping[str, str]) -> str | None:
    """Names the first few that differ. A setting that only one of two releases has is no change."""
    changed = [
        f"{name} was {saved[name]} and is now {text}"
        for name, text in now.items()
        if name in saved and not _is_same(saved[name], text)
    ]
    return "other settings: " + "; ".join(changed[:3]) if changed else None


def _is_same(saved: str, now: str) -> bool:
    """An object such as a loss may have gained a field since."""
    old, new = (re.fullmatch(r"(\w+)\(([^][()]*)\)", text) for text in (saved, now))
    if old and new and old[1] == new[1]:
        return set(filter(None, old[2].split(", "))) <= set(new[2].split(", "))
    return saved == now


def as_texts(settings: Mapping[str, Any]) -> dict[str, str]:
    return {name: _text(value) for name, value in settings.items()}


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def rows_digest(shard: Shard) -> str:
    X = shard.X
    matrix = (X,) if isinstance(X, np.ndarray) else (X.data, X.indices, X.indptr)
    keys = shard.time, shard.entry, shard.strata, shard.clusters
    keys_if_any = keys if any(key is not None for key in keys) else ()  # format 1 knew none
    return _arrays_digest(*matrix, shard.y, shard.weights, shard.offset, *keys_if_any)


def _arrays_digest(*arrays: np.ndarray | None) -> str:
    whole = hashlib.sha256()
    for at, array in enumerate(arrays):
        whole.update(repr(None if array is None else array.shape).encode())
        if array is not None and at == 0 and array.dtype == np.float32:  # the matrix counts by its values
            for part in np.array_split(array, 1 + array.size // 1_000_000):
                whole.update(part.astype(np.float64).data)
        elif array is not None:
            whole.update(np.ascontiguousarray(array).data)
    return whole.hexdigest()


def _text(value: Any) -> str:
    """The same for equal settings in any process, and readable where it is short. Stored, so never change it."""
    if value is None or isinstance(value, str | bool):
        return str(value)
    if isinstance(value, Real):
        return str(value) if isinstance(value, Integral) else repr(float(value)).removesuffix(".0")
    if isinstance(value, Mapping):
        return ", ".join(f"{key}={_text(item)}" for key, item in value.items())
    if isinstance(value, list | tuple) or (hasattr(value, "__array__") and np.size(value) <= 20):
        text = ", ".join(map(_text, value if isinstance(value, list | tuple) else np.ravel(value).tolist()))
        return f"[{text}]" if len(text) < 200 else f"a list (checksum {digest(text)[:16]})"
    if hasattr(value, "__array__"):
        array = np.asarray(value)
        return _text(array.tolist()) if array.dtype == object else f"an array (checksum {_arrays_digest(array)[:16]})"
    if hasattr(value, "__qualname__"):
        return str(value.__qualname__)
    if is_dataclass(value):
        return f"{type(value).__name__}({_text({field.name: getattr(value, field.name) for field in fields(value)})})"
    return type(value).__name__  # a user's penalty, which the plan describes by its values
