"""The one round in which nodes agree on columns and classes.

A node reports `[layout, width, counts, labels]`, where `counts` are its rows with weight, by label if it has labels.
All hear `[layout, width, counts, classes]`. Whatever else there is to say adds one object to each; arrays and LIBSVM
files otherwise cost about 25 bytes each way. Only knots that are not given, and pooling rare levels, cost more rounds.
"""

import secrets
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, Protocol

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.text import listed
from thinwire.data import limits
from thinwire.data.alignment import common_layout
from thinwire.data.cells import locate, match_names
from thinwire.data.cleaning import FILLING, clean
from thinwire.data.columns import COLUMNS, agree_columns, encodings, report_columns
from thinwire.data.counts import TALLIES, Counts, NodeCounts
from thinwire.data.formula import pooling
from thinwire.data.formula.design import make_design
from thinwire.data.labels import agree_classes, refuse_other_codes, report_labels
from thinwire.data.many_levels import pool_rare_levels
from thinwire.data.options import DataOptions
from thinwire.data.rows import Layout, Rows
from thinwire.data.schema import Schema
from thinwire.data.shard import Shard
from thinwire.data.structure import LABEL, expect, matches
from thinwire.data.sums import Agree

HEAD = (range(len(Layout)), range(limits.COLUMNS + 1), [int], [LABEL])
ROLES = ("weights", "offset")
SHARED = {"columns": COLUMNS, "gaps": [int], "withheld": [range(len(TALLIES))], **dict.fromkeys(TALLIES + ROLES, int)}
OWN = {"absent": [int], "ranks": [(int, [int])], "order": [int], "site": (str, str), "coding": [(str, float)]}
SHARED |= {"moments": [[float]]}
REPORT = (*HEAD, SHARED | OWN)
REPLY = (*HEAD, SHARED | {"members": [[LABEL]], "sites": [(str, str)]})


class Masking(Protocol):
    """The agreement under masks; see `hidden_counts`."""

    def agree(self, local: Sequence[Rows], reports: list[Any], options: DataOptions, min_rows: int, decide: Any) -> Any:
        """The reply to these reports. `decide` takes all nodes' reports, and the options to judge them by."""

    def add(self, values: np.ndarray) -> np.ndarray:
        """One round: from a line for each of this process's nodes to all nodes' sum."""


