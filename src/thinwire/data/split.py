"""Pool rows and deal them out to a number of nodes."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal

import numpy as np
from scipy.sparse import csr_array, vstack

from thinwire.data.alignment import aligned_matrix, common_columns, common_layout
from thinwire.data.cleaning import refuse_words_beside_numbers
from thinwire.data.column import concatenate, sorted_labels
from thinwire.data.in_place import reorder, side_by_side
from thinwire.data.rows import Layout, Matrix, Origin, Rows, no_rows, sparse_rows
from thinwire.errors import InputError


def split_rows(
    parts: Sequence[Rows],
    nodes: int,
    how: Literal["shuffled", "contiguous", "sorted"],
    seed: int,
    keep: range,
    consume: bool = False,
) -> list[Rows]:
    """Split the pooled rows near-equally, larger nodes first, and return the nodes in `keep`.

    The pooled features are never built: each node takes its rows straight from the parts. `consume` says that the
    parts were read from files for this split alone: a single one is then reordered where it lies.
    """
    if nodes < 1:
        raise InputError(f"the number of nodes must be at least 1, not {nodes}")
    parts = _aligned([part for part in parts if part.layout is not Layout.NONE])
    if not parts:
        return [no_rows(f"node {node}") for node in keep]
    starts = np.cumsum([0, *map(len, parts)])
    order = _order(parts, int(starts[-1]), how, seed)
    if consume and len(parts) == 1 and len(keep) == nodes and how != "contiguous":
        parts, order = [_reordered(parts[0], order)], np.arange(len(order))
    size, larger = divmod(len(order), nodes)
    result = []
    for node in keep:
        first, last = (at * size + min(at, larger) for at in (node, node + 1))
        rows = _gather(parts, starts, order[first:last])
        dropped = sum(part.dropped for part in parts) if node == 0 else 0
        result.append(replace(rows, name=f"node {node}", dropped=dropped))
    return result


def _order(parts: Sequence[Rows], count: int, how: str, seed: int) -> np.ndarray:
    if how == "contiguous":
        return np.arange(count)
    if how == "shuffled":
        return np.random.default_rng(seed).permutation(count)
    if how != "sorted":
        raise InputError(f"split must be shuffled, contiguous or sorted, not {how!r}")
    targets = [part.target for part in parts if part.target is not None]
    if len(targets) < len(parts):
        raise InputError("a sorted split needs the target")
    target = concatenate(targets)
    if target.codes is None:
        return np.argsort(target.numbers, kind="stable")
    return np.lexsort((target.numbers, target.positions(sorted_labels(target.words))))


def _reordered(rows: Rows, order: np.ndarray) -> Rows:
    """`rows.take(order)`, in the memory of the features of `rows`."""
    numbers = [column.numbers for column in rows.columns.values()]
    whole = side_by_side(numbers) if rows.layout is Layout.TABLE else rows.matrix
    codes = [column.codes for column in rows.columns.values() if column.codes is not None]
    for array in (numbers if whole is None else [whole]) + codes:
        reorder(array, order)
    others = replace(rows, layout=Layout.TABLE, columns={}).take(order)
    return replace(others, layout=rows.layout, columns=rows.columns)


def _aligned(parts: Sequence[Rows]) -> list[Rows]:
    """The same parts, all with the first one's columns."""
    names = [part.name or f"part {number}" for number, part in enumerate(parts)]
    layout, width = common_layout(names, [part.layout for part in parts], [part.width for part in parts])
    if layout is not Layout.TABLE:
        return [replace(part, layout=layout, matrix=aligned_matrix(part, layout, width)) for part in parts]
    spellings = common_columns(names, [list(part.columns) for part in parts])
    absent = tuple(at for at in parts[0].absent_drops if all(at in part.absent_drops for part in parts))
    tables = [
        replace(
            part,
            columns={name: part.columns[own] for name, own in zip(spellings[0], spelled, strict=True)},
            absent_drops=absent,
        )
        for part, spelled in zip(parts, spellings, strict=True)
    ]
    refuse_words_beside_numbers([table for table in tables if table.cleaned_for])
    return tables


def _gather(parts: Sequence[Rows], starts: np.ndarray, wanted: np.ndarray) -> Rows:
    """The pooled rows at the positions `wanted`, in that order."""
    if len(parts) == 1:
        return parts[0].take(wanted)
    owners = np.searchsorted(starts, wanted, "right") - 1
    pieces = [parts[at].take(wanted[owners == at] - starts[at]) for at in np.unique(owners) if len(wanted)]
    if len(pieces) < 2:
        return pieces[0] if pieces else parts[0].take(wanted)
    joined = _join(pieces)
    del pieces
    return joined.take(np.argsort(np.argsort(owners, kind="stable")))


def _join(pieces: Sequence[Rows]) -> Rows:
    def numbers(role: str, default: float) -> np.ndarray | None:
        if all(getattr(piece, role) is None for piece in pieces):
            return None
        return np.concatenate(
            [np.full(len(p), default) if getattr(p, role) is None else getattr(p, role) for p in pieces]
        )

    first = pieces[0]
    offsets = np.cumsum([0, *(sum(source.rows for source in piece.origin.sources) for piece in pieces[:-1])])
    targets = [piece.target for piece in pieces if piece.target is not None]
    return replace(
        first,
        count=sum(map(len, pieces)),
        origin=Origin(
            tuple(source for piece in pieces for source in piece.origin.sources),
            np.concatenate([piece.origin.places() + offset for piece, offset in zip(pieces, offsets, strict=True)]),
        ),
        matrix=first.matrix if first.layout is Layout.TABLE else _stack([piece.matrix for piece in pieces]),
        columns={name: concatenate([piece.columns[name] for piece in pieces]) for name in first.columns},
        target=concatenate(targets) if len(targets) == len(pieces) else None,
        weights=numbers("weights", 1.0),
        offset=numbers("offset", 0.0),
    )


def _stack(matrices: Sequence[Matrix]) -> Matrix:
    if all(isinstance(matrix, np.ndarray) for matrix in matrices):
        return np.concatenate(matrices)
    stacked = vstack([csr_array(matrix) for matrix in matrices], format="csr")
    return sparse_rows(stacked.data, stacked.indices, stacked.indptr, stacked.shape[1])
