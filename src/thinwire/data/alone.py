"""A node's rows as numbers, before it has agreed on columns and labels with any other node."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np

from thinwire.data import limits
from thinwire.data.cleaning import clean
from thinwire.data.encoding import Encoding, encode
from thinwire.data.labels import _own_labels, class_positions
from thinwire.data.options import DataOptions
from thinwire.data.rows import Layout, Rows, too_many_levels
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
    for name, column in rows.columns.items():
        levels = column.labels(limits.LEVELS) if column.categorical or column.has_words() else []
        if levels is None:
            raise too_many_levels(rows.name, name)
        encodings.append(Encoding(name, levels, [0.0] * len(levels) or [np.nan], 0))
    assert rows.target is not None
    y, labels = rows.target.numbers, None
    if options.target_kind == "class":
        own = _own_labels(rows, rows.target)
        y, labels = class_positions(rows, rows.target, own, options), rows.target.positions(own)
    X = encode(rows, encodings) if rows.layout is Layout.TABLE else rows.matrix
    columns = [encoding.name for encoding in encodings for _ in range(encoding.width)]
    shard = Shard(X, y, rows.weights, rows.offset, rows.name)
    return OwnRows(shard, columns, labels, int(rows.layout is Layout.LIBSVM_FROM_1))