def prepare(
    nodes: Iterable[Rows],
    options: DataOptions,
    agree: Agree,
    min_level_rows: int = 0,
    names: Sequence[str] = (),
    masking: Masking | None = None,
    numbers: Sequence[int] = (),
) -> tuple[list[Shard], Schema]:
    """Turn this process's nodes into shards whose columns and classes are those of every other node.

    Parameters
    ----------
    nodes : iterable of Rows
        Rows that the caller does not keep are freed as they are encoded.
    options : DataOptions
        The same in every process.
    agree : callable
        `agree(reports, decide)` is one network round, in which the coordinator runs `decide` on all nodes' reports.
    min_level_rows : int
        A node raises `RareValueError` rather than reveal a label, a level or a mean of fewer rows than this. It keeps
        smaller counts of rows left out or filled in to itself.
    names : sequence of str
        All nodes' names as the coordinator knows them, for messages and site intercepts.
    masking : Masking, optional
        Takes the place of `agree`, so that no node's own counts or sums are seen.
    numbers : sequence of int
        The local nodes' numbers, if they are known. The messages are then the same in every run.

    Returns
    -------
    shards : list of Shard
    schema : Schema
    """
    local = [clean(rows, options) for rows in nodes]
    add = masking.add if masking else None
    if options.min_frequency:
        pool_rare_levels(local, options, agree, add, min_level_rows)
    # A node finds itself among the sites by a tag: its number, or else a random one.
    tags = [f"{number:x}" for number in numbers] or [secrets.token_hex(6) for _ in local]
    tags = tags if options.site_intercepts else [""] * len(local)
    reports = [
        _report(rows, options, 0 if masking else min_level_rows, tag) for rows, tag in zip(local, tags, strict=True)
    ]
    bases = options.parsed.bases if options.parsed else {}
    for at in range(len(local) if bases else 0):
        pooling.check_enough(local[at], bases, min_level_rows)
        if add is None and (moments := pooling.own_moments(local[at], bases)):
            reports[at][4:] = [dict(*reports[at][4:], moments=moments)]
    by_node: list[NodeCounts] = []

    def decide(reports: list[Any], options: DataOptions = options) -> list[Any]:
        known = names or ([rows.name for rows in local] if len(local) == len(reports) else [""] * len(reports))
        apart = all(rows.pooled_labels is None for rows in local)  # not split from pooled rows
        reply, counts = _decide(reports, known, options, apart, apart and not masking)
        by_node[:] = counts if apart and not masking else ()
        return reply

    what = "the coordinator's description of the columns"
    reply = masking.agree(local, reports, options, min_level_rows, decide) if masking else agree(reports, decide)
    layout, width, sizes, classes, extra = unpack(reply, REPLY, what)
    sites, members = dict(extra.get("sites", [])), extra.get("members", [])
    counts = Counts(
        used=sum(sizes),
        classes=sizes if classes else [],
        withheld=[TALLIES[at] for at in extra.get("withheld", [])],
        members=members,
        by_node=by_node,
        **{tally: extra.get(tally, 0) for tally in TALLIES},
    )
    schema = Schema(
        options=options,
        layout=Layout(layout),
        inputs=width,
        labels=classes,
        columns=encodings(extra, options),
        sites=list(sites.values()),
        skipped_sites=int(options.intercept),
        has_weights="weights" in extra,
        has_offset="offset" in extra,
        counts=counts,
    )
    if options.formula:
        schema.check(what)
        constants = pooling.find_constants(local, bases, extra.get("moments", []), add, agree)
        design = make_design(options, [replace(c, constants=constants.get(c.name, ())) for c in schema.columns])
        schema = replace(schema, columns=design.columns, design=None if design.is_plain else design)
    schema.check(what)
    labels = [label for side in members or [classes] for label in side]
    for at, (tag, report) in enumerate(zip(tags, reports, strict=True)):
        if len(local[at]):
            expect(local[at].layout.family == schema.layout.family and local[at].width <= width, what)
            expect(-1 not in locate(report[3], labels) and (not options.site_intercepts or tag in sites), what)
    places = {tag: number for number, tag in enumerate(sites)}
    return [schema.shard(local.pop(0), places.get(tag, 0)) for tag in tags], schema


def _pack(*items: Any, **extra: Any) -> list[Any]:
    extra = {key: value for key, value in extra.items() if value}
    return [*items, extra] if extra else list(items)


def unpack(message: Any, pattern: tuple[Any, ...], what: str) -> list[Any]:
    if isinstance(message, list) and len(message) == len(pattern) - 1:
        message = [*message, {}]
    expect(matches(message, pattern), what)
    return message


def _report(rows: Rows, options: DataOptions, min_rows: int, tag: str) -> list[Any]:
    labels, counts = report_labels(rows, options, min_rows)
    used = len(rows) if rows.weights is None else int(np.count_nonzero(rows.weights))
    dropped = options.drop and match_names(options.drop, rows.header)
    return _pack(
        int(rows.layout),
        rows.width,
        counts or [used],
        labels,
        **report_columns(rows, options, min_rows) if rows.columns else {},
        absent=[at for at, name in enumerate(options.drop) if name not in dropped],
        order=locate(labels, rows.class_order).clip(0).tolist() if rows.class_order else None,
        coding=list(map(list, rows.coding.items())),
        site=[tag, rows.name] if tag and len(rows) else None,
        weights=int(rows.weights is not None),
        offset=int(rows.offset is not None),
        **_tallies(rows, used, options, min_rows),
    )


def _tallies(rows: Rows, used: int, options: DataOptions, min_rows: int) -> dict[str, Any]:
    """A count of fewer than `min_rows` rows is withheld, zero too, so that silence does not show that there are any."""
    tallies = {} if options.missing == "error" else {"dropped": (rows.dropped, rows.dropped)}
    if options.where:
        tallies["excluded"] = (rows.excluded, rows.excluded)
    if options.target_kind == "survival" and rows.target is not None:
        tallies["events"] = (int(np.count_nonzero(rows.target[rows.weighted])),) * 2
    if rows.weights is not None:
        tallies["zero_weight"] = (len(rows) - used, len(rows) - used)
    if options.missing in FILLING:
        cells = sum((mask for _, mask in rows.gaps()), np.zeros(len(rows), int))[rows.weighted]
        filled = int(np.count_nonzero(cells))
        tallies |= {"filled_rows": (filled, filled), "filled_cells": (filled, int(cells.sum()))}
    hides = min_rows > 1 and rows.layout is not Layout.NONE
    sent = {name: count for name, (described, count) in tallies.items() if not (hides and described < min_rows)}
    return sent | {"withheld": [TALLIES.index(name) for name in tallies if name not in sent]}


