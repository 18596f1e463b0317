"""One node's file, read once, and the rows that each part of a plan takes from it."""

import os
import warnings
from collections.abc import Collection, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np

from thinwire._utils.errors import DataWarning, InputError
from thinwire._utils.text import shown
from thinwire.data import Rows, clean, has_named_columns, no_rows, read_for, select_rows
from thinwire.data.cells import is_missing, match_names
from thinwire.data.readers.openers import as_path
from thinwire.data.rows import Layout, Problems
from thinwire.study.parts import CurvePart, ModelPart, Part, TablePart, ValidationPart, WeightsPart, with_keys
from thinwire.study.plan import Plan


@dataclass
class Node:
    """A node's rows for each part, by its name.

    Attributes
    ----------
    raw : dict
        As they were read.
    rows : dict
        Selected and checked. Propensity weights come later.
    weights : dict
        By the name of each weighting that is known by now: the weight of each row that was read, or NaN.
    """

    name: str
    raw: dict[str, Rows]
    rows: dict[str, Rows]
    weights: dict[str, np.ndarray] = field(default_factory=dict)

    def rows_for(self, part: Part) -> Rows:
        """With their propensity weights, and ready for the part's settings."""
        rows = self.rows[part.name]
        if rows.layout is Layout.NONE:
            return rows
        if part.weighting is not None:
            rows = replace(rows, weights=self.weights[part.weighting.name][rows.positions()])
        return replace(rows, cleaned_for=part.settings.data_options) if isinstance(part, ModelPart) else rows


def read_node(
    plan: Plan, data: Any, reading: Mapping[str, Any] | None = None, name: str | None = None, keys: Collection[str] = ()
) -> Node:
    """Read a file or a DataFrame, and check it against every part. One error names all that is wrong.

    Parameters
    ----------
    data
        None is a node without rows.
    reading
        The options for reading a file, such as `delimiter`.
    name
        For messages; by default, the file's.
    keys
        The partition keys in the file's path that are columns.
    """
    names = [part.name for part in plan.parts]
    if data is None:
        empty = dict.fromkeys(names, no_rows(name or ""))
        return Node(name or "", empty, empty)
    is_file = isinstance(data, str | os.PathLike)
    if not (is_file or has_named_columns(data)) or (is_file and as_path(data).is_dir()):
        raise InputError(f"{name or 'a node'}: a study reads one table for each node: a file or a DataFrame")
    options = [replace(part.options, **(reading or {})) for part in plan.parts]
    tables = [replace(rows, name=name or rows.name or "the data") for rows in read_for(data, options, keys)]
    if tables[0].layout is not Layout.TABLE:
        raise tables[0].error(f"a study reads tables with named columns, not {tables[0].layout.family}")
    node, problems = Node(tables[0].name, dict(zip(names, tables, strict=True)), {}), dict[str, list[str]]()
    for check in (_clean, _check_weights):
        for part in sorted(plan.parts, key=_depth) if not problems else ():
            try:
                check(node, replace(part, options=options[names.index(part.name)]))
            except InputError as error:
                for line in with_keys(error).split("\n"):
                    problems.setdefault(line, []).append(part.title)
    Problems(f"{line} (in {', '.join(titles)})" for line, titles in problems.items()).refuse()
    if emptied := [part.title for part in plan.parts if node.rows[part.name].dropped and not len(node.rows[part.name])]:
        problem = f"every row has a missing cell, so none counts in {', '.join(emptied)}; is a column empty?"
        warnings.warn(f"{node.name}: {problem}", DataWarning, stacklevel=2)
    return node


def row_differences(plan: Plan, node: Node) -> np.ndarray:
    """For each pair of parts, how many of the node's rows only one of them uses."""
    size = max(map(len, node.raw.values()))
    used = np.array(
        [np.packbits(np.bincount(node.rows[part.name].positions(), minlength=size) > 0) for part in plan.parts]
    )
    return np.array([np.bitwise_count(used ^ own).sum(axis=1) for own in used], np.float64)


def _depth(part: Part) -> int:
    """How many parts it waits for."""
    return 0 if part.source is None else 1 + _depth(part.source)


def _clean(node: Node, part: Part) -> None:
    raw, options = node.raw[part.name], part.options
    if isinstance(part, ValidationPart) and part.saved is not None:
        part.saved.schema.transform(raw, labelled=True, where=options.where)
        rows = select_rows(raw, options)
    elif isinstance(part, TablePart):  # its missing cells are counted, and it needs no target
        rows = select_rows(raw, options)
        for column in filter(None, [part.by, options.weights if options.missing == "drop" else None]):
            if (spelled := rows.find([column])[0]) in rows.columns:
                rows = _without(rows, is_missing(rows.column(spelled)))
        rows = clean(replace(rows, target=np.zeros(len(rows))), replace(options, missing="indicator"))
    elif isinstance(part, CurvePart):  # a group cannot be filled in
        rows = clean(raw, options if options.missing == "error" else replace(options, missing="drop"))
        if (negative := np.minimum(rows.keys["time"], rows.keys.get("entry", 0)) < 0).any():
            raise rows.error("a time is negative", negative)
    else:
        rows = clean(raw, options)
    node.rows[part.name] = rows


def _check_weights(node: Node, part: Part) -> None:
    """A row that the propensity model leaves out has no weight, which is a missing cell."""
    if isinstance(part, WeightsPart) and part.source:
        node.rows[part.name] = node.rows[part.source.name]
    if (weighting := part.weighting) is None:
        return
    rows = node.rows[part.name]
    if match_names([weighting.name], node.raw[part.name].header):
        raise rows.error(f"{shown(weighting.name)} is both a column and the plan's weights; give those another name")
    lacking = ~np.isin(rows.positions(), node.rows[weighting.name].positions())
    if lacking.any() and part.options.missing != "drop":
        problem = f"{lacking.sum():,} rows have no weight, since the model behind {weighting.title} leaves them out"
        raise rows.error(f'{problem}; give both the same where, or say missing = "drop"', lacking)
    node.rows[part.name] = _without(rows, lacking)


def _without(rows: Rows, lost: np.ndarray) -> Rows:
    return replace(rows.take(np.flatnonzero(~lost)), dropped=rows.dropped + int(lost.sum())) if lost.any() else rows
