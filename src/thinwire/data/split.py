"""Pool rows and deal them out to a number of nodes."""

from collections.abc import Collection, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace
from functools import partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from thinwire._utils.errors import InputError
from thinwire._utils.text import shown
from thinwire.data.alignment import aligned_matrix, common_columns, common_layout
from thinwire.data.cells import Cells, as_label, by_value, factorize, is_missing, is_text, joined_text, locate
from thinwire.data.groups import deal, joined_keys
from thinwire.data.in_place import refill, reorder
from thinwire.data.matrices import columns_of, stacked
from thinwire.data.options import DataOptions
from thinwire.data.readers.files import data_set, read_file
from thinwire.data.readers.openers import Location
from thinwire.data.rows import NO_MATRIX, Layout, Rows, finite_columns, no_rows
from thinwire.data.words import COLUMN_ADVICE

BATCH_FILES = 64  # joined at a time: small parts then add up to a matrix that can go to disk, and few files stay open
BATCH_THREADS = 8  # that read from URLs, whose requests mostly wait
ABSENT = {"target": np.nan, "weights": 1.0, "offset": 0.0}  # for a part that lacks what another has


def split_rows(parts: list[Rows], nodes: int, how: str, seed: int, keep: range, consume: bool = False) -> list[Rows]:
    """Split the pooled rows near-equally, larger nodes first, and return the nodes in `keep`.

    `consume` says that the parts were read for this split alone: the list is emptied, and their memory reused.
    """
    held = [part for part in parts if part.layout is not Layout.NONE]
    if not held:
        return [no_rows(f"node {node}") for node in keep]
    owned = (consume or len(held) > 1) and len(keep) == nodes
    if consume:
        parts.clear()
    count, whole = len(held), held.pop() if len(held) == 1 else _joined(held)
    order, bounds = deal(whole, _order(whole, how, seed), nodes, count)
    bounds = bounds[keep.start : keep.stop + 1]
    matrices: list[Any] = [None] * len(keep)
    if owned and how != "contiguous":
        reorder(whole.matrix, order)
        whole, order = whole.take(order, whole.matrix), np.arange(len(order))
    if owned and not all(map(whole.is_finite, whole.columns)):  # a matrix of its own shrinks as its node is encoded
        matrices, whole = [whole.matrix], replace(whole, matrix=NO_MATRIX)
        matrices = refill(matrices, np.diff(bounds).tolist())
    left_out: dict[str, Any] = {"dropped": 0, "excluded": 0}  # node 0 counts them all
    return [
        replace(whole.take(order[first:last], matrix), name=f"node {node}", **(left_out if node else {}))
        for node, (first, last), matrix in zip(keep, pairwise(bounds), matrices, strict=True)
    ]


def read_parts(files: Sequence[Location], options: DataOptions, keys: Collection[str]) -> Rows:
    """The rows of some files of one data set, as one node."""
    if len(files) == 1:
        return read_file(files[0], options, keys)
    name, read = (
        f"{data_set(files[0])} ({len(files):,} files from {files[0].name})",
        partial(read_file, options=options, keys=keys),
    )
    batches: list[Rows] = []
    with ThreadPoolExecutor(BATCH_THREADS) as pool:
        for first in range(0, len(files), BATCH_FILES):
            parts = (map if isinstance(files[0], Path) else pool.map)(read, files[first : first + BATCH_FILES])
            if held := [part for part in parts if part.layout is not Layout.NONE]:
                batches.append(replace(held[0] if len(held) == 1 else _joined(held), name=str(files[first])))
    whole = no_rows() if not batches else batches[0] if len(batches) == 1 else _joined(batches)
    return replace(whole, name=name, pooled_labels=())