def _decide(
    reports: list[Any], given: Sequence[str], options: DataOptions, apart: bool, compare: bool
) -> tuple[list[Any], list[Any]]:
    """The reply, and each node's counts. Nodes that hold their rows `apart` may code labels differently."""
    names = [name or f"node {number}" for number, name in enumerate(given)]
    nodes = [unpack(report, REPORT, f"the report of {name}") for name, report in zip(names, reports, strict=True)]
    layouts, widths, counts, labels, extras = zip(*nodes, strict=True)
    for name, own, sizes in zip(names, labels, counts, strict=True):
        expect(len(sizes) == (len(set(own)) or 1) == (len(own) or 1), f"the report of {name}")
    layout, width = common_layout(names, [Layout(layout) for layout in layouts], widths)
    used, totals = sum(map(sum, counts)), {key: sum(extra.get(key, 0) for extra in extras) for key in TALLIES}
    if not used:
        why = f" in {listed(names)}"
        if options.where:
            why = f": none has {options.condition}"
        if totals["dropped"]:
            why = f": all {totals['dropped']:,} have missing cells; try --missing mean or --drop"
        raise InputError("there are no rows to fit" + (": every weight is zero" if totals["zero_weight"] else why))
    holders = [number for number in range(len(nodes)) if layouts[number] != Layout.NONE]
    columns: dict[str, Any] = {}
    if layout is Layout.TABLE:
        absent = [extras[number].get("absent", []) for number in holders]
        if unknown := [name for at, name in enumerate(options.drop) if all(at in own for own in absent)]:
            raise InputError(f"--drop names {listed(unknown)}, but no node has such a column")
        own = ([values[number] for number in holders] for values in (names, extras, list(map(sum, counts))))
        columns = agree_columns(*own, options, compare)  # type: ignore[call-arg, arg-type]
        width = len(columns["columns"])
    if width == 0 and not options.formula:
        raise InputError("there are no feature columns to fit")
    if (
        max(width, sum(len(own) or options.buckets_of(name) for name, own, _ in columns.get("columns", [])))
        > limits.COLUMNS
    ):
        raise InputError(f"there are more than {limits.COLUMNS:,} features, the limit")
    refuse_other_codes(names, [dict(extra.get("coding", [])) for extra in extras], options)
    orders = [extra.get("order", []) for extra in extras]
    pooled = options if apart else replace(options, many_classes=True)  # slices of one data set share its coding
    classes, members, spelled = agree_classes(names, labels, orders, used, pooled)
    sites = [(*extras[at]["site"], given[at], names[at]) for at in range(len(nodes)) if "site" in extras[at]]
    by_node = [_node_counts(names[at], counts[at], spelled[at], members, extras[at]) for at in holders]
    reply = _pack(
        int(layout),
        width,
        [sum(sizes) for sizes in zip(*(node.classes for node in by_node), strict=True)] or [used],
        classes,
        **columns,
        members=members if sum(map(len, members)) > len(classes) else None,
        sites=[[tag, known or own or name] for tag, own, known, name in sites],
        withheld=sorted({at for extra in extras for at in extra.get("withheld", [])}),
        **{role: int(any(role in extra for extra in extras)) for role in ROLES},
        **totals,
        moments=pooling.pool_moments([extra["moments"] for extra in extras if "moments" in extra]),
    )
    return reply, by_node


def _node_counts(name: str, sizes: list[int], labels: list[Any], members: list[Any], extra: Any) -> NodeCounts:
    own = list(zip(labels, sizes, strict=False))
    tallies = [None if at in extra.get("withheld", []) else extra.get(key, 0) for at, key in enumerate(TALLIES)]
    classes = [sum(size for label, size in own if label in side) for side in members]
    return NodeCounts(name, sum(sizes), classes, *tallies)
