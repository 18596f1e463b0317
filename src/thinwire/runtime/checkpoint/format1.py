"""Reading the first format, which release 0.1.0 wrote.

It stored dataclasses by their names, and points in the coordinates that methods worked in. Its methods' states, lower
bounds and claims of convergence are not used.
"""

import json
import logging
import re
from collections.abc import Iterator, Sequence
from dataclasses import replace
from itertools import islice, product
from typing import Any

import numpy as np

from thinwire.data import Shard
from thinwire.data.cells import Label
from thinwire.data.rows import sparse_rows
from thinwire.network.ledger import Ledger
from thinwire.problem.linear import LinearProblem
from thinwire.runtime.checkpoint.archive import pack, unpack
from thinwire.runtime.checkpoint.cache import fold_checksum, probe
from thinwire.runtime.checkpoint.identity import Subject, digest, rows_digest
from thinwire.runtime.checkpoint.records import Generation, Identity, SavedSolve, as_array

log = logging.getLogger("thinwire")
NUMERAL = re.compile(r"[-+]?\.?\d[\d.eE+-]*")
MAX_SPELLINGS = 256  # all those of eight columns
STRENGTH_DRIFT = 1e-3  # a path's automatic strengths come from a fit, which another release ends at another point


def decode(content: bytes) -> Generation:
    stored = unpack(content)
    identity = Identity(stored["identity"]["settings"], stored["identity"]["rows"], stored["identity"]["columns"])
    return Generation(1, identity, stored["everyone"], {}, stored["solves"], stored["states"])


def identify(job: Subject, now: Identity, saved: Identity) -> Identity:
    """The job's data as format 1 would have described it."""
    schema, options = job.schema, job.schema.options
    described = {
        "format": 1,
        "options": {
            "target_kind": options.target_kind,
            "target": options.target,
            "weights": options.weights,
            "offset": options.offset,
            "drop": list(options.drop),
            "categorical": list(options.categorical),
            "positive": list(options.positive),
            "missing": options.missing,
            "site_intercepts": options.site_intercepts,
            "reference_levels": not job.settings.is_penalised,
        },
        "layout": schema.layout.name.lower(),
        "inputs": schema.inputs,
        "labels": list(schema.labels),
        "columns": [[column.name, list(column.levels), list(column.means)] for column in schema.columns],
        "sites": list(schema.sites),
        "dropped_rows": schema.dropped_rows,
    }
    added = _added_features(job)
    rows = [rows_digest(_without(job, shard, added)) for shard in job.shards] if added else now.rows
    columns = saved.columns if saved.columns in map(digest, _spellings(described)) else ""
    if (rows, columns) != (saved.rows, saved.columns) and _was_read_otherwise(job):
        log.warning("the checkpoint's release read such tables differently, so its data cannot be compared with these")
        return replace(saved, settings=now.settings)
    return Identity(now.settings, rows, columns)


def checksum(saved: Identity) -> str:
    """A process's part in the digest of all processes."""
    return digest({"settings": saved.settings, "rows": saved.rows, "columns": saved.columns})


def migrate(encoded: np.ndarray, job: Subject, problem: LinearProblem) -> SavedSolve | None:
    """The solve in today's record, or None if it is of another fold.

    Its point is read in today's coordinates. Where those have changed it is merely a worse start.
    """
    stored = unpack(encoded.tobytes(), as_dicts=True)
    progress, ledger = stored["progress"], stored["ledger"]
    lines, added = progress["point"].reshape(-1, problem.rows.outputs), _added_features(job)
    is_same_fold = np.isclose(stored["signature"][4], fold_checksum(problem), rtol=1e-9, atol=0)
    if not is_same_fold and not _was_split_otherwise(job):
        return None
    point = problem.start
    if (len(lines) + len(added)) * problem.rows.outputs == problem.size:  # unless the columns were read otherwise
        point = np.insert(lines, [place - before for before, place in enumerate(added)], 0.0, axis=0).ravel()
    coef, intercept = problem.model(point)
    return SavedSolve(
        coef=coef,
        intercept=intercept,
        objective=progress["objective"],
        lower_bound=-np.inf,
        steps=progress["steps"],
        stopped_by=progress["stopped_by"],
        history=json.loads(stored["history"]),
        ledger=Ledger(ledger["links"], ledger["rounds"], ledger["spent"], ledger["round_is_open"]),
        multipliers=None,
        round_limit=stored["max_rounds"],
        extra_rounds=0,
        cache=as_array(pack({})),
    )


