"""Whether several nodes' columns fit together, and matrices moved into the columns that they share."""

from collections.abc import Sequence

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.text import listed
from thinwire.data.cells import match_names
from thinwire.data.rows import Layout, Matrix, Rows, sparse_rows


def common_layout(names: Sequence[str], layouts: Sequence[Layout], widths: Sequence[int]) -> tuple[Layout, int]:
    """LIBSVM rows are as wide as the widest file, and zero-based if any file is. Arrays must have one width."""
    present = [node for node in zip(names, layouts, widths, strict=True) if node[1] is not Layout.NONE]
    if not present:
        return Layout.NONE, 0
    first, first_layout, first_width = present[0]
    for name, layout, width in present:
        if layout.family != first_layout.family:
            raise InputError(f"{name} holds {layout.family} but {first} holds {first_layout.family}; use one kind")
        if layout in (Layout.DENSE, Layout.SPARSE) and width != first_width:
            raise InputError(f"{name} has {width} columns but {first} has {first_width}")
    common = max(layouts)
    return common, max(width + _shift(layout, common) for _, layout, width in present)


def _shift(layout: Layout, common: Layout) -> int:
    """How far columns move when a LIBSVM file's own index base is not the agreed one."""
    return common - layout if layout.is_libsvm and common.is_libsvm else 0


def aligned_matrix(rows: Rows, layout: Layout, width: int) -> Matrix:
    """The rows' matrix at the agreed width. LIBSVM entries outside it are left out, as no model has a use for them."""
    matrix = rows.matrix
    if len(rows) == 0:
        empty = np.zeros(0)
        return np.empty((0, width)) if layout is Layout.DENSE else sparse_rows(empty, empty, np.zeros(1), width)
    if isinstance(matrix, np.ndarray) or not rows.layout.is_libsvm:
        if rows.width != width:
            raise rows.error(f"X has {rows.width} features, but the model expects {width}")
        return matrix
    shift = _shift(rows.layout, layout)
    if shift < 0:
        raise rows.error("index 0 is used, but the model was fitted to files whose indices start at 1")
    if rows.width + shift > width:
        matrix = matrix[:, : width - shift]
    return sparse_rows(matrix.data, matrix.indices + shift if shift else matrix.indices, matrix.indptr, width)


def common_columns(names: Sequence[str], headers: Sequence[Sequence[str]]) -> list[list[str]]:
    """Each node's spelling of the first node's columns."""
    spellings = []
    for name, header in zip(names, headers, strict=True):
        found = match_names(headers[0], header)
        lacking, spare = [c for c in headers[0] if c not in found], sorted(set(header) - set(found.values()))
        if lacking or spare:
            poorer, richer = (name, names[0]) if lacking else (names[0], name)
            instead = f" (it has {listed(spare)} instead)" if lacking and spare else ""
            problem = f"lacks the column {listed(lacking or spare)}, which {richer} has{instead}"
            raise InputError(f"{poorer} {problem}; add or --drop it")
        spellings.append([found[column] for column in headers[0]])
    return spellings