def _order(rows: Rows, how: str, seed: int) -> np.ndarray:
    if how == "contiguous":
        return np.arange(len(rows))
    if how == "shuffled":
        return np.random.default_rng(seed).permutation(len(rows))
    if how != "sorted":
        raise InputError(f"split must be shuffled, contiguous or sorted, not {how!r}")
    if (target := rows.target) is None:
        raise InputError("a sorted split needs the target")
    if target.dtype == object:
        labels, codes = factorize(target)
        target = locate(labels, sorted(labels, key=by_value))[codes]
    return np.argsort(target, kind="stable")


def _joined(parts: list[Rows]) -> Rows:
    """The parts end to end, in the first one's columns. The list is emptied."""
    names = [part.name or f"part {number}" for number, part in enumerate(parts)]
    layout, width = common_layout(names, [part.layout for part in parts], [part.width for part in parts])
    columns, places = _joined_columns(names, parts) if layout is Layout.TABLE else ({}, [])
    header = list(dict.fromkeys([*columns, *(name for part in parts for name in part.header)]))
    vectors: dict[str, Any] = {role: _joined_vector(parts, role) for role in ABSENT}
    vectors |= {"keys": joined_keys(parts), "excluded": sum(part.excluded for part in parts), "origin": None}
    count, dropped, where = sum(map(len, parts)), sum(part.dropped for part in parts), "row {} of the pooled rows"
    whole = replace(parts[0], name="", layout=layout, count=count, matrix=NO_MATRIX, where=where.format, **vectors)
    whole, matrices = replace(whole, columns=columns, header=header, dropped=dropped), list[Any]()
    while parts:
        if layout is not Layout.TABLE:
            matrices.insert(0, aligned_matrix(parts.pop(), layout, width))
        elif (own := places.pop()) == list(range(parts[-1].matrix.shape[1])):
            matrices.insert(0, parts.pop().matrix)
        else:
            matrices.insert(0, columns_of(parts.pop().matrix, np.array(own, np.intp)))
    if all(isinstance(matrix, np.ndarray) for matrix in matrices):
        (matrix,) = refill(matrices, [count])
        return replace(whole, matrix=matrix, finite=finite_columns(matrix).tolist())
    return replace(whole, matrix=stacked((matrices.pop(0) for _ in range(len(matrices))), width))


def _joined_vector(parts: Sequence[Rows], role: str) -> np.ndarray | None:
    if all(getattr(part, role) is None for part in parts):
        return None
    values = np.concatenate([np.full(len(p), ABSENT[role]) if (v := getattr(p, role)) is None else v for p in parts])
    if values.dtype != object:
        return values
    labels, codes = factorize(values)  # numbers among them are labels such as 1, not 1.0
    return np.array([*(as_label(v) if isinstance(v, float) else v for v in labels), None], object)[codes]


def _joined_columns(names: Sequence[str], parts: Sequence[Rows]) -> tuple[dict[str, Any], list[list[int]]]:
    """The pooled table's columns, and where those in its matrix lie in each part's."""
    columns, inside = dict[str, Any](), list[Any]()
    for spelled in zip(*common_columns(names, [list(part.columns) for part in parts]), strict=True):
        places = [part.columns[name] for part, name in zip(parts, spelled, strict=True)]
        if all(isinstance(at, int) for at in places):
            columns[spelled[0]] = len(inside)
            inside.append(places)
        else:
            columns[spelled[0]] = _joined_cells(parts, spelled)
    return columns, np.array(inside, int).reshape(-1, len(parts)).T.tolist()


def _joined_cells(parts: Sequence[Rows], names: Sequence[str]) -> Cells:
    pieces = [part.column(name) for part, name in zip(parts, names, strict=True)]
    if not any(map(is_text, pieces)):
        return np.concatenate(pieces)
    if not all(is_text(piece) or is_missing(piece).all() for piece in pieces):
        part, name, piece = next(found for found in zip(parts, names, pieces, strict=True) if is_text(found[2]))
        known = ~is_missing(piece)
        word = shown(piece[int(known.argmax())].as_py())
        raise part.error(f"{word} in column {shown(name)} is not a number, as it is elsewhere{COLUMN_ADVICE}", known)
    return joined_text(pieces)
