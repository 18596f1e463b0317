"""A node's rows as numbers, before it has agreed on columns and labels with any other node."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thinwire.data.cells import by_value, factorize, is_text, locate
from thinwire.data.cleaning import clean
from thinwire.data.encoding import Encoder, Encoding
from thinwire.data.labels import class_positions, report_labels
from thinwire.data.options import DataOptions
from thinwire.data.rows import Layout, Rows
from thinwire.data.shard import Shard


class OwnRows(NamedTuple):
    """Every level of a text column has a feature, and a missing number is NaN."""

    shard: Shard
    columns: Sequence[str]  # the column that each feature comes from; none for arrays and LIBSVM files
    labels: np.ndarray | None  # each row's position among the node's labels, whichever of them are positive
    first_index: int  # the number by which users know the first feature, where columns have no names


def encode_alone(rows: Rows, options: DataOptions) -> OwnRows:
    """Encode rows by their own levels and labels. A single class or an empty column is no error."""
    rows, encodings = clean(rows, options), []
    for name in rows.columns:
        levels = sorted(factorize(cells)[0], key=by_value) if is_text(cells := rows.column(name)) else []
        encodings.append(Encoding(name, levels, [0.0] * len(levels) or [np.nan], 0))
    assert rows.target is not None
    y, labels = rows.target, None
    if options.target_kind == "class":
        own, (values, codes) = report_labels(rows, options, 0)[0], factorize(y)
        y, labels = class_positions(y, own, options), locate(values, own)[codes]
    X = Encoder(rows, encodings).matrix() if rows.layout is Layout.TABLE else rows.matrix
    columns = [encoding.name for encoding in encodings for _ in range(encoding.width)]
    first_index = int(rows.layout is Layout.LIBSVM_FROM_1)
    shard = Shard(X, y, rows.weights, rows.offset, rows.name, **rows.coded_keys())
    return OwnRows(shard, columns, labels, first_index)
