"""The one round in which nodes agree on columns and classes.

A node reports `[layout, width, rows, labels]` and all hear `[layout, width, classes]`. Tables, dropped rows and site
intercepts add one object to each; arrays and LIBSVM files otherwise cost about 20 bytes each way.
"""

import secrets
from collections.abc import Callable, Iterable, Sequence
from typing import Any

from thinwire.data import limits
from thinwire.data.alignment import common_layout
from thinwire.data.cleaning import clean
from thinwire.data.column import listed
from thinwire.data.encoding import COLUMNS, agree_columns, report_columns
from thinwire.data.labels import agree_classes, report_labels
from thinwire.data.options import DataOptions
from thinwire.data.rows import Layout, Rows
from thinwire.data.schema import Schema
from thinwire.data.shard import Shard
from thinwire.data.structure import LABEL, expect, matches
from thinwire.errors import InputError

Agree = Callable[[list[Any], Callable[[list[Any]], Any]], Any]

LAYOUT, WIDTH = range(len(Layout)), range(limits.COLUMNS + 1)
REPORT = (LAYOUT, WIDTH, int, [LABEL], {"columns": COLUMNS, "dropped": int, "absent": [int], "site": (str, str)})
REPLY = (LAYOUT, WIDTH, [LABEL], {"columns": COLUMNS, "dropped": int, "sites": [(str, str)]})


def prepare(
    nodes: Iterable[Rows], options: DataOptions, agree: Agree, min_level_rows: int = 0, names: Sequence[str] = ()
) -> tuple[list[Shard], Schema]:
    """Turn this process's nodes into shards whose columns and classes are those of every other node.

    `agree(reports, decide)` is one network round, in which the coordinator runs `decide` on all nodes' reports.
    A node refuses to reveal a label or level that fewer than `min_level_rows` of its rows have.
    `names` are all nodes' names as the coordinator knows them, for messages and site intercepts.
    Rows that the caller does not keep are freed node by node, as they are encoded.
    """
    local = [clean(rows, options) for rows in nodes]
    # A node is not told its own number, so it finds itself among the sites by a random tag.
    tags = [secrets.token_hex(6) if options.site_intercepts else "" for _ in local]
    reports = [_report(rows, options, min_level_rows, tag) for rows, tag in zip(local, tags, strict=True)]

    def decide(reports: list[Any]) -> list[Any]:
        known = names or ([rows.name for rows in local] if len(local) == len(reports) else [""] * len(reports))
        return _decide(reports, known, options)

    what = "the coordinator's description of the columns"
    layout, width, classes, extra = _unpack(agree(reports, decide), REPLY, what)
    sites = dict(extra.get("sites", []))
    stored = Schema(options, Layout(layout), width, classes, sites=list(sites.values())).to_json()
    schema = Schema.from_json(
        stored | {"columns": extra.get("columns", []), "dropped_rows": extra.get("dropped", 0)}, what
    )
    site_of = {tag: number for number, tag in enumerate(sites)}
    for rows, tag, report in zip(local, tags, reports, strict=True):
        if len(rows):
            expect(rows.layout.family == schema.layout.family and rows.width <= width, what)
            expect(bool(options.positive) or set(report[3]) <= set(classes), what)
            expect(not options.site_intercepts or tag in site_of, what)
    return [schema.shard(local.pop(0), site_of.get(tag, 0)) for tag in tags], schema


def _pack(*items: Any, **extra: Any) -> list[Any]:
    extra = {key: value for key, value in extra.items() if value}
    return [*items, extra] if extra else list(items)


def _unpack(message: Any, pattern: tuple[Any, ...], what: str) -> list[Any]:
    if isinstance(message, list) and len(message) == len(pattern) - 1:
        message = [*message, {}]
    expect(matches(message, pattern), what)
    return message


def _report(rows: Rows, options: DataOptions, min_level_rows: int, tag: str) -> list[Any]:
    return _pack(
        int(rows.layout),
        rows.width,
        len(rows),
        report_labels(rows, options, min_level_rows),
        columns=report_columns(rows, options, min_level_rows) if rows.columns else None,
        dropped=rows.dropped,
        absent=list(rows.absent_drops),
        site=[tag, rows.name] if tag else None,
    )


def _decide(reports: list[Any], given_names: Sequence[str], options: DataOptions) -> list[Any]:
    names = [name or f"node {number}" for number, name in enumerate(given_names)]
    nodes = [_unpack(report, REPORT, f"the report of {name}") for name, report in zip(names, reports, strict=True)]
    layouts, widths, counts, labels, extras = zip(*nodes, strict=True)
    layout, width = common_layout(names, [Layout(layout) for layout in layouts], widths)
    dropped = sum(extra.get("dropped", 0) for extra in extras)
    if not sum(counts):
        why = (
            f": all {dropped:,} have missing cells; try --missing mean or --drop" if dropped else f" in {listed(names)}"
        )
        raise InputError(f"there are no rows to fit{why}")
    holders = [number for number in range(len(nodes)) if layouts[number] != Layout.NONE]
    columns = []
    if layout is Layout.TABLE:
        absent = [extras[number].get("absent", []) for number in holders]
        if unknown := [name for at, name in enumerate(options.drop) if all(at in own for own in absent)]:
            raise InputError(f"--drop names {listed(unknown)}, but no node has such a column")
        described = [extras[number].get("columns", []) for number in holders]
        columns = agree_columns([names[number] for number in holders], described, sum(counts), options)
        width = len(columns)
    if width == 0:
        raise InputError("there are no feature columns to fit")
    if max(width, sum(len(levels) for _, levels, _ in columns)) > limits.COLUMNS:
        raise InputError(f"there are more than {limits.COLUMNS:,} features, the limit")
    sites = [
        [extra["site"][0], given or extra["site"][1] or name]
        for given, name, count, extra in zip(given_names, names, counts, extras, strict=True)
        if count and "site" in extra
    ]
    classes = agree_classes(labels, sum(counts), options)
    return _pack(int(layout), width, classes, columns=columns, dropped=dropped, sites=sites)
