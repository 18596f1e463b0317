"""A node's rows as numbers, before it has agreed on columns and labels with any other node."""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from thinwire.data.cells import by_value, factorize, is_text, locate
from thinwire.data.cleaning import clean
from thinwire.data.encoding import HASHED, POOLED, Encoder, Encoding
from thinwire.data.formula.design import Design, DesignEncoder, make_design
from thinwire.data.hidden_counts import Outline, column_keys
from thinwire.data.labels import class_positions, report_labels
from thinwire.data.many_levels import OTHER
from thinwire.data.options import DataOptions
from thinwire.data.rows import Layout, Rows
from thinwire.data.shard import Shard


class OwnRows(NamedTuple):
    """Every level of a text column has a feature, and a missing number is NaN."""

    shard: Shard
    columns: Sequence[str]  # the column or term that each feature comes from; none for arrays and LIBSVM files
    labels: np.ndarray | None  # each row's position among the node's labels, whichever of them are positive
    first_index: int  # the number by which users know the first feature, where columns have no names


def encode_alone(rows: Rows, options: DataOptions, outline: Outline | None = None) -> OwnRows:
    """Encode rows by their own levels and labels, or by those of an `outline`, in which case a level that it lacks has
    no feature, and a label the position -1. A single class or an empty column is no error."""
    rows, encodings = clean(rows, options), []
    for name, key in zip(rows.columns, column_keys(list(rows.columns)), strict=True):
        if buckets := options.buckets_of(name):
            encodings.append(Encoding(name, range(buckets), (), 0, others=HASHED))
            continue
        if options.is_pooled(name):  # which levels stay is not known yet
            encodings.append(Encoding(name, [OTHER], [0.0], 0, others=POOLED))
            continue
        if outline is None:
            levels = sorted(factorize(cells)[0], key=by_value) if is_text(cells := rows.column(name)) else []
        else:
            levels = list(outline.columns.get(key, ()))
        has_indicator = outline is not None and options.missing in ("level", "indicator")
        encodings.append(Encoding(name, levels, [0.0] * len(levels) or [np.nan], 0, has_indicator))
    assert rows.target is not None
    y, labels = rows.target, None
    if options.target_kind == "class":
        own, (values, codes) = report_labels(rows, options, 0)[0], factorize(y)
        y, labels = class_positions(y, own, options), locate(values, outline.labels if outline else own)[codes]
    if options.formula:
        design = _own_design(encodings, options)
        X, terms = DesignEncoder(rows, design).matrix(), list(zip(design.term_names, design.widths, strict=True))
    else:
        X = Encoder(rows, encodings).matrix() if rows.layout is Layout.TABLE else rows.matrix
        terms = [(encoding.name, encoding.width) for encoding in encodings]
    columns = [name for name, width in terms for _ in range(width)]
    first_index = int(rows.layout is Layout.LIBSVM_FROM_1)
    shard = Shard(X, y, rows.weights, rows.offset, rows.name, **rows.coded_keys())
    return OwnRows(shard, columns, labels, first_index)


def _own_design(encodings: Sequence[Encoding], options: DataOptions) -> Design:
    """The formula's terms, with plain values in place of bases, whose constants are not known yet."""
    design = make_design(replace(options, reference_levels=False), encodings)
    variables = {name: replace(variable, basis=None) for name, variable in design.formula.variables.items()}
    return replace(design, formula=replace(design.formula, variables=variables))
