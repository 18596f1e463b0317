"""What makes two runs the same run: their settings, their nodes and their rows."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import fields, is_dataclass
from numbers import Integral, Real
from typing import Any, Protocol

import numpy as np

from thinwire.data import Schema, Shard
from thinwire.network import Network
from thinwire.problem.linear import LinearProblem
from thinwire.protocols.run import Run
from thinwire.settings import Settings

# A run may go on under a higher limit. The graph, and the method with all its options, are compared as built.
UNCOMPARED = ("max_rounds", "topology", "method", "compressor", "method_options")


class Subject(Protocol):
    """The job whose solves are saved."""

    settings: Settings
    network: Network
    shards: list[Shard]
    schema: Schema


def identify(job: Subject) -> dict[str, Any]:
    """This process's view of the job, as plain values."""
    settings, engine, graph, method = job.settings, job.network.engine, job.network.topology, job.settings.solver
    given = {field.name: getattr(settings, field.name) for field in fields(settings) if field.name not in UNCOMPARED}
    given |= {"method": method.name, "topology": graph and graph.edges}
    given |= {f"the method's {field.name}": getattr(method, field.name) for field in fields(method)}
    if not engine.is_trusted:
        given["the list of sites"] = ", ".join(engine.names)
    layout = {"the number of nodes": engine.nodes, "the number of processes": len(engine.counts)}
    return {
        "settings": {name: _text(value) for name, value in (given | layout).items()},
        "rows": [_rows_digest(shard) for shard in job.shards],
        "columns": digest(job.schema.to_json()),
    }


def difference(saved: dict[str, Any], now: dict[str, Any], job: Subject) -> str | None:
    """Names what has changed. A setting that only a later release has is no change."""
    before = saved["settings"]
    changed = [(name, before[name], text) for name, text in now["settings"].items() if before.get(name, text) != text]
    if changed:
        return "other settings: " + "; ".join(f"{name} was {old} and is now {new}" for name, old, new in changed[:3])
    for node, shard, old, new in zip(job.network.local, job.shards, saved["rows"], now["rows"], strict=False):
        if old != new:
            return f"other data: the rows or columns of {shard.name or f'node {node}'} have changed"
    if saved["columns"] != now["columns"]:
        return "other data: the columns or labels have changed"
    return None if saved["rows"] == now["rows"] else "another number of nodes in this process"


def signature(run: Run, start: np.ndarray) -> np.ndarray:
    """A few numbers that tell the solves of a job apart, by their penalty, their fold and their start."""
    problem, probe = run.problem, 1.5 + np.cos(np.arange(run.problem.size) ** 2)
    inside = problem.penalty.prox(probe, 1.0)
    weights = problem.rows.weights if isinstance(problem, LinearProblem) else np.zeros(0)
    numbers = [run.tol, problem.penalty.value(problem.penalty.project(probe)), np.abs(inside) @ probe]
    return np.array([*numbers, np.abs(start) @ probe, weights @ np.sqrt(np.arange(len(weights)))])


def digest(value: Any) -> str:
    return hashlib.sha256(json.dumps(value).encode()).hexdigest()


def _rows_digest(shard: Shard) -> str:
    X = shard.X
    return _arrays_digest(
        *((X,) if isinstance(X, np.ndarray) else (X.data, X.indices, X.indptr)), shard.y, shard.weights, shard.offset
    )


def _arrays_digest(*arrays: np.ndarray | None) -> str:
    whole = hashlib.sha256()
    for array in arrays:
        whole.update(repr(None if array is None else array.shape).encode())
        whole.update(b"" if array is None else np.ascontiguousarray(array).data)
    return whole.hexdigest()


def _text(value: Any) -> str:
    """The same for equal settings in any process, and readable where it is short."""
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
    return type(value).__name__  # a user's penalty, which each solve's signature tests