def has_other_strength(encoded: np.ndarray, problem: LinearProblem, point: np.ndarray, objective: float) -> bool:
    """Whether the saved solve had a stronger or weaker penalty, given today's `objective` at its `point`.

    Format 1 names no strength. It has the penalty's value at a probe, which another scaling of the columns changes too;
    but only another strength explains the saved objective as well. With a non-smooth loss the largest is not unique.
    """
    stored = unpack(encoded.tobytes(), as_dicts=True)
    at_probe = problem.penalty.value(problem.penalty.project(probe(problem.size)))
    if (
        problem.is_piecewise_linear
        or not at_probe
        or abs(change := stored["signature"][1] / at_probe - 1) <= STRENGTH_DRIFT
    ):
        return False
    expected = change * problem.penalty.value(point)
    return bool(abs(stored["progress"]["objective"] - objective - expected) < 1e-6 * abs(expected))


def _spellings(described: dict[str, Any]) -> Iterator[dict[str, Any]]:
    """It knew a Parquet file's truth values, now 0 and 1, as words."""
    lists = [described["labels"], *(levels for _, levels, _ in described["columns"])]
    choices = [[values, ["false", "true"]] if values == [0, 1] else [values] for values in lists]
    for labels, *levels in islice(product(*choices), MAX_SPELLINGS):
        columns = [
            [name, spelled, means] for (name, _, means), spelled in zip(described["columns"], levels, strict=True)
        ]
        yield described | {"labels": labels, "columns": columns}


def _was_read_otherwise(job: Subject) -> bool:
    """Whether the same input may have given other rows then, in ways that are not repeated here.

    Whatever their type, it trimmed texts, read those such as "038" and "TRUE" as numbers, and sorted all levels.
    """

    def differs(levels: Sequence[Label], were_levels: bool) -> bool:
        texts = [level for level in levels if isinstance(level, str)]
        return (
            any(text != text.strip() or NUMERAL.fullmatch(text) for text in texts)
            or (bool(levels) and not were_levels and {text.lower() for text in texts} <= {"true", "false"})
            or list(levels) != sorted(levels, key=lambda level: (isinstance(level, str), level))
        )

    schema = job.schema
    in_columns = any(differs(column.levels, schema.options.is_categorical(column.name)) for column in schema.columns)
    return in_columns or differs(schema.labels, True) or _was_split_otherwise(job)


def _was_split_otherwise(job: Subject) -> bool:
    """It split arrays and frames over nodes before it dropped rows with missing cells, not after."""
    return bool(job.settings.nodes and job.schema.dropped_rows)


def _added_features(job: Subject) -> list[int]:
    """Format 1's unpenalised fits left out each text column's first level, even with no intercept to stand for it."""
    if job.settings.is_penalised:
        return []
    starts = np.cumsum([0, *(column.width for column in job.schema.columns)])
    return [int(start) for start, c in zip(starts, job.schema.columns, strict=False) if c.width == len(c.levels) > 0]


def _without(job: Subject, shard: Shard, features: list[int]) -> Shard:
    """The rows as they were encoded then: sparse only if most features were levels."""
    X, columns = shard.X[:, np.delete(np.arange(shard.X.shape[1]), features)], job.schema.columns
    if isinstance(X, np.ndarray):
        return replace(shard, X=X)
    was_sparse = sum(column.width for column in columns) - len(features) > 4 * len(columns) + 32
    return replace(shard, X=sparse_rows(X.data, X.indices, X.indptr, X.shape[1]) if was_sparse else X.toarray())
