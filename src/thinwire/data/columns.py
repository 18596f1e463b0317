"""A table's columns: what each node says of them, and the encodings that all nodes share."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.text import shown
from thinwire.data import limits
from thinwire.data.alignment import common_columns
from thinwire.data.cells import by_value, factorize, is_missing, is_text, locate, plain
from thinwire.data.disagreement import warn_of_other_levels
from thinwire.data.encoding import HASHED, POOLED, Encoding
from thinwire.data.levels import pool_levels, refuse_false_levels, refuse_rare, too_many_levels
from thinwire.data.many_levels import OTHER
from thinwire.data.options import DataOptions
from thinwire.data.rows import Problems, Rows
from thinwire.data.structure import LABEL, expect
from thinwire.data.words import COLUMN_ADVICE

# A name, levels (none for numbers) and figures: sums in a node's report, means in the agreed encoding.
COLUMNS = [(str, [LABEL], [float])]
EMPTY = [0, 0]  # the sums of a column with no known cell
DROP = "leave the column out with --drop"


def report_columns(rows: Rows, options: DataOptions, min_rows: int) -> dict[str, Any]:
    """Sums are sent only if cells may be missing: the weight of each level, or the total weight and weighted sum.

    `ranks` give a declared order by the column's position, and `gaps` are the columns that need an indicator.
    """
    report, ranks, gaps = list[Any](), [], []
    for at, name in enumerate(rows.columns):
        if options.buckets_of(name) or (options.missing == "error" and len(rows) and rows.is_finite(name)):
            report.append([name, [], []])
            continue
        cells, what = rows.column(name), f"column {shown(name)}"
        missing, levels = is_missing(cells), []
        holes = int(np.count_nonzero(missing[rows.weighted]))
        if is_text(cells):
            words, codes = factorize(cells)
            # The order of appearance would describe the first rows.
            order = locate(words if cells.type.ordered else sorted(words, key=by_value), words)
            counts = np.bincount(codes[rows.weighted] + 1, minlength=len(words) + 1)
            totals = counts if rows.weights is None else np.bincount(codes + 1, rows.weights, len(words) + 1)
            levels, sums = [plain(words[place]) for place in order], totals[order + 1].astype(float).tolist()
            refuse_rare(rows, counts[1:], min_rows, f"one of the values of {what}", DROP)
            if cells.type.ordered:
                ranks.append([at, np.unique(cells.indices.drop_null()).tolist()])
        else:
            weights = (np.ones(len(rows)) if rows.weights is None else rows.weights)[~missing]
            sums = [float(weights.sum()), float((weights * cells[~missing]).sum())]
            if options.missing != "error" and len(weights):
                refuse_rare(rows, [int(np.count_nonzero(weights))], min_rows, f"a value in {what}", DROP)
        if options.missing in ("level", "indicator") and holes:
            refuse_rare(rows, [holes], min_rows, f"a missing cell in {what}", "use --missing drop or mean")
            gaps.append(at)
        report.append([name, levels, EMPTY if missing.all() else [] if options.missing == "error" else sums])
    return {"columns": report, "ranks": ranks, "gaps": gaps}


def agree_columns(
    names: Sequence[str], reports: Sequence[Any], rows: Sequence[int], options: DataOptions, compare: bool
) -> dict[str, Any]:
    """The JSON form of the encodings, in the first node's order. With `compare`, nodes that disagree are warned of."""
    nodes = []
    for node, report in zip(names, reports, strict=True):
        columns, ranks, gaps = report.get("columns", []), dict(report.get("ranks", [])), set(report.get("gaps", []))
        silent = [options.missing == "error" or options.buckets_of(name) for name, _, _ in columns]
        sizes = (
            len(sums) == (len(own) or 2) or (not sums and may)
            for (_, own, sums), may in zip(columns, silent, strict=True)
        )
        expect(all(sizes), f"the description of {node}'s columns")
        nodes.append({name: (own, sums, ranks.get(at, []), at in gaps) for at, (name, own, sums) in enumerate(columns)})
    agreed, flagged, problems = list[Any](), [], Problems()
    for spelled in zip(*common_columns(names, list(map(list, nodes))), strict=True):
        described = [own[name] for own, name in zip(nodes, spelled, strict=True)]
        if not any(levels or sums for levels, sums, _, _ in described):  # plain numbers, or hashed text
            agreed.append([spelled[0], [], []])
            continue
        parts = zip(names, rows, described, strict=True)
        known = [
            (node, count, own, sums, ranks) for node, count, (own, sums, ranks, _) in parts if own or sums != EMPTY
        ]
        with problems.noted():
            agreed.append(_agree_column(spelled[0], known, sum(rows), options, compare))
            flagged += [len(agreed) - 1] * any(gap for *_, gap in described)
    problems.refuse()
    return {"columns": agreed, "gaps": flagged}


def _agree_column(name: str, parts: Sequence[Any], rows: int, options: DataOptions, compare: bool) -> list[Any]:
    """`parts` has the name, rows, levels, sums and ranks of each node at which the column has any value."""
    if not parts:
        raise InputError(f"column {shown(name)} has no value at any node; leave it out with --drop")
    nodes, counts, own, sums, ranks = zip(*parts, strict=True)
    levels: list[Any] = []
    if any(own):
        if not all(own):
            node, words = next((node, words) for node, words in zip(nodes, own, strict=True) if words)
            problem = f"{shown(words[-1])} in column {shown(name)} is not a number"
            raise InputError(f"{node}: {problem}, but {nodes[own.index([])]} has numbers there{COLUMN_ADVICE}")
        levels, own = pool_levels(name, nodes, own, ranks, options)  # type: ignore[assignment]
        if options.is_pooled(name):
            levels.sort(key=lambda level: level == OTHER)
        if len(levels) > limits.LEVELS:
            raise InputError(too_many_levels(name))
        refuse_false_levels(name, levels, rows, options)
        if compare and not (options.levels_of(name) or options.is_pooled(name)):
            warn_of_other_levels(name, nodes, own, counts)
    if options.missing == "error" or (options.missing == "level" and not levels):
        return [name, levels, []]
    totals = dict.fromkeys(levels or (0, 1), 0.0)
    for keys, values in zip(own, sums, strict=True):
        for key, value in zip(keys or (0, 1), values, strict=True):
            totals[key] += value
    if not (weight := sum(totals.values()) if levels else totals.pop(0)) > 0:
        raise InputError(f"column {shown(name)} has no value in a row with weight; leave it out with --drop")
    return [name, levels, [total / weight for total in totals.values()]]


def encodings(agreed: dict[str, Any], options: DataOptions) -> list[Encoding]:
    """From their JSON form. As in R, the first text column stands in for an intercept that the model lacks."""
    columns, gaps = agreed.get("columns", []), set(agreed.get("gaps", []))
    found, has_baseline = [], options.has_baseline
    for at, (name, levels, means) in enumerate(columns):
        skipped = int(options.reference_levels and (has_baseline or not (levels or options.buckets_of(name))))
        if buckets := options.buckets_of(name):
            found.append(Encoding(name, range(buckets), (), skipped, others=HASHED))
        else:
            others = POOLED if options.is_pooled(name) and OTHER in levels[-1:] else None
            found.append(Encoding(name, levels, means, skipped, at in gaps, others=others))
        has_baseline = has_baseline or bool(found[-1].levels)
    return found
